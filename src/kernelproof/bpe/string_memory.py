"""Finds the array of code points inside a `str`, so that the GPU can do the work of `str.encode`.

CPython stores it after a header (PEP 393). The layout is private, so it is tried on known strings before any use.
"""

import ctypes
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.gpu.upload import Span, host_memory

_SIZE_OFFSET = object.__basicsize__
_STATE_OFFSET = _SIZE_OFFSET + 2 * ctypes.sizeof(ctypes.c_ssize_t)  # after the length and the hash
_ASCII_HEADER = sys.getsizeof("".join(["a", "b"])) - 3
_OTHER_HEADER = sys.getsizeof("".join(["a", "é"])) - 3
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_WIDTH_SHIFT, _COMPACT, _ASCII = 2, 1 << 5, 1 << 6


def code_points(text: str) -> tuple[Span, int] | None:
    """The array, valid while `text` lives, and the bytes per code point; None where it cannot be read."""
    return _view(text) if type(text) is str and _layout_is_known() else None


class Strings(NamedTuple):
    addresses: NDArray[np.int64]
    sizes: NDArray[np.int64]  # in code points
    widths: NDArray[np.int64]


def all_code_points(texts: Sequence[str]) -> Strings | None:
    """The same for many at once, none of a subclass."""
    return _views(texts) if _layout_is_known() else None


def _views(texts: Sequence[str]) -> Strings | None:
    objects = np.frombuffer(np.fromiter(texts, object, len(texts)).tobytes(), np.int64)  # their addresses
    lowest = int(objects.min())
    words = host_memory(lowest, int(objects.max()) - lowest + _ASCII_HEADER).numpy().view(np.int64)
    places = objects - lowest >> 3
    states, sizes = words[places + _STATE_OFFSET // 8], words[places + _SIZE_OFFSET // 8]
    if not (states & _COMPACT).all():
        return None
    return Strings(objects + np.where(states & _ASCII, _ASCII_HEADER, _OTHER_HEADER), sizes, states >> _WIDTH_SHIFT & 7)


def _state(text: str) -> int:
    return ctypes.c_uint8.from_address(id(text) + _STATE_OFFSET).value


def _view(text: str) -> tuple[Span, int] | None:
    state = _state(text)
    if not state & _COMPACT:
        return None
    width = state >> _WIDTH_SHIFT & 7
    address = id(text) + (_ASCII_HEADER if state & _ASCII else _OTHER_HEADER)
    return Span(address, len(text) * width), width


@cache
def _layout_is_known() -> bool:
    def reads_back(text: str, width: int) -> bool:
        expected_state = width << _WIDTH_SHIFT | _COMPACT | _ASCII * text.isascii()
        view = _view(text) if _state(text) & 0x7C == expected_state else None
        if view is None or ctypes.string_at(*view[0]) != text.encode(_ENCODINGS[width]):
            return False
        return np.array_equal(_views([text]) or (), [[view[0].address], [len(text)], [width]])

    samples = {"plain text": 1, "naïve": 1, "水 and ice": 2, "a 🙂 b": 4}
    if sys.implementation.name == "cpython" and all(reads_back(*sample) for sample in samples.items()):
        return True
    warnings.warn("this Python stores strings in an unknown way, so they are encoded on the CPU", stacklevel=2)
    return False
