"""What each row costs in k-means++, weight × D², for all the rows or for a coreset that stands for them.

Costs are rounded to whole numbers, so that no scan or atomic sum depends on the order of addition. That is also why
chunks and ranks draw the same rows as data held whole.
"""

import numpy as np
import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, Points

EXACT_SUM = 2**52  # float64 adds whole numbers exactly up to twice this
CORESET_SHRINK = 2  # a coreset is spent when its cost has fallen by this factor


class Costs:
    """`nearest` is D², the squared distance from each of this rank's rows to its nearest centre so far."""

    def __init__(self, data: Dataset, nearest: torch.Tensor) -> None:
        self.data, self.nearest = data, nearest

    @staticmethod
    def from_first_centres(data: Dataset, rows: torch.Tensor) -> "Costs":
        return Costs(data, _measure(data, data.values_at(rows))[1].clamp_(max=torch.finfo(torch.float64).max))

    def add_centres(self, centres: torch.Tensor) -> None:
        torch.fmin(self.nearest, _measure(self.data, centres)[1], out=self.nearest)

    def relative(self, squares: torch.Tensor) -> torch.Tensor:
        """In place: what these squared distances cost, scaled so that a sum cannot overflow."""
        squares.div_(self.data.global_max(squares)).nan_to_num_(nan=0)
        return squares if self.data.weights is None else squares.mul_(self.data.weights)

    def masses(self, squares: torch.Tensor) -> torch.Tensor:
        """In place: the same as whole numbers, whose sum over all the problems is exact."""
        return quantize(self.relative(squares), EXACT_SUM // len(squares), self.data.ranks)

    def draw(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        """Row numbers [B, count], each from its own equal share of the cost. Any row if a problem has no cost."""
        offsets = _beside(self.data, rng.random((len(self.nearest), min(count, MAX_SUBSAMPLE))))
        strata = torch.arange(count, device=offsets.device)
        if count > MAX_SUBSAMPLE:  # the host would take longer over a number for each than the GPU over a pass
            offsets = offsets[:, strata % MAX_SUBSAMPLE]
        return self.data.rows_at_quantiles(self.masses(self.nearest.clone()), offsets.add_(strata).div_(count))

    def has_cost(self, rows: torch.Tensor) -> torch.Tensor:
        """For drawn rows, false only in a problem that has no cost left."""
        data, apart = self.data, self.data.gather(self.nearest, rows) > 0
        return apart if data.weights is None else apart & (data.gather(data.weights, rows) > 0)

    def savings(self, rows: torch.Tensor) -> torch.Tensor:
        """In proportion to what each of `rows` would save the points that are nearer to it than to the others."""
        labels, squares = _measure(self.data, self.data.values_at(rows))
        saved = self.masses(torch.sub(self.nearest, squares, out=squares).clamp_(min=0))
        savings = saved.new_zeros(rows.shape)
        for problem, amounts in enumerate(saved):
            savings[problem].index_add_(0, labels[problem], amounts)
        return self.data.ranks.sum(savings)


class Coreset(Costs):
    """A copy of `rows`, which were drawn by cost. So each stands for the same cost to begin with."""

    def __init__(self, whole: Costs, rows: torch.Tensor) -> None:
        data = whole.data.subset(rows)
        super().__init__(data, whole.data.gather(whole.nearest, rows).to(data.row_device))
        has_cost = whole.has_cost(rows).to(data.row_device)
        self._initial = self.nearest.where(has_cost, torch.inf)
        self._least_cost = has_cost.sum(1) / CORESET_SHRINK

    def relative(self, squares: torch.Tensor) -> torch.Tensor:
        return squares.div_(self._initial)

    def masses(self, squares: torch.Tensor) -> torch.Tensor:
        return self.relative(squares).mul_(EXACT_SUM // squares.numel()).floor_()

    def savings(self, rows: torch.Tensor) -> torch.Tensor:
        """Squared, which favours the best rows more. That makes up for judging them by fewer points."""
        return super().savings(rows).square_()

    def is_spent(self) -> torch.Tensor:
        """Whether so much of some problem's cost is gone that too few rows carry the rest."""
        return ((self.nearest / self._initial).sum(1) < self._least_cost).any()


def draw_by_weight(data: Dataset, weights: torch.Tensor, quantiles: np.ndarray) -> torch.Tensor:
    masses = quantize(weights.clone(), EXACT_SUM // len(weights), data.ranks)
    return data.rows_at_quantiles(masses, _beside(data, quantiles))


def quantize(masses: torch.Tensor, total: int, ranks: Ranks) -> torch.Tensor:
    """In place: whole numbers in proportion to each problem's `masses`, which add up to `total` less the fractions."""
    return masses.div_(ranks.sum(masses.sum(1, keepdim=True))).nan_to_num_(nan=0).mul_(total).floor_()


def _beside(data: Dataset, array: np.ndarray) -> torch.Tensor:
    """Without waiting for the work that is queued."""
    return torch.from_numpy(array).to(data.row_device, non_blocking=True)


def _measure(data: Dataset, centres: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Which of `centres` is nearest to each point, and its squared distance."""
    centres = centres.to(data.centre_dtype)

    def measure(points: Points) -> tuple[torch.Tensor, torch.Tensor]:
        labels = stats.one_cluster(points.values) if centres.shape[1] == 1 else dispatch.assign(points, centres)
        squares = dispatch.squared_distances(points, labels, centres)
        if points.cosine:  # rounding leaves a row just short of its own direction
            squares.masked_fill_(squares < 2.0**-90, 0)
        return labels, squares

    return data.map_rows(measure, torch.int32, torch.float64)
