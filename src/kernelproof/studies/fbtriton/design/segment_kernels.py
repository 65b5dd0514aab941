"""The published design's kernels that work on indices: bounds, sort keys, run-length encoding and classification.

A run is all the lookups of one row. Counts stay on the device, where later kernels read them.
"""

import triton
import triton.language as tl

from kernelproof.studies.fbtriton.design.row_kernels import FIELDS, FIRST_ROW, QUAD, ROWS, SPAN, load_bounds, load_span

CHUNK = tl.constexpr(256)
TILE = tl.constexpr(1024)  # lookups or runs that a program takes at once
CHECKED_BAGS = tl.constexpr(64)
KEYED_BAGS = tl.constexpr(16)
WARP = tl.constexpr(32)


@triton.jit(do_not_specialize=["indices", "offsets", "lookups", "batch"])
def count_bad_lookups(
    layout: tl.tensor, indices: tl.tensor, offsets: tl.tensor, bad_lookups: tl.tensor, lookups: tl.int32,
    batch: tl.int32,
) -> None:  # fmt: skip
    """One program for each CHECKED_BAGS bags of each table. A bag with impossible offsets counts as one lookup."""
    first, table = tl.program_id(0) * CHECKED_BAGS, tl.program_id(1)
    samples = first + tl.arange(0, CHECKED_BAGS)
    offsets += table.to(tl.int64) * batch
    begins = tl.load(offsets + samples, mask=samples < batch, other=0)
    ends = tl.load(offsets + samples + 1, mask=samples < batch, other=0)
    bad_bags = (begins < 0) | (begins > ends) | (ends > lookups)

    begin = tl.minimum(tl.maximum(tl.load(offsets + first), 0), lookups).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(offsets + tl.minimum(first + CHECKED_BAGS, batch)), 0), lookups).to(tl.int32)
    rows = tl.load(layout + table * FIELDS + ROWS)
    bad_rows = tl.zeros([TILE], tl.int32)
    for start in range(begin, end, TILE):
        places = start + tl.arange(0, TILE)
        row = tl.load(indices + places, mask=places < end, other=0)
        bad_rows += ((row < 0) | (row >= rows)).to(tl.int32)
    bad = tl.sum(bad_rows) + tl.sum(bad_bags.to(tl.int32))
    tl.atomic_add(bad_lookups, bad.to(tl.int64), mask=bad > 0, sem="relaxed")


@triton.jit(do_not_specialize=["indices", "offsets", "lookups", "batch"])
def write_keys(
    layout: tl.tensor, indices: tl.tensor, offsets: tl.tensor, keys: tl.tensor, samples: tl.tensor, lookups: tl.int32,
    batch: tl.int32,
) -> None:  # fmt: skip
    """One program for each KEYED_BAGS bags of each table. A key numbers a row among those of all the tables."""
    sample, table = tl.program_id(0) * KEYED_BAGS + tl.arange(0, KEYED_BAGS), tl.program_id(1)
    begins, ends = load_bounds(offsets + table.to(tl.int64) * batch + sample, lookups, sample < batch)
    first_row, rows = tl.load(layout + table * FIELDS + FIRST_ROW), tl.load(layout + table * FIELDS + ROWS)
    for start in range(0, tl.max(ends - begins), WARP):
        steps = start + tl.arange(0, WARP)[None, :]
        places = begins[:, None] + steps
        row = tl.load(indices + places, mask=steps < (ends - begins)[:, None], other=-1)
        valid = (row >= 0) & (row < rows)
        tl.store(keys + places, first_row + row, mask=valid)
        tl.store(samples + places, sample[:, None], mask=valid)


@triton.jit
def _run_heads(keys: tl.tensor, lookups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = places < lookups
    before = tl.load(keys + places - 1, mask=live & (places > 0), other=-1)
    return places, live & (tl.load(keys + places, mask=live) != before)


@triton.jit(do_not_specialize=["scales", "lookups"])
def gather_and_count_runs(
    keys: tl.tensor, order: tl.tensor, samples: tl.tensor, scales: tl.tensor, sorted_samples: tl.tensor,
    sorted_scales: tl.tensor, runs_in_tile: tl.tensor, lookups: tl.int32, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    places, heads = _run_heads(keys, lookups)
    live = places < lookups
    source = tl.load(order + places, mask=live, other=0)
    tl.store(sorted_samples + places, tl.load(samples + source), mask=live)
    if WEIGHTED:
        tl.store(sorted_scales + places, tl.load(scales + source), mask=live)
    tl.store(runs_in_tile + tl.program_id(0), tl.sum(heads.to(tl.int32)))


@triton.jit(do_not_specialize=["lookups"])
def write_run_starts(keys: tl.tensor, runs_so_far: tl.tensor, starts: tl.tensor, lookups: tl.int32) -> None:
    """`runs_so_far` includes each tile's own. One more entry of `starts` ends the last run."""
    places, heads = _run_heads(keys, lookups)
    earlier = tl.load(runs_so_far + tl.program_id(0) - 1, mask=tl.program_id(0) > 0, other=0)
    following = earlier + tl.cumsum(heads.to(tl.int32), 0)
    tl.store(starts + following - 1, places, mask=heads)
    tl.store(starts + following, lookups, mask=places == lookups - 1)


@triton.jit
def _store_spans(
    spans: tl.tensor, numbers: tl.tensor, chosen: tl.tensor, begin: tl.tensor, end: tl.tensor, table: tl.tensor,
    target: tl.tensor,
) -> None:  # fmt: skip
    fields = tl.reshape(tl.join(tl.join(begin, table), tl.join(end, target)), [numbers.shape[0], SPAN])
    tl.store(spans + numbers.to(tl.int64)[:, None] * SPAN + tl.arange(0, SPAN)[None, :], fields, mask=chosen[:, None])


@triton.jit
def _claim_places(count: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """An atomic counter reserves room for the program's chosen runs, and a prefix sum shares it out."""
    ones = chosen.to(tl.int32)
    return tl.atomic_add(count, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1


@triton.jit(do_not_specialize=["count", "short_count", "long_count", "tables", "search_steps", "all_rows", "threshold"])
def classify_runs(
    layout: tl.tensor, keys: tl.tensor, starts: tl.tensor, count: tl.tensor, short_runs: tl.tensor,
    short_count: tl.tensor, long_runs: tl.tensor, long_count: tl.tensor, tables: tl.int32, search_steps: tl.int32,
    all_rows: tl.int64, threshold: tl.int32,
) -> None:  # fmt: skip
    """Lists the short and the long runs. It drops the run keyed `all_rows`, which holds the lookups to skip."""
    first, last = tl.program_id(0) * TILE, tl.load(count)
    if first < last:
        numbers = first + tl.arange(0, TILE)
        begin = tl.load(starts + numbers, mask=numbers < last, other=0)
        end = tl.load(starts + numbers + 1, mask=numbers < last, other=0)
        key = tl.load(keys + begin)
        live = (numbers < last) & (key < all_rows)

        table = tl.zeros([TILE], tl.int32)
        for step in range(search_steps):
            later = tl.minimum(table + (1 << (search_steps - 1 - step)), tables - 1)
            table = tl.where(tl.load(layout + later * FIELDS + FIRST_ROW) <= key, later, table)
        row = (key - tl.load(layout + table * FIELDS + FIRST_ROW)).to(tl.int32)

        short, long = live & (end - begin <= threshold), live & (end - begin > threshold)
        _store_spans(short_runs, _claim_places(short_count, short), short, begin, end, table, row)
        _store_spans(long_runs, _claim_places(long_count, long), long, begin, end, table, row)


@triton.jit(do_not_specialize=["count", "chunk_count", "sum_quads"])
def cut_long_runs(
    runs: tl.tensor, count: tl.tensor, chunks: tl.tensor, chunk_count: tl.tensor, sums: tl.tensor, sum_quads: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Lists each long run's chunks, and clears the line of `sums` that they will add to."""
    for run in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        begin, end, table, _row = load_span(runs, run)
        pieces = tl.cdiv(end - begin, CHUNK)
        first = tl.atomic_add(chunk_count, pieces, sem="relaxed")
        for start in range(0, pieces, WARP):
            piece = start + tl.arange(0, WARP)
            begins, zeros = begin + piece * CHUNK, tl.zeros([WARP], tl.int32)
            ends = tl.minimum(begins + CHUNK, end)
            _store_spans(chunks, first + piece, piece < pieces, begins, ends, zeros + table, zeros + run)
        columns = tl.arange(0, BLOCK)
        tl.store(sums + sum_quads.to(tl.int64) * QUAD * run + columns, 0.0, mask=columns < sum_quads * QUAD)
