"""The launcher of our rebuild of the paper's kernels."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe.cuda import program, tables
from kernelproof.bpe.texts import utf8
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div

SEQUENCE_BYTES = 2048
SEQUENCE_THREADS = 256
_MAP_FACTOR = 0x1E3779B97F4A7C15

KERNELS = Program(
    Path(__file__).with_suffix(".cu"),
    {
        **program.KERNELS.constants,
        "SEQUENCE_BYTES": SEQUENCE_BYTES,
        "SEQUENCE_THREADS": SEQUENCE_THREADS,
        "MAP_FACTOR": _MAP_FACTOR,
    },
)

Kernel = Literal["baseline", "optimised"]
Allocation = Literal["driver", "pool"]


class PaperTokenizer:
    """From a string to a list of ids on the host, as the paper's Python binding does.

    `api_ms` holds the last call's time inside CUDA calls by kind, as a profiler's API summary would show it.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._device = device
        stream = streams.current_stream(device)
        self._tables = torch.from_numpy(tables.build(vocabulary)).to(stream.device)
        self._map = torch.from_numpy(_merge_map(vocabulary).view(np.int64)).to(stream.device)
        self._status = stream.empty(program.STATUS_BYTES)
        self.api_ms: defaultdict[str, float] = defaultdict(float)

    def encode(self, text: str, kernel: Kernel = "optimised", allocation: Allocation = "driver") -> list[int]:
        self.api_ms.clear()
        data = np.frombuffer(utf8(text), np.uint8)
        if not (length := len(data)):
            return []
        ids, extents = np.empty(length, np.int32), np.empty((ceil_div(length, SEQUENCE_BYTES), 2), np.uint32)
        stream = streams.current_stream(self._device)
        with stream.selected(), ExitStack() as buffers:
            text_ptr, tokens_ptr, ids_ptr, spare_ptr, extents_ptr = (
                buffers.enter_context(self._buffer(stream, size, allocation))
                for size in (length, ids.nbytes, ids.nbytes, ids.nbytes, extents.nbytes)
            )
            with self._timed("copies"):
                stream.copy(text_ptr, data.ctypes.data, length)
            with self._timed("kernels"):
                first = self._tables.data_ptr(), text_ptr, length, tokens_ptr, self._status.data_ptr()
                stream.launch(KERNELS, "first_tokens", ceil_div(length, program.TILE), program.TILE_THREADS, *first)
                merge = self._map.data_ptr(), len(self._map), tokens_ptr, length, ids_ptr, spare_ptr, extents_ptr
                stream.launch(KERNELS, f"merge_{kernel}", len(extents), SEQUENCE_THREADS, *merge)
                stream.synchronize()
            with self._timed("copies"):
                stream.copy(ids.ctypes.data, ids_ptr, ids.nbytes)
                stream.copy(extents.ctypes.data, extents_ptr, extents.nbytes)
                stream.synchronize()
        return np.concatenate([ids[begin : begin + count] for begin, count in extents.tolist()]).tolist()

    @contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.api_ms[kind] += (perf_counter() - start) * 1e3

    @contextmanager
    def _buffer(self, stream: streams.Stream, size: int, allocation: Allocation) -> Iterator[int]:
        if allocation == "pool":
            with self._timed("allocation"):
                pooled = stream.empty(size)
            yield pooled.data_ptr()
            return

        from cupy.cuda import runtime

        with self._timed("allocation"):
            address = runtime.malloc(size)
        try:
            yield address
        finally:
            with self._timed("allocation"):
                runtime.free(address)


def _merge_map(vocabulary: Vocabulary) -> NDArray[np.uint64]:
    """Half full, as in the paper's code."""
    size = 2 * len(vocabulary.merges) + 1
    entries: dict[int, tuple[int, int]] = {}
    for rank, (left, right, merged) in enumerate(vocabulary.merges):
        key = left << 32 | right
        slot = (key * _MAP_FACTOR % 2**64 >> 32) * size >> 32
        while slot in entries:
            slot = (slot + 1) % size
        entries[slot] = key, rank << 32 | merged
    return np.array([entries.get(slot, (2**64 - 1, 2**64 - 1)) for slot in range(size)], np.uint64)
