"""The two steps of Lloyd's algorithm, for callers who write their own loop, and the nearest k centroids."""

import torch

from kernelproof._utils.arrays import Array, Device
from kernelproof._utils.validation import check_flag, check_integer
from kernelproof.kmeans import dispatch, neighbours
from kernelproof.kmeans.inputs.points import Points, centre_dtype_of
from kernelproof.kmeans.inputs.stats import inverse_norms, is_cosine
from kernelproof.kmeans.inputs.validation import (
    raise_for_rows,
    validate_centroids,
    validate_labels,
    validate_values,
    validate_weights,
)
from kernelproof.kmeans.reference import exponent_of, power_of_two


def assign(
    x: Array, centroids: Array, *, exact: bool = True, metric: str = "euclidean", device: Device = None
) -> Array:
    """Each row's nearest centroid as float64 finds it, and the lowest index on a tie.

    With both arrays on the GPU the call does not synchronise, unless one holds 64-bit integers.

    Parameters
    ----------
    x : array of shape [N, d] or [B, N, d]
        The points: torch, NumPy or CuPy, or anything that NumPy can read.
    centroids : array of shape [K, d] or [B, K, d]
        One that is not finite is never chosen.
    exact : bool, default True
        False compares in low precision, and can miss the nearest centroid.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" compares directions.
    device : str, int or torch.device, optional
        Where to work. None is x's GPU or, for data on the host, the GPU if there is one.

    Returns
    -------
    int32 array of shape [N] or [B, N]
        The same kind of array as `x`, on its device. A row that is not finite gets -1.

    Examples
    --------
    >>> assign([[0], [5], [9], [float("nan")]], [[0], [10]]).tolist()
    [0, 0, 1, -1]
    """
    check_flag("exact", exact)
    cosine = is_cosine(metric)
    values, kind = validate_values(x, device)
    centres = validate_centroids(centroids, values, kind)
    if not values.numel():
        return kind.result(values.new_empty(values.shape[:2], dtype=torch.int32))
    return kind.result(
        dispatch.assign(Points(values, None, inverse_norms(values) if cosine else None), centres, bool(exact))
    )


def nearest(
    x: Array, centroids: Array, k: int, *, metric: str = "euclidean", device: Device = None
) -> tuple[Array, Array]:
    """Each row's nearest k centroids with their distances, in float64's order, and the lowest index first on a tie.

    No N × K matrix is made. With k = 1 the indices are the labels of `assign`.

    Parameters
    ----------
    x : array of shape [N, d] or [B, N, d]
        The points: torch, NumPy or CuPy, or anything that NumPy can read.
    centroids : array of shape [K, d] or [B, K, d]
        One that is not finite is never chosen.
    k : int
        How many for each row: from 1 to K, and at most 1,024.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" compares directions. Its distances are between unit vectors, so their square is 2 - 2 cos.
    device : str, int or torch.device, optional
        Where to work. None is x's GPU or, for data on the host, the GPU if there is one.

    Returns
    -------
    distances : array of shape [N, k] or [B, N, k]
        Not squared. float64 for float64 or integer `x`, and otherwise float32. NaN where the index is -1.
    indices : int32 array of the same shape
        -1 for a row that is not finite, and at the end if fewer than k centroids are finite.
        Both are the same kind of array as `x`, on its device.

    Examples
    --------
    >>> distances, indices = nearest([[1], [6]], [[0], [10], [2]], 2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 1.0], [4.0, 4.0]], [[0, 2], [1, 2]])
    """
    cosine = is_cosine(metric)
    values, kind = validate_values(x, device)
    centres = validate_centroids(centroids, values, kind)
    check_integer("k", k, 1, neighbours.MAX_NEIGHBOURS)
    if k > centres.shape[1]:
        raise ValueError(f"k is {k:,}, but there are only {centres.shape[1]:,} centroids")
    points = Points(values, None, inverse_norms(values) if cosine else None)
    indices, distances = neighbours.nearest(points, centres, int(k))
    return kind.result(distances), kind.result(indices)


def update(
    x: Array,
    labels: Array,
    centroids: Array,
    *,
    sample_weight: Array = None,
    metric: str = "euclidean",
    device: Device = None,
) -> Array:
    """Each cluster's weighted mean.

    Parameters
    ----------
    x : array of shape [N, d] or [B, N, d]
        The points: torch, NumPy or CuPy, or anything that NumPy can read.
    labels : integer array of shape [N] or [B, N]
        Each row's cluster. -1 leaves a row out, and any other label outside 0 to K - 1 raises `IndexError`.
    centroids : array of shape [K, d] or [B, K, d]
        The current centroids. A cluster without weight keeps its own.
    sample_weight : float, or array of shape [N] or [B, N], optional
        Finite, non-negative weights of the rows.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" averages unit vectors, and scales each mean to length 1.
    device : str, int or torch.device, optional
        Where to work. None is x's GPU or, for data on the host, the GPU if there is one.

    Returns
    -------
    array of shape [K, d] or [B, K, d]
        A new array of the same kind as `x`, on its device. It is float64 if `centroids` are float64 or integers.
        Otherwise it is float32, never half precision, so that a loop loses no small move.

    Examples
    --------
    >>> update([[0], [2], [50]], [0, 0, -1], [[5], [7]]).tolist()
    [[1.0], [7.0]]
    """
    cosine = is_cosine(metric)
    values, kind = validate_values(x, device)
    centres = validate_centroids(centroids, values, kind)
    centres = centres.to(centre_dtype_of(centres.dtype))
    clusters = validate_labels(labels, values, kind)
    weights = validate_weights(sample_weight, values, kind)
    if not values.numel():
        return kind.result(centres.clone())
    if weights is not None:  # an exact scaling, after which their sums can neither overflow nor underflow
        weights = weights * power_of_two(-exponent_of(weights.amax(1, keepdim=True)))
    inverse = inverse_norms(values) if cosine else None
    if inverse is not None:  # such a row would leave its cluster's centroid where it was
        no_direction = ~((inverse > 0) & (inverse < torch.inf)) & (clusters >= 0)
        fault = "the cosine metric needs a direction, but x is zero, NaN or infinite"
        raise_for_rows(no_direction, kind, fault, ". The label -1 leaves a row out")
    return kind.result(dispatch.update(Points(values, weights, inverse), clusters, centres))
