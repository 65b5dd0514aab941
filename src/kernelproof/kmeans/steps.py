"""The state of one run of Lloyd's algorithm, and the steps that change it."""

import torch

from kernelproof.kmeans import operations
from kernelproof.kmeans.points import Points


class Steps:
    """Runs on any device and for any metric. `GraphedSteps` does the same with less work on the host."""

    labels: torch.Tensor

    def __init__(self, points: Points, start: torch.Tensor, exact: bool) -> None:
        self.points = points
        self.centroids = start.clone(memory_format=torch.contiguous_format)
        self.previous = self.centroids.clone()  # the centres before the last update
        self.totals = start.new_empty(start.shape[:2], dtype=torch.float64)  # each cluster's weight
        self.frozen = start.new_zeros(len(start), dtype=torch.bool)  # problems that `update` leaves alone
        self.exact = exact

    def assign(self) -> None:
        self.labels = operations.assign(self.points, self.centroids, self.exact)

    def update(self) -> None:
        self.previous.copy_(self.centroids)
        means, self.totals = operations.update_with_totals(self.points, self.labels, self.previous)
        torch.where(self.frozen[:, None, None], self.previous, means, out=self.centroids)

    def report(self) -> list[list[float]]:
        """For each problem, the last update's summed squared shift and its number of empty clusters.

        A shift is zero only if nothing moved, even where its square would underflow.
        """
        moves = self.centroids.double() - self.previous.double()
        shifts = moves.square().sum((1, 2)).clamp_(min=torch.finfo(torch.float64).tiny) * moves.any(dim=(1, 2))
        return torch.stack([shifts, (self.totals == 0).sum(1)], 1).tolist()

    def squared_distances(self) -> torch.Tensor:
        """The caller may overwrite the result, which lasts until the next step."""
        return operations.squared_distances(self.points, self.labels, self.centroids)
