"""The right answer, in plain torch. It runs on any device, and is the CPU path."""

from collections.abc import Iterator

import torch

from kernelproof._utils.arrays import add_in_order
from kernelproof.kmeans.inputs.points import Points

BLOCK_ELEMENTS = 2**20  # of any temporary, unless one row needs more


def assign(points: Points, centroids: torch.Tensor, exact: bool = True) -> torch.Tensor:
    """int32 [B, N]: the argmin of sum((x - c)²) in float64, and the lowest index on a tie.

    A non-finite row gets -1, and a non-finite centroid is never chosen.
    """
    labels = torch.full(points.values.shape[:2], -1, dtype=torch.int32, device=points.values.device)
    nearest = _nearest if exact else _nearest_in_float32
    for problem, centres in enumerate(centroids.double()):
        usable = centres.isfinite().all(1).nonzero()[:, 0]
        if not len(usable):
            continue
        centres = centres[usable]
        if len(centres.sum(1).unique()) < len(centres):  # each copy would tie with its original for every row near it
            first = ~spare_copies(centres, 1)
            usable, centres = usable[first], centres[first]
        origin = centres.median(0).values
        for block, rows in _blocks(points, problem, max(centres.shape)):
            finite = rows.abs().amax(1).isfinite()
            if not finite.all():
                rows = rows.where(finite[:, None], origin)
            labels[problem, block] = usable[nearest(rows, centres, origin)].where(finite, -1)
    return labels


def update(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each cluster's weighted mean, and its float64 weight [B, K]. A cluster without weight keeps its centre."""
    sums, totals = cluster_sums(points, labels, centroids.shape[1])
    return rounded_means(sums, totals, centroids), totals


def cluster_sums(points: Points, labels: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each cluster's weighted sum [B, K, d] and weight [B, K], in float64."""
    batch, _, d = points.values.shape
    sums = labels.new_zeros((batch, k + 1, d), dtype=torch.float64)  # the spare cluster takes the label -1
    totals = sums.new_zeros((batch, k + 1))
    for problem in range(batch):
        for block, rows in _blocks(points, problem, d):
            cluster = labels[problem, block].long() % (k + 1)
            weights = rows.new_ones(len(rows)) if points.weights is None else points.weights[problem, block]
            add_in_order(sums[problem], cluster, rows if points.weights is None else rows * weights[:, None])
            add_in_order(totals[problem], cluster, weights)
    return sums[:, :k], totals[:, :k].contiguous()


def rounded_means(sums: torch.Tensor, totals: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """In the centroids' dtype. A cluster without weight keeps its centre."""
    return (sums / totals[..., None]).to(centroids.dtype).where(totals[..., None] > 0, centroids)


def squared_distances(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """float64 [B, N]: from each row to its own centroid, unweighted; NaN where the label is -1."""
    distances = torch.empty(labels.shape, dtype=torch.float64, device=labels.device)
    for problem, centres in enumerate(centroids.double()):
        for block, rows in _blocks(points, problem, centres.shape[1]):
            cluster = labels[problem, block].long()
            distances[problem, block] = (rows - centres[cluster]).square_().sum(1).where(cluster >= 0, torch.nan)
    return distances


def spare_copies(centres: torch.Tensor, k: int) -> torch.Tensor:
    """bool [K]: whether a centre has k copies before it, so that no row can choose it."""
    _, kinds, copies = centres.contiguous().view(torch.int32).unique(dim=0, return_inverse=True, return_counts=True)
    kinds, order = kinds.sort(stable=True)
    earlier = torch.arange(len(kinds), device=kinds.device) - (copies.cumsum(0) - copies)[kinds]
    return torch.empty_like(order, dtype=torch.bool).scatter_(0, order, earlier >= k)


def unit_rows(rows: torch.Tensor) -> torch.Tensor:
    """float64, at any scale. A zero row becomes NaN."""
    rows = rows.double()
    scaled = rows * power_of_two(-exponent_of(rows.abs().amax(-1, keepdim=True)))
    return scaled.div_(torch.linalg.vector_norm(scaled, dim=-1, keepdim=True))


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Exact for -1022 to 1023, which `pow` does not promise."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def exponent_of(magnitude: torch.Tensor) -> torch.Tensor:
    """e such that magnitude / 2^e is near 1, and 2^e and 2^-e are both normal numbers."""
    return torch.frexp(magnitude).exponent.clamp(-1022, 1022)


def _blocks(points: Points, problem: int, width: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """Rows as float64. They may be the caller's own memory."""
    step = max(1, BLOCK_ELEMENTS // width)
    for start in range(0, points.values.shape[1], step):
        block = slice(start, start + step)
        rows = points.values[problem, block].double()
        yield block, rows if points.inverse_norms is None else rows * points.inverse_norms[problem, block, None]


def _nearest(rows: torch.Tensor, centres: torch.Tensor, origin: torch.Tensor) -> torch.Tensor:
    """A matrix product rules out every centre that it can; direct differences decide among the rest."""
    peak = torch.maximum(rows.abs().amax(), centres.abs().amax())
    if peak >= 2.0**1023:  # a difference could overflow
        rows, centres, origin = rows / 2, centres / 2, origin / 2
    scale = power_of_two(-exponent_of(peak))
    x, c = (rows - origin).mul_(scale), (centres - origin).mul_(scale)
    x_squared, c_squared = x.square().sum(1), c.square().sum(1)
    # Centring, the product and the direct sum together err by under (2d + 8) 2^-53 (|x| + |c|)², which is less
    # than slack (|x|² + |c|²). The constant term covers underflow.
    slack = (rows.shape[1] + 8) * 2.0**-50
    lower = torch.addmm(c_squared * (1 - slack), x, c.T, alpha=-2)
    least, best = lower.min(1)
    limit = least + 2 * slack * (x_squared + c_squared[best]) + 2.0**-1000
    unsure = (lower.scatter_(1, best[:, None], torch.inf).amin(1) <= limit).nonzero()[:, 0]
    if len(unsure):
        candidates = (lower[unsure] <= limit[unsure, None]).scatter_(1, best[unsure, None], True)
        best[unsure] = _nearest_candidate(rows[unsure], centres, candidates)
    return best


def _nearest_candidate(rows: torch.Tensor, centres: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    """Holds each squared distance as fraction × 4^exponent, so that none overflows or underflows."""
    fractions = rows.new_full(candidates.shape, torch.inf)
    exponents = torch.full_like(candidates, 1022, dtype=torch.int32)
    for pairs in candidates.nonzero().split(max(1, BLOCK_ELEMENTS // rows.shape[1])):
        row, centre = pairs.T
        differences = rows[row] - centres[centre]
        exponent = exponent_of(differences.abs().amax(1))
        fractions[row, centre] = differences.mul_(power_of_two(-exponent)[:, None]).square_().sum(1)
        exponents[row, centre] = exponent
    excess = (exponents - exponents.amin(1, keepdim=True)).clamp_(max=256)
    return (fractions * power_of_two(2 * excess)).argmin(1)


def _nearest_in_float32(rows: torch.Tensor, centres: torch.Tensor, _origin: torch.Tensor) -> torch.Tensor:
    x, c = rows.float(), centres.float()
    return torch.addmm(c.square().sum(1), x, c.T, alpha=-2).argmin(1)
