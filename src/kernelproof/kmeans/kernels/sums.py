"""Means over rows sorted by label, in float64 and in a fixed order.

The sorted rows are cut into equal spans, so that a large cluster is shared among many programs. A span belongs to the
cluster of its first row. `sum_spans` sums that cluster's rows in it, `sum_stretches` gathers long runs of spans, and
`finish_means` adds to these the rows that come before the cluster's first span.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import load_float64, load_per_row, row_addresses, to_float64

STRETCH = tl.constexpr(32)  # spans
AT_ONCE = tl.constexpr(8)  # loads in flight together


@triton.jit
def _sum_rows(
    values: tl.tensor, batch_stride: tl.tensor, row_stride: tl.tensor, inverse_norms: tl.tensor, weights: tl.tensor,
    order: tl.tensor, n: tl.tensor, problem: tl.tensor, begin: tl.tensor, end: tl.tensor, dims: tl.tensor,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
    COSINE: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Partial sums [ROWS, DIMS] and weights [ROWS] of the sorted rows from `begin` to `end`."""
    sums = tl.zeros([ROWS, DIMS], tl.float64)
    totals = tl.zeros([ROWS], tl.float64)
    for first in tl.range(begin, end, AT_ONCE * ROWS, num_stages=1):
        for step in tl.static_range(AT_ONCE):
            places = first + step * ROWS + tl.arange(0, ROWS)
            live = places < end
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


@triton.jit
def _add_spans(
    sums: tl.tensor, totals: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor, begin: tl.tensor, end: tl.tensor,
    step: tl.constexpr, dims: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    for first in tl.range(begin, end, ROWS * step, loop_unroll_factor=2):
        spans = (tl.arange(0, ROWS) * step + first).to(tl.int64)
        mask = (spans < end)[:, None] & (dims[None, :] < D)
        sums += tl.load(span_sums + spans[:, None] * D + dims[None, :], mask=mask, other=0.0)
        if WEIGHTED:
            totals += tl.load(span_weights + spans, mask=spans < end, other=0.0)
    return sums, totals


@triton.jit
def _store_span(
    sums: tl.tensor, totals: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor, dims: tl.tensor, D: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(span_sums + dims, tl.sum(sums, 0), mask=dims < D)
    if WEIGHTED:
        tl.store(span_weights, tl.sum(totals))


@triton.jit
def _end_of_cluster(
    labels: tl.tensor, order: tl.tensor, starts: tl.tensor, n: tl.tensor, k: tl.tensor, problem: tl.tensor,
    place: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Where the cluster of the row at this sorted place ends; 0 if it has none."""
    label = tl.load(labels + problem * n + tl.load(order + problem * n + place))
    return tl.load(starts + problem * (k + 1) + label + 1, mask=(label >= 0) & (label < k), other=0)


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "k", "span"])
def sum_spans(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, weights: tl.tensor,
    labels: tl.tensor, order: tl.tensor, starts: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor,
    n: tl.int32, k: tl.int32, span: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
    COSINE: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each part of each span. A part is DIMS dimensions, and has its own copy of the weights."""
    parts: tl.constexpr = (D + DIMS - 1) // DIMS
    number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    problem, begin = (number // tl.cdiv(n, span)).to(tl.int64), number % tl.cdiv(n, span) * span
    end = tl.minimum(begin + span, _end_of_cluster(labels, order, starts, n, k, problem, begin))
    dims = part * DIMS + tl.arange(0, DIMS)
    sums, totals = _sum_rows(
        values, batch_stride, row_stride, inverse_norms, weights, order, n, problem, begin, end, dims,
        D, VECTOR, ROWS, DIMS, COSINE, WEIGHTED,
    )  # fmt: skip
    span_weights += (problem * (parts - 1) + part) * tl.cdiv(n, span)
    _store_span(sums, totals, span_sums + number.to(tl.int64) * D, span_weights + number, dims, D, WEIGHTED)


@triton.jit(do_not_specialize=["n", "k", "span"])
def sum_stretches(
    labels: tl.tensor, order: tl.tensor, starts: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor,
    n: tl.int32, k: tl.int32, span: tl.int32,
    D: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each part of each STRETCH spans. If one cluster owns them all, the first gets their sum."""
    parts: tl.constexpr = (D + DIMS - 1) // DIMS
    number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    spans = tl.cdiv(n, span)
    problem, first = (number // tl.cdiv(spans, STRETCH)).to(tl.int64), number % tl.cdiv(spans, STRETCH) * STRETCH
    if tl.cdiv(_end_of_cluster(labels, order, starts, n, k, problem, first * span), span) >= first + STRETCH:
        dims = part * DIMS + tl.arange(0, DIMS)
        span_sums += (problem * spans + first) * D
        span_weights += (problem * parts + part) * spans + first
        sums, totals = tl.zeros([ROWS, DIMS], tl.float64), tl.zeros([ROWS], tl.float64)
        sums, totals = _add_spans(sums, totals, span_sums, span_weights, 0, STRETCH, 1, dims, D, ROWS, WEIGHTED)
        _store_span(sums, totals, span_sums, span_weights, dims, D, WEIGHTED)


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "k", "span"])
def finish_means(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, weights: tl.tensor,
    order: tl.tensor, starts: tl.tensor, span_sums: tl.tensor, span_weights: tl.tensor, frozen: tl.tensor,
    centroids: tl.tensor, previous: tl.tensor, means: tl.tensor, cluster_weights: tl.tensor, movements: tl.tensor,
    n: tl.int32, k: tl.int32, span: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
    COSINE: tl.constexpr, WEIGHTED: tl.constexpr, ITERATING: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each part of each cluster. `means` may be `centroids`.

    When ITERATING it also spares frozen problems, keeps the `previous` centres, and notes each squared movement.
    """
    parts: tl.constexpr = (D + DIMS - 1) // DIMS
    cluster, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    problem = (tl.program_id(0) // parts // k).to(tl.int64)
    dims = part * DIMS + tl.arange(0, DIMS)
    begin, end = tl.load(starts + cluster + problem), tl.load(starts + cluster + problem + 1)
    old = tl.load(centroids + cluster * D + dims, mask=dims < D, other=0.0)
    first, last = tl.cdiv(begin, span), tl.cdiv(end, span)
    sums, totals = _sum_rows(
        values, batch_stride, row_stride, inverse_norms, weights, order, n, problem,
        begin, tl.minimum(end, first * span), dims, D, VECTOR, ROWS, DIMS, COSINE, WEIGHTED,
    )  # fmt: skip
    span_sums += problem * tl.cdiv(n, span) * D
    span_weights += (problem * parts + part) * tl.cdiv(n, span)
    low = tl.minimum(tl.cdiv(first, STRETCH) * STRETCH, last)  # whole stretches lie between these two
    high = tl.maximum(last // STRETCH * STRETCH, low)
    sums, totals = _add_spans(sums, totals, span_sums, span_weights, first, low, 1, dims, D, ROWS, WEIGHTED)
    sums, totals = _add_spans(sums, totals, span_sums, span_weights, low, high, STRETCH, dims, D, ROWS, WEIGHTED)
    sums, totals = _add_spans(sums, totals, span_sums, span_weights, high, last, 1, dims, D, ROWS, WEIGHTED)

    weight = tl.sum(totals) if WEIGHTED else (end - begin).to(tl.float64)
    moves = weight > 0
    mean = tl.sum(sums, 0) / tl.where(moves, weight, 1.0)
    if ITERATING:
        moves &= tl.load(frozen + problem) == 0
    new = tl.where(moves, mean.to(old.dtype), old)
    tl.debug_barrier()  # every thread has its `old` before any overwrites it
    tl.store(means + cluster * D + dims, new, mask=dims < D)
    tl.store(cluster_weights + cluster, weight, mask=part == 0)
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
            shifts += tl.load(movements + (problem * PARTS + part) * k + clusters, mask=clusters < k, other=0.0)
        empties += (tl.load(cluster_weights + problem * k + clusters, mask=clusters < k, other=1.0) == 0).to(tl.int32)
    tl.store(report + 2 * problem, tl.sum(shifts))
    tl.store(report + 2 * problem + 1, tl.sum(empties).to(tl.float64))
