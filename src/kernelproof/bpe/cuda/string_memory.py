"""Finds the array of code points inside a `str`, so that the GPU can do the work of `str.encode`.

CPython stores it after a header (PEP 393). The layout is private, so it is tried on known strings before any use.
"""

import ctypes
import struct
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.gpu.upload import ANY_SIZE, Span

_SIZE_OFFSET = object.__basicsize__
_STATE_OFFSET = _SIZE_OFFSET + 2 * ctypes.sizeof(ctypes.c_ssize_t)  # after the length and the hash
_ASCII_HEADER = sys.getsizeof("".join(["a", "b"])) - 3
_OTHER_HEADER = sys.getsizeof("".join(["a", "é"])) - 3
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_WIDTH_SHIFT, _COMPACT, _ASCII = 2, 1 << 5, 1 << 6


def code_points(text: str) -> tuple[Span, int] | None:
    """The array, valid while `text` lives, and the bytes per code point; None where it cannot be read."""
    return _view(text) if type(text) is str and _layout_is_known() else None


class Strings(tuple[str, ...]):
    """Plain strings, kept alive, with their arrays. Each pass over many costs more than a kernel does."""

    addresses: NDArray[np.int64]
    sizes: NDArray[np.int64]  # in code points
    widths: NDArray[np.int64]


def all_code_points(texts: Sequence[object]) -> Strings | None:
    """The same for one or more at once; None if any is not a plain `str`."""
    return _views(texts) if type(texts[0]) is str and _layout_is_known() else None


def _views(texts: Sequence[Any]) -> Strings | None:
    strings = Strings(texts)
    objects = _words(id(strings) + tuple.__basicsize__, len(strings))  # the tuple's items: their addresses
    lowest = int(objects.min())
    words = _words(lowest, (int(objects.max()) - lowest + _ASCII_HEADER) // 8)
    places = objects - lowest >> 3
    if (words[_SIZE_OFFSET // 8 - 1 :][places] != id(str)).any():
        return None
    states = words[_STATE_OFFSET // 8 :][places]
    if not np.bitwise_and.reduce(states) & _COMPACT:
        return None
    strings.addresses = objects + np.where(states & _ASCII, _ASCII_HEADER, _OTHER_HEADER)
    strings.sizes, strings.widths = words[_SIZE_OFFSET // 8 :][places], states >> _WIDTH_SHIFT & 7
    return strings


def _words(address: int, count: int) -> NDArray[np.int64]:
    return np.frombuffer(ANY_SIZE.from_address(address), np.int64, count)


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
        if ctypes.string_at(id(one := Strings([text])) + tuple.__basicsize__, 8) != struct.pack("q", id(one[0])):
            return False
        many = _views(one)
        return many is not None and (*many.addresses, *many.sizes, *many.widths) == (view[0].address, len(text), width)

    samples = {"plain text": 1, "naïve": 1, "水 and ice": 2, "a 🙂 b": 4}
    if sys.implementation.name == "cpython" and all(reads_back(*sample) for sample in samples.items()):
        return True
    warnings.warn("this Python stores strings in an unknown way, so they are encoded on the CPU", stacklevel=2)
    return False
