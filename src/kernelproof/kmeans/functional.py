"""The two steps of Lloyd's algorithm, for callers who write their own loop."""

import torch

from kernelproof._utils.arrays import Array, Device
from kernelproof._utils.validation import check_flag
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.points import Points, centre_dtype_of
from kernelproof.kmeans.inputs.stats import inverse_norms, is_cosine
from kernelproof.kmeans.inputs.validation import (
    accept_centroids,
    accept_labels,
    accept_values,
    accept_weights,
    refuse_rows,
)
from kernelproof.kmeans.reference import exponent_of, power_of_two


def assign(
    x: Array, centroids: Array, *, exact: bool = True, metric: str = "euclidean", device: Device = None
) -> Array:
    """Each row's nearest centroid as float64 finds it, and the lowest index on a tie: int32 [N] or [B, N].

    A non-finite row gets -1, and a non-finite centroid is never chosen. With both arrays on the GPU the call does not
    synchronise, unless one holds 64-bit integers. `device=None` works on x's GPU, or for data on the host, on the GPU
    if there is one.
    """
    check_flag("exact", exact)
    cosine = is_cosine(metric)
    values, kind = accept_values(x, device)
    centres = accept_centroids(centroids, values, kind)
    if not values.numel():
        return kind.result(values.new_empty(values.shape[:2], dtype=torch.int32))
    return kind.result(
        dispatch.assign(Points(values, None, inverse_norms(values) if cosine else None), centres, bool(exact))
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
    """Each cluster's weighted mean, as a new array [K, d] or [B, K, d].

    It is float32 for `centroids` of that width or less, so that a loop loses no small move, and otherwise float64.
    Rows labelled -1 are left out, and a cluster without weight keeps its centroid.
    """
    cosine = is_cosine(metric)
    values, kind = accept_values(x, device)
    centres = accept_centroids(centroids, values, kind)
    centres = centres.to(centre_dtype_of(centres.dtype))
    clusters = accept_labels(labels, values, kind)
    weights = accept_weights(sample_weight, values, kind)
    if not values.numel():
        return kind.result(centres.clone())
    if weights is not None:  # an exact scaling, after which their sums can neither overflow nor underflow
        weights = weights * power_of_two(-exponent_of(weights.amax(1, keepdim=True)))
    inverse = inverse_norms(values) if cosine else None
    if inverse is not None:  # such a row would leave its cluster's centroid where it was
        no_direction = ~((inverse > 0) & (inverse < torch.inf)) & (clusters >= 0)
        fault = "the cosine metric needs a direction, but x is zero, NaN or infinite"
        refuse_rows(no_direction, kind, fault, ". The label -1 leaves a row out")
    return kind.result(dispatch.update(Points(values, weights, inverse), clusters, centres))
