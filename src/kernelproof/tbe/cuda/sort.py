"""Sorts a batch's lookups by table and row, and finds the segments: the lookups of one row.

torch.sort would take all 32 bits of the keys and carry a 64-bit permutation, and CUB's sort cannot be launched from
NVRTC. Lookups arrive grouped by table, so this one sorts only the bits of the row number.
"""

from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.cuda.descriptors import features_by_table, width_class
from kernelproof.tbe.kernels.structs import FIELDS, PLACE_BITS
from kernelproof.tbe.layout import Layout

THREADS = 512
TILE = 16 * THREADS  # lookups that a block sorts
MAX_BITS = 11  # in a pass
MIN_CHUNK = 256
KERNELS = Program(
    Path(__file__).parents[1] / "kernels" / "sort.cu",
    {
        "SORT_THREADS": THREADS,
        "TILE": TILE,
        "MAX_BITS": MAX_BITS,
        "MAX_BINS": 2**MAX_BITS,
        "MIN_CHUNK": MIN_CHUNK,
        "PLACE_BITS": PLACE_BITS.value,
    },
)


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


def chunk_size(layout: Layout) -> int:
    """Lookups in a chunk: enough that partial sums take at most 8 bytes for each."""
    return max(MIN_CHUNK, width_class(max(layout.widths)))


class Plan:
    """What is the same for every batch."""

    def __init__(self, layout: Layout, tables: torch.Tensor) -> None:
        self.layout, self.tables, self.features = layout, tables, features_by_table(layout, tables.device)
        self.digits = _digits(max(layout.rows))  # the largest key is the one that marks a bad index
        self.chunk = chunk_size(layout)


class Sorter:
    """One batch's `gather`, `sort` and `encode`, in that order.

    It may launch on another stream than it allocates on, if that one is joined or `leave_running` is called.
    With `copying`, `gather` fills `copies` with the indices and the offsets.
    """

    _unfinished: Any = None  # an event

    def __init__(self, stream: streams.Stream, plan: Plan, batch: Batch, threshold: int, copying: bool = False) -> None:
        self._home, self._plan, self._batch, self._threshold = stream, plan, batch, threshold
        layout, chunk, bins = plan.layout, plan.chunk, plan.digits[0][1]
        n, table_count = batch.indices.numel(), len(layout.rows)
        scaled = batch.weights is not None or layout.pooling == "mean"
        tile_count = n // TILE + min(table_count, n)
        chunk_count, pieces = tile_count * TILE // chunk, chunk // (threshold + 1) + 2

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
        bags = offsets.data_ptr(), offsets.dtype == torch.int64
        copies = [copy.data_ptr() for copy in self.copies] or (0, 0)
        features = plan.features.data_ptr(), len(layout.feature_tables), self._begins
        stream.launch(
            KERNELS, "plan_tiles", 1, THREADS, *bags, n, size, tables, len(layout.rows), *features, self._first_tiles,
            tiles, blocks, self._malformed, self._factor.data_ptr(),
        )  # fmt: skip
        stream.launch(
            KERNELS, "gather_lookups", blocks, THREADS, *bags, indices.data_ptr(), indices.dtype == torch.int64,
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
        counts, (source, target) = self._counts, self._sides
        for shift, bins in self._plan.digits:
            if shift:
                stream.launch(KERNELS, "count_digits", blocks, THREADS, tiles, source[0], shift, bins, counts[0])
            stream.launch(KERNELS, "sum_counts", table_count * bins // 32, 256, self._first_tiles, bins, *counts)
            stream.launch(
                KERNELS, "scatter_lookups", blocks, THREADS, tiles, *counts, shift, bins, *source, *target,
                shared_bytes=4 * bins + max(8 * TILE, 2 * bins * THREADS // 32),
            )  # fmt: skip
            source, target = target, source

    def encode(self, stream: streams.Stream) -> None:
        segments = self.segments
        stream.launch(
            KERNELS, "encode_segments", segments.tile_count, THREADS, segments.tiles.data_ptr(), self._malformed,
            self._keys, self._threshold, segments.chunk, segments.pieces_per_chunk, segments.short_segments.data_ptr(),
            segments.chunks.data_ptr(), segments.long_segments.data_ptr(),
        )  # fmt: skip


def _digits(largest_key: int) -> list[tuple[int, int]]:
    """Each pass's shift and bins. The first has the most."""
    bits = largest_key.bit_length()
    size = ceil_div(bits, ceil_div(bits, MAX_BITS))
    return [(shift, max(2 ** min(size, bits - shift), 32)) for shift in range(0, bits, size)]


def _aligned(*sizes: int) -> list[int]:
    return [(size + 3) & -4 for size in sizes]
