"""Brings host arrays to the device in chunks. This is the only file of the chunked path that uses CUDA streams.

    reader thread   fills a piece of pinned memory, while the piece before is on the link
    second stream   copies the pieces into one of three slots on the GPU
    caller's stream works on an earlier slot

Pinned rows skip the pieces. The caller's stream waits for a chunk's copy, and the reader for the work on the chunk that
its slot held before. On the CPU the reader fills the slots themselves, and there is no stream.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from kernelproof.gpu import host_register, streams
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.stats import blocks

SLOTS = 3
# The pieces together should stay in the CPU's last cache: through whole chunks, the host copies at half the speed.
PIECES, PIECE_BYTES = 2, 32 << 20


def run(
    sources: Sequence[Source],
    spans: Sequence[slice],
    device: torch.device,
    work: Callable[[slice, list[torch.Tensor]], None],
) -> None:
    """Calls `work` in order with each span's rows of every source. They are contiguous, and last until it returns.

    The first span is the longest.
    """
    if not spans:
        return
    stream = stream_of(device)
    with stream.selected() if stream else nullcontext():
        slots = [_Slot(sources, spans[0], stream) for _ in spans[:SLOTS]]
        # Forked after the allocation: torch may hand out memory that queued work is still using.
        link = _Link(stream.fork(), slots[0].piece_bytes()) if stream else None
        reader = ThreadPoolExecutor(1, "kmeans-reader")
        try:
            loads = deque(reader.submit(slot.load, span, link) for slot, span in zip(slots, spans, strict=False))
            for number, span in enumerate(spans):
                chunk, copied = loads.popleft().result()
                if stream:
                    stream.wait_event(copied)
                work(span, chunk)
                if number + SLOTS < len(spans):
                    slot = slots[number % SLOTS]
                    slot.worked = stream.record_event() if stream else None
                    loads.append(reader.submit(slot.load, spans[number + SLOTS], link))
        finally:  # after an error too, nothing may still be writing to the slots when they are freed
            reader.shutdown(cancel_futures=True)
            if link:
                link.stream.synchronize()


@contextmanager
def ready_for_many_passes(source: Source, device: torch.device) -> Iterator[None]:
    """Locking an array costs a few passes through the pieces, and then each pass runs at the link's speed."""
    stream = stream_of(device)
    # A chunk of a batch is not contiguous, so it needs the pieces in any case. A slice is left alone, since CUDA
    # would refuse another thread's copy that ran across the edge of the lock.
    if not stream or source.shape[0] != 1 or (array := source.whole_allocation()) is None:
        yield
        return
    with host_register.locked_in_place(stream, array) as source.locked:
        try:
            yield
        finally:
            source.locked = False


def stream_of(device: torch.device) -> streams.Stream | None:
    return streams.current_stream(device) if device.type == "cuda" else None


class _Link:
    """The second stream, and the pinned pieces that any other data is converted into on its way."""

    def __init__(self, stream: streams.Stream, piece_bytes: int) -> None:
        self.stream, self._piece_bytes = stream, piece_bytes
        self._pieces: deque[tuple[torch.Tensor, Any]] = deque()  # each with the event after which it is free

    def send(self, part: torch.Tensor, target: torch.Tensor, locked: bool) -> None:
        if part.dtype == target.dtype and part.is_contiguous() and (locked or host_register.stays_pinned(part)):
            self.stream.copy(target.data_ptr(), part.data_ptr(), part.nbytes)
            return
        batch, rows, d = part.shape
        for block in blocks(batch, rows, d * target.itemsize, self._piece_bytes):
            piece, landing = self._free_piece(), target[block]
            piece[: landing.nbytes].view(target.dtype).view(landing.shape).copy_(part[block])
            self.stream.copy(landing.data_ptr(), piece.data_ptr(), landing.nbytes)
            self._pieces.append((piece, self.stream.record_event()))

    def _free_piece(self) -> torch.Tensor:
        if len(self._pieces) < PIECES:
            return self.stream.pinned(self._piece_bytes)
        piece, sent = self._pieces.popleft()
        sent.synchronize()
        return piece


class _Slot:
    """Room on the device for one chunk of each source."""

    def __init__(self, sources: Sequence[Source], longest: slice, stream: streams.Stream | None) -> None:
        self._sources = sources
        rows = longest.stop - longest.start
        sizes = [(source.shape[0] * rows * source.shape[2], source.dtype) for source in sources]
        self._buffers = [
            stream.empty(count, dtype) if stream else torch.empty(count, dtype=dtype, device="cpu")
            for count, dtype in sizes
        ]
        self.worked: Any = None  # an event after the work on the chunk that was here

    def piece_bytes(self) -> int:
        """No more than a chunk, and no less than a row."""
        widest = max(source.shape[2] * source.dtype.itemsize for source in self._sources)
        return max(min(PIECE_BYTES, max(buffer.nbytes for buffer in self._buffers)), widest)

    def load(self, span: slice, link: _Link | None) -> tuple[list[torch.Tensor], Any]:
        """On the reader's thread. Returns the chunk, and the event after which it is there."""
        chunk = []
        with link.stream.selected() if link else nullcontext():
            if self.worked is not None:
                self.worked.synchronize()
            for source, buffer in zip(self._sources, self._buffers, strict=True):
                part = source.part(span)
                chunk.append(target := buffer[: math.prod(part.shape)].view(part.shape))
                with torch.inference_mode():  # the caller may have made the buffer in it, and it is per thread
                    if link:
                        link.send(part, target, source.locked)
                    else:
                        target.copy_(part)
            return chunk, link.stream.record_event() if link else None
