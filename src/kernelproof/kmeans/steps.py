"""The state of one run of Lloyd's algorithm, and the steps that change it."""

from abc import ABC, abstractmethod

import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.points import Points


class BaseSteps(ABC):
    """`LloydSteps` in plain torch, for points in memory or in chunks."""

    def __init__(self, initial: torch.Tensor, exact: bool) -> None:
        self.centroids = initial.clone(memory_format=torch.contiguous_format)
        self.previous = self.centroids.clone()  # the centres before the last update
        self.totals = initial.new_empty(initial.shape[:2], dtype=torch.float64)  # each cluster's weight
        self.frozen = initial.new_zeros(len(initial), dtype=torch.bool)  # problems that `update` leaves alone
        self.exact = exact

    @abstractmethod
    def assign(self) -> None: ...

    @abstractmethod
    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The centres that follow from the labels, and each cluster's weight."""

    @abstractmethod
    def relocate_empty_clusters(self, problems: list[int]) -> None:
        """Hands each empty cluster one of the points that lie farthest from their centres, as scikit-learn does."""

    @abstractmethod
    def labels_and_inertia(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The labels and the inertia, after `assign`."""

    def iterate(self, running: list[int]) -> list[float]:
        self.update()
        report = self.report()
        if with_empties := [problem for problem in running if report[problem][1]]:
            self.centroids.copy_(self.previous)
            self.relocate_empty_clusters(with_empties)
            self.update()
            report = self.report()
        self.assign()
        return [report[problem][0] for problem in running]

    def update(self) -> None:
        self.previous.copy_(self.centroids)
        means, self.totals = self.means()
        torch.where(self.frozen[:, None, None], self.previous, means, out=self.centroids)

    def report(self) -> list[list[float]]:
        """For each problem, the last update's summed squared shift and its number of empty clusters."""
        moves = self.centroids.double() - self.previous.double()
        shifts = moves.square().sum((1, 2)).clamp_(min=torch.finfo(torch.float64).tiny) * moves.any(dim=(1, 2))
        return torch.stack([shifts, (self.totals == 0).sum(1)], 1).tolist()

    def _empty_clusters(self, problem: int) -> torch.Tensor:
        return (self.totals[problem] == 0).nonzero()[:, 0]

    def _off_centre(self, problem: int, squares: torch.Tensor, labels: torch.Tensor, n: int) -> torch.Tensor:
        return off_centre(squares, self.centroids[problem, labels].abs().amax(1), n, self.centroids.shape[2])


class Steps(BaseSteps):
    """For points in memory. On a GPU, `GraphedSteps` does the same in place."""

    labels: torch.Tensor

    def __init__(self, points: Points, initial: torch.Tensor, exact: bool) -> None:
        super().__init__(initial, exact)
        self.points = points

    def assign(self) -> None:
        self.labels = dispatch.assign(self.points, self.centroids, self.exact)

    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        return dispatch.update_with_totals(self.points, self.labels, self.previous)

    def relocate_empty_clusters(self, problems: list[int]) -> None:
        distances = self.points.mask_zero_weights(self.squared_distances())
        n = distances.shape[1]
        for problem in problems:
            empty = self._empty_clusters(problem)
            rows = farthest_rows(distances[problem], len(empty))
            rows = rows[self._off_centre(problem, distances[problem, rows], self.labels[problem, rows], n)]
            self.labels[problem, rows] = empty[: len(rows)].int()

    def labels_and_inertia(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.labels, self.points.weighted_sum(self.squared_distances())

    def squared_distances(self) -> torch.Tensor:
        return dispatch.squared_distances(self.points, self.labels, self.centroids)


def off_centre(squares: torch.Tensor, peaks: torch.Tensor, n: int, d: int) -> torch.Tensor:
    """Which rows gain from a cluster of their own, given their squared distances and their centres' largest values.

    A point on its centre does not. A float64 mean of n equal rows misses them by its rounding.
    """
    return squares.sqrt() > peaks.double() * (n * 2.0**-53 * d**0.5)


def farthest_rows(squares: torch.Tensor, count: int) -> torch.Tensor:
    """The places of the `count` largest, in falling order. Of equals the earlier leads, which `topk` leaves open."""
    least = squares.topk(min(count, len(squares))).values[-1]
    rows = torch.cat([(squares > least).nonzero()[:, 0], (squares == least).nonzero()[:count, 0]])[:count]
    return rows[squares[rows].argsort(descending=True, stable=True)]
