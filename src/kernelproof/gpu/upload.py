"""Host memory to the GPU at close to the speed of the link."""

import ctypes
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.gpu.cuda import Stream

SLOT_BYTES = 8 << 20
SLOTS = 3
PARALLEL_BYTES = 192 << 10  # one core copies at a fraction of the link's speed; from here torch's threads pay off
ROW_BYTES = 256  # divides a page, so the whole of a row can be read if any of it can
STEP_ROWS = 8192  # gathered while those before are on the link
_ANY_SIZE = ctypes.c_char * (1 << 60)  # one type for every buffer: ctypes is slow to make a new one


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

    def upload_rows(self, stream: Stream, target: int, rows: NDArray[np.int64]) -> None:
        """The same for scattered rows, each given as its address divided by ROW_BYTES. torch's threads gather them."""
        lowest, highest = int(rows.min()), int(rows.max())
        memory = host_memory(lowest * ROW_BYTES, (highest + 1 - lowest) * ROW_BYTES).view(-1, ROW_BYTES)
        steps = self._ring.view(-1, STEP_ROWS, ROW_BYTES)
        for step, chosen in enumerate(torch.from_numpy(rows - lowest).split(STEP_ROWS)):
            if step and step % len(steps) == 0:
                stream.synchronize()
            staged = torch.index_select(memory, 0, chosen, out=steps[step % len(steps), : len(chosen)])
            stream.copy(target + step * STEP_ROWS * ROW_BYTES, staged.data_ptr(), staged.numel())


def _copy_on_host(target: int, source: int, size: int) -> None:
    if size < PARALLEL_BYTES or torch.get_num_threads() == 1:
        ctypes.memmove(target, source, size)
    else:
        host_memory(target, size).copy_(host_memory(source, size))


def host_memory(address: int, size: int) -> torch.Tensor:
    """A view, of which only the bytes that are used need exist."""
    return torch.frombuffer(_ANY_SIZE.from_address(address), dtype=torch.uint8, count=size)
