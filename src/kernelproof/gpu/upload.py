"""Host memory to the GPU at close to the speed of the link."""

import ctypes
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.gpu.streams import Stream

SLOT_BYTES = 8 << 20
SLOTS = 3
PARALLEL_BYTES = 192 << 10  # one core copies at a fraction of the link's speed; from here torch's threads pay off
ROW_BYTES = 256  # divides a page, so the whole of a row can be read if any of it can
STEP_ROWS = 8192  # gathered while those before are on the link
_SPAN_ROWS = PARALLEL_BYTES // ROW_BYTES  # runs this long on average are quicker copied one by one
ANY_SIZE: Any = ctypes.c_char * (1 << 60)  # one type for every buffer: ctypes is slow to make a new one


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

    @cached_property
    def _steps(self) -> tuple[torch.Tensor, ...]:
        return self._ring.view(-1, STEP_ROWS, ROW_BYTES).unbind()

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
                    in_flight.append(stream.record_event())
                    target, slot, filled = target + filled, (slot + 1) % SLOTS, 0
                    if len(in_flight) == SLOTS:
                        in_flight.popleft().synchronize()
        if filled:
            stream.copy(target, self._address + slot * SLOT_BYTES, filled)

    def upload_rows(self, stream: Stream, target: int, firsts: NDArray[np.int64], counts: NDArray[np.int64]) -> None:
        """The same for scattered runs of rows. A row's number is its address divided by ROW_BYTES."""
        ends, lowest = counts.cumsum(), int(firsts.min())
        total, span = int(ends[-1]), int((firsts + counts).max()) - lowest
        if total >= _SPAN_ROWS * len(counts):
            self.upload(stream, target, map(Span, (firsts * ROW_BYTES).tolist(), (counts * ROW_BYTES).tolist()))
            return
        moves = (firsts + counts - ends - lowest).repeat(counts)  # from each row's place in `target` to its source
        memory = _as_tensor(lowest * ROW_BYTES, span * ROW_BYTES).view(-1, ROW_BYTES)
        for step, first in enumerate(range(0, total, STEP_ROWS)):
            place, chosen = step % len(self._steps), moves[first : first + STEP_ROWS]
            chosen += np.arange(first, first + len(chosen))
            if step and not place:
                stream.synchronize()
            staged = self._steps[place] if len(chosen) == STEP_ROWS else self._steps[place][: len(chosen)]
            torch.index_select(memory, 0, torch.from_numpy(chosen), out=staged)  # on torch's threads
            stream.copy(target + first * ROW_BYTES, staged.data_ptr(), len(chosen) * ROW_BYTES)


def _copy_on_host(target: int, source: int, size: int) -> None:
    if size < PARALLEL_BYTES or torch.get_num_threads() == 1:
        ctypes.memmove(target, source, size)
    else:
        _as_tensor(target, size).copy_(_as_tensor(source, size))


def _as_tensor(address: int, size: int) -> torch.Tensor:
    """A view, of which only the bytes that are used need exist."""
    return torch.frombuffer(ANY_SIZE.from_address(address), dtype=torch.uint8, count=size)
