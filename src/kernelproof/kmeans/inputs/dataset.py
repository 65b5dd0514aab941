"""What seeding, fitting and predicting ask of the rows, and the answers for rows in one piece on one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeAlias

import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.steps import BaseSteps, Steps

RowWork: TypeAlias = Callable[[Points], tuple[torch.Tensor, ...]]


class Data(ABC):
    """B problems of N rows, of which this rank holds `own_rows`. Row numbers count through all the ranks in order.

    A `per_row` tensor is [B, own_rows], at `home`.
    """

    shape: tuple[int, int, int]  # B, N, d
    own_rows: int
    ranks: Ranks
    device: torch.device  # does the work
    home: torch.device
    weights: torch.Tensor | None  # per row
    cosine: bool
    centre_dtype: torch.dtype

    def outline(self) -> torch.Tensor:
        """[B, 0, d] on the device, for checking centres against."""
        return torch.empty((self.shape[0], 0, self.shape[2]), device=self.device)

    def ready_for_many_passes(self) -> AbstractContextManager[None]:
        return nullcontext()

    def normalise_weights(self) -> torch.Tensor | float:
        """Returns the factor [B] that it takes out of each problem's weights, by which an inertia must be multiplied.

        Equal weights are dropped, so that they draw the starts and give the bits of a fit without weights. Extreme
        ones are scaled, since their sums could overflow or their products underflow.
        """
        if self.weights is None:
            return 1.0
        largest = self.largest(self.weights)
        if not self.largest((self.weights != largest).view(torch.uint8)).any():
            self.set_weights(None)
        elif largest.log2().abs().max() > 100:
            self.set_weights(self.weights / largest)
        else:
            return 1.0
        return largest[:, 0].to(self.device)

    def set_weights(self, weights: torch.Tensor | None) -> None:
        self.weights = weights

    @abstractmethod
    def problems(self, span: slice) -> "Data": ...

    @abstractmethod
    def per_row(self, work: RowWork, *dtypes: torch.dtype, tail: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        """What `work` finds for each of this rank's rows: a tensor [B, own_rows, *tail] of each dtype."""

    @abstractmethod
    def total(self, work: Callable[[Points], torch.Tensor]) -> torch.Tensor:
        """A float64 [B] that `work` adds up over rows, for all the rows."""

    @abstractmethod
    def values_at(self, rows: torch.Tensor) -> torch.Tensor:
        """Contiguous [B, M, d] on the device, for row numbers [B, M]."""

    @abstractmethod
    def compared_at(self, rows: torch.Tensor) -> torch.Tensor:
        """The same in float64, as the metric compares them."""

    @abstractmethod
    def at(self, per_row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def joined(self, per_row: torch.Tensor) -> torch.Tensor:
        """[B, N]."""

    @abstractmethod
    def largest(self, per_row: torch.Tensor) -> torch.Tensor:
        """[B, 1], of numbers that are not negative."""

    @abstractmethod
    def rows_at_quantiles(self, tickets: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        """Each row holds a whole number of `tickets`, which are overwritten. Any row if a problem has none."""

    @abstractmethod
    def mean_variance(self) -> torch.Tensor:
        """As `stats.mean_variance`."""

    @abstractmethod
    def steps(self, start: torch.Tensor, exact: bool) -> BaseSteps: ...


class InMemory(Data):
    def __init__(self, points: Points) -> None:
        self._points = points
        batch, self.own_rows, d = points.values.shape
        self.shape, self.ranks = (batch, self.own_rows, d), Ranks()
        self.device = self.home = points.values.device
        self.weights, self.cosine, self.centre_dtype = points.weights, points.cosine, points.centre_dtype

    def set_weights(self, weights: torch.Tensor | None) -> None:
        self.weights, self._points = weights, replace(self._points, weights=weights)

    def problems(self, span: slice) -> Data:
        per_row = (None if part is None else part[span] for part in (self.weights, self._points.inverse_norms))
        return InMemory(Points(self._points.values[span], *per_row))

    def per_row(self, work: RowWork, *dtypes: torch.dtype, tail: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        return work(self._points)

    def total(self, work: Callable[[Points], torch.Tensor]) -> torch.Tensor:
        return work(self._points)

    def values_at(self, rows: torch.Tensor) -> torch.Tensor:
        return self._points.values[torch.arange(self.shape[0], device=self.device)[:, None], rows].contiguous()

    def compared_at(self, rows: torch.Tensor) -> torch.Tensor:
        values = self.values_at(rows).double()
        if self._points.inverse_norms is not None:
            values *= self.at(self._points.inverse_norms, rows)[..., None]
        return values

    def at(self, per_row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return per_row.gather(1, rows)

    def joined(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row

    def largest(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row.amax(1, keepdim=True)

    def rows_at_quantiles(self, tickets: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        n = self.own_rows
        # One flat scan is far quicker on a GPU than one for each of a few long problems.
        tickets = tickets.view(-1).cumsum_(0)
        ends = tickets[n - 1 :: n, None]
        starts = torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])
        drawn = starts + (quantiles * (ends - starts)).floor_()
        return torch.searchsorted(tickets, drawn.minimum(ends - 1), right=True) % n

    def mean_variance(self) -> torch.Tensor:
        return stats.mean_variance(self._points)

    def steps(self, start: torch.Tensor, exact: bool) -> BaseSteps:
        if self.device.type != "cuda" or self.cosine:
            return Steps(self._points, start, exact)
        from kernelproof.kmeans.cuda.graphs import GraphedSteps

        return GraphedSteps(self._points, start, exact)
