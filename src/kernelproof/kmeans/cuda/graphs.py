"""Lloyd's steps on a GPU, in place over fixed buffers, so that an iteration costs the host a few launches."""

import math
import time
from collections.abc import Callable

import torch

from kernelproof.gpu import streams
from kernelproof.kmeans.cuda import assignment, distances
from kernelproof.kmeans.cuda.update.updater import Updater
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.reference import unit_rows
from kernelproof.kmeans.steps import off_centre

CAPTURE_SECONDS, REPLAY_SECONDS = 4e-4, 3e-5  # about what a graph costs the host to record, and to launch
MIN_ITERATIONS_FOR_BOUNDS = 4  # until then the centres move too far for bounds to repay their upkeep


class GraphedSteps:
    """With `prune`, the steps skip what cannot change. The bits are the same either way.

    The update and the distances borrow the assignment's memory between its runs.
    """

    def __init__(
        self, points: Points, initial: torch.Tensor, exact: bool, prune: bool = False, max_iter: float = math.inf
    ) -> None:
        self.points = points
        self.centroids = initial.clone(memory_format=torch.contiguous_format)
        self._compared = torch.empty_like(self.centroids, dtype=torch.float64) if points.cosine else self.centroids
        bounds = prune and max_iter >= MIN_ITERATIONS_FOR_BOUNDS
        self._assigner = assigner = assignment.make_assigner(points, self._compared, exact, bounds)
        self.labels = assigner.labels
        self._assign = _CapturedGraph(streams.current_stream(initial.device), assigner.run)
        self._updater = Updater(points, self.labels, self.centroids, assigner.spare, prune)
        self.frozen = self._updater.frozen
        self._expect_empties = True  # initial centres are often duplicates

    def assign(self) -> None:
        if self.points.cosine:
            self._compared.copy_(unit_rows(self.centroids))
        self._assign()

    def iterate(self, running: list[int]) -> list[float]:
        self._updater.run()
        # The GPU assigns while the host reads the update's report. An empty cluster wastes that work.
        if run_ahead := not self._expect_empties:
            self.assign()
        shifts, most_empties = self._updater.report(running)
        self._expect_empties = most_empties > 0
        if most_empties:
            self._update_with_relocation(most_empties)
            self.assign()
            return self._updater.report(running)[0]
        if not run_ahead:
            self.assign()
        return shifts

    def labels_and_inertia(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.labels, self.points.weighted_sum(self.squared_distances())

    def squared_distances(self) -> torch.Tensor:
        """The caller may overwrite the result, which lasts until the next step."""
        out = self._assigner.spare[1].view(torch.float64)
        return distances.squared_distances(self.points, self.labels, self._compared, out)

    def _update_with_relocation(self, most_empties: int) -> None:
        """As `BaseSteps.relocate_empty_clusters`, for all problems at once and without waiting for the GPU.

        It may take any of rows that are equally far. The assignment gets its labels back, so its bounds stay true.
        """
        labels, n = self.labels, self.labels.shape[1]
        is_empty = (self._updater.totals == 0).logical_and_(~self.frozen[:, None])
        counts = is_empty.sum(1, keepdim=True)
        squares, rows = self.points.mask_zero_weights(self.squared_distances()).topk(min(most_empties, n))
        old = labels.gather(1, rows)
        # Once every centre has overflowed the labels are -1, and their distances of NaN are never taken.
        peaks = self.centroids.abs().amax(2).gather(1, old.long().clamp_(min=0))
        taken = off_centre(squares, peaks, n, self.centroids.shape[2])
        taken &= torch.arange(rows.shape[1], device=rows.device) < counts
        new = torch.searchsorted(is_empty.cumsum(1), taken.cumsum(1), out_int32=True)
        labels.scatter_(1, rows, new.where(taken, old))
        self._updater.run_again(counts == 0, rows.shape[1])
        labels.scatter_(1, rows, old)


class _CapturedGraph:
    """Runs `work` plainly until a graph would have saved the host what it costs, and as a graph from then on."""

    def __init__(self, stream: streams.Stream, work: Callable[[], object]) -> None:
        self._stream, self._work = stream, work
        self._spent: float | None = None  # seconds, without the first run, which may compile
        self._graph: Callable[[], None] | None = None

    def __call__(self) -> None:
        with self._stream.selected():
            if self._spent is not None and self._spent >= CAPTURE_SECONDS:
                self._graph = self._graph or self._stream.capture(self._work)
                self._graph()
            else:
                start = time.perf_counter()
                self._work()
                self._spent = 0 if self._spent is None else self._spent + time.perf_counter() - start - REPLAY_SECONDS
