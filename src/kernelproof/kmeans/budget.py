"""Whether the data fits the device, and how many rows a chunk may have if it does not."""

import math
import warnings
from bisect import bisect_right
from typing import NamedTuple

import torch

from kernelproof.gpu.card import free_memory
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.chunked.dataset import Plan
from kernelproof.kmeans.chunked.pipeline import STAGES
from kernelproof.kmeans.init import plusplus
from kernelproof.kmeans.inputs.points import MAX_ROWS, centre_dtype_of
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS

CHUNK_BYTES = 256 << 20  # milliseconds of host-to-device copy, which hide a chunk's launches
SMALL_BYTES = 64 << 20  # for rows that need less, asking the driver would be a noticeable part of the call
ROW_BYTES = 32  # of working memory for a row in memory
PRUNING_ROW_BYTES = 12  # more on a GPU: its bounds, and the label that it was last summed under
CHUNK_ROW_BYTES = 64  # for a row of a chunk, or of a shard that stays on the device
# float64 temporaries that are alive together, each the size of a block or of the centres.
BLOCK_COPIES, CENTRE_COPIES, CHUNK_CENTRE_COPIES = 6, 6, 12


class Work(NamedTuple):
    """What decides a call's memory, besides the data."""

    k: int
    weighted: bool = False
    cosine: bool = False
    plusplus: bool = False  # initializes with k-means++
    chunked: bool = False  # goes through a `ChunkedDataset` even if it fits
    distances: bool = False  # to every centre


def plan(source: Source, device: torch.device, limit: int | None, work: Work) -> Plan:
    n = source.shape[1]
    whole, on_gpu = Plan(True, max(n, 1)), device.type == "cuda"
    could_stream = source.kind.device.type == "cpu" and (on_gpu or source.mapped or source.sparse)
    if not n or (limit is None and not could_stream):
        return whole
    needs = _MemoryEstimate(source, device, work)
    free = free_memory(device) if on_gpu and needs.for_rows(n, 1, ROW_BYTES) > SMALL_BYTES else math.inf
    budget = free if limit is None else min(limit, free)
    # The CPU reads a mapped file in place if it can. Files that it cannot, and sparse rows, are never converted whole.
    converted = source.sparse or (not on_gpu and source.mapped and not source.read_in_place)
    if needs.whole() <= budget and not (converted and n * source.row_bytes > CHUNK_BYTES):
        return whole

    budget = min(budget, free * 0.8)  # free memory is fragmented
    most = min(n, max(1, CHUNK_BYTES // source.row_bytes))
    rows = bisect_right(range(1, most + 1), budget, key=needs.chunked)
    if limit is None:
        if not rows:  # the centres are what does not fit, so chunks would not help
            return whole
        if on_gpu and not source.sparse:
            _warn("x does not fit the GPU's free memory, so k-means streams it from the host on every pass")
    elif needs.chunked(1) > limit:
        raise ValueError(
            f"memory_limit={limit:,} bytes is too small: {work.k:,} centres and one row of x need {needs.chunked(1):,}"
        )
    elif not rows:
        raise torch.OutOfMemoryError(f"k-means needs {needs.chunked(1):,} bytes of {device}, and {free:,} are free")
    elif needs.subsample > limit:
        _warn(
            f"k-means++ exceeds memory_limit: its subsample takes about {needs.subsample:,} bytes. "
            'init="random" has none'
        )
    return Plan(False, rows)


class _MemoryEstimate:
    """Estimates in bytes, from above."""

    def __init__(self, source: Source, device: torch.device, work: Work) -> None:
        self._source, self._work = source, work
        self._batch, self._n, d = source.shape
        self._on_gpu = device.type == "cuda"
        self._there = self._on_gpu and source.kind.device == device
        sets, self.subsample = [(self._batch, work.k)], 0  # problems, and the centres of each
        self._coreset = 0  # in chunks, it stays beside x
        if work.plusplus:  # the subsample's scratch is used between passes, when no chunk is held
            # A shard's subsample is drawn from all the ranks' rows, however few this rank has.
            size, group = plusplus.subsample_shape(max(self._n, plusplus.MAX_SUBSAMPLE * work.chunked), work.k, d)
            rows = min(group, self._batch) * size
            self.subsample = 4 * rows * size + 8 * min(rows * size, BLOCK_ELEMENTS) + 8 * BLOCK_COPIES * rows * (d + 2)
            if work.k * plusplus.MIN_ROWS_PER_CENTRE > size:  # then the subsample's rows serve as centres
                sets.append((rows // size, size))
            problems, all_rows = rows // size, MAX_ROWS if work.chunked else self._n
            row_bytes = (1 + work.chunked) * d * source.dtype.itemsize + CHUNK_ROW_BYTES
            self._coreset = problems * plusplus.coreset_rows(problems, all_rows, work.k, d) * row_bytes
        self._centres = max(problems * k * (d + 1) * 8 for problems, k in sets)
        slots = max(problems * ceil_div(k, 128) * 128 for problems, k in sets)
        self._packed = slots * (2 * 64 * ceil_div(d, 64) + 8 * d + 128) * self._on_gpu  # see cuda/workspace.py
        self._block_width = d if self._on_gpu and not work.distances else d + max(k for _, k in sets)

    def whole(self) -> int:
        in_pieces = self._source.mapped or self._source.sparse  # whose scratch is free again before the work needs it
        copies = 1 if in_pieces else (not self._there) + (not self._source.read_in_place)
        working = ROW_BYTES + (CHUNK_ROW_BYTES if self._work.chunked else PRUNING_ROW_BYTES * self._on_gpu)
        centre_copies = CHUNK_CENTRE_COPIES if self._work.chunked else CENTRE_COPIES
        scratch = self._scratch(self._n, centre_copies) + self.subsample + self._coreset
        return self.for_rows(self._n, copies, working) + scratch

    def chunked(self, rows: int) -> int:
        copies = 1 if self._there else STAGES + 1  # one more for a part that is converted on its way
        working = CHUNK_ROW_BYTES + 8 * STAGES * self._work.weighted
        return self.for_rows(rows, copies, working) + self._scratch(rows, CHUNK_CENTRE_COPIES)

    def for_rows(self, rows: int, copies: int, working: int) -> int:
        work = self._work
        result = work.distances * work.k * centre_dtype_of(self._source.dtype).itemsize
        per_point = working + 8 * work.weighted + 8 * work.cosine + result
        return rows * (copies * self._source.row_bytes + self._batch * per_point)

    def _scratch(self, rows: int, centre_copies: int) -> int:
        block = min(rows * self._batch * self._block_width, max(BLOCK_ELEMENTS, self._block_width))
        return 8 * BLOCK_COPIES * block + centre_copies * self._centres + self._packed


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # from one place, so that it is shown once
