"""Locks a caller's array into its pages for a while, so that the GPU reads it as pinned memory, with no copy."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from kernelproof.gpu.streams import Stream

LEAST_BYTES = 64 << 20  # malloc gives so large an array pages of its own
_MAPPING = re.compile(r"^(\w+)-(\w+) .*?^Private_Dirty: +(\d+) kB.*?^Anonymous: +(\d+) kB", re.MULTILINE | re.DOTALL)

_guard = threading.Lock()
_locked: set[range] = set()


@contextmanager
def locked_in_place(stream: Stream, array: torch.Tensor) -> Iterator[bool]:
    """Yields whether this call has locked the contiguous `array`. No copy from it may outlast the block."""
    span, is_ours = _addresses(array), False
    try:
        with stream.selected(), _guard:
            if len(span) >= LEAST_BYTES and not (_is_borrowed(span) or array.is_pinned()) and is_own_memory(span):
                is_ours = True  # already, since Ctrl-C during the long call arrives before its answer
                is_ours = stream.host_register(span.start, len(span))
            if is_ours:
                _locked.add(span)
        yield is_ours
    finally:
        if is_ours:
            with stream.selected(), _guard:
                _locked.discard(span)
                stream.host_unregister(span.start)


def stays_pinned(array: torch.Tensor) -> bool:
    """Not what `locked_in_place` holds: that may end on another thread, or cover only a part."""
    with _guard:
        return not _is_borrowed(_addresses(array)) and array.is_pinned()


def is_own_memory(span: range) -> bool:
    """Whether Linux holds it in RAM for this process alone, so that locking it takes no more.

    A mapped file would be read in whole, and pages shared with a forked process would be copied.
    """
    try:
        mappings = _MAPPING.findall(Path("/proc/self/smaps").read_text("latin-1"))
    except OSError:
        return False
    found = 0
    for start, end, private, anonymous in mappings:
        overlap = min(int(end, 16), span.stop) - max(int(start, 16), span.start)
        found += max(0, min(overlap, 1024 * int(private), 1024 * int(anonymous)))
    return found == len(span)


def _addresses(array: torch.Tensor) -> range:
    return range(array.data_ptr(), array.data_ptr() + array.nbytes)


def _is_borrowed(span: range) -> bool:
    return any(span.start < other.stop and other.start < span.stop for other in _locked)
