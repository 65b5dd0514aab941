"""The operations of k-means on checked input with at least one row, sent to the back end of the data's device.

The GPU modules are imported on first use, because a machine without a GPU may have no Triton.
"""

import torch

from kernelproof.kmeans import reference
from kernelproof.kmeans.inputs.points import Points


def assign(points: Points, centroids: torch.Tensor, exact: bool = True) -> torch.Tensor:
    """int32 [B, N]. A non-finite row gets -1, and a non-finite centroid is never chosen. Does not synchronise."""
    centroids = as_compared(points, centroids)
    if not points.values.is_cuda:
        return reference.assign(points, centroids, exact)
    from kernelproof.kmeans.cuda.assignment import make_assigner

    return make_assigner(points, centroids, exact).run()


def update(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """Each cluster's mean, in the centroids' dtype. The label -1 is ignored, and an empty cluster keeps its centre."""
    return update_with_totals(points, labels, centroids)[0]


def update_with_totals(
    points: Points, labels: torch.Tensor, centroids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also returns each cluster's weight, float64 [B, K]."""
    if not points.cosine:
        return _means(points, labels, centroids)
    means, totals = _means(points, labels, centroids.double())
    return _directions(means, totals, centroids), totals


def sums(points: Points, labels: torch.Tensor, k: int) -> torch.Tensor:
    """float64 [B, K, d + 1]: each cluster's weighted sum, then its weight. Those of several chunks add up.

    The labels are trusted, so the host need not wait, and queues the next chunk while the GPU works on this one.
    """
    if points.values.is_cuda:
        from kernelproof.kmeans.cuda.update import full

        added, totals = full.cluster_sums(points, labels.contiguous(), k)
    else:
        added, totals = reference.cluster_sums(points, labels, k)
    return torch.cat([added, totals[..., None]], 2)


def update_from_sums(added: torch.Tensor, centroids: torch.Tensor, cosine: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """As `update_with_totals`, from `sums` over all the rows."""
    totals = added[..., -1].clone()
    means = reference.rounded_means(added[..., :-1], totals, centroids.double() if cosine else centroids)
    return _directions(means, totals, centroids) if cosine else means, totals


def squared_distances(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """float64 [B, N]: from each row to its own centroid, unweighted; NaN where the label is -1."""
    centroids = as_compared(points, centroids)
    if not points.values.is_cuda:
        return reference.squared_distances(points, labels, centroids)
    from kernelproof.kmeans.cuda import distances

    return distances.squared_distances(points, labels.contiguous(), centroids)


def _directions(means: torch.Tensor, totals: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    directions = reference.unit_rows(means)
    # Opposite points can cancel, which leaves the cluster no direction of its own.
    usable = (totals[..., None] > 0) & directions.isfinite()
    return directions.to(centroids.dtype).where(usable, centroids)


def _means(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not points.values.is_cuda:
        _check_labels(labels, centroids.shape[1])
        return reference.update(points, labels, centroids)
    from kernelproof.kmeans.cuda.update import full

    means, totals, met_bad_label = full.means(points, labels.contiguous(), centroids.contiguous())
    if met_bad_label:
        _check_labels(labels, centroids.shape[1])
    return means, totals


def _check_labels(labels: torch.Tensor, k: int) -> None:
    bad = (labels < -1) | (labels >= k)
    if bad.any():
        problem, row = divmod(int(bad.flatten().byte().argmax()), labels.shape[1])
        place = f"row {row}" if len(labels) == 1 else f"row {row} of problem {problem}"
        raise IndexError(f"labels: {place} has the label {int(labels[problem, row])}, outside -1 to {k - 1}")


def as_compared(points: Points, centroids: torch.Tensor) -> torch.Tensor:
    return (reference.unit_rows(centroids) if points.cosine else centroids).contiguous()
