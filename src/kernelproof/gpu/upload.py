"""Host memory to the GPU at close to the speed of the link."""

import ctypes
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kernelproof.gpu.cuda import Stream

SLOT_BYTES = 8 << 20
SLOTS = 3
PARALLEL_BYTES = 192 << 10  # one core copies at a fraction of the link's speed; from here torch's threads pay off
_ANY_SIZE = ctypes.c_char * (1 << 46)  # one type for every buffer: ctypes is slow to make a new one


class Span(NamedTuple):
    """Host memory, which its owner keeps alive."""

    address: int
    size: int


class Uploader:
    """Stages through a ring of pinned memory, since the driver is slow from pageable memory.

    Synchronise the stream between two uploads: the ring is reused.
    """

    def __init__(self, stream: Stream) -> None:
        self._ring = stream.pinned(SLOTS * SLOT_BYTES)
        self._address = self._ring.data_ptr()

    def upload(self, stream: Stream, target: int, spans: Iterable[Span]) -> None:
        """Queues the copy of `spans`, end to end, to the device address `target`."""
        in_flight: deque[Any] = deque()
        slot = filled = 0
        for source, size in spans:
            while size:
                step = min(size, SLOT_BYTES - filled)
                _copy_on_host(self._address + slot * SLOT_BYTES + filled, source, step)
                source, size, filled = source + step, size - step, filled + step
                if filled == SLOT_BYTES:
                    stream.copy(target, self._address + slot * SLOT_BYTES, filled)
                    in_flight.append(stream.mark())
                    target, slot, filled = target + filled, (slot + 1) % SLOTS, 0
                    if len(in_flight) == SLOTS:
                        in_flight.popleft().synchronize()
        if filled:
            stream.copy(target, self._address + slot * SLOT_BYTES, filled)


def _copy_on_host(target: int, source: int, size: int) -> None:
    if size < PARALLEL_BYTES or torch.get_num_threads() == 1:
        ctypes.memmove(target, source, size)
    else:
        _as_tensor(target, size).copy_(_as_tensor(source, size))


def _as_tensor(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer(_ANY_SIZE.from_address(address), dtype=torch.uint8, count=size)
