"""Sorts a batch's lookups by table and row, and finds the segments: the lookups of one row.

torch.sort would take all 32 bits of the keys and carry a 64-bit permutation, and CUB's sort cannot be launched from
NVRTC. Lookups arrive grouped by table, so this one sorts only the bits of the row number.
"""

from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.cuda.descriptors import features_by_table, width_class
from kernelproof.tbe.kernels.structs import FIELDS, PLACE_BITS
from kernelproof.tbe.layout import MAX_WIDTH, Layout

MOST_THREADS = 512
ITEMS = 16  # lookups that a thread sorts
MAX_BITS = 11  # in a pass
MIN_CHUNK = 256
_STATIC_AND_RESERVED = 2048  # bytes of shared memory that a block takes beyond those of its launch


class Tiling(NamedTuple):
    threads: int
    tile: int  # lookups that a block sorts
    kernels: Program


@cache
def tiling_for(shared_limit: int, shared_per_multiprocessor: int) -> Tiling:
    """The largest block that fits, whose tile is whole chunks. Results do not depend on it."""
    threads, needed = next(
        (threads, needed)
        for threads in range(MOST_THREADS, 0, -MAX_WIDTH // ITEMS)
        if (needed := _scatter_bytes(threads, 2**MAX_BITS) + _STATIC_AND_RESERVED) <= shared_limit
    )
    constants = {
        "SORT_THREADS": threads,
        "TILE": ITEMS * threads,
        "SCATTER_BLOCKS": min(shared_per_multiprocessor // needed, 2),  # per SM; one alone has twice the registers
        "MAX_BITS": MAX_BITS,
        "MAX_BINS": 2**MAX_BITS,
        "MIN_CHUNK": MIN_CHUNK,
        "PLACE_BITS": PLACE_BITS.value,
    }
    return Tiling(threads, ITEMS * threads, Program(Path(__file__).parents[1] / "kernels" / "sort.cu", constants))


def _scatter_bytes(threads: int, bins: int) -> int:
    """Each bin's move, then either the tile's keys and values or each warp's counts."""
    return 4 * bins + max(8 * ITEMS * threads, 2 * bins * threads // 32)


class Segments(NamedTuple):
    """All that the update needs to know about a batch. gather.cuh and segments.cuh say what the int32 arrays hold."""

    tiles: torch.Tensor
    sources: torch.Tensor
    scales: torch.Tensor | None
    short_segments: torch.Tensor
    chunks: torch.Tensor
    long_segments: torch.Tensor
    tile_count: int
    chunk: int  # lookups
    pieces_per_chunk: int


class Plan:
    """What is the same for every batch."""

    def __init__(self, layout: Layout, tables: torch.Tensor, stream: streams.Stream) -> None:
        self.layout, self.tables, self.features = layout, tables, features_by_table(layout, tables.device)
        self.tiling = tiling_for(stream.shared_limit, stream.shared_per_multiprocessor)
        self.digits = _digits(max(layout.rows))  # the largest key is the one that marks a bad index
        self.chunk = max(MIN_CHUNK, width_class(max(layout.widths)))  # so that partial sums take 8 bytes per lookup


class Sorter:
    """One batch's `gather`, `sort` and `encode`, in that order.

    It may launch on another stream than it allocates on, if that one is joined or `leave_running` is called.
    With `copying`, `gather` fills `copies` with the indices and the offsets.
    """

    _unfinished: Any = None  # an event

    def __init__(self, stream: streams.Stream, plan: Plan, batch: Batch, threshold: int, copying: bool = False) -> None:
        self._home, self._plan, self._batch, self._threshold = stream, plan, batch, threshold
        self._threads, tile, self._kernels = plan.tiling
        layout, chunk, bins = plan.layout, plan.chunk, plan.digits[0][1]
        n, table_count = batch.indices.numel(), len(layout.rows)
        scaled = batch.weights is not None or layout.pooling == "mean"
        tile_count = n // tile + min(table_count, n)
        chunk_count, pieces = tile_count * tile // chunk, chunk // (threshold + 1) + 2

        sizes = _aligned(FIELDS.value * tile_count, n, n * scaled, 2 * n, 2 * chunk_count, 3 * chunk_count * pieces)
        sizes += (n, batch.offsets.numel(), 1) if copying else (1,)
        parts = stream.empty(sum(sizes), torch.int32).split_with_sizes(sizes)
        tiles, sources, scales, short_segments, chunks, long_segments, *self.copies, self._factor = parts
        self.segments = Segments(
            tiles, sources, scales if scaled else None, short_segments, chunks, long_segments, tile_count, chunk, pieces
        )

        features_and_end = len(layout.feature_tables) + 1
        sizes = _aligned(n, 1, features_and_end, table_count + 1, n * scaled, tile_count * bins, table_count * bins)
        self._scratch, self._sizes = stream.empty(sum(sizes), torch.int32), sizes
        addresses = accumulate((4 * size for size in sizes[:-1]), initial=self._scratch.data_ptr())
        self._keys, self._malformed, self._begins, self._first_tiles, spare_scales, *self._counts = addresses
        # Passes go back and forth, and end in `final`. Until the segments are encoded, their memory is free to lend.
        final = self._keys, sources.data_ptr(), scales.data_ptr() * scaled
        spare = short_segments.data_ptr(), short_segments.data_ptr() + 4 * n, spare_scales * scaled
        self._sides = (spare, final) if len(plan.digits) % 2 else (final, spare)

    def __del__(self) -> None:
        """A forward that no backward follows must not give its memory back while the sort is using it."""
        if self._unfinished is not None and not self._home.is_capturing():  # torch waits before it captures
            with self._home.selected():
                self._home.wait_event(self._unfinished)

    def factor(self) -> torch.Tensor:
        """A 1 for the gradient of this batch, once `gather` has run."""
        return self._factor.view(torch.float32)

    def leave_running(self, stream: streams.Stream) -> None:
        self._unfinished = stream.record_event()

    def finish(self, stream: streams.Stream) -> Segments:
        """Makes `stream` wait for the segments, and frees the scratch memory for the update."""
        if self._unfinished is not None:
            for waiting in {stream, self._home}:
                waiting.wait_event(self._unfinished)
        self._unfinished = None
        del self._scratch, self._batch
        return self.segments

    def sorted_keys(self) -> list[torch.Tensor]:
        """Each table's, as views that may be rewritten before `encode`. The host waits."""
        keys, malformed, feature_begins, *_ = self._scratch.split_with_sizes(self._sizes)
        begins = (feature_begins * (malformed[0] == 0)).tolist()
        return [keys[begins[first] : begins[end]] for first, end in self._plan.tables[:, -2:].tolist()]

    def gather(self, stream: streams.Stream, error_flag: torch.Tensor) -> None:
        """The only step that reads the batch."""
        plan, layout, (indices, offsets, weights, size) = self._plan, self._plan.layout, self._batch
        tiles, tables, blocks, n = (
            self.segments.tiles.data_ptr(),
            plan.tables.data_ptr(),
            self.segments.tile_count,
            indices.numel(),
        )
        kernels, threads = self._kernels, self._threads
        bags = offsets.data_ptr(), offsets.dtype == torch.int64
        copies = [copy.data_ptr() for copy in self.copies] or (0, 0)
        features = plan.features.data_ptr(), len(layout.feature_tables), self._begins
        stream.launch(
            kernels, "plan_tiles", 1, threads, *bags, n, size, tables, len(layout.rows), *features, self._first_tiles,
            tiles, blocks, self._malformed, self._factor.data_ptr(),
        )  # fmt: skip
        stream.launch(
            kernels, "gather_lookups", blocks, threads, *bags, indices.data_ptr(), indices.dtype == torch.int64,
            0 if weights is None else weights.data_ptr(), n, size, layout.pooled, layout.pooling == "mean",
            layout.out_width // layout.unit, tables, *features, tiles, blocks, self._malformed, *self._sides[0],
            self._counts[0], plan.digits[0][1], error_flag.data_ptr(), *copies,
        )  # fmt: skip

    def sort(self, stream: streams.Stream) -> None:
        tiles, blocks, table_count = (
            self.segments.tiles.data_ptr(),
            self.segments.tile_count,
            len(self._plan.layout.rows),
        )
        kernels, threads, counts, (source, target) = self._kernels, self._threads, self._counts, self._sides
        for shift, bins in self._plan.digits:
            if shift:
                stream.launch(kernels, "count_digits", blocks, threads, tiles, source[0], shift, bins, counts[0])
            stream.launch(kernels, "sum_counts", table_count * bins // 32, 256, self._first_tiles, bins, *counts)
            stream.launch(
                kernels, "scatter_lookups", blocks, threads, tiles, *counts, shift, bins, *source, *target,
                shared_bytes=_scatter_bytes(threads, bins),
            )  # fmt: skip
            source, target = target, source

    def encode(self, stream: streams.Stream) -> None:
        segments = self.segments
        stream.launch(
            self._kernels, "encode_segments", segments.tile_count, self._threads, segments.tiles.data_ptr(),
            self._malformed, self._keys, self._threshold, segments.chunk, segments.pieces_per_chunk,
            segments.short_segments.data_ptr(), segments.chunks.data_ptr(), segments.long_segments.data_ptr(),
        )  # fmt: skip


def _digits(largest_key: int) -> list[tuple[int, int]]:
    """Each pass's shift and bins. The first has the most."""
    bits = largest_key.bit_length()
    size = ceil_div(bits, ceil_div(bits, MAX_BITS))
    return [(shift, max(2 ** min(size, bits - shift), 32)) for shift in range(0, bits, size)]


def _aligned(*sizes: int) -> list[int]:
    return [(size + 3) & -4 for size in sizes]
