"""The data as every back end sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

MAX_DIMENSIONS = 4096
MAX_ROWS = 2**31 - 2**16  # of one problem, so that a row's number fits 32 bits even when a tile overhangs
MAX_CLUSTERS = 2**24
MAX_SUBSAMPLE, MAX_TRIALS = 2048, 16  # of k-means++: the rows that it picks among, and its local trials
SUBSAMPLE_COST = 2**30  # of a whole subsample as a round begins, so that any sum fits int32


def centre_dtype_of(dtype: torch.dtype) -> torch.dtype:
    """Never half precision, which would round a centre's small moves away and end the fit early."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64


class ValueRange(NamedTuple):
    peak: float  # no magnitude is larger. NaN or infinite if any value is
    unit: float  # a power of two, of which every value is a multiple


@dataclass(frozen=True)
class Points:
    """B separate problems of N points each, all on one device."""

    values: torch.Tensor  # [B, N, d], floating or integer; the last stride is 1, the others are free
    weights: torch.Tensor | None = None  # [B, N] float64, contiguous
    # [B, N] float64, contiguous. The cosine metric works on values * inverse_norms, which is never stored.
    inverse_norms: torch.Tensor | None = None
    value_range: ValueRange | None = None  # if a pass over the values has found it

    @property
    def cosine(self) -> bool:
        return self.inverse_norms is not None

    @property
    def centre_dtype(self) -> torch.dtype:
        return centre_dtype_of(self.values.dtype)

    def weighted_sum(self, per_row: torch.Tensor) -> torch.Tensor:
        """[B], from [B, N], which is overwritten."""
        return (per_row if self.weights is None else per_row.mul_(self.weights)).sum(1)

    def mask_zero_weights(self, per_row: torch.Tensor) -> torch.Tensor:
        """In place: zero for the rows that have no weight."""
        return per_row if self.weights is None else per_row.masked_fill_(self.weights == 0, 0)
