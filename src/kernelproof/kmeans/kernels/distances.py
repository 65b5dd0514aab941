"""The squared distance from each row to its own centroid, in float64.

Grid: one program per BLOCK_N rows of a problem. It loops over the dimensions, BLOCK_D at a time.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import load_float64, load_per_row, row_pointers, to_float64


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "k"])
def assigned_distances(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    labels_ptr: tl.tensor, centroids_ptr: tl.tensor, distances_ptr: tl.tensor, n: tl.int32, k: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
) -> None:  # fmt: skip
    """distances[b, i] = ‖x[b, i] - centroids[b, labels[b, i]]‖², and NaN for a label outside 0 to K - 1.

    labels is int32 [B, N], centroids [B, K, D], and distances float64 [B, N].
    """
    problem = (tl.program_id(0) // tl.cdiv(n, BLOCK_N)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(n, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    label = tl.load(labels_ptr + problem * n + rows, mask=rows < n, other=-1)
    active = (label >= 0) & (label < k)
    row_ptrs = row_pointers(x_ptr, x_batch_stride, x_row_stride, problem, rows, VECTOR)
    norms = load_per_row(inverse_norms_ptr, problem * n + rows, active, COSINE)
    squares = tl.zeros([BLOCK_N, BLOCK_D], tl.float64)
    for first in range(0, D, BLOCK_D):
        dims = first + tl.arange(0, BLOCK_D)[None, :]
        mask = active[:, None] & (dims < D)
        x = load_float64(row_ptrs[:, None] + dims, mask, norms, COSINE)
        c = to_float64(tl.load(centroids_ptr + (problem * k + label[:, None]) * D + dims, mask=mask, other=0.0))
        squares += (x - c) * (x - c)
    tl.store(distances_ptr + problem * n + rows, tl.where(active, tl.sum(squares, 1), float("nan")), mask=rows < n)
