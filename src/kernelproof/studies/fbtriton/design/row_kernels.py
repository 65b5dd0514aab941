"""The published design's kernels that move rows: pooling, summing gradients and the optimizer.

Each program is a CTA of one warp per 256 columns, and holds one row at a time in registers. The update kernels stride a
fixed grid over a count in global memory, and the chunks of a long segment meet through relaxed atomic adds.

`layout_ptr` has a line of FIELDS numbers for each table. Elements and columns are counted there in QUADs, which proves
the alignment that vectorized loads need.
"""

import triton
import triton.language as tl

QUAD = tl.constexpr(4)
FIELDS = tl.constexpr(5)
FIRST_ROW, ROWS, FIRST_QUAD, ROW_QUADS, OUTPUT_QUAD = (tl.constexpr(field) for field in range(5))
SPAN = tl.constexpr(4)  # numbers that describe a segment or a chunk
AT_ONCE = tl.constexpr(4)  # rows in flight together
NEIGHBOURS = tl.constexpr(8)  # consecutive short segments per program at most, whose indices share cache lines


@triton.jit
def load_bounds(offsets_ptr: tl.tensor, lookups: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bag's first lookup and its end, kept inside the indices whatever the offsets say."""
    begin = tl.minimum(tl.maximum(tl.load(offsets_ptr, mask=live, other=0), 0), lookups)
    end = tl.minimum(tl.maximum(tl.load(offsets_ptr + 1, mask=live, other=0), begin), lookups)
    return begin.to(tl.int32), end.to(tl.int32)


@triton.jit
def load_span(spans_ptr: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A stretch of the sorted lookups: begin, end, table, and a segment's row or a chunk's long segment."""
    span_ptr = spans_ptr + tl.cast(number, tl.int64) * SPAN
    return tl.load(span_ptr), tl.load(span_ptr + 1), tl.load(span_ptr + 2), tl.load(span_ptr + 3)


@triton.jit
def _columns(line_ptr: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dim = tl.load(line_ptr + ROW_QUADS).to(tl.int32) * QUAD
    columns = tl.arange(0, BLOCK)
    return dim, columns, columns < dim


@triton.jit
def _add_rows(
    total: tl.tensor, first_row_ptr: tl.tensor, stride: tl.tensor, inside: tl.tensor, rows: tl.tensor,
    ids_ptr: tl.tensor, scales_ptr: tl.tensor, place: tl.tensor, COUNT: tl.constexpr, WEIGHTED: tl.constexpr,
    GUARDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for step in tl.static_range(COUNT):
        row = tl.load(ids_ptr + place + step).to(tl.int64)
        mask = inside & (row.to(tl.uint64) < rows.to(tl.uint64)) if GUARDED else inside
        values = tl.load(first_row_ptr + row * stride, mask=mask, other=0.0).to(tl.float32)
        total += values * tl.load(scales_ptr + place + step) if WEIGHTED else values
    return total


@triton.jit
def _sum_rows(
    first_row_ptr: tl.tensor, stride: tl.tensor, inside: tl.tensor, rows: tl.tensor, ids_ptr: tl.tensor,
    scales_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
    GUARDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the rows named by ids_ptr[begin:end]. When GUARDED it skips any outside [0, rows)."""
    total = tl.zeros([BLOCK], tl.float32)
    rest = end - (end - begin) % AT_ONCE
    for place in range(begin, rest, AT_ONCE):
        total = _add_rows(
            total, first_row_ptr, stride, inside, rows, ids_ptr, scales_ptr, place, AT_ONCE, WEIGHTED, GUARDED
        )
    for place in range(rest, end):
        total = _add_rows(total, first_row_ptr, stride, inside, rows, ids_ptr, scales_ptr, place, 1, WEIGHTED, GUARDED)
    return total


@triton.jit(do_not_specialize=["indices_ptr", "offsets_ptr", "scales_ptr", "lookups", "batch", "output_quads", "bags"])
def pool_bags(
    weights_ptr: tl.tensor, layout_ptr: tl.tensor, indices_ptr: tl.tensor, offsets_ptr: tl.tensor,
    scales_ptr: tl.tensor, output_ptr: tl.tensor, lookups: tl.int32, batch: tl.int32, output_quads: tl.int32,
    bags: tl.int32, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each `bags` bags of each table."""
    first, table = tl.program_id(0) * bags, tl.program_id(1)
    line_ptr = layout_ptr + table * FIELDS
    dim, columns, inside = _columns(line_ptr, BLOCK)
    rows = tl.load(line_ptr + ROWS)
    first_row_ptr = weights_ptr + tl.load(line_ptr + FIRST_QUAD) * QUAD + columns
    first_output_ptr = output_ptr + tl.load(line_ptr + OUTPUT_QUAD) * QUAD + columns
    for sample in range(first, tl.minimum(first + bags, batch)):
        begin, end = load_bounds(offsets_ptr + table.to(tl.int64) * batch + sample, lookups, sample < batch)
        total = _sum_rows(first_row_ptr, dim, inside, rows, indices_ptr, scales_ptr, begin, end, BLOCK, WEIGHTED, True)
        tl.store(first_output_ptr + output_quads.to(tl.int64) * QUAD * sample, total, mask=inside)


@triton.jit
def _sum_gradients(
    grad_ptr: tl.tensor, output_quads: tl.tensor, line_ptr: tl.tensor, samples_ptr: tl.tensor,
    scales_ptr: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    _, columns, inside = _columns(line_ptr, BLOCK)
    first_row_ptr = grad_ptr + tl.load(line_ptr + OUTPUT_QUAD) * QUAD + columns
    return _sum_rows(
        first_row_ptr, output_quads * QUAD, inside, 0, samples_ptr, scales_ptr, begin, end, BLOCK, WEIGHTED, False
    )


@triton.jit
def _row_and_momentum(
    weights_ptr: tl.tensor, momentum_ptr: tl.tensor, line_ptr: tl.tensor, row: tl.tensor, dim: tl.tensor,
    columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    first = tl.load(line_ptr + FIRST_QUAD) * QUAD + row.to(tl.int64) * dim
    return weights_ptr + first + columns, momentum_ptr + tl.load(line_ptr + FIRST_ROW) + row


@triton.jit
def _adagrad(
    values: tl.tensor, squares: tl.tensor, total: tl.tensor, dim: tl.tensor, lr: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """s += mean(g²); w -= lr·g / (√s + eps)."""
    squares += tl.sum(total * total) / dim
    return (values.to(tl.float32) - lr / (tl.sqrt(squares) + eps) * total).to(values.dtype), squares


@triton.jit(do_not_specialize=["count_ptr", "output_quads"])
def update_short_segments(
    weights_ptr: tl.tensor, momentum_ptr: tl.tensor, layout_ptr: tl.tensor, grad_ptr: tl.tensor,
    samples_ptr: tl.tensor, scales_ptr: tl.tensor, segments_ptr: tl.tensor, count_ptr: tl.tensor,
    output_quads: tl.int32, lr: tl.float32, eps: tl.float32, BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program streams a whole segment and updates its row."""
    last = tl.load(count_ptr)
    share = tl.minimum(tl.maximum(last // tl.num_programs(0), 1), NEIGHBOURS)
    for first in range(tl.program_id(0) * share, last, tl.num_programs(0) * share):
        for number in range(first, tl.minimum(first + share, last)):
            begin, end, table, row = load_span(segments_ptr, number)
            line_ptr = layout_ptr + table * FIELDS
            dim, columns, inside = _columns(line_ptr, BLOCK)
            values_ptr, squares_ptr = _row_and_momentum(weights_ptr, momentum_ptr, line_ptr, row, dim, columns)
            values, squares = tl.load(values_ptr, mask=inside), tl.load(squares_ptr)  # in flight during the sum
            total = _sum_gradients(
                grad_ptr, output_quads, line_ptr, samples_ptr, scales_ptr, begin, end, BLOCK, WEIGHTED
            )
            values, squares = _adagrad(values, squares, total, dim, lr, eps)
            tl.store(values_ptr, values, mask=inside)
            tl.store(squares_ptr, squares)


@triton.jit(do_not_specialize=["count_ptr", "output_quads", "sum_quads"])
def sum_chunks(
    layout_ptr: tl.tensor, grad_ptr: tl.tensor, samples_ptr: tl.tensor, scales_ptr: tl.tensor,
    chunks_ptr: tl.tensor, count_ptr: tl.tensor, sums_ptr: tl.tensor, output_quads: tl.int32, sum_quads: tl.int32,
    BLOCK: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """One program streams a chunk and adds it to its long segment's line of `sums_ptr`."""
    for number in range(tl.program_id(0), tl.load(count_ptr), tl.num_programs(0)):
        begin, end, table, segment = load_span(chunks_ptr, number)
        line_ptr = layout_ptr + table * FIELDS
        _, columns, inside = _columns(line_ptr, BLOCK)
        total = _sum_gradients(grad_ptr, output_quads, line_ptr, samples_ptr, scales_ptr, begin, end, BLOCK, WEIGHTED)
        tl.atomic_add(sums_ptr + segment.to(tl.int64) * sum_quads * QUAD + columns, total, mask=inside, sem="relaxed")


@triton.jit(do_not_specialize=["count_ptr", "sum_quads"])
def update_long_segments(
    weights_ptr: tl.tensor, momentum_ptr: tl.tensor, layout_ptr: tl.tensor, segments_ptr: tl.tensor,
    count_ptr: tl.tensor, sums_ptr: tl.tensor, sum_quads: tl.int32, lr: tl.float32, eps: tl.float32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for number in range(tl.program_id(0), tl.load(count_ptr), tl.num_programs(0)):
        _, _, table, row = load_span(segments_ptr, number)
        line_ptr = layout_ptr + table * FIELDS
        dim, columns, inside = _columns(line_ptr, BLOCK)
        values_ptr, squares_ptr = _row_and_momentum(weights_ptr, momentum_ptr, line_ptr, row, dim, columns)
        total = tl.load(sums_ptr + sum_quads.to(tl.int64) * QUAD * number + columns, mask=inside, other=0.0)
        values, squares = _adagrad(tl.load(values_ptr, mask=inside), tl.load(squares_ptr), total, dim, lr, eps)
        tl.store(values_ptr, values, mask=inside)
        tl.store(squares_ptr, squares)
