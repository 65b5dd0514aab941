"""The distance from every row to every centre."""

import torch

from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS, blocks, norms_in_two_factors
from kernelproof.kmeans.reference import unit_rows


def distances(points: Points, centroids: torch.Tensor) -> torch.Tensor:
    """[B, N, K]."""
    batch, n, d = points.values.shape
    k = centroids.shape[1]
    dtype = points.centre_dtype
    result = points.values.new_empty((batch, n, k), dtype=dtype)
    centres = unit_rows(centroids) if points.cosine else centroids.double()
    origin = centres.div(k).sum(1, keepdim=True)
    c = centres - origin
    c_squared = c.square().sum(2)
    # A matrix product errs in proportion to |x|² + |c|². Below this fraction of that, too few digits are left.
    trusted_fraction = 2.0**-8 if dtype == torch.float64 else 2.0**-20
    for problems, span in blocks(batch, n, max(k, d)):
        rows = points.values[problems, span].double()
        if points.inverse_norms is not None:
            rows = rows * points.inverse_norms[problems, span, None]
        x = rows - origin[problems]
        magnitudes = x.square().sum(2)[:, :, None] + c_squared[problems, None, :]
        squares = torch.baddbmm(magnitudes, x, c[problems].mT, alpha=-2)
        # The constant catches underflow. An overflow gives infinity or NaN.
        trusted = (squares > magnitudes.mul_(trusted_fraction).add_(2.0**-900)) & (squares < torch.inf)
        result[problems, span] = _recomputed(squares.sqrt_(), ~trusted, rows, centres[problems])
    return result


def _recomputed(found: torch.Tensor, unsure: torch.Tensor, rows: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Replaces the unsure distances, in place, with those of direct differences."""
    for pairs in unsure.nonzero().split(max(1, BLOCK_ELEMENTS // rows.shape[2])):
        problem, row, centre = pairs.T
        peaks, lengths = norms_in_two_factors(rows[problem, row] - centres[problem, centre])
        found[problem, row, centre] = peaks * lengths
    return found
