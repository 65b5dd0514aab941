"""Brings host arrays to the device in chunks. This is the only file of the chunked path that uses CUDA streams.

    reader thread   fills pinned memory with chunk i + 2
    second stream   copies chunk i + 1 to the GPU
    caller's stream works on chunk i

The host does all the waiting, on two events a chunk: the caller for the copy, and the reader for the work on the chunk
that its slot held before. On the CPU the filled buffer is the chunk, and there is no stream.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

from kernelproof.gpu import cuda
from kernelproof.kmeans.source import Source

SLOTS = 3


def run(
    sources: Sequence[Source],
    spans: Sequence[slice],
    device: torch.device,
    work: Callable[[slice, list[torch.Tensor]], None],
) -> None:
    """Calls `work` in order with each span's rows of every source. They are contiguous, and last until it returns.

    The first span is the longest.
    """
    stream = stream_of(device)
    with stream.selected() if stream else nullcontext():
        slots = [_Slot(sources, spans[0], stream) for _ in spans[:SLOTS]]
        # Forked after the allocation: torch may hand out memory that queued work is still using.
        link = stream.fork() if stream else None
        reader = ThreadPoolExecutor(1, "kmeans-reader")
        try:
            loads = deque(reader.submit(slot.load, span, link) for slot, span in zip(slots, spans, strict=False))
            for number, span in enumerate(spans):
                chunk, copied = loads.popleft().result()
                if copied is not None:
                    copied.synchronize()
                work(span, chunk)
                if number + SLOTS < len(spans):
                    slot = slots[number % SLOTS]
                    slot.worked = stream.mark() if stream else None
                    loads.append(reader.submit(slot.load, spans[number + SLOTS], link))
        finally:  # after an error too, nothing may still be writing to the slots when they are freed
            reader.shutdown(cancel_futures=True)
            if link:
                link.synchronize()


def stream_of(device: torch.device) -> cuda.Stream | None:
    return cuda.current_stream(device) if device.type == "cuda" else None


class _Slot:
    """Room for one chunk of each source, on both sides of the link."""

    def __init__(self, sources: Sequence[Source], longest: slice, stream: cuda.Stream | None) -> None:
        self._sources = sources
        rows = longest.stop - longest.start
        sizes = [(source.shape[0] * rows * source.shape[2], source.dtype) for source in sources]
        if stream:
            self._staged = [stream.pinned(*size) for size in sizes]
            self._landed = [stream.empty(*size) for size in sizes]
        else:
            self._staged = self._landed = [torch.empty(count, dtype=dtype, device="cpu") for count, dtype in sizes]
        self.worked: Any = None  # an event after the work on the chunk that was here

    def load(self, span: slice, link: cuda.Stream | None) -> tuple[list[torch.Tensor], Any]:
        """On the reader's thread. Returns the chunk, and the event after which it is there."""
        chunk = []
        with link.selected() if link else nullcontext():
            for source, staged, landed in zip(self._sources, self._staged, self._landed, strict=True):
                part = source.part(span)
                chunk.append(_front(landed, part.shape))
                if not (link and part.dtype == source.dtype and part.is_contiguous() and part.is_pinned()):
                    with torch.inference_mode():  # the caller may have made the buffer in it, and it is per thread
                        part = _front(staged, part.shape).copy_(part)
                if link:
                    if self.worked is not None:
                        self.worked.synchronize()
                    link.copy(landed.data_ptr(), part.data_ptr(), part.nbytes)
            return chunk, link.mark() if link else None


def _front(buffer: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return buffer[: math.prod(shape)].view(shape)
