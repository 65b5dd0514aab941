"""Lloyd's steps as CUDA graphs over fixed buffers: a small problem is otherwise all launch overhead."""

from collections.abc import Callable

import torch

from kernelproof.gpu import streams
from kernelproof.kmeans.cuda import distances
from kernelproof.kmeans.cuda.assignment import Assigner
from kernelproof.kmeans.cuda.centroid_update import Iteration, Reducer
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.steps import Steps


class GraphedSteps(Steps):
    """For the Euclidean metric. The sort and the distances borrow the assignment's memory between its runs."""

    def __init__(self, points: Points, initial: torch.Tensor, exact: bool) -> None:
        super().__init__(points, initial, exact)
        self._stream = streams.current_stream(initial.device)
        assigner = Assigner(points, self.centroids, exact)
        self.labels = assigner.labels
        self._spare = assigner.pending_classes
        self._report = self._stream.pinned(2 * len(initial), torch.float64).view(-1, 2)
        sorter = Sorter(self.labels, initial.shape[1], assigner.pending_rows, self._spare)
        iteration = Iteration(self.frozen, self.previous, self._report)
        reducer = Reducer(points, sorter, self.centroids, self.centroids, iteration)
        self.totals = reducer.totals
        self._assign = _CapturedGraph(self._stream, assigner.run)
        self._update = _CapturedGraph(self._stream, sorter.run, reducer.run)

    def assign(self) -> None:
        self._assign()

    def update(self) -> None:
        self._update()
        with self._stream.selected():
            self._updated = self._stream.record_event()

    def report(self) -> list[list[float]]:
        self._updated.synchronize()
        return self._report.tolist()

    def squared_distances(self) -> torch.Tensor:
        return distances.squared_distances(self.points, self.labels, self.centroids, self._spare.view(torch.float64))


class _CapturedGraph:
    """Runs the `parts` plainly the first time, which compiles their kernels, and as a graph from then on."""

    def __init__(self, stream: streams.Stream, *parts: Callable[[], object]) -> None:
        self._stream, self._parts = stream, parts
        self._has_run = False
        self._graph: Callable[[], None] | None = None

    def __call__(self) -> None:
        with self._stream.selected():
            if self._has_run:
                self._graph = self._graph or self._stream.capture(self._work)
                self._graph()
            else:
                self._work()
                self._has_run = True

    def _work(self) -> None:
        for part in self._parts:
            part()
