"""Backward: sums each row's gradients in a fixed order, and steps the row once. runs.cuh says what a run is.

Given `norms`, the kernels step nothing, and write the norm of each row's gradient at its run's first place.
"""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.finite import is_finite
from kernelproof.tbe.kernels.optimizers import prepare, read_rows, row_norms, step_rows
from kernelproof.tbe.kernels.rows import load_width, locate
from kernelproof.tbe.kernels.structs import (
    BEGIN,
    DIMS,
    FIRST_TILE,
    PLACE_BITS,
    PLACE_MASK,
    RECORD,
    RUNS,
    TABLE,
    TABLE_BEGIN,
)


@triton.jit
def _add_gradients(
    sums: tl.tensor, lookups: tl.tuple, places: tl.tensor, ends: tl.tensor, width: tl.tensor, dims: tl.tensor,
    COUNT: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds COUNT gradients to each row of `sums`: those of the sorted lookups at `places`, and every STRIDE after."""
    grad, unit, sources, scales = lookups
    starts: tl.tuple = ()
    found: tl.tuple = ()
    for step in tl.static_range(COUNT):
        starts += (tl.load(sources + places + step * STRIDE, mask=places + step * STRIDE < ends, other=0),)
    for step in tl.static_range(COUNT):
        mask = (places + step * STRIDE < ends)[:, None] & (dims < width)[None, :]
        found += (tl.load(locate(grad, starts[step], unit, dims), mask=mask, other=0.0),)
    for step in tl.static_range(COUNT):
        if len(scales) > 0:
            scale = tl.load(scales[0] + places + step * STRIDE, mask=places + step * STRIDE < ends, other=0.0)
            sums += found[step].to(tl.float32) * scale[:, None]
        else:
            sums += found[step].to(tl.float32)
    return sums


@triton.jit
def _stream_runs(
    table: tl.tensor, tile: tl.tensor, short_runs: tl.tensor, count: tl.tensor, shares: tl.tensor, lookups: tl.tuple,
    settings: tl.tuple, norms: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr, RULE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = BLOCKS[KIND]
    addresses, coefficients = prepare(table, tl.load(tile + TABLE), settings, RULE)
    width, dims = load_width(table, BLOCK), tl.arange(0, BLOCK.dims)
    begin, short_runs = tl.load(tile + BEGIN), short_runs.to(tl.pointer_type(tl.int64))
    share = tl.cdiv(count, shares * BLOCK.rows) * BLOCK.rows
    first_run = tl.program_id(0) % shares * share
    end_run = tl.minimum(first_run + share, count)
    runs = first_run + tl.arange(0, BLOCK.rows)
    ahead = tl.load(short_runs + begin + runs, mask=runs < end_run, other=0)
    for first in tl.range(first_run, end_run, BLOCK.rows, num_stages=1):
        rows, extents = ahead.to(tl.int32), (ahead >> 32).to(tl.int32)
        lengths, places = extents >> PLACE_BITS, begin + (extents & PLACE_MASK)
        if norms is None:
            found = read_rows(addresses, rows, lengths > 0, width, dims, RULE)
        runs = first + BLOCK.rows + tl.arange(0, BLOCK.rows)
        ahead = tl.load(short_runs + begin + runs, mask=runs < end_run, other=0)

        sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        sums = _add_gradients(sums, lookups, places, places + lengths, width, dims, 1, 1)
        for done in tl.range(1, tl.max(lengths), BLOCK.at_once, num_stages=1):
            sums = _add_gradients(sums, lookups, places + done, places + lengths, width, dims, BLOCK.at_once, 1)
        if norms is None:
            step_rows(addresses, coefficients, found, sums, rows, lengths > 0, width, dims, RULE)
        else:
            tl.store(norms + places, row_norms(sums * coefficients[0], RULE), mask=lengths > 0)


@triton.jit(do_not_specialize=["unit", "shares"])
def update_short_runs(
    tables: tl.tensor, tiles: tl.tensor, grad: tl.tensor, unit: tl.tensor, sources: tl.tensor, scales: tl.tensor,
    settings: tl.tuple, norms: tl.tensor, short_runs: tl.tensor, shares: tl.tensor,
    BLOCKS: tl.constexpr, RULE: tl.constexpr, OUT_VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`shares` programs divide a tile's runs, and each streams several side by side."""
    tile = tiles + tl.program_id(0) // shares * RECORD
    count = tl.load(tile + RUNS)
    if (count > 0) & is_finite(tl.load(settings[0])):
        table = tables + tl.load(tile + TABLE) * RECORD
        lookups = grad, unit * OUT_VECTOR, sources, () if scales is None else (scales.to(tl.pointer_type(tl.float32)),)
        for kind in tl.static_range(len(BLOCKS)):
            if tl.load(table + DIMS) == BLOCKS[kind].dims:
                _stream_runs(table, tile, short_runs, count, shares, lookups, settings, norms, BLOCKS, kind, RULE)


@triton.jit
def _add_partials(
    partials: tl.tensor, stride: tl.tensor, first_chunk: tl.tensor, last_chunk: tl.tensor, width: tl.tensor,
    dims: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    AT_ONCE: tl.constexpr = BLOCK.at_once
    sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
    for first in tl.range(first_chunk, last_chunk + 1, BLOCK.rows * AT_ONCE, num_stages=1):
        for step in tl.static_range(AT_ONCE):
            chunks = first + step * BLOCK.rows + tl.arange(0, BLOCK.rows)
            addresses = locate(partials, 2 * chunks + (chunks == first_chunk).to(tl.int32), stride, dims)
            mask = (chunks <= last_chunk)[:, None] & (dims < width)[None, :]
            sums += tl.load(addresses, mask=mask, other=0.0, cache_modifier=".cg")  # other programs wrote them
    return tl.sum(sums, 0, keep_dims=True)


@triton.jit
def _sum_pieces(
    table: tl.tensor, tile: tl.tensor, chunks: tl.tensor, pieces: tl.tensor, count: tl.tensor, partials: tl.tensor,
    lookups: tl.tuple, settings: tl.tuple, norms: tl.tensor,
    BLOCKS: tl.constexpr, KIND: tl.constexpr, RULE: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = BLOCKS[KIND]
    number, table_begin = tl.load(tile + TABLE), tl.load(tile + TABLE_BEGIN)
    addresses, coefficients = prepare(table, number, settings, RULE)
    width, dims = load_width(table, BLOCK), tl.arange(0, BLOCK.dims)
    # From here on, chunks are counted from the table's first.
    skipped = tl.load(tile + FIRST_TILE) * (TILE // CHUNK)
    chunk, arrivals = tl.program_id(0) - skipped, chunks + 2 * skipped + 1
    partials += (table_begin // CHUNK + number).to(tl.int64) * 2 * STRIDE
    chunk_begin = table_begin + chunk * CHUNK
    for piece in tl.range(0, count, num_stages=1):
        row = tl.load(pieces + 3 * piece) + tl.zeros([1], tl.int32)
        run_begin, run_end = tl.load(pieces + 3 * piece + 1), tl.load(pieces + 3 * piece + 2)
        if norms is None:
            found = read_rows(addresses, row, row >= 0, width, dims, RULE)
        end = tl.minimum(run_end, chunk_begin + CHUNK)
        sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        for first in tl.range(tl.maximum(run_begin, chunk_begin), end, BLOCK.rows * BLOCK.at_once, num_stages=1):
            places = first + tl.arange(0, BLOCK.rows)
            sums = _add_gradients(sums, lookups, places, end, width, dims, BLOCK.at_once, BLOCK.rows)
        total = tl.sum(sums, 0, keep_dims=True)

        first_chunk, last_chunk = (run_begin - table_begin) // CHUNK, (run_end - 1 - table_begin) // CHUNK
        whole = first_chunk == last_chunk
        if not whole:
            # A chunk has two places for partial sums: for the run that enters it, and for one that starts and leaves.
            place = partials + (2 * chunk + (chunk == first_chunk).to(tl.int32)).to(tl.int64) * STRIDE
            tl.store(place + dims[None, :], total, mask=(dims < width)[None, :])
            tl.debug_barrier()
            whole = tl.atomic_add(arrivals + 2 * first_chunk, 1, sem="acq_rel") == last_chunk - first_chunk
            if whole:  # the last to arrive finishes the run
                tl.store(arrivals + 2 * first_chunk, 0)
                total = _add_partials(partials, STRIDE, first_chunk, last_chunk, width, dims, BLOCK)
        if whole:
            if norms is None:
                step_rows(addresses, coefficients, found, total, row, row >= 0, width, dims, RULE)
            else:
                tl.store(norms + run_begin + tl.arange(0, 1), row_norms(total * coefficients[0], RULE))


@triton.jit(do_not_specialize=["unit", "pieces_per_chunk"])
def update_long_runs(
    tables: tl.tensor, tiles: tl.tensor, grad: tl.tensor, unit: tl.tensor, sources: tl.tensor, scales: tl.tensor,
    settings: tl.tuple, norms: tl.tensor, chunks: tl.tensor, long_runs: tl.tensor, pieces_per_chunk: tl.tensor,
    partials: tl.tensor,
    BLOCKS: tl.constexpr, RULE: tl.constexpr, OUT_VECTOR: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a chunk. `partials` has two rows of STRIDE floats for each."""
    count = tl.load(chunks + 2 * tl.program_id(0))
    if (count > 0) & is_finite(tl.load(settings[0])):
        tile = tiles + tl.program_id(0) // (TILE // CHUNK) * RECORD
        table = tables + tl.load(tile + TABLE) * RECORD
        pieces = long_runs + tl.program_id(0).to(tl.int64) * pieces_per_chunk * 3
        lookups = grad, unit * OUT_VECTOR, sources, () if scales is None else (scales.to(tl.pointer_type(tl.float32)),)
        for kind in tl.static_range(len(BLOCKS)):
            if tl.load(table + DIMS) == BLOCKS[kind].dims:
                _sum_pieces(
                    table, tile, chunks, pieces, count, partials, lookups, settings, norms,
                    BLOCKS, kind, RULE, TILE, CHUNK, STRIDE,
                )  # fmt: skip
