"""The update inside a fit. It keeps the clusters' sums, and with `prune` touches only those whose members changed."""

import struct
from functools import cached_property
from itertools import accumulate

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.cuda.update.full import MEANS_BLOCKS_PER_SM, MEANS_THREADS, Reducer, means_program
from kernelproof.kmeans.cuda.update.value_range import value_range
from kernelproof.kmeans.inputs.points import Points

THREADS = 768  # the most that have registers enough
TILE, LEAST_TILE = 11 * THREADS, 256  # rows
# Picoseconds on an H100, of which only the ratios matter.
LAUNCH_COST, COMPARE_COST = 8e6, 6  # of a kernel, and of a row's two labels
SORT_COST, SUM_BYTE_COST = 20, 0.37  # of a row, and of each byte that the sum reads
ENTRY_COST, ENTRY_BYTE_COST, ATOMIC_COST = 10, 0.45, 11  # of a move's side, each byte of it, and 32 bytes of atomics
_MOVES, _MEANS, _PER_RUN = struct.Struct("6q2I"), struct.Struct("8q2I"), struct.Struct("qI4x")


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
        self._points, self._labels, self._spare, self._prune = points, labels, spare, prune
        self._centroids = centroids  # which must outlive its address in the params
        self._shape = batch, n, k, d = *labels.shape, *centroids.shape[1:]
        self._exact = prune and sums_are_exact(points)
        self._summed_labels = stream.empty((batch, n), torch.int32) if prune else None
        self._has_summed_labels = False
        self._moved_share, self._still_share = 1.0, 0.0  # guesses for the next run, which decide only its speed
        self._row_bytes = d * points.values.element_size()

        self._means_program = means_program(d, centroids.dtype, points.cosine)
        wanted = ceil_div(k * int(self._means_program.constants["LANES"]), MEANS_THREADS)
        self._means_blocks = programs.blocks_per_problem(stream, batch, wanted, MEANS_BLOCKS_PER_SM)
        wave = programs.blocks_per_problem(stream, batch, ceil_div(n, LEAST_TILE))
        self._tiles = wave * ceil_div(n, TILE * wave)  # shorter ones, rather than idle SMs

        # One allocation, since a short fit's time goes by their number. All of it starts as zeros.
        sizes = 8 * k * d, 8 * k, 16 * self._means_blocks, 4, 4, k, 1
        self._starts = starts = list(accumulate((batch * size for size in sizes), initial=0))
        self._memory = stream.empty(starts[-1])
        first = self._memory.data_ptr()
        with stream.selected():
            stream.zero(first, starts[-1])
        sums, totals, movements, moved, arrivals, unchanged, _, _ = (first + start for start in starts)
        self._unchanged = unchanged
        self.frozen = self._memory[starts[-2] :].view(torch.bool)  # [B]: problems to leave alone
        self._reports = stream.pinned(4 * batch, torch.float64).view(batch, 4)

        layout, rows = programs.describe(points)
        lanes = min(max(programs.power_of_two_above(d), 4), 32)
        self._moves_program = programs.program("moves.cu", layout, BLOCK=THREADS, TILE=TILE, LANES=lanes)
        self._moves_params = rows + _MOVES.pack(
            labels.data_ptr(), programs.address(self._summed_labels), unchanged, moved, sums, totals, k, self._tiles
        )
        self._means_params = _MEANS.pack(
            sums, totals, centroids.data_ptr(), unchanged, moved, movements, arrivals, self._reports.data_ptr(),
            k, self._means_blocks,
        )  # fmt: skip

    @property
    def totals(self) -> torch.Tensor:
        """float64 [B, K]: each cluster's weight."""
        return self._memory[self._starts[1] : self._starts[2]].view(torch.float64).view(self._shape[0], -1)

    def run(self) -> None:
        """A problem with an empty cluster gets its `totals` and report, but keeps its centres for `run_again`."""
        compare = self._exact or (self._prune and self._skipping_pays())
        self._run(self.frozen, compare, self._moved_share, wait_for_empties=True)

    def run_again(self, skipped: torch.Tensor, relocated: int) -> None:
        """After at most so many rows of each problem were relocated. It leaves alone those that `skipped` marks."""
        self._run(skipped, self._has_summed_labels, relocated / self._shape[1], wait_for_empties=False)

    def report(self, running: list[int]) -> tuple[list[float], int]:
        """Waits for the last run. These problems' summed squared shifts, and the most empty clusters of any."""
        self._done.synchronize()
        reports, (_, n, k, _) = self._reports.tolist(), self._shape
        shifts, empty_clusters, moved_rows, moved_centres = zip(*(reports[problem] for problem in running), strict=True)
        self._still_share = 1 - sum(moved_centres) / (len(running) * k)
        if self._waits_for_empties:  # in a typical fit, the shares of rows that move begin 1, 1/3, 1/5
            share = sum(moved_rows) / (len(running) * n)
            self._moved_share = share / (1 + 2 * share)
        return list(shifts), int(max(empty_clusters))

    def _run(self, skipped: torch.Tensor, compare: bool, moved_share: float, wait_for_empties: bool) -> None:
        stream, batch, flags = self._stream, self._shape[0], skipped.data_ptr()
        by_moves = self._exact and self._moves_are_cheaper(moved_share)
        with stream.selected():
            if compare:
                kernel = "apply_moves" if by_moves else "mark_moves"
                params = self._moves_params + _PER_RUN.pack(flags, not self._has_summed_labels)
                stream.launch_with_params(self._moves_program, kernel, batch * self._tiles, THREADS, params)
            if not by_moves:
                sorter, reducer = self._full_sum
                sorter.run()
                reducer.run(self._unchanged if compare and self._has_summed_labels else 0)
            params = self._means_params + _PER_RUN.pack(flags, wait_for_empties)
            blocks = batch * self._means_blocks
            stream.launch_with_params(self._means_program, "move_centres", blocks, MEANS_THREADS, params)
            self._done = stream.record_event()
        self._has_summed_labels, self._waits_for_empties = compare, wait_for_empties

    def _skipping_pays(self) -> bool:
        """Whether the clusters that stood still last time take longer to sum than to find."""
        batch, n, _, _ = self._shape
        return self._still_share * n * self._row_bytes * SUM_BYTE_COST > LAUNCH_COST / batch + n * COMPARE_COST

    def _moves_are_cheaper(self, share: float) -> bool:
        batch, n, k, d = self._shape
        entries = 2 * share * n if self._has_summed_labels else n
        sectors = min(entries, self._tiles * (k + THREADS // 32)) * (ceil_div(d, 4) + 1)
        by_moves = entries * (ENTRY_COST + self._row_bytes * ENTRY_BYTE_COST) + sectors * ATOMIC_COST
        return by_moves <= 4 * LAUNCH_COST / batch + n * (SORT_COST + self._row_bytes * SUM_BYTE_COST)

    @cached_property
    def _full_sum(self) -> tuple[Sorter, Reducer]:
        batch, _, k, d = self._shape
        sorter = Sorter(self._labels, k, *self._spare)
        sums = self._memory[: self._starts[1]].view(torch.float64).view(batch, k, d)
        return sorter, Reducer(self._points, sorter, sums, self.totals, self._spare[1])
