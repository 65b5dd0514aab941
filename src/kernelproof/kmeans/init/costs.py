"""What each row costs in k-means++: weight × D², where D is the distance to its nearest centre so far.

Costs are rounded to whole numbers, their masses, so that no scan or atomic sum depends on the order of addition. That
is also why chunks and ranks draw the same rows as data held whole.
"""

from typing import NamedTuple

import numpy as np
import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset, InMemoryDataset
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, Points

EXACT_SUM = 2**52  # float64 adds whole numbers exactly up to twice this


class Drawn(NamedTuple):
    """Each is [B, count], beside the rows."""

    rows: torch.Tensor
    nearest: torch.Tensor
    has_cost: torch.Tensor  # float64: 1, but 0 in a problem that has no cost left, whose rows mean nothing


class Costs:
    """`nearest` is D² for each of this rank's rows. It is measured in `units`, or else against the largest.

    This is the CPU path, and defines what the kernels do.
    """

    totals: torch.Tensor  # [B, 1]: each problem's cost at the last draw

    def __init__(self, data: Dataset, nearest: torch.Tensor, units: torch.Tensor | None = None) -> None:
        self.data, self.nearest, self.units = data, nearest, units
        self.full_mass = EXACT_SUM // len(nearest)

    def add_centres(self, centres: torch.Tensor) -> None:
        torch.fmin(self.nearest, _measure(self.data, centres)[1], out=self.nearest)

    def of_each_row(self) -> torch.Tensor:
        """Scaled so that a sum cannot overflow."""
        self._divisors = self.data.global_max(self.nearest) if self.units is None else self.units
        return self._cost_of(self.nearest.clone())

    def draw(self, count: int, rng: np.random.Generator) -> Drawn:
        """A row from each of `count` equal strata of the cost."""
        # A long draw repeats its offsets, as the host would take longer over them than the GPU over a pass.
        return self._draw(count, _beside(self.data, rng.random((len(self.nearest), min(count, MAX_SUBSAMPLE)))))

    def savings(self, drawn: torch.Tensor) -> torch.Tensor:
        """For the values [B, count, d] of the last draw: the mass that each would save the rows it is nearest to."""
        savings = self.nearest.new_zeros(drawn.shape[:2])
        labels, squares = _measure(self.data, drawn)
        self._add_savings(labels, squares, savings)
        return self.data.ranks.sum(savings)

    def _draw(self, count: int, offsets: torch.Tensor) -> Drawn:
        data, costs, strata = self.data, self.of_each_row(), torch.arange(count, device=offsets.device)
        self.totals = data.ranks.sum(costs.sum(1, keepdim=True))
        quantiles = offsets[:, strata % offsets.shape[1]].add_(strata).div_(count)
        rows = data.rows_at_quantiles(_masses(costs, self.totals, self.full_mass), quantiles)
        return Drawn(rows, data.gather(self.nearest, rows), (self.totals > 0).double().repeat(1, count))

    def _add_savings(self, labels: torch.Tensor, squares: torch.Tensor, savings: torch.Tensor) -> None:
        saved = self._cost_of(torch.sub(self.nearest, squares, out=squares).clamp_(min=0))
        for problem, masses in enumerate(_masses(saved, self.totals, self.full_mass)):
            savings[problem].index_add_(0, labels[problem], masses)

    def _cost_of(self, squares: torch.Tensor) -> torch.Tensor:
        """In place."""
        squares.div_(self._divisors).nan_to_num_(nan=0)
        return squares if self.data.weights is None else squares.mul_(self.data.weights)


def first_costs(data: Dataset, centres: torch.Tensor) -> Costs:
    return _costs(data, _measure(data, centres)[1].clamp_(max=torch.finfo(torch.float64).max))


def coreset_costs(data: Dataset, drawn: Drawn) -> Costs:
    """Of a copy of the drawn rows. They stand for equal strata, so each costs 1 to begin with."""
    coreset = data.subset(drawn.rows)
    units = drawn.nearest.where(drawn.has_cost > 0, torch.inf)
    return _costs(coreset, drawn.nearest.to(coreset.row_device), units.to(coreset.row_device))


def draw_by_weight(data: Dataset, weights: torch.Tensor, quantiles: np.ndarray) -> torch.Tensor:
    masses = _masses(weights.clone(), data.ranks.sum(weights.sum(1, keepdim=True)), EXACT_SUM // len(weights))
    return data.rows_at_quantiles(masses, _beside(data, quantiles))


def _costs(data: Dataset, nearest: torch.Tensor, units: torch.Tensor | None = None) -> Costs:
    if not (nearest.is_cuda and isinstance(data, InMemoryDataset)):
        return Costs(data, nearest, units)
    from kernelproof.kmeans.cuda.init.costs import FusedCosts

    return FusedCosts(data, nearest, units)


def _masses(costs: torch.Tensor, totals: torch.Tensor, full_mass: int) -> torch.Tensor:
    """In place."""
    return costs.div_(totals).nan_to_num_(nan=0).mul_(full_mass).floor_()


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
