"""The two steps of Lloyd's algorithm, for callers who write their own loop."""

import torch

from kernelproof.gpu.arguments import check_flag
from kernelproof.gpu.arrays import Array, Device
from kernelproof.kmeans import operations
from kernelproof.kmeans.arrays import accept_centroids, accept_labels, accept_values, accept_weights
from kernelproof.kmeans.measures import inverse_norms, is_cosine
from kernelproof.kmeans.points import Points


def assign(
    x: Array, centroids: Array, *, exact: bool = True, metric: str = "euclidean", device: Device = None
) -> Array:
    """Each row's nearest centroid as float64 finds it, and the lowest index on a tie: int32 [N] or [B, N].

    A non-finite row gets -1, and a non-finite centroid is never chosen. With both arrays on the GPU the call does not
    synchronise. `device=None` works on x's GPU, or for data on the host, on the GPU if there is one.
    """
    check_flag("exact", exact)
    cosine = is_cosine(metric)
    values, kind = accept_values(x, device)
    centres = accept_centroids(centroids, values, kind)
    if not values.numel():
        return kind.result(values.new_empty(values.shape[:2], dtype=torch.int32))
    return kind.result(
        operations.assign(Points(values, None, inverse_norms(values) if cosine else None), centres, bool(exact))
    )


def update(
    x: Array,
    labels: Array,
    centroids: Array,
    *,
    sample_weight: Array = None,
    metric: str = "euclidean",
    device: Device = None,
) -> Array:
    """Each cluster's weighted mean, as a new array in the dtype of `centroids`: [K, d] or [B, K, d].

    Rows labelled -1 are left out, and a cluster without weight keeps its centroid.
    """
    cosine = is_cosine(metric)
    values, kind = accept_values(x, device)
    centres = accept_centroids(centroids, values, kind)
    clusters = accept_labels(labels, values, kind)
    weights = accept_weights(sample_weight, values, kind)
    if not values.numel():
        return kind.result(centres.clone())
    points = Points(values, weights, inverse_norms(values) if cosine else None)
    return kind.result(operations.update(points, clusters, centres))
