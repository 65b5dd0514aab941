"""Means over rows sorted by label, in float64 and in a fixed order.

The sorted rows are cut into equal spans. `sum_spans` sums those that lie inside one cluster, so that a large cluster
is shared among many programs; `finish_means` adds each cluster's spans and the rows at its two ends.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.rows import load_float64, load_per_row, row_addresses, to_float64


@triton.jit
def _sum_rows(
    values: tl.tensor, batch_stride: tl.tensor, row_stride: tl.tensor, inverse_norms: tl.tensor, weights: tl.tensor,
    order: tl.tensor, n: tl.tensor, problem: tl.tensor, begin: tl.tensor, count: tl.tensor, gap_begin: tl.tensor,
    gap: tl.tensor, dims: tl.tensor,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    STAGES: tl.constexpr, COSINE: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Partial sums [ROWS, DIMS] and weights [ROWS] of `count` sorted places from `begin`, stepping over a gap."""
    sums = tl.zeros([ROWS, DIMS], tl.float64)
    totals = tl.zeros([ROWS], tl.float64)
    for first in tl.range(0, count, AT_ONCE * ROWS, num_stages=STAGES):
        for step in tl.static_range(AT_ONCE):
            taken = first + step * ROWS + tl.arange(0, ROWS)
            live = taken < count
            places = begin + taken + tl.where(begin + taken >= gap_begin, gap, 0)
            rows = tl.load(order + problem * n + places, mask=live, other=0)
            addresses = row_addresses(values, batch_stride, row_stride, problem, rows, VECTOR)
            norms = load_per_row(inverse_norms, problem * n + rows, live, COSINE)
            x = load_float64(addresses[:, None] + dims[None, :], live[:, None] & (dims[None, :] < D), norms, COSINE)
            if WEIGHTED:
                weight = tl.load(weights + problem * n + rows, mask=live, other=0.0)
                x *= weight[:, None]
                totals += weight
            sums += x
    return sums, totals


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "span"])
def sum_spans(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, weights: tl.tensor,
    labels: tl.tensor, order: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor, n: tl.int32, span: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    STAGES: tl.constexpr, COSINE: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each DIMS dimensions of each whole span."""
    parts: tl.constexpr = (D + DIMS - 1) // DIMS
    number = (tl.program_id(0) // parts).to(tl.int64)
    spans = tl.maximum(n // span, 1)
    problem, begin = number // spans, (number % spans).to(tl.int32) * span
    if begin + span <= n:
        labels += problem * n
        first_label = tl.load(labels + tl.load(order + problem * n + begin))
        if first_label == tl.load(labels + tl.load(order + problem * n + begin + span - 1)):
            dims = tl.program_id(0) % parts * DIMS + tl.arange(0, DIMS)
            sums, totals = _sum_rows(
                values, batch_stride, row_stride, inverse_norms, weights, order, n, problem, begin, span, 0, 0, dims,
                D, VECTOR, ROWS, DIMS, AT_ONCE, STAGES, COSINE, WEIGHTED,
            )  # fmt: skip
            tl.store(span_sums + number * D + dims, tl.sum(sums, 0), mask=dims < D)
            if WEIGHTED:
                tl.store(span_weights + number, tl.sum(totals), mask=tl.program_id(0) % parts == 0)


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "k", "span"])
def finish_means(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, weights: tl.tensor,
    order: tl.tensor, starts: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor, frozen: tl.tensor,
    centroids: tl.tensor, previous: tl.tensor, means: tl.tensor, cluster_weights: tl.tensor, movements: tl.tensor,
    n: tl.int32, k: tl.int32, span: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    STAGES: tl.constexpr, COSINE: tl.constexpr, WEIGHTED: tl.constexpr, ITERATING: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each DIMS dimensions of each cluster. `means` may be `centroids`.

    When ITERATING it also spares frozen problems, keeps the `previous` centres, and notes each squared movement.
    """
    parts: tl.constexpr = (D + DIMS - 1) // DIMS
    cluster = (tl.program_id(0) // parts).to(tl.int64)
    problem = cluster // k
    dims = tl.program_id(0) % parts * DIMS + tl.arange(0, DIMS)
    begin, end = tl.load(starts + cluster + problem), tl.load(starts + cluster + problem + 1)
    old = tl.load(centroids + cluster * D + dims, mask=dims < D, other=0.0)
    first_span = tl.cdiv(begin, span)
    whole_spans = tl.maximum(end // span - first_span, 0)
    sums, totals = _sum_rows(
        values, batch_stride, row_stride, inverse_norms, weights, order, n, problem,
        begin, end - begin - whole_spans * span, first_span * span, whole_spans * span, dims,
        D, VECTOR, ROWS, DIMS, AT_ONCE, STAGES, COSINE, WEIGHTED,
    )  # fmt: skip
    for first in tl.range(0, whole_spans, ROWS, loop_unroll_factor=2):
        taken = first + tl.arange(0, ROWS)
        numbers = problem * (n // span) + first_span + taken
        mask = (taken < whole_spans)[:, None] & (dims[None, :] < D)
        sums += tl.load(span_sums + numbers[:, None] * D + dims[None, :], mask=mask, other=0.0)
        if WEIGHTED:
            totals += tl.load(span_weights + numbers, mask=taken < whole_spans, other=0.0)

    weight = tl.sum(totals) if WEIGHTED else (end - begin).to(tl.float64)
    moves = weight > 0
    mean = tl.sum(sums, 0) / tl.where(moves, weight, 1.0)
    if old.dtype != tl.float64:
        mean = mean.to(tl.float32)
    if ITERATING:
        moves &= tl.load(frozen + problem) == 0
    new = tl.where(moves, mean.to(old.dtype), old)
    tl.debug_barrier()  # every thread has its `old` before any overwrites it
    tl.store(means + cluster * D + dims, new, mask=dims < D)
    tl.store(cluster_weights + cluster, weight, mask=tl.program_id(0) % parts == 0)
    if ITERATING:
        tl.store(previous + cluster * D + dims, old, mask=dims < D)
        step = to_float64(new) - to_float64(old)
        smallest = tl.full([], 1 << 52, tl.int64).to(tl.float64, bitcast=True)  # a move counts even if it underflows
        tl.store(movements + tl.program_id(0), tl.sum(tl.where(step != 0, tl.maximum(step * step, smallest), 0.0)))


@triton.jit(do_not_specialize=["k"])
def report_iteration(
    movements: tl.tensor, cluster_weights: tl.tensor, report: tl.tensor, k: tl.int32,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per problem: its summed squared shift, and its number of empty clusters."""
    problem = tl.program_id(0).to(tl.int64)
    shifts = tl.zeros([BLOCK], tl.float64)
    empties = tl.zeros([BLOCK], tl.int32)
    for first in range(0, k, BLOCK):
        clusters = first + tl.arange(0, BLOCK)
        for part in tl.static_range(PARTS):
            shifts += tl.load(movements + (problem * k + clusters) * PARTS + part, mask=clusters < k, other=0.0)
        empties += (tl.load(cluster_weights + problem * k + clusters, mask=clusters < k, other=1.0) == 0).to(tl.int32)
    tl.store(report + 2 * problem, tl.sum(shifts))
    tl.store(report + 2 * problem + 1, tl.sum(empties).to(tl.float64))
