"""Lloyd's steps in one pass over the chunks: each is labelled and summed while it is on the device."""

from typing import TYPE_CHECKING

import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.steps import BaseSteps, farthest_rows

if TYPE_CHECKING:
    from kernelproof.kmeans.chunked.dataset import Share


class ChunkedSteps(BaseSteps):
    """No label is kept between passes. Every rank takes the first's centres and report, so none can drift away."""

    def __init__(self, share: "Share", start: torch.Tensor, exact: bool) -> None:
        super().__init__(start, exact)
        self._share = share
        share.ranks.broadcast(self.centroids)
        self._moves: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by problem: row numbers, and their new labels

    def assign(self) -> None:
        self._moves = {}

    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        _, k, d = self.centroids.shape
        sums = self._share.add_up(lambda span, points: dispatch.sums(points, self._labels(span, points), k), k, d + 1)
        means, totals = dispatch.update_from_sums(sums, self.previous, self._share.cosine)
        return self._share.ranks.broadcast(means), totals

    def report(self) -> list[list[float]]:
        return self._share.ranks.gather_objects(super().report())[0]

    def fill_empty_clusters(self, problems: list[int]) -> None:
        share = self._share
        empties = {problem: self._empty_clusters(problem) for problem in problems}
        # Rows of (squared distance, row number, label). The places not yet taken are nearer than any point.
        farthest = {problem: self.totals.new_full((len(empty), 3), -1) for problem, empty in empties.items()}

        def search(span: slice, points: Points) -> None:
            labels = self._labels(span, points)
            squares = points.without_weightless(dispatch.squared_distances(points, labels, self.centroids))
            for problem, known in farthest.items():
                rows = farthest_rows(squares[problem], len(known))
                columns = squares[problem, rows], rows + (share.first_row + span.start), labels[problem, rows]
                found = torch.stack([column.double() for column in columns], 1)
                farthest[problem] = _leading(torch.cat([known, found]), len(known))

        share.each_chunk(search)
        for problem, empty in empties.items():
            squares, rows, labels = _leading(share.ranks.gather(farthest[problem]).flatten(0, 1), len(empty)).T
            rows = rows[self._off_centre(problem, squares, labels.long(), share.shape[1])].long()
            self._moves[problem] = rows, empty[: len(rows)].int()

    def outcome(self) -> tuple[torch.Tensor, torch.Tensor]:
        inertia = self.totals.new_zeros(len(self.totals))

        def label(points: Points) -> tuple[torch.Tensor]:
            labels = dispatch.assign(points, self.centroids, self.exact)
            inertia.add_(points.weighted_sum(dispatch.squared_distances(points, labels, self.centroids)))
            return (labels,)

        (labels,) = self._share.per_row(label, torch.int32)
        return labels, self._share.ranks.sum(inertia)

    def _labels(self, span: slice, points: Points) -> torch.Tensor:
        labels = dispatch.assign(points, self.centroids, self.exact)
        for problem, (rows, clusters) in self._moves.items():
            places = rows - (self._share.first_row + span.start)
            here = (places >= 0) & (places < labels.shape[1])
            labels[problem, places[here]] = clusters[here]
        return labels


def _leading(candidates: torch.Tensor, count: int) -> torch.Tensor:
    return candidates[candidates[:, 0].argsort(descending=True, stable=True)[:count]]
