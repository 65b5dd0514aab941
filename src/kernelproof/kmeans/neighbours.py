"""Each row's nearest k centroids: the choice of back end, and the one in plain torch."""

import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS, blocks
from kernelproof.kmeans.reference import exponent_of, power_of_two, spare_copies

MAX_NEIGHBOURS = 1024
CROWD = 32  # candidates a row, beyond 2k, at which it pays to look for copies among the centroids


def nearest(points: Points, centroids: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 indices and their distances, each [B, N, k]. Where there is no centroid to give, they are -1 and NaN."""
    shape = *points.values.shape[:2], k
    indices = points.values.new_empty(shape, dtype=torch.int32)
    distances = points.values.new_empty(shape, dtype=points.centre_dtype)
    if not indices.numel():
        return indices, distances
    if k == 1:
        _assigned(points, centroids, indices[..., 0], distances[..., 0])
    elif points.values.is_cuda:
        from kernelproof.kmeans.cuda import neighbours

        neighbours.nearest(points, dispatch.as_compared(points, centroids), indices, distances)
    else:
        for problem in range(len(centroids)):
            centres = dispatch.as_compared(points, centroids[problem]).double()
            _in_torch(points, problem, centres, indices[problem], distances[problem])
    return indices, distances


def _rows(points: Points, *place: int | slice | torch.Tensor) -> torch.Tensor:
    rows = points.values[place].double()
    return rows if points.inverse_norms is None else rows * points.inverse_norms[place][..., None]


def _assigned(points: Points, centroids: torch.Tensor, labels: torch.Tensor, distances: torch.Tensor) -> None:
    labels.copy_(dispatch.assign(points, centroids))
    roots = dispatch.squared_distances(points, labels, centroids).sqrt_()
    distances.copy_(roots)
    if torch.float64 in (points.values.dtype, centroids.dtype):  # whose squares can leave the range
        centres = dispatch.as_compared(points, centroids)
        for places in ((roots < 2.0**-450) | roots.isinf()).nonzero().split(BLOCK_ELEMENTS // centres.shape[2]):
            problem, row = places.T
            square = _squares(_rows(points, problem, row), centres[problem, labels[problem, row]].double())
            distances[problem, row] = _roots(*square).to(distances.dtype)


def _in_torch(
    points: Points, problem: int, centres: torch.Tensor, indices: torch.Tensor, distances: torch.Tensor
) -> None:
    """A matrix product rules out every centre that it can; direct differences order the rest."""
    (n, k), (count, d) = indices.shape, centres.shape
    usable = centres.isfinite().all(1)
    origin = centres.nan_to_num(0, 0, 0).median(0).values
    c = centres / 2 - origin / 2  # halved, lest the difference overflow
    peaks = c.abs().amax(1)
    scale = power_of_two(-exponent_of(peaks.where(usable & (peaks > 0), torch.nan).nanmedian()))
    c_squared = c.mul_(scale).square().sum(1)
    slack = (d + 8) * 2.0**-50  # as in the reference's assignment
    copies_dropped = False
    for _, span in blocks(1, n, max(count, d), 2 * BLOCK_ELEMENTS):
        rows = _rows(points, problem, span)
        x = (rows / 2 - origin / 2).mul_(scale)
        # A bound that overflows knows nothing, and so rules nothing out.
        lower = torch.addmm(c_squared * (1 - slack), x, c.T, alpha=-2).nan_to_num_(*[-torch.inf] * 3)
        least, best = lower.masked_fill(lower == -torch.inf, torch.inf).topk(k, largest=False, sorted=False)
        x_squared = x.square().sum(1, keepdim=True)
        reach = x_squared + c_squared[best]
        underflow = (1 + reach.sqrt()) * (2.0**-1000 + scale * 2.0**-1060)
        limit = (least + 2 * slack * reach + underflow).nan_to_num_(torch.inf, torch.inf).amax(1, keepdim=True)
        candidates = (lower <= limit).logical_and_(usable).logical_and_(rows.isfinite().all(1, keepdim=True))
        if not copies_dropped and candidates.count_nonzero() > len(rows) * (2 * k + CROWD):
            usable, copies_dropped = usable & ~spare_copies(centres, k), True
            candidates &= usable
        indices[span], distances[span] = _in_order(rows, centres, candidates, k)


def _in_order(
    rows: torch.Tensor, centres: torch.Tensor, candidates: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first k of each row's candidates, which is a mask."""
    pairs = candidates.nonzero()
    parts = [_squares(rows[part[:, 0]], centres[part[:, 1]]) for part in pairs.split(BLOCK_ELEMENTS // rows.shape[1])]
    fractions, exponents = map(torch.cat, zip(*parts, strict=True))
    order = fractions.argsort(stable=True)
    order = order[(pairs[:, 0] * 2**16 + exponents)[order].argsort(stable=True)]
    row, counts = pairs[:, 0], pairs[:, 0].bincount(minlength=len(rows))
    rank = torch.arange(len(pairs), device=rows.device) - (counts.cumsum(0) - counts)[row]
    place, order = (row[rank < k], rank[rank < k]), order[rank < k]
    indices, distances = pairs.new_full((len(rows), k), -1), rows.new_full((len(rows), k), torch.nan)
    indices[place], distances[place] = pairs[order, 1], _roots(fractions[order], exponents[order])
    return indices, distances


def _squares(rows: torch.Tensor, centres: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's squared distance as fraction × 2^exponent, so that none overflows or underflows."""
    differences = rows - centres
    peaks = differences.abs().amax(1)
    halved = peaks.isinf()
    differences[halved], peaks[halved] = rows[halved] / 2 - centres[halved] / 2, 2.0**1023
    scaled_by = exponent_of(peaks)
    fractions, exponents = torch.frexp(differences.mul_(power_of_two(-scaled_by)[:, None]).square_().sum(1))
    return fractions, (exponents + 2 * (scaled_by + halved)).where(peaks > 0, -4000)


def _roots(fractions: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    half = exponents >> 1
    return (fractions * (1 + exponents % 2)).sqrt() * power_of_two(half // 2) * power_of_two(half - half // 2)
