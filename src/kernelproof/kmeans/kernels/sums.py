"""A segmented reduction: the means of rows sorted by label, in float64, in a fixed order and without atomics.

The sorted rows are cut into splits of `split_rows`, so that a large cluster is spread over many programs. A split
belongs to the cluster of its first row. A part is BLOCK_D dimensions, and has its own copy of the weights.

    sum_splits         one warp per split and part       sums the rows of the split's cluster
    sum_split_groups   one program per group and part    adds up SPLIT_GROUP splits, if one cluster owns them all
    finish_means       one warp per cluster and part     adds its splits to the rows before the first, and divides
    report_iteration   one program per problem           writes the convergence test's numbers to pinned host memory

Cluster c is order[offsets[c] : offsets[c + 1]], with order int32 [B, N] and offsets int32 [B, K + 1]. labels is int32
[B, N]. weights [B, N], and the splits' sums [B, splits, D] and totals [B, parts, splits], are float64.
With COMPENSATED, a split's rows are added in float32 terms, and again in float64 only if they leave float32's range.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels import compensated
from kernelproof.kmeans.kernels.common import (
    is_finite,
    load_float32,
    load_float64,
    load_per_row,
    row_pointers,
    to_float64,
)

SPLIT_GROUP = tl.constexpr(32)  # splits
UNROLL = tl.constexpr(8)  # loads in flight together


@triton.jit
def _sum_rows_once(
    x_ptr: tl.tensor, x_batch_stride: tl.tensor, x_row_stride: tl.tensor, inverse_norms_ptr: tl.tensor,
    weights_ptr: tl.tensor, order_ptr: tl.tensor, n: tl.tensor, problem: tl.tensor, begin: tl.tensor, end: tl.tensor,
    dims: tl.tensor,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    WEIGHTED: tl.constexpr, COMPENSATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    sums = tl.zeros([BLOCK_N, BLOCK_D], tl.float32 if COMPENSATED else tl.float64)
    middle, low = sums, sums
    totals = tl.zeros([BLOCK_N], tl.float64)
    for first in tl.range(begin, end, UNROLL * BLOCK_N, num_stages=1):
        for step in tl.static_range(UNROLL):
            positions = first + step * BLOCK_N + tl.arange(0, BLOCK_N)
            active = positions < end
            rows = tl.load(order_ptr + problem * n + positions, mask=active, other=0)
            x_ptrs = row_pointers(x_ptr, x_batch_stride, x_row_stride, problem, rows, VECTOR)[:, None] + dims[None, :]
            mask = active[:, None] & (dims[None, :] < D)
            norms = load_per_row(inverse_norms_ptr, problem * n + rows, active, COSINE)
            x = load_float32(x_ptrs, mask) if COMPENSATED else load_float64(x_ptrs, mask, norms, COSINE)
            weight = load_per_row(weights_ptr, problem * n + rows, active, WEIGHTED)
            if WEIGHTED:
                totals += weight
            if not COMPENSATED:
                sums += x * weight[:, None] if WEIGHTED else x
            elif WEIGHTED or COSINE:
                factors = (weight * norms if WEIGHTED else norms) if COSINE else weight
                sums, middle, low = compensated.add_product(sums, middle, low, x, factors)
            else:
                sums, middle, low = compensated.add(sums, middle, low, x)
    return compensated.total(sums, middle, low) if COMPENSATED else sums, totals


@triton.jit
def _sum_rows(
    x_ptr: tl.tensor, x_batch_stride: tl.tensor, x_row_stride: tl.tensor, inverse_norms_ptr: tl.tensor,
    weights_ptr: tl.tensor, order_ptr: tl.tensor, n: tl.tensor, problem: tl.tensor, begin: tl.tensor, end: tl.tensor,
    dims: tl.tensor,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    WEIGHTED: tl.constexpr, COMPENSATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Partial sums [BLOCK_N, BLOCK_D] and weights [BLOCK_N] of the sorted rows from `begin` to `end`."""
    sums, totals = _sum_rows_once(
        x_ptr, x_batch_stride, x_row_stride, inverse_norms_ptr, weights_ptr, order_ptr, n, problem, begin, end, dims,
        D, VECTOR, BLOCK_N, BLOCK_D, COSINE, WEIGHTED, COMPENSATED,
    )  # fmt: skip
    if COMPENSATED:  # noqa: SIM102
        if tl.min(is_finite(sums).to(tl.int32)) == 0:
            sums, totals = _sum_rows_once(
                x_ptr, x_batch_stride, x_row_stride, inverse_norms_ptr, weights_ptr, order_ptr, n, problem, begin, end,
                dims, D, VECTOR, BLOCK_N, BLOCK_D, COSINE, WEIGHTED, False,
            )  # fmt: skip
    return sums, totals


@triton.jit
def _add_splits(
    sums: tl.tensor, totals: tl.tensor, sums_ptr: tl.tensor, totals_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor,
    step: tl.constexpr, dims: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    for first in tl.range(begin, end, BLOCK_N * step, loop_unroll_factor=2):
        splits = (tl.arange(0, BLOCK_N) * step + first).to(tl.int64)
        mask = (splits < end)[:, None] & (dims[None, :] < D)
        sums += tl.load(sums_ptr + splits[:, None] * D + dims[None, :], mask=mask, other=0.0)
        if WEIGHTED:
            totals += tl.load(totals_ptr + splits, mask=splits < end, other=0.0)
    return sums, totals


@triton.jit
def _store_split(
    sums: tl.tensor, totals: tl.tensor, sums_ptr: tl.tensor, totals_ptr: tl.tensor, dims: tl.tensor,
    D: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(sums_ptr + dims, tl.sum(sums, 0), mask=dims < D)
    if WEIGHTED:
        tl.store(totals_ptr, tl.sum(totals))


@triton.jit
def _end_of_cluster(
    labels_ptr: tl.tensor, order_ptr: tl.tensor, offsets_ptr: tl.tensor, n: tl.tensor, k: tl.tensor, problem: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Where the cluster of the row at this sorted position ends; 0 if it has none."""
    label = tl.load(labels_ptr + problem * n + tl.load(order_ptr + problem * n + position))
    return tl.load(offsets_ptr + problem * (k + 1) + label + 1, mask=(label >= 0) & (label < k), other=0)


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "k", "split_rows"])
def sum_splits(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    weights_ptr: tl.tensor, labels_ptr: tl.tensor, order_ptr: tl.tensor, offsets_ptr: tl.tensor, sums_ptr: tl.tensor,
    totals_ptr: tl.tensor, n: tl.int32, k: tl.int32, split_rows: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    WEIGHTED: tl.constexpr, COMPENSATED: tl.constexpr,
) -> None:  # fmt: skip
    """sums[b, s] = Σ weight · x and totals[b, :, s] = Σ weight, over split s's rows of its cluster."""
    parts: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    problem, begin = (number // tl.cdiv(n, split_rows)).to(tl.int64), number % tl.cdiv(n, split_rows) * split_rows
    end = tl.minimum(begin + split_rows, _end_of_cluster(labels_ptr, order_ptr, offsets_ptr, n, k, problem, begin))
    dims = part * BLOCK_D + tl.arange(0, BLOCK_D)
    sums, totals = _sum_rows(
        x_ptr, x_batch_stride, x_row_stride, inverse_norms_ptr, weights_ptr, order_ptr, n, problem, begin, end, dims,
        D, VECTOR, BLOCK_N, BLOCK_D, COSINE, WEIGHTED, COMPENSATED,
    )  # fmt: skip
    totals_ptr += (problem * (parts - 1) + part) * tl.cdiv(n, split_rows)
    _store_split(sums, totals, sums_ptr + number.to(tl.int64) * D, totals_ptr + number, dims, D, WEIGHTED)


@triton.jit(do_not_specialize=["n", "k", "split_rows"])
def sum_split_groups(
    labels_ptr: tl.tensor, order_ptr: tl.tensor, offsets_ptr: tl.tensor, sums_ptr: tl.tensor, totals_ptr: tl.tensor,
    n: tl.int32, k: tl.int32, split_rows: tl.int32,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """In place: if one cluster owns all the splits of a group, the first gets their sum."""
    parts: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    splits = tl.cdiv(n, split_rows)
    groups = tl.cdiv(splits, SPLIT_GROUP)
    problem, first = (number // groups).to(tl.int64), number % groups * SPLIT_GROUP
    end = _end_of_cluster(labels_ptr, order_ptr, offsets_ptr, n, k, problem, first * split_rows)
    if tl.cdiv(end, split_rows) >= first + SPLIT_GROUP:
        dims = part * BLOCK_D + tl.arange(0, BLOCK_D)
        sums_ptr += (problem * splits + first) * D
        totals_ptr += (problem * parts + part) * splits + first
        sums, totals = tl.zeros([BLOCK_N, BLOCK_D], tl.float64), tl.zeros([BLOCK_N], tl.float64)
        sums, totals = _add_splits(sums, totals, sums_ptr, totals_ptr, 0, SPLIT_GROUP, 1, dims, D, BLOCK_N, WEIGHTED)
        _store_split(sums, totals, sums_ptr, totals_ptr, dims, D, WEIGHTED)


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "k", "split_rows"])
def finish_means(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    weights_ptr: tl.tensor, order_ptr: tl.tensor, offsets_ptr: tl.tensor, sums_ptr: tl.tensor, totals_ptr: tl.tensor,
    frozen_ptr: tl.tensor, centroids_ptr: tl.tensor, previous_ptr: tl.tensor, means_ptr: tl.tensor,
    cluster_weights_ptr: tl.tensor, shifts_ptr: tl.tensor, n: tl.int32, k: tl.int32, split_rows: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    WEIGHTED: tl.constexpr, COMPENSATED: tl.constexpr, ITERATING: tl.constexpr,
) -> None:  # fmt: skip
    """means[b, c] = Σ weight · x / Σ weight, or centroids[b, c] for a cluster without weight.

    centroids and means are [B, K, D], and may be one array. cluster_weights (float64 [B, K]) gets Σ weight. When
    ITERATING, problems that frozen [B] marks keep their centres, previous [B, K, D] gets the old centres, and shifts
    (float64 [B, K, parts]) their squared moves.
    """
    parts: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    cluster, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    problem = (tl.program_id(0) // parts // k).to(tl.int64)
    dims = part * BLOCK_D + tl.arange(0, BLOCK_D)
    begin, end = tl.load(offsets_ptr + cluster + problem), tl.load(offsets_ptr + cluster + problem + 1)
    old = tl.load(centroids_ptr + cluster * D + dims, mask=dims < D, other=0.0)
    first, last = tl.cdiv(begin, split_rows), tl.cdiv(end, split_rows)
    sums, totals = _sum_rows(
        x_ptr, x_batch_stride, x_row_stride, inverse_norms_ptr, weights_ptr, order_ptr, n, problem,
        begin, tl.minimum(end, first * split_rows), dims, D, VECTOR, BLOCK_N, BLOCK_D, COSINE, WEIGHTED, COMPENSATED,
    )  # fmt: skip
    sums_ptr += problem * tl.cdiv(n, split_rows) * D
    totals_ptr += (problem * parts + part) * tl.cdiv(n, split_rows)
    low = tl.minimum(tl.cdiv(first, SPLIT_GROUP) * SPLIT_GROUP, last)  # whole groups lie between these two
    high = tl.maximum(last // SPLIT_GROUP * SPLIT_GROUP, low)
    sums, totals = _add_splits(sums, totals, sums_ptr, totals_ptr, first, low, 1, dims, D, BLOCK_N, WEIGHTED)
    sums, totals = _add_splits(sums, totals, sums_ptr, totals_ptr, low, high, SPLIT_GROUP, dims, D, BLOCK_N, WEIGHTED)
    sums, totals = _add_splits(sums, totals, sums_ptr, totals_ptr, high, last, 1, dims, D, BLOCK_N, WEIGHTED)

    weight = tl.sum(totals) if WEIGHTED else (end - begin).to(tl.float64)
    moves = weight > 0
    mean = tl.sum(sums, 0) / tl.where(moves, weight, 1.0)
    if ITERATING:
        moves &= tl.load(frozen_ptr + problem) == 0
    new = tl.where(moves, mean.to(old.dtype), old)
    tl.debug_barrier()  # every thread has its `old` before any overwrites it
    tl.store(means_ptr + cluster * D + dims, new, mask=dims < D)
    tl.store(cluster_weights_ptr + cluster, weight, mask=part == 0)
    if ITERATING:
        tl.store(previous_ptr + cluster * D + dims, old, mask=dims < D)
        step = to_float64(new) - to_float64(old)
        smallest = tl.full([], 1 << 52, tl.int64).to(tl.float64, bitcast=True)  # a move counts even if it underflows
        tl.store(shifts_ptr + tl.program_id(0), tl.sum(tl.where(step != 0, tl.maximum(step * step, smallest), 0.0)))


@triton.jit(do_not_specialize=["k"])
def report_iteration(
    shifts_ptr: tl.tensor, cluster_weights_ptr: tl.tensor, report_ptr: tl.tensor, k: tl.int32,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """report[b] = (Σ shifts[b], the number of zeros in cluster_weights[b]), as float64 [B, 2]."""
    problem = tl.program_id(0).to(tl.int64)
    shifts = tl.zeros([BLOCK], tl.float64)
    empties = tl.zeros([BLOCK], tl.int32)
    for first in range(0, k, BLOCK):
        clusters = first + tl.arange(0, BLOCK)
        for part in tl.static_range(PARTS):
            shifts += tl.load(shifts_ptr + (problem * PARTS + part) * k + clusters, mask=clusters < k, other=0.0)
        weights = tl.load(cluster_weights_ptr + problem * k + clusters, mask=clusters < k, other=1.0)
        empties += (weights == 0).to(tl.int32)
    tl.store(report_ptr + 2 * problem, tl.sum(shifts))
    tl.store(report_ptr + 2 * problem + 1, tl.sum(empties).to(tl.float64))
