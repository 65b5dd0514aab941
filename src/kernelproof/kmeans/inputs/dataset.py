"""What initialization, fitting and prediction ask of the rows, and the answers for rows held whole on one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeAlias

import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.reference import unit_rows

RowWork: TypeAlias = Callable[[Points], tuple[torch.Tensor, ...]]


class Dataset(ABC):
    """B problems of N rows, of which this rank holds `local_rows`. Row numbers count through all the ranks in order.

    A `per_row` tensor is [B, local_rows], on `row_device`.
    """

    shape: tuple[int, int, int]  # B, N, d
    local_rows: int
    ranks: Ranks
    device: torch.device  # does the work
    row_device: torch.device  # holds the rows
    weights: torch.Tensor | None  # per row
    cosine: bool
    centre_dtype: torch.dtype

    def placeholder(self) -> torch.Tensor:
        """[B, 0, d] on the device, for checking centres against."""
        return torch.empty((self.shape[0], 0, self.shape[2]), device=self.device)

    def host_registered(self) -> AbstractContextManager[None]:
        return nullcontext()

    def normalise_weights(self) -> torch.Tensor | float:
        """Returns the factor [B] that it takes out of each problem's weights, by which an inertia must be multiplied.

        Equal weights are dropped, so that they give the initialization and the bits of a fit without weights.
        Extreme ones are scaled, since their sums could overflow or their products underflow.
        """
        if self.weights is None:
            return 1.0
        largest = self.global_max(self.weights)
        if not self.global_max((self.weights != largest).view(torch.uint8)).any():
            self.set_weights(None)
        elif largest.log2().abs().max() > 100:
            self.set_weights(self.weights / largest)
        else:
            return 1.0
        return largest[:, 0].to(self.device)

    def set_weights(self, weights: torch.Tensor | None) -> None:
        self.weights = weights

    def centres_at(self, rows: torch.Tensor) -> torch.Tensor:
        """Centres [B, K, d] at the rows with these numbers [B, K]."""
        centres = self.values_at(rows)
        return (unit_rows(centres) if self.cosine else centres).to(self.centre_dtype)

    def inertia(self, centres: torch.Tensor, exact: bool) -> torch.Tensor:
        """float64 [B]."""
        return self.sum_rows(lambda points: _labels_and_inertia(points, centres, exact)[1])

    def labels_and_inertia(self, centres: torch.Tensor, exact: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """In one pass."""
        total = centres.new_zeros(len(centres), dtype=torch.float64)

        def label(points: Points) -> tuple[torch.Tensor]:
            labels, inertia = _labels_and_inertia(points, centres, exact)
            total.add_(inertia)
            return (labels,)

        (labels,) = self.map_rows(label, torch.int32)
        return labels, self.ranks.sum(total)

    @abstractmethod
    def problems(self, span: slice) -> "Dataset": ...

    @abstractmethod
    def subset(self, rows: torch.Tensor) -> "Dataset":
        """A copy of the rows with these numbers [B, M], without weights. Each rank gets all of it, to work on alone."""

    @abstractmethod
    def map_rows(self, work: RowWork, *dtypes: torch.dtype, tail: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        """What `work` finds for each of this rank's rows: a tensor [B, local_rows, *tail] of each dtype."""

    @abstractmethod
    def sum_rows(self, work: Callable[[Points], torch.Tensor], *tail: int) -> torch.Tensor:
        """A float64 [B, *tail] that `work` adds up over rows, for all the rows."""

    @abstractmethod
    def values_at(self, rows: torch.Tensor) -> torch.Tensor:
        """Contiguous [B, M, d] on the device, for row numbers [B, M]."""

    @abstractmethod
    def gather(self, per_row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def all_gather(self, per_row: torch.Tensor) -> torch.Tensor:
        """[B, N]."""

    @abstractmethod
    def global_max(self, per_row: torch.Tensor) -> torch.Tensor:
        """[B, 1], of numbers that are not negative."""

    @abstractmethod
    def rows_at_quantiles(self, masses: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        """Inverse-CDF sampling by whole-number `masses`, which are overwritten. Any row if a problem has no mass."""

    @abstractmethod
    def mean_variance(self) -> torch.Tensor:
        """As `stats.mean_variance`."""


class InMemoryDataset(Dataset):
    def __init__(self, points: Points) -> None:
        self.points = points
        batch, self.local_rows, d = points.values.shape
        self.shape, self.ranks = (batch, self.local_rows, d), Ranks()
        self.device = self.row_device = points.values.device
        self.weights, self.cosine, self.centre_dtype = points.weights, points.cosine, points.centre_dtype

    def set_weights(self, weights: torch.Tensor | None) -> None:
        self.weights, self.points = weights, replace(self.points, weights=weights)

    def problems(self, span: slice) -> Dataset:
        weights, norms = (None if part is None else part[span] for part in (self.weights, self.points.inverse_norms))
        return InMemoryDataset(Points(self.points.values[span], weights, norms))

    def subset(self, rows: torch.Tensor) -> Dataset:
        inverse_norms = None if self.points.inverse_norms is None else self.gather(self.points.inverse_norms, rows)
        return InMemoryDataset(Points(self.values_at(rows), None, inverse_norms))

    def map_rows(self, work: RowWork, *dtypes: torch.dtype, tail: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        return work(self.points)

    def sum_rows(self, work: Callable[[Points], torch.Tensor], *tail: int) -> torch.Tensor:
        return work(self.points)

    def values_at(self, rows: torch.Tensor) -> torch.Tensor:
        return self.points.values.gather(1, rows[..., None].expand(-1, -1, self.shape[2]))

    def gather(self, per_row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return per_row.gather(1, rows)

    def all_gather(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row

    def global_max(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row.amax(1, keepdim=True)

    def rows_at_quantiles(self, masses: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        n = self.local_rows
        # One flat scan is far quicker on a GPU than one for each of a few long problems.
        masses = masses.view(-1).cumsum_(0)
        ends = masses[n - 1 :: n, None]
        begins = torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])
        drawn = begins + (quantiles * (ends - begins)).floor_()
        return torch.searchsorted(masses, drawn.minimum(ends - 1), right=True) % n

    def mean_variance(self) -> torch.Tensor:
        return stats.mean_variance(self.points)


def _labels_and_inertia(points: Points, centres: torch.Tensor, exact: bool) -> tuple[torch.Tensor, torch.Tensor]:
    labels = dispatch.assign(points, centres, exact)
    return labels, points.weighted_sum(dispatch.squared_distances(points, labels, centres))
