"""Brings host arrays to the device in chunks. This is the only file of the chunked path that uses CUDA streams.

    reader thread   fills one pinned staging buffer, while the other is being copied to the device
    copy stream     copies the staging buffers into one of three stages, each a chunk's buffer on the GPU
    caller's stream works on an earlier stage

Pinned rows skip the staging buffers. The caller's stream waits for a chunk's copy, and the reader for the work on the
chunk that its stage held before. On the CPU the reader fills the stages themselves, and there is no stream.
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
from kernelproof.kmeans.inputs.source import spans as spans_of
from kernelproof.kmeans.inputs.stats import blocks

STAGES = 3
# The staging buffers should stay in the CPU's last-level cache: staging whole chunks halves the host's copy speed.
STAGING_BUFFERS, STAGING_BYTES = 2, 32 << 20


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
        stages = [_Stage(sources, spans[0], stream) for _ in spans[:STAGES]]
        # Forked after the allocation: torch may hand out memory that queued work is still using.
        uploader = _Uploader(stream.fork(), stages[0].staging_bytes()) if stream else None
        reader = ThreadPoolExecutor(1, "kmeans-reader")
        try:
            loads = deque(reader.submit(stage.load, span, uploader) for stage, span in zip(stages, spans, strict=False))
            for number, span in enumerate(spans):
                chunk, copied = loads.popleft().result()
                if stream:
                    stream.wait_event(copied)
                work(span, chunk)
                if number + STAGES < len(spans):
                    stage = stages[number % STAGES]
                    stage.consumed = stream.record_event() if stream else None
                    loads.append(reader.submit(stage.load, spans[number + STAGES], uploader))
        finally:  # after an error too, nothing may still be writing to the stages when they are freed
            reader.shutdown(cancel_futures=True)
            if uploader:
                uploader.stream.synchronize()


def load(source: Source, device: torch.device) -> torch.Tensor:
    """All the rows, as the kernels take them. Files are neither joined nor converted whole on their way."""
    if not source.mapped or (device.type == "cpu" and source.read_in_place):
        return source.read(slice(None), device)
    values = torch.empty(source.shape, dtype=source.dtype, device=device)

    def keep(span: slice, chunk: list[torch.Tensor]) -> None:
        values[:, span] = chunk[0]

    run([source], spans_of(source.shape[1], max(1, STAGING_BYTES // source.row_bytes)), device, keep)
    return values


@contextmanager
def host_registered(source: Source, device: torch.device) -> Iterator[None]:
    """Page-locks the array in place (cudaHostRegister). That costs a few staged passes, and then none needs staging."""
    stream = stream_of(device)
    # A chunk of a batch is not contiguous, so it needs staging in any case. A slice is left alone, since CUDA
    # would refuse another thread's copy that ran across the edge of the registered range.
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


class _Uploader:
    """The copy stream, and the pinned staging buffers that pageable or unconverted data goes through."""

    def __init__(self, stream: streams.Stream, staging_bytes: int) -> None:
        self.stream, self._staging_bytes = stream, staging_bytes
        self._staging: deque[tuple[torch.Tensor, Any]] = deque()  # each with the event after which it is free

    def send(self, part: torch.Tensor, target: torch.Tensor, locked: bool) -> None:
        if part.dtype == target.dtype and part.is_contiguous() and (locked or host_register.stays_pinned(part)):
            self.stream.copy(target.data_ptr(), part.data_ptr(), part.nbytes)
            return
        batch, rows, d = part.shape
        for block in blocks(batch, rows, d * target.itemsize, self._staging_bytes):
            staging, destination = self._free_staging_buffer(), target[block]
            staging[: destination.nbytes].view(target.dtype).view(destination.shape).copy_(part[block])
            self.stream.copy(destination.data_ptr(), staging.data_ptr(), destination.nbytes)
            self._staging.append((staging, self.stream.record_event()))

    def _free_staging_buffer(self) -> torch.Tensor:
        if len(self._staging) < STAGING_BUFFERS:
            return self.stream.pinned(self._staging_bytes)
        staging, sent = self._staging.popleft()
        sent.synchronize()
        return staging


class _Stage:
    """Room on the device for one chunk of each source."""

    def __init__(self, sources: Sequence[Source], longest: slice, stream: streams.Stream | None) -> None:
        self._sources = sources
        rows = longest.stop - longest.start
        sizes = [(source.shape[0] * rows * source.shape[2], source.dtype) for source in sources]
        self._buffers = [
            stream.empty(count, dtype) if stream else torch.empty(count, dtype=dtype, device="cpu")
            for count, dtype in sizes
        ]
        self.consumed: Any = None  # an event after the work on the chunk that was here

    def staging_bytes(self) -> int:
        """No more than a chunk, and no less than a row."""
        widest = max(source.shape[2] * source.dtype.itemsize for source in self._sources)
        return max(min(STAGING_BYTES, max(buffer.nbytes for buffer in self._buffers)), widest)

    def load(self, span: slice, uploader: _Uploader | None) -> tuple[list[torch.Tensor], Any]:
        """On the reader's thread. Returns the chunk, and the event after which it is there."""
        chunk = []
        with uploader.stream.selected() if uploader else nullcontext():
            if self.consumed is not None:
                self.consumed.synchronize()
            for source, buffer in zip(self._sources, self._buffers, strict=True):
                shape = source.shape[0], span.stop - span.start, source.shape[2]
                chunk.append(target := buffer[: math.prod(shape)].view(shape))
                with torch.inference_mode():  # the caller may have made the buffer in it, and it is per thread
                    for place, piece in source.pieces(span):
                        if uploader:
                            uploader.send(piece, target[:, place], source.locked)
                        else:
                            target[:, place] = piece
            return chunk, uploader.stream.record_event() if uploader else None
