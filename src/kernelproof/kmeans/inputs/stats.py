"""Statistics of the data, each found in a pass or two and without a copy of it."""

import math
from collections.abc import Iterator

import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.validation import ArrayKind, raise_for_rows

BLOCK_ELEMENTS = 2**21  # of any temporary, unless one row needs more
LABELS_AT_ONCE = 2**19


def blocks(batch: int, n: int, width: int, elements: int | None = None) -> Iterator[tuple[slice, slice]]:
    """Covers [B, N] with blocks of problems and rows, for work that needs `width` elements a row."""
    rows = max(1, (elements or BLOCK_ELEMENTS) // width)
    problems = max(1, rows // max(n, 1))
    for problem in range(0, batch, problems):
        for row in range(0, n, rows):
            yield slice(problem, problem + problems), slice(row, row + rows)


def is_cosine(metric: str) -> bool:
    if not isinstance(metric, str) or metric not in ("euclidean", "cosine"):
        raise ValueError(f'metric must be "euclidean" or "cosine", not {metric!r}')
    return metric == "cosine"


def checked_points(values: torch.Tensor, kind: ArrayKind, cosine: bool, weights: torch.Tensor | None = None) -> Points:
    """Refuses any row that would get no label."""
    found = None
    if values.is_cuda and values.is_floating_point() and values.numel():
        from kernelproof.kmeans.cuda.update.value_range import value_range

        found = value_range(values)
    if found is None or not math.isfinite(found.peak):
        check_finite(values, kind, "x")
    if not cosine:
        return Points(values, weights, value_range=found)
    inverse = inverse_norms(values)
    raise_for_rows(inverse.isinf(), kind, "the cosine metric needs a length above 1e-308, but x is zero")
    return Points(values, weights, inverse)


def check_finite(values: torch.Tensor, kind: ArrayKind, name: str) -> None:
    if values.is_floating_point() and values.numel() and not math.isfinite(_peak(values, (0, 1, 2))):
        raise_for_rows(~_peak(values, (2,)).isfinite(), kind, f"{name} has NaN or infinity")


def inverse_norms(values: torch.Tensor) -> torch.Tensor:
    """float64 [B, N]: infinite for a zero row. Does not synchronise."""
    batch, n, d = values.shape
    if values.dtype != torch.float64 and values.numel():
        points = Points(values)
        origin = values.new_zeros((batch, 1, d), dtype=points.centre_dtype)
        return dispatch.squared_distances(points, one_cluster(values), origin).sqrt_().reciprocal_()
    inverse = values.new_empty((batch, n), dtype=torch.float64)
    for block in blocks(batch, n, d):
        peaks, lengths = norms_in_two_factors(values[block].double())
        inverse[block] = lengths.reciprocal_().div_(peaks)
    return inverse


def norms_in_two_factors(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each float64 row's norm as peak × length, since its square may overflow or underflow."""
    peaks = _peak(rows, (-1,)).clamp_(min=torch.finfo(torch.float64).tiny)
    return peaks, torch.linalg.vector_norm(rows / peaks[..., None], dim=-1)


def mean_variance(points: Points) -> torch.Tensor:
    """float64 [B]: the unweighted variance of a feature, averaged over the features.

    This is a k-means step with one cluster, so it runs on kernels that the fit needs anyway. The mean is rounded to
    the centres' dtype, which matters only if the data spans a few units in the last place.
    """
    unweighted = Points(points.values, None, points.inverse_norms)
    labels = one_cluster(points.values)
    mean = dispatch.update(unweighted, labels, points.values[:, :1].to(points.centre_dtype).contiguous())
    spread = dispatch.squared_distances(unweighted, labels, mean).mean(1)
    return variance_of(spread, points.values.shape[2], points.cosine)


def variance_of(spread: torch.Tensor, d: int, cosine: bool) -> torch.Tensor:
    """`spread` is the mean squared distance from the centre of one cluster."""
    if cosine:  # measured from the mean's direction, spread is 2 - 2|mean|; the variance is 1 - |mean|²
        spread = spread * (1 - spread / 4)
    return spread / d


def clusters_used(labels: torch.Tensor, k: int) -> torch.Tensor:
    """bool [B, K]: which clusters have a row."""
    if labels.is_cuda and labels.numel():
        from kernelproof.kmeans.cuda.update import used as on_gpu

        return on_gpu.clusters_used(labels.contiguous(), k)
    used = labels.new_zeros((len(labels), k), dtype=torch.bool)
    for block in labels.split(max(1, LABELS_AT_ONCE // len(labels)), 1):
        if used.scatter_(1, block.long(), True).all():  # as a rule after the first block
            break
    return used


def one_cluster(values: torch.Tensor) -> torch.Tensor:
    """Labels that are all 0."""
    return torch.zeros(values.shape[:2], dtype=torch.int32, device=values.device)


def _peak(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """The largest magnitude. It passes NaN on, cannot overflow as a sum would, and makes no copy."""
    if values.is_cuda:
        return torch.linalg.vector_norm(values, math.inf, dims)
    return torch.maximum(values.amax(dims), -values.amin(dims))  # the CPU's norm is not vectorised
