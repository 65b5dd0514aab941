"""Lloyd's steps in one pass over the chunks: each is labelled and summed while it is on the device."""

import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.steps import BaseSteps, farthest_rows


class ChunkedSteps(BaseSteps):
    """No label is kept between passes. Every rank takes rank 0's centres and report, so none can diverge."""

    def __init__(self, data: ChunkedDataset, initial: torch.Tensor, exact: bool) -> None:
        super().__init__(initial, exact)
        self._data = data
        data.ranks.broadcast(self.centroids)
        self._moves: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by problem: row numbers, and their new labels

    def assign(self) -> None:
        self._moves = {}

    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        _, k, d = self.centroids.shape
        sums = self._data.sum_chunks(
            lambda span, points: dispatch.sums(points, self._labels(span, points), k), k, d + 1
        )
        means, totals = dispatch.update_from_sums(sums, self.previous, self._data.cosine)
        return self._data.ranks.broadcast(means), totals

    def report(self) -> list[list[float]]:
        return self._data.ranks.gather_objects(super().report())[0]

    def relocate_empty_clusters(self, problems: list[int]) -> None:
        data = self._data
        empties = {problem: self._empty_clusters(problem) for problem in problems}
        # Rows of (squared distance, row number, label). The places not yet taken are nearer than any point.
        farthest = {problem: self.totals.new_full((len(empty), 3), -1) for problem, empty in empties.items()}

        def search(span: slice, points: Points) -> None:
            labels = self._labels(span, points)
            squares = points.mask_zero_weights(dispatch.squared_distances(points, labels, self.centroids))
            for problem, known in farthest.items():
                rows = farthest_rows(squares[problem], len(known))
                columns = squares[problem, rows], rows + (data.first_row + span.start), labels[problem, rows]
                found = torch.stack([column.double() for column in columns], 1)
                farthest[problem] = _leading(torch.cat([known, found]), len(known))

        data.for_each_chunk(search)
        for problem, empty in empties.items():
            squares, rows, labels = _leading(data.ranks.gather(farthest[problem]).flatten(0, 1), len(empty)).T
            rows = rows[self._off_centre(problem, squares, labels.long(), data.shape[1])].long()
            self._moves[problem] = rows, empty[: len(rows)].int()

    def labels_and_inertia(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._data.labels_and_inertia(self.centroids, self.exact)

    def _labels(self, span: slice, points: Points) -> torch.Tensor:
        labels = dispatch.assign(points, self.centroids, self.exact)
        for problem, (rows, clusters) in self._moves.items():
            places = rows - (self._data.first_row + span.start)
            here = (places >= 0) & (places < labels.shape[1])
            labels[problem, places[here]] = clusters[here]
        return labels


def _leading(candidates: torch.Tensor, count: int) -> torch.Tensor:
    return candidates[candidates[:, 0].argsort(descending=True, stable=True)[:count]]
