"""Backward: sums each row's gradients in a fixed order, and steps the row once. segments.cuh defines a segment.

Given `norms_ptr`, the kernels step nothing, and write the norm of each row's gradient at its segment's first place.
"""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.finite import is_finite
from kernelproof.tbe.kernels.optimizers import prepare, read_rows, row_norms, step_rows
from kernelproof.tbe.kernels.rows import load_width, locate
from kernelproof.tbe.kernels.structs import (
    BEGIN,
    DIMS,
    FIELDS,
    FIRST_TILE,
    PLACE_BITS,
    PLACE_MASK,
    SEGMENTS,
    TABLE,
    TABLE_BEGIN,
)


@triton.jit
def _add_gradients(
    sums: tl.tensor, lookups: tl.tuple, places: tl.tensor, ends: tl.tensor, width: tl.tensor, dims: tl.tensor,
    COUNT: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds COUNT gradients to each row of `sums`: those of the sorted lookups at `places`, and every STRIDE after."""
    grad_ptr, unit, sources_ptr, scales_ptrs = lookups
    starts: tl.tuple = ()
    found: tl.tuple = ()
    for step in tl.static_range(COUNT):
        starts += (tl.load(sources_ptr + places + step * STRIDE, mask=places + step * STRIDE < ends, other=0),)
    for step in tl.static_range(COUNT):
        mask = (places + step * STRIDE < ends)[:, None] & (dims < width)[None, :]
        found += (tl.load(locate(grad_ptr, starts[step], unit, dims), mask=mask, other=0.0),)
    for step in tl.static_range(COUNT):
        if len(scales_ptrs) > 0:
            scale = tl.load(scales_ptrs[0] + places + step * STRIDE, mask=places + step * STRIDE < ends, other=0.0)
            sums += found[step].to(tl.float32) * scale[:, None]
        else:
            sums += found[step].to(tl.float32)
    return sums


@triton.jit
def _stream_segments(
    table_ptr: tl.tensor, tile_ptr: tl.tensor, segments_ptr: tl.tensor, count: tl.tensor, shares: tl.tensor,
    lookups: tl.tuple, settings: tl.tuple, norms_ptr: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr,
    RULE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = BLOCKS[KIND]
    ptrs, coefficients = prepare(table_ptr, tl.load(tile_ptr + TABLE), settings, RULE)
    width, dims = load_width(table_ptr, BLOCK), tl.arange(0, BLOCK.dims)
    begin, segments_ptr = tl.load(tile_ptr + BEGIN), segments_ptr.to(tl.pointer_type(tl.int64))
    share = tl.cdiv(count, shares * BLOCK.rows) * BLOCK.rows
    first_segment = tl.program_id(0) % shares * share
    end_segment = tl.minimum(first_segment + share, count)
    segments = first_segment + tl.arange(0, BLOCK.rows)
    ahead = tl.load(segments_ptr + begin + segments, mask=segments < end_segment, other=0)
    for first in tl.range(first_segment, end_segment, BLOCK.rows, num_stages=1):
        rows, extents = ahead.to(tl.int32), (ahead >> 32).to(tl.int32)
        lengths, places = extents >> PLACE_BITS, begin + (extents & PLACE_MASK)
        if norms_ptr is None:
            found = read_rows(ptrs, rows, lengths > 0, width, dims, RULE)
        segments = first + BLOCK.rows + tl.arange(0, BLOCK.rows)
        ahead = tl.load(segments_ptr + begin + segments, mask=segments < end_segment, other=0)

        sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        sums = _add_gradients(sums, lookups, places, places + lengths, width, dims, 1, 1)
        for done in tl.range(1, tl.max(lengths), BLOCK.at_once, num_stages=1):
            sums = _add_gradients(sums, lookups, places + done, places + lengths, width, dims, BLOCK.at_once, 1)
        if norms_ptr is None:
            step_rows(ptrs, coefficients, found, sums, rows, lengths > 0, width, dims, RULE)
        else:
            tl.store(norms_ptr + places, row_norms(sums * coefficients[0], RULE), mask=lengths > 0)


@triton.jit(do_not_specialize=["unit", "shares"])
def update_short_segments(
    tables_ptr: tl.tensor, tiles_ptr: tl.tensor, grad_ptr: tl.tensor, unit: tl.tensor, sources_ptr: tl.tensor,
    scales_ptr: tl.tensor, settings: tl.tuple, norms_ptr: tl.tensor, segments_ptr: tl.tensor, shares: tl.tensor,
    BLOCKS: tl.constexpr, RULE: tl.constexpr, OUT_VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Steps each short segment's row with g = factor × Σ scales[i] × grad[sources[i] × unit × OUT_VECTOR :][:width].

    tables and tiles are structs. sources, scales (or None) and norms (or None) have an entry per sorted lookup.
    `settings` is unpacked in `prepare`. `shares` programs divide a tile's segments, and each takes several at a time.
    """
    tile_ptr = tiles_ptr + tl.program_id(0) // shares * FIELDS
    count = tl.load(tile_ptr + SEGMENTS)
    if (count > 0) & is_finite(tl.load(settings[0])):
        table_ptr = tables_ptr + tl.load(tile_ptr + TABLE) * FIELDS
        lookups = (
            grad_ptr,
            unit * OUT_VECTOR,
            sources_ptr,
            () if scales_ptr is None else (scales_ptr.to(tl.pointer_type(tl.float32)),),
        )
        for kind in tl.static_range(len(BLOCKS)):
            if tl.load(table_ptr + DIMS) == BLOCKS[kind].dims:
                _stream_segments(
                    table_ptr, tile_ptr, segments_ptr, count, shares, lookups, settings, norms_ptr, BLOCKS, kind, RULE
                )


@triton.jit
def _add_partials(
    partials_ptr: tl.tensor, row_stride: tl.tensor, first_chunk: tl.tensor, last_chunk: tl.tensor, width: tl.tensor,
    dims: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    AT_ONCE: tl.constexpr = BLOCK.at_once
    sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
    for first in tl.range(first_chunk, last_chunk + 1, BLOCK.rows * AT_ONCE, num_stages=1):
        for step in tl.static_range(AT_ONCE):
            chunks = first + step * BLOCK.rows + tl.arange(0, BLOCK.rows)
            ptrs = locate(partials_ptr, 2 * chunks + (chunks == first_chunk).to(tl.int32), row_stride, dims)
            mask = (chunks <= last_chunk)[:, None] & (dims < width)[None, :]
            sums += tl.load(ptrs, mask=mask, other=0.0, cache_modifier=".cg")  # other programs wrote them
    return tl.sum(sums, 0, keep_dims=True)


@triton.jit
def _sum_pieces(
    table_ptr: tl.tensor, tile_ptr: tl.tensor, chunks_ptr: tl.tensor, pieces_ptr: tl.tensor, count: tl.tensor,
    partials_ptr: tl.tensor, lookups: tl.tuple, settings: tl.tuple, norms_ptr: tl.tensor,
    BLOCKS: tl.constexpr, KIND: tl.constexpr, RULE: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = BLOCKS[KIND]
    number, table_begin = tl.load(tile_ptr + TABLE), tl.load(tile_ptr + TABLE_BEGIN)
    ptrs, coefficients = prepare(table_ptr, number, settings, RULE)
    width, dims = load_width(table_ptr, BLOCK), tl.arange(0, BLOCK.dims)
    # From here on, chunks are counted from the table's first.
    skipped = tl.load(tile_ptr + FIRST_TILE) * (TILE // CHUNK)
    chunk, arrivals_ptr = tl.program_id(0) - skipped, chunks_ptr + 2 * skipped + 1
    partials_ptr += (table_begin // CHUNK + number).to(tl.int64) * 2 * STRIDE
    chunk_begin = table_begin + chunk * CHUNK
    for piece in tl.range(0, count, num_stages=1):
        row = tl.load(pieces_ptr + 3 * piece) + tl.zeros([1], tl.int32)
        segment_begin, segment_end = tl.load(pieces_ptr + 3 * piece + 1), tl.load(pieces_ptr + 3 * piece + 2)
        if norms_ptr is None:
            found = read_rows(ptrs, row, row >= 0, width, dims, RULE)
        end = tl.minimum(segment_end, chunk_begin + CHUNK)
        sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        for first in tl.range(tl.maximum(segment_begin, chunk_begin), end, BLOCK.rows * BLOCK.at_once, num_stages=1):
            places = first + tl.arange(0, BLOCK.rows)
            sums = _add_gradients(sums, lookups, places, end, width, dims, BLOCK.at_once, BLOCK.rows)
        total = tl.sum(sums, 0, keep_dims=True)

        first_chunk, last_chunk = (segment_begin - table_begin) // CHUNK, (segment_end - 1 - table_begin) // CHUNK
        whole = first_chunk == last_chunk
        if not whole:
            # A chunk has two partial sums: of the segment that enters it, and of one that starts in it and leaves.
            partial_ptr = partials_ptr + (2 * chunk + (chunk == first_chunk).to(tl.int32)).to(tl.int64) * STRIDE
            tl.store(partial_ptr + dims[None, :], total, mask=(dims < width)[None, :])
            tl.debug_barrier()
            whole = tl.atomic_add(arrivals_ptr + 2 * first_chunk, 1, sem="acq_rel") == last_chunk - first_chunk
            if whole:  # the last to arrive finishes the segment
                tl.store(arrivals_ptr + 2 * first_chunk, 0)
                total = _add_partials(partials_ptr, STRIDE, first_chunk, last_chunk, width, dims, BLOCK)
        if whole:
            if norms_ptr is None:
                step_rows(ptrs, coefficients, found, total, row, row >= 0, width, dims, RULE)
            else:
                tl.store(norms_ptr + segment_begin + tl.arange(0, 1), row_norms(total * coefficients[0], RULE))


@triton.jit(do_not_specialize=["unit", "pieces_per_chunk"])
def update_long_segments(
    tables_ptr: tl.tensor, tiles_ptr: tl.tensor, grad_ptr: tl.tensor, unit: tl.tensor, sources_ptr: tl.tensor,
    scales_ptr: tl.tensor, settings: tl.tuple, norms_ptr: tl.tensor, chunks_ptr: tl.tensor, segments_ptr: tl.tensor,
    pieces_per_chunk: tl.tensor, partials_ptr: tl.tensor,
    BLOCKS: tl.constexpr, RULE: tl.constexpr, OUT_VECTOR: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The same for long segments, with one program per chunk of CHUNK lookups.

    chunks is [programs] Chunk structs, segments [programs, pieces_per_chunk] LongSegment structs, and partials has two
    rows of STRIDE floats per chunk. The last program to reach a segment's atomic counter adds its partials in order.
    """
    count = tl.load(chunks_ptr + 2 * tl.program_id(0))
    if (count > 0) & is_finite(tl.load(settings[0])):
        tile_ptr = tiles_ptr + tl.program_id(0) // (TILE // CHUNK) * FIELDS
        table_ptr = tables_ptr + tl.load(tile_ptr + TABLE) * FIELDS
        pieces_ptr = segments_ptr + tl.program_id(0).to(tl.int64) * pieces_per_chunk * 3
        lookups = (
            grad_ptr,
            unit * OUT_VECTOR,
            sources_ptr,
            () if scales_ptr is None else (scales_ptr.to(tl.pointer_type(tl.float32)),),
        )
        for kind in tl.static_range(len(BLOCKS)):
            if tl.load(table_ptr + DIMS) == BLOCKS[kind].dims:
                _sum_pieces(
                    table_ptr, tile_ptr, chunks_ptr, pieces_ptr, count, partials_ptr, lookups, settings, norms_ptr,
                    BLOCKS, kind, RULE, TILE, CHUNK, STRIDE,
                )  # fmt: skip
