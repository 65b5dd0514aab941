"""The update inside a fit. It keeps the clusters' sums, and with `prune` touches only those whose members changed."""

import struct
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.cuda.update.full import MEANS_BLOCKS_PER_SM, MEANS_THREADS, Reducer, means_program
from kernelproof.kmeans.cuda.update.value_range import value_range
from kernelproof.kmeans.inputs.points import Points

THREADS, TILE, UNROLL, BLOCKS_PER_SM = 768, 8448, 4, 1
LEAST_TILE = 256  # rows
# Picoseconds on an H100, of which only the ratios matter: to launch the sort and the sum, to sort a row, to read a byte
# in the sum; and to list a move, to read a byte of it, and for 32 bytes of atomics.
LAUNCH_COST, SORT_COST, SUM_BYTE_COST = 40e6, 20, 0.37
ENTRY_COST, ENTRY_BYTE_COST, ATOMIC_COST = 10, 0.6, 15
_MOVES, _MEANS, _PER_RUN = struct.Struct("6q2I"), struct.Struct("8q2I"), struct.Struct("qI4x")


class Reports(NamedTuple):
    """Each problem's, from the last run that did not skip it."""

    shifts: list[float]
    empty_clusters: list[float]
    moved_rows: list[float]


def sums_are_exact(points: Points) -> bool:
    """Whether any sum of rows is exact, and so the same in any order."""
    if points.cosine or points.weights is not None:
        return False
    peak, unit = points.value_range or value_range(points.values)
    # A compensated sum has 3 bits fewer than float64, but adds no more than 2¹² rows.
    return peak * max(points.values.shape[1], 2**15) < unit * 2**53


class Updater:
    """Moves `centroids` in place to the means that follow from `labels`. The bits do not depend on `prune`.

    `spare` (int32 and int64, with an element for each label) is lent for the length of a run.
    """

    def __init__(
        self,
        points: Points,
        labels: torch.Tensor,
        centroids: torch.Tensor,
        spare: tuple[torch.Tensor, torch.Tensor],
        prune: bool,
    ) -> None:
        self._stream = stream = streams.current_stream(centroids.device)
        self._points, self._spare, self._prune, self._first = points, spare, prune, True
        self._held = labels, centroids  # which must outlive their addresses in the params
        self._shape = batch, n, k, d = *labels.shape, *centroids.shape[1:]
        self._exact = prune and sums_are_exact(points)
        self._summed_labels = stream.empty((batch, n), torch.int32) if prune else labels

        self._means_program = means_program(d, centroids.dtype, points.cosine)
        wanted = ceil_div(k * int(self._means_program.constants["LANES"]), MEANS_THREADS)
        self._means_blocks = programs.blocks_per_problem(stream, batch, wanted, MEANS_BLOCKS_PER_SM)
        wave = programs.blocks_per_problem(stream, batch, ceil_div(n, LEAST_TILE), BLOCKS_PER_SM)
        self._tiles = wave * ceil_div(n, TILE * wave)  # shorter ones, rather than idle SMs

        # One allocation, since a short fit's time goes by their number. All of it starts as zeros.
        sizes = 8 * k * d, 8 * k, 8 * self._means_blocks, 4, 4, k, 1
        self._starts = starts = list(accumulate((batch * size for size in sizes), initial=0))
        self._memory = stream.empty(starts[-1])
        first = self._memory.data_ptr()
        with stream.selected():
            stream.zero(first, starts[-1])
        sums, totals, block_shifts, moved, arrivals, unchanged, _, _ = (first + start for start in starts)
        self.frozen = self._memory[starts[-2] :].view(torch.bool)  # [B]: problems to leave alone
        self._reports = stream.pinned(3 * batch, torch.float64)

        self._layout, rows = programs.describe(points)
        lanes = min(max(programs.power_of_two_above(d), 4), 32)
        self._moves_program = programs.program(
            "moves.cu", self._layout, BLOCK=THREADS, TILE=TILE, LANES=lanes, UNROLL=UNROLL, RESIDENT=BLOCKS_PER_SM
        )
        self._moves_params = rows + _MOVES.pack(
            labels.data_ptr(), self._summed_labels.data_ptr(), unchanged, moved, sums, totals, k, self._tiles
        )
        self._means_params = _MEANS.pack(
            sums, totals, centroids.data_ptr(), unchanged, moved, block_shifts, arrivals, self._reports.data_ptr(),
            k, self._means_blocks,
        )  # fmt: skip

    @property
    def totals(self) -> torch.Tensor:
        """float64 [B, K]: each cluster's weight."""
        return self._memory[self._starts[1] : self._starts[2]].view(torch.float64).view(self._shape[0], -1)

    def run(self, moved_share: float, wait_for_empties: bool, skipped: torch.Tensor | None = None) -> None:
        """`moved_share` is a guess, and decides only speed. `skipped` stands in for `frozen`.

        With `wait_for_empties`, a problem with an empty cluster gets its `totals` and report, but keeps its centres.
        """
        stream, batch = self._stream, self._shape[0]
        flags = (self.frozen if skipped is None else skipped).data_ptr()
        by_moves = self._exact and self._moves_are_cheaper(moved_share)
        with stream.selected():
            if self._prune:
                kernel = "apply_moves" if by_moves else "mark_moves"
                params = self._moves_params + _PER_RUN.pack(flags, self._first)
                stream.launch_with_params(self._moves_program, kernel, batch * self._tiles, THREADS, params)
            if not by_moves:
                for step in self._full_sum:
                    step.run()
            params = self._means_params + _PER_RUN.pack(flags, wait_for_empties)
            blocks = batch * self._means_blocks
            stream.launch_with_params(self._means_program, "move_centres", blocks, MEANS_THREADS, params)
            self._done = stream.record_event()
        self._first = False

    def reports(self) -> Reports:
        """Waits for the last run."""
        self._done.synchronize()
        numbers = self._reports.tolist()
        return Reports(numbers[::3], numbers[1::3], numbers[2::3])

    def _moves_are_cheaper(self, share: float) -> bool:
        batch, n, k, d = self._shape
        row_bytes = d * self._layout.dtype.itemsize
        entries = n if self._first else 2 * share * n
        changes = min(entries, self._tiles * (k + 32)) if k <= THREADS else entries  # a tile sorts by so many clusters
        by_moves = entries * (ENTRY_COST + row_bytes * ENTRY_BYTE_COST) + changes * (ceil_div(d, 4) + 1) * ATOMIC_COST
        return by_moves <= LAUNCH_COST / batch + n * (SORT_COST + row_bytes * SUM_BYTE_COST)

    @cached_property
    def _full_sum(self) -> tuple[Sorter, Reducer]:
        (batch, _, k, d), starts = self._shape, self._starts
        sorter = Sorter(self._summed_labels, k, *self._spare)
        sums = self._memory[: starts[1]].view(torch.float64).view(batch, k, d)
        unchanged = self._memory[starts[5] :] if self._prune else None
        return sorter, Reducer(self._points, sorter, sums, self.totals, unchanged, self._spare[1])
