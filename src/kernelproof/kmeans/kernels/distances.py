"""The squared distance from each row to its own centroid, in float64."""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import load_float64, load_per_row, row_addresses, to_float64


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "k"])
def own_distances(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, labels: tl.tensor,
    centroids: tl.tensor, distances: tl.tensor, n: tl.int32, k: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, COSINE: tl.constexpr,
) -> None:  # fmt: skip
    problem = (tl.program_id(0) // tl.cdiv(n, ROWS)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(n, ROWS) * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + problem * n + rows, mask=rows < n, other=-1)
    live = (label >= 0) & (label < k)
    addresses = row_addresses(values, batch_stride, row_stride, problem, rows, VECTOR)
    norms = load_per_row(inverse_norms, problem * n + rows, live, COSINE)
    squares = tl.zeros([ROWS, DIMS], tl.float64)
    for first in range(0, D, DIMS):
        dims = first + tl.arange(0, DIMS)[None, :]
        mask = live[:, None] & (dims < D)
        x = load_float64(addresses[:, None] + dims, mask, norms, COSINE)
        c = to_float64(tl.load(centroids + (problem * k + label[:, None]) * D + dims, mask=mask, other=0.0))
        squares += (x - c) * (x - c)
    tl.store(distances + problem * n + rows, tl.where(live, tl.sum(squares, 1), float("nan")), mask=rows < n)
