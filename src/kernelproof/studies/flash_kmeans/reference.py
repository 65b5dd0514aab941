"""The FP64 reference: k-means by its definition. It shares no code and no short cut with the library that it checks."""

from collections.abc import Callable

import torch

CHECKED_CLUSTERS = 16
BLOCK_ON_A_GPU, BLOCK_ON_A_CPU = 2**25, 2**19  # float64 values in a temporary
OUR_CENTRES = torch.float32  # the precision in which ours are checked, for fp16 data too


def nearest(x: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For x [N, d] and centroids [K, d]: each row's least squared distance, and the first centroid at it."""
    centres = centroids.double()
    step = max(1, (BLOCK_ON_A_GPU if x.is_cuda else BLOCK_ON_A_CPU) // centres.numel())
    least = centres.new_empty(len(x))
    labels = torch.empty(len(x), dtype=torch.long, device=x.device)
    for start in range(0, len(x), step):
        block = slice(start, start + step)
        least[block], labels[block] = (x[block, None].double() - centres).square_().sum(2).min(1)
    return least, labels


class LabelCheck:
    """Counts wrong labels among evenly spaced rows of x [B, N, d], the last row included."""

    def __init__(self, x: torch.Tensor, centroids: torch.Tensor, *, every_row: bool = False) -> None:
        n = x.shape[1]
        affordable = max(64, (2**33 if x.is_cuda else 2**25) // centroids.numel())
        count = n if every_row else min(n, affordable, 2**16)
        self._rows = torch.arange(count, device=x.device) * (n - 1) // max(count - 1, 1)
        self._x, self._centroids = x[:, self._rows], centroids.double()
        found = [nearest(*problem) for problem in zip(self._x, centroids, strict=True)]
        self._least, self._nearest = (torch.stack(part) for part in zip(*found, strict=True))
        self.checked = len(x) * count

    def wrong(self, labels: torch.Tensor) -> int:
        """A tie is right whichever way it is broken, and so is a difference within float64's own rounding."""
        return self._farther_than(labels, lambda centres: self._least * (1 + centres.shape[2] * 2.0**-52))

    def beyond_rounding(self, labels: torch.Tensor) -> int:
        """The wrong labels that no arithmetic in the points' dtype explains, with sums in fp32 and products in TF32."""
        least = self._least + _distance_error(self._x, self._centres(self._nearest))
        return self._farther_than(labels, lambda centres: least + _distance_error(self._x, centres))

    def _farther_than(self, labels: torch.Tensor, most: Callable[[torch.Tensor], torch.Tensor]) -> int:
        k, chosen = self._centroids.shape[1], labels.to(self._rows.device)[:, self._rows].long()
        centres = self._centres(chosen.clamp(0, k - 1))
        close = (self._x.double() - centres).square_().sum(2) <= most(centres)
        return self.checked - int((close & (chosen >= 0) & (chosen < k)).sum())

    def _centres(self, labels: torch.Tensor) -> torch.Tensor:
        return self._centroids.gather(1, labels[..., None].expand(-1, -1, self._centroids.shape[2]))


class Distances:
    """From every row of x [B, N, d] to its nearest centre, for data too large for `nearest`.

    A float64 matrix product proposes the centre, and its distance is then summed from differences. So a label that
    counts as wrong is wrong, and only one within that product's rounding of the nearest can pass unseen.
    """

    def __init__(self, x: torch.Tensor, centres: torch.Tensor) -> None:
        self._x, self._centres = x, centres.double()
        self._step = max(1, (BLOCK_ON_A_GPU if x.is_cuda else BLOCK_ON_A_CPU) // max(centres.shape[1:]))
        self._least = self._to(torch.stack(list(map(self._proposed, x, self._centres))))
        self.inertia = float(self._least.sum())

    def wrong(self, labels: torch.Tensor) -> int:
        """As in `LabelCheck`."""
        chosen, (_, k, d) = labels.to(self._x.device).long(), self._centres.shape
        close = self._to(chosen.clamp(0, k - 1)) <= self._least * (1 + d * 2.0**-52)
        return int((~close | (chosen < 0) | (chosen >= k)).sum())

    def _proposed(self, x: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
        """Never a centre that has overflowed, while there is another."""
        origin, usable = x[: self._step].double().median(0).values, centres.isfinite().all(1)
        centres = (centres - origin).where(usable[:, None], 0)
        norms = centres.square().sum(1).where(usable, torch.inf)
        return torch.cat([norms.addmm(rows - origin, centres.T, alpha=-2).argmin(1) for rows in x.split(self._step)])

    def _to(self, labels: torch.Tensor) -> torch.Tensor:
        found = [
            (rows - centres[chosen]).square_().sum(1)
            for x, centres, own in zip(self._x, self._centres, labels, strict=True)
            for rows, chosen in zip(x.split(self._step), own.split(self._step), strict=True)
        ]
        return torch.cat(found).view(labels.shape)


class RoundingCheck:
    """Which labels rounding can explain, if max(0, |x|² + |c|² − 2x·c) is worked out as the authors' release does.

    Its tensor cores take fp16 as it is and cut fp32 to TF32, and it sums in fp32. |x|² is kept in the data's dtype.
    With E a bound on the error of a distance D, a centroid can win only if D − E is at most every centroid's D + E.
    The error of |x|² is the same for all of them, so it matters only where the distance is cut off at zero.
    """

    def __init__(self, x: torch.Tensor, centroids: torch.Tensor) -> None:
        self.in_range = x.square().sum(1).isfinite()  # overflow is not rounding, and has no bound
        self._possible = torch.cat([_possible_winners(rows, centroids) for rows in x.split(2**13)])
        self.decided = int((self.in_range & (self._possible.sum(1) == 1)).sum())  # no other label would pass

    def unexplained(self, labels: torch.Tensor) -> int:
        """Among the rows that are in range."""
        chosen, k = labels.to(self.in_range.device).long(), self._possible.shape[1]
        possible = self._possible.gather(1, chosen.clamp(0, k - 1)[:, None])[:, 0] & (chosen >= 0) & (chosen < k)
        return int((self.in_range & ~possible).sum())


class MeanCheck:
    """Holds new centroids to the float64 means of the largest cluster and some others, in the last problem."""

    def __init__(self, x: torch.Tensor, labels: torch.Tensor) -> None:
        used, sizes = labels[-1].unique(return_counts=True)
        self._clusters = torch.cat([used[:: max(1, len(used) // CHECKED_CLUSTERS)], used[sizes.argmax()][None]]).long()
        members = ((labels[-1] == cluster).nonzero()[:, 0] for cluster in self._clusters.tolist())
        self._means = torch.stack([_mean(x[-1], rows) for rows in members])
        self._dtype = x.dtype

    def error(self, centroids: torch.Tensor, dtype: torch.dtype | None = None) -> float:
        """In units of `dtype`'s precision, or the data's, times a centre's largest coordinate. Rounding gives 0.5."""
        precision = torch.finfo(dtype or self._dtype)
        errors = (centroids[-1].to(self._means)[self._clusters] - self._means).abs().nan_to_num(torch.inf, torch.inf)
        scale = self._means.abs().amax(1).clamp(min=precision.tiny) * precision.eps
        return float((errors.amax(1) / scale).max())


def means_beyond_rounding(x: torch.Tensor, labels: torch.Tensor, centroids: torch.Tensor) -> int:
    """For x [N, d]: how many centroids [K, d] miss their cluster's mean by more than rounding explains.

    That is one rounding to the points' dtype, after a sum in fp32 whose errors grow as the root of its length.
    An empty cluster may have any centroid.
    """
    sums, magnitudes = torch.zeros((2, *centroids.shape), dtype=torch.float64, device=centroids.device)
    labels, step, storage = labels.to(sums.device).long(), 2**24 // x.shape[1], torch.finfo(x.dtype)
    for rows, clusters in zip(x.split(step), labels.split(step), strict=True):
        rows = rows.to(sums.device).double()
        sums.index_add_(0, clusters, rows)
        magnitudes.index_add_(0, clusters, rows.abs())
    sizes = labels.bincount(minlength=len(centroids))[:, None]
    means, summing = sums / sizes, 2.0**-22 * magnitudes / sizes.sqrt()
    close = (centroids - means).abs() <= storage.eps * (means.abs() + storage.tiny) + summing
    return int((~close & (sizes > 0)).any(1).sum())


def lloyd(x: torch.Tensor, start: torch.Tensor, iterations: int) -> list[torch.Tensor]:
    """The centres [K, d] after each iteration, stored in the data's dtype, which every library can take.

    It ends early at an empty cluster, for which Lloyd's algorithm has no rule and each library has its own.
    """
    path = [start]
    for _ in range(iterations):
        labels = nearest(x, path[-1])[1]
        sizes = labels.bincount(minlength=len(start))
        if not sizes.all():
            break
        sums = torch.zeros_like(start, dtype=torch.float64).index_add_(0, labels, x.double())
        path.append((sums / sizes[:, None]).to(x.dtype))
    return path[1:]


def drift(centres: torch.Tensor, expected: torch.Tensor) -> float:
    """How far centres [..., K, d] lie from the expected ones, relative to the spread of those."""
    expected = expected.double()
    return float((centres.to(expected) - expected).norm() / (expected - expected.mean(-2, keepdim=True)).norm())


def _possible_winners(x: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """[N, K]. Units are those of truncation, which tensor cores use, and are twice those of rounding."""
    cut, d, storage = 2.0**-10 if x.dtype == torch.float32 else 0.0, x.shape[1], torch.finfo(x.dtype)
    x, c = x.double(), centroids.double()
    x_norms, products = x.square().sum(1, keepdim=True), 2 * x.abs() @ c.abs().T
    norms = x_norms + c.square().sum(1)
    distances = norms - 2 * x @ c.T
    errors = (2 * cut + cut**2) * products + (d + 2) * 2.0**-23 * (norms + products)
    norm_errors = 2 * storage.eps * (x_norms + d * storage.tiny)
    return distances - errors <= torch.maximum((distances + errors).amin(1, keepdim=True), norm_errors)


def _distance_error(x: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """A bound for each row and its own centre, with every term of |x|² + |c|² − 2x·c rounded to the dtype of x."""
    cut, d, storage = 2.0**-9 if x.dtype == torch.float32 else 0.0, x.shape[-1], torch.finfo(x.dtype)
    x = x.double()
    products = 2 * (x * centres).abs().sum(-1)
    terms = x.square().sum(-1) + centres.square().sum(-1) + products
    stored = terms + (x - centres).square().sum(-1) + d * storage.tiny
    return storage.eps * stored + cut * products + (d + 2) * 2.0**-23 * terms


def _mean(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.stack([x[part].double().sum(0) for part in rows.split(2**19)]).sum(0) / len(rows)
