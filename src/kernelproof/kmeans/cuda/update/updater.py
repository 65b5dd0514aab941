"""The update inside a fit. It keeps the clusters' sums, and with `prune` touches only those whose members changed."""

import struct
from functools import cached_property

import numpy as np
import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.cuda.update.full import MEANS_BLOCKS_PER_SM, MEANS_THREADS, Reducer, means_program
from kernelproof.kmeans.cuda.update.programs import address
from kernelproof.kmeans.cuda.update.value_range import value_range
from kernelproof.kmeans.inputs.points import Points

THREADS, TILE = 256, 1024
MOVES_BLOCKS_PER_SM = 6
MAX_PRIVATE_BYTES = 35 * 1024  # with a tile's list of moves, the 48 KB that every card gives a block
# Times, as the bytes that the segmented sum reads meanwhile: to sort a row, and to move one of its values.
SORT_COST, PRIVATE_MOVE_COST, GLOBAL_MOVE_COST = 96, 6, 12
REPORT = np.dtype([("shift", "f8"), ("empty_clusters", "f8"), ("moved_rows", "f8")])
_MOVES, _MEANS = struct.Struct("7qd5I4x"), struct.Struct("9q3I4x")


def exact_unit(points: Points) -> float | None:
    """A power of two that divides every value, if any sum of rows is exact, and so the same in any order."""
    if points.cosine or points.weights is not None:
        return None
    peak, unit = points.value_range or value_range(points.values)
    # A compensated sum has 3 bits fewer than float64, but adds no more than 2¹² rows. float32 must hold 1 / unit.
    return unit if unit >= 2.0**-100 and peak * max(points.values.shape[1], 2**15) < unit * 2**53 else None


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
        self._points, self._labels, self._centroids, self._spare, self._prune = points, labels, centroids, spare, prune
        (batch, k, d), n = centroids.shape, labels.shape[1]
        self._layout, self._rows = programs.describe(points)
        self._unit = exact_unit(points) if prune else None
        self._summed_labels = stream.empty((batch, n), torch.int32) if prune else labels
        self._first = True

        self._means_program = means_program(d, centroids.dtype, points.cosine)
        clusters_at_once = MEANS_THREADS // int(self._means_program.constants["LANES"])
        self._means_blocks = self._blocks_per_problem(ceil_div(k, clusters_at_once), MEANS_BLOCKS_PER_SM)
        self._sums = stream.empty((batch, k, d), torch.float64)
        self.totals = stream.empty((batch, k), torch.float64)  # each cluster's weight
        self._changed = stream.empty(batch * k)
        self._counters = stream.empty(2 * batch, torch.int32)  # of moved rows, and of finished blocks
        self._block_shifts = stream.empty(batch * self._means_blocks, torch.float64)
        self._reports = stream.pinned(batch * REPORT.itemsize)
        self._private_bytes = 8 * k * (d + 1) if 8 * k * (d + 1) <= MAX_PRIVATE_BYTES else 0
        with stream.selected():
            for buffer in (self._sums, self.totals, self._changed, self._counters):
                stream.zero(buffer.data_ptr(), buffer.nbytes)

    def run(self, skipped: torch.Tensor, moved_share: float, wait_for_empties: bool) -> None:
        """Leaves alone the problems that `skipped` (bool [B]) marks. `moved_share` is a guess, and decides only speed.

        With `wait_for_empties`, a problem with an empty cluster gets its `totals` and report, but keeps its centres.
        """
        by_moves = self._unit is not None and self._moves_are_cheaper(moved_share)
        with self._stream.selected():
            if self._prune:
                self._find_moves("apply_moves" if by_moves else "mark_moves", skipped)
            if not by_moves:
                for step in self._full_sum:
                    step.run()
            self._move_centres(skipped, wait_for_empties)
            self._done = self._stream.record_event()
        self._first = False

    def reports(self) -> np.ndarray:
        """Waits for the last run. A REPORT for each problem that it did not skip, which lasts until the next."""
        self._done.synchronize()
        return self._reports.numpy().view(REPORT)

    def _moves_are_cheaper(self, share: float) -> bool:
        if self._first and not self._private_bytes:  # all the rows of a large cluster would queue at its few addresses
            return False
        d, dtype, _ = self._layout
        per_value = PRIVATE_MOVE_COST if self._private_bytes else GLOBAL_MOVE_COST
        return share * (d + 1) * per_value <= SORT_COST + d * dtype.itemsize

    @cached_property
    def _full_sum(self) -> tuple[Sorter, Reducer]:
        sorter = Sorter(self._summed_labels, self._centroids.shape[1], *self._spare)
        changed = self._changed if self._prune else None
        return sorter, Reducer(self._points, sorter, self._sums, self.totals, changed, self._spare[1])

    def _find_moves(self, kernel: str, skipped: torch.Tensor) -> None:
        batch, n = self._labels.shape
        tiles = ceil_div(n, TILE)
        blocks = self._blocks_per_problem(tiles, MOVES_BLOCKS_PER_SM)
        shared_bytes = self._private_bytes * (kernel == "apply_moves")
        buffers = self._labels, self._summed_labels, skipped, self._changed, self._counters, self._sums, self.totals
        params = self._rows + _MOVES.pack(
            *map(address, buffers), self._unit or 0, self.totals.shape[1], blocks, tiles, self._first, shared_bytes > 0
        )
        program = programs.program("moves.cu", self._layout, BLOCK=THREADS, TILE=TILE)
        self._stream.launch_with_params(program, kernel, batch * blocks, THREADS, params, shared_bytes)

    def _move_centres(self, skipped: torch.Tensor, wait_for_empties: bool) -> None:
        (batch, k), blocks = self.totals.shape, self._means_blocks
        buffers = self._sums, self.totals, self._centroids, skipped, self._changed, self._counters, self._block_shifts
        arrivals = self._counters.data_ptr() + 4 * batch
        params = _MEANS.pack(*map(address, buffers), arrivals, self._reports.data_ptr(), k, blocks, wait_for_empties)
        self._stream.launch_with_params(self._means_program, "move_centres", batch * blocks, MEANS_THREADS, params)

    def _blocks_per_problem(self, wanted: int, per_multiprocessor: int) -> int:
        return max(min(wanted, per_multiprocessor * self._stream.multiprocessors // len(self._labels)), 1)
