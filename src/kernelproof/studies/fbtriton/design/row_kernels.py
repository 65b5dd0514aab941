"""The published design's kernels that move rows: pooling, summing gradients and the optimizer.

A program works on one row at a time, four columns to a thread. `layout` has a line of FIELDS numbers for each table.
Elements and columns are counted there in QUADs, which shows the compiler that it may use vector loads.
"""

import triton
import triton.language as tl

QUAD = tl.constexpr(4)
FIELDS = tl.constexpr(5)
FIRST_ROW, ROWS, FIRST_QUAD, ROW_QUADS, OUTPUT_QUAD = (tl.constexpr(field) for field in range(5))
SPAN = tl.constexpr(4)  # numbers that describe a run or a chunk
AT_ONCE = tl.constexpr(4)  # rows in flight together
NEIGHBOURS = tl.constexpr(8)  # consecutive short runs that a program takes at most, whose indices share cache lines


@triton.jit
def load_bounds(offsets: tl.tensor, lookups: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bag's first lookup and its end, kept inside the indices whatever the offsets say."""
    begin = tl.minimum(tl.maximum(tl.load(offsets, mask=live, other=0), 0), lookups)
    end = tl.minimum(tl.maximum(tl.load(offsets + 1, mask=live, other=0), begin), lookups)
    return begin.to(tl.int32), end.to(tl.int32)


@triton.jit
def load_span(spans: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A stretch of the sorted lookups: begin, end, table, and a run's row or a chunk's long run."""
    span = spans + tl.cast(number, tl.int64) * SPAN
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def _columns(line: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dim = tl.load(line + ROW_QUADS).to(tl.int32) * QUAD
    columns = tl.arange(0, BLOCK)
    return dim, columns, columns < dim


@triton.jit
def _add_rows(
    total: tl.tensor, first_row: tl.tensor, stride: tl.tensor, inside: tl.tensor, rows: tl.tensor, picks: tl.tensor,
    scales: tl.tensor, place: tl.tensor, COUNT: tl.constexpr, WEIGHTED: tl.constexpr, GUARDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for step in tl.static_range(COUNT):
        row = tl.load(picks + place + step).to(tl.int64)
        mask = inside & (row.to(tl.uint64) < rows.to(tl.uint64)) if GUARDED else inside
        values = tl.load(first_row + row * stride, mask=mask, other=0.0).to(tl.float32)
        total += values * tl.load(scales + place + step) if WEIGHTED else values
    return total


@triton.jit
def _sum_rows(
    first_row: tl.tensor, stride: tl.tensor, inside: tl.tensor, rows: tl.tensor, picks: tl.tensor, scales: tl.tensor,
    begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr, GUARDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the rows named by picks[begin:end]. When GUARDED it skips any outside [0, rows)."""
    total = tl.zeros([BLOCK], tl.float32)
    rest = end - (end - begin) % AT_ONCE
    for place in range(begin, rest, AT_ONCE):
        total = _add_rows(total, first_row, stride, inside, rows, picks, scales, place, AT_ONCE, WEIGHTED, GUARDED)
    for place in range(rest, end):
        total = _add_rows(total, first_row, stride, inside, rows, picks, scales, place, 1, WEIGHTED, GUARDED)
    return total


@triton.jit(do_not_specialize=["indices", "offsets", "scales", "lookups", "batch", "output_quads", "bags"])
def pool_bags(
    weights: tl.tensor, layout: tl.tensor, indices: tl.tensor, offsets: tl.tensor, scales: tl.tensor, output: tl.tensor,
    lookups: tl.int32, batch: tl.int32, output_quads: tl.int32, bags: tl.int32,
    BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each `bags` bags of each table."""
    first, table = tl.program_id(0) * bags, tl.program_id(1)
    line = layout + table * FIELDS
    dim, columns, inside = _columns(line, BLOCK)
    rows = tl.load(line + ROWS)
    first_row = weights + tl.load(line + FIRST_QUAD) * QUAD + columns
    first_output = output + tl.load(line + OUTPUT_QUAD) * QUAD + columns
    for sample in range(first, tl.minimum(first + bags, batch)):
        begin, end = load_bounds(offsets + table.to(tl.int64) * batch + sample, lookups, sample < batch)
        total = _sum_rows(first_row, dim, inside, rows, indices, scales, begin, end, BLOCK, WEIGHTED, True)
        tl.store(first_output + output_quads.to(tl.int64) * QUAD * sample, total, mask=inside)


@triton.jit
def _sum_gradients(
    gradient: tl.tensor, output_quads: tl.tensor, line: tl.tensor, samples: tl.tensor, scales: tl.tensor,
    begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    _, columns, inside = _columns(line, BLOCK)
    first_row = gradient + tl.load(line + OUTPUT_QUAD) * QUAD + columns
    return _sum_rows(first_row, output_quads * QUAD, inside, 0, samples, scales, begin, end, BLOCK, WEIGHTED, False)


@triton.jit
def _row_and_momentum(
    weights: tl.tensor, momentum: tl.tensor, line: tl.tensor, row: tl.tensor, dim: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(line + FIRST_QUAD) * QUAD + row.to(tl.int64) * dim
    return weights + first + columns, momentum + tl.load(line + FIRST_ROW) + row


@triton.jit
def _adagrad(
    values: tl.tensor, squares: tl.tensor, total: tl.tensor, dim: tl.tensor, lr: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """s += mean(g²); w -= lr·g / (√s + eps)."""
    squares += tl.sum(total * total) / dim
    return (values.to(tl.float32) - lr / (tl.sqrt(squares) + eps) * total).to(values.dtype), squares


@triton.jit(do_not_specialize=["count", "output_quads"])
def update_short_runs(
    weights: tl.tensor, momentum: tl.tensor, layout: tl.tensor, gradient: tl.tensor, samples: tl.tensor,
    scales: tl.tensor, runs: tl.tensor, count: tl.tensor, output_quads: tl.int32, lr: tl.float32, eps: tl.float32,
    BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program streams a whole run and updates its row."""
    last = tl.load(count)
    share = tl.minimum(tl.maximum(last // tl.num_programs(0), 1), NEIGHBOURS)
    for first in range(tl.program_id(0) * share, last, tl.num_programs(0) * share):
        for number in range(first, tl.minimum(first + share, last)):
            begin, end, table, row = load_span(runs, number)
            line = layout + table * FIELDS
            dim, columns, inside = _columns(line, BLOCK)
            values_at, squares_at = _row_and_momentum(weights, momentum, line, row, dim, columns)
            values, squares = tl.load(values_at, mask=inside), tl.load(squares_at)  # in flight while the run streams
            total = _sum_gradients(gradient, output_quads, line, samples, scales, begin, end, BLOCK, WEIGHTED)
            values, squares = _adagrad(values, squares, total, dim, lr, eps)
            tl.store(values_at, values, mask=inside)
            tl.store(squares_at, squares)


@triton.jit(do_not_specialize=["count", "output_quads", "sum_quads"])
def sum_chunks(
    layout: tl.tensor, gradient: tl.tensor, samples: tl.tensor, scales: tl.tensor, chunks: tl.tensor, count: tl.tensor,
    sums: tl.tensor, output_quads: tl.int32, sum_quads: tl.int32, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program streams a chunk and adds it to its long run's line of `sums`."""
    for number in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        begin, end, table, run = load_span(chunks, number)
        line = layout + table * FIELDS
        _, columns, inside = _columns(line, BLOCK)
        total = _sum_gradients(gradient, output_quads, line, samples, scales, begin, end, BLOCK, WEIGHTED)
        tl.atomic_add(sums + run.to(tl.int64) * sum_quads * QUAD + columns, total, mask=inside, sem="relaxed")


@triton.jit(do_not_specialize=["count", "sum_quads"])
def update_long_runs(
    weights: tl.tensor, momentum: tl.tensor, layout: tl.tensor, runs: tl.tensor, count: tl.tensor, sums: tl.tensor,
    sum_quads: tl.int32, lr: tl.float32, eps: tl.float32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for number in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        _, _, table, row = load_span(runs, number)
        line = layout + table * FIELDS
        dim, columns, inside = _columns(line, BLOCK)
        values_at, squares_at = _row_and_momentum(weights, momentum, line, row, dim, columns)
        total = tl.load(sums + sum_quads.to(tl.int64) * QUAD * number + columns, mask=inside, other=0.0)
        values, squares = _adagrad(tl.load(values_at, mask=inside), tl.load(squares_at), total, dim, lr, eps)
        tl.store(values_at, values, mask=inside)
        tl.store(squares_at, squares)
