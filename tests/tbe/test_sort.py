"""The radix sort and the encoding of segments, against torch's stable sort."""

import pytest
import torch

pytest.importorskip("triton")

from marks import thorough
from tbe_oracles import Bags, gaussian, offsets_of, random_bags

from kernelproof.gpu import streams
from kernelproof.tbe.batch import validate_batch
from kernelproof.tbe.cuda.descriptors import table_structs
from kernelproof.tbe.cuda.sort import MAX_BITS, MIN_CHUNK, MOST_THREADS, Plan, Segments, Sorter, tiling_for
from kernelproof.tbe.kernels import structs
from kernelproof.tbe.layout import validate_layout


def tiling_on(device):
    stream = streams.current_stream(device)
    return tiling_for(stream.shared_limit, stream.shared_per_multiprocessor)


@pytest.fixture(params=["own limits", "turing"])
def tile(request, kernel_device, act_as_turing):
    if request.param == "turing":
        act_as_turing(kernel_device)
    return tiling_on(kernel_device).tile


def sort(device, layout, bags, threshold):
    """Each table's sorted keys, and the segments. The sort never reads the tables, so they can be of any size."""
    stream, count = streams.current_stream(device), len(layout.rows)
    plan = Plan(layout, table_structs(layout, [torch.empty(0, device=device)] * count, [()] * count), stream)
    batch = validate_batch(layout, device, *bags)
    with stream.selected():
        sorter = Sorter(stream, plan, batch, threshold)
        sorter.gather(stream, stream.empty(1, torch.int32))
        sorter.sort(stream)
        keys = [part.cpu().long() for part in sorter.sorted_keys()]
        sorter.encode(stream)
    return keys, Segments(*(part.cpu() if torch.is_tensor(part) else part for part in sorter.segments))


def listed(segments, tile_size):
    """Short segments as (table, row, begin, end), and pieces of long ones with their chunk's first place after that."""
    short, long = [], []
    tiles = segments.tiles[: segments.tile_count * structs.FIELDS.value].view(segments.tile_count, -1)
    tiles = tiles[:, [structs.TABLE.value, structs.BEGIN.value, structs.SEGMENTS.value]].tolist()
    for table, begin, count in tiles:
        for row, extent in segments.short_segments.view(-1, 2)[begin : begin + count].tolist():
            length, place = divmod(extent, 2**structs.PLACE_BITS.value)
            short += [(table, row, begin + place, begin + place + length)] * (length > 0)
    for chunk, (count, arrivals) in enumerate(
        segments.chunks.view(-1, 2)[: len(tiles) * tile_size // segments.chunk].tolist()
    ):
        assert count <= segments.pieces_per_chunk and arrivals == 0
        tile, place = divmod(chunk * segments.chunk, tile_size)
        pieces = segments.long_segments[3 * chunk * segments.pieces_per_chunk :][: 3 * count].view(count, 3).tolist()
        long += [(tiles[tile][0], *piece, tiles[tile][1] + place) for piece in pieces]
    return sorted(short), sorted(long)


def check(device, tables, bags, features=None, pooling="sum", threshold=32):
    layout, features = validate_layout(tables, features, pooling), torch.tensor(features or range(len(tables)))
    keys, segments = sort(device, layout, bags, threshold)

    rows, widths = torch.tensor(tables).T
    lengths, size = bags.offsets.diff(), (len(bags.offsets) - 1) // len(features)
    places, bag = torch.arange(bags.offsets[0], bags.offsets[-1]), torch.repeat_interleave(lengths.long())
    table, row = features[bag // size], bags.indices[places].long()
    row = row.where((row >= 0) & (row < rows[table]), rows[table])
    ranked, order = (table << 32 | row).sort(stable=True)
    assert [len(part) for part in keys] == table.bincount(minlength=len(tables)).tolist()
    assert torch.equal(torch.cat(keys), row[order])

    columns = offsets_of(widths[features])
    sources = places if pooling == "none" else (bag % size * columns[-1] + columns[bag // size]) // layout.unit
    assert torch.equal(segments.sources[: len(order)].long(), sources[order])
    if bags.weights is not None or pooling == "mean":
        scales = torch.ones(len(places)) if bags.weights is None else bags.weights[places]
        scales = scales / lengths[bag] if pooling == "mean" else scales
        torch.testing.assert_close(segments.scales.view(torch.float32)[: len(order)], scales[order], rtol=1e-6, atol=0)

    distinct, counts = ranked.unique_consecutive(return_counts=True)
    bounds, table_begins = offsets_of(counts).tolist(), offsets_of([len(part) for part in keys]).tolist()
    short, long = [], []
    for key, begin, end in zip(distinct.tolist(), bounds, bounds[1:], strict=False):
        table, row = divmod(key, 2**32)
        if row == tables[table][0]:
            continue
        if end - begin <= threshold:
            short.append((table, row, begin, end))
        else:
            chunks = range(begin - (begin - table_begins[table]) % segments.chunk, end, segments.chunk)
            long += [(table, row, begin, end, chunk) for chunk in chunks]
    assert listed(segments, tiling_on(device).tile) == (short, long)


@pytest.mark.parametrize(
    "rows", [1, 31, 257, 2**MAX_BITS - 1, 2**MAX_BITS, 2 ** (2 * MAX_BITS) - 1, 2 ** (2 * MAX_BITS), 2**31 - 1]
)
def test_one_two_and_three_passes_over_several_tiles(kernel_device, tile, rows):
    bags = random_bags([rows, 5], tile // 16, 20, weighted=rows % 2, skew=8, dtype=torch.int32)
    bags.indices[:4] = torch.tensor([rows - 1, rows, -1, rows - 1])
    check(kernel_device, [(rows, 8), (5, 12)], bags)


@pytest.mark.parametrize(("tiles", "more"), [(0, 1), (0, 33), (1, -1), (1, 0), (1, 1)])
def test_sizes_around_a_tile(kernel_device, tile, tiles, more):
    n = tiles * tile + more
    indices = (gaussian(n).abs() * 100).long()
    check(kernel_device, [(255, 4)], Bags(indices, torch.tensor([0, n])), pooling="mean")


@pytest.mark.parametrize(("threshold", "width"), [(1, 4), (40, 4), (MIN_CHUNK, 2048), (2**16, 4)])
def test_runs_that_end_at_and_cross_chunks_and_tiles(kernel_device, tile, threshold, width):
    segments = [MIN_CHUNK, *[2] * MIN_CHUNK, tile - 3 * MIN_CHUNK, 39, 40, 41, tile - 140, 40, 2 * tile + 7, 1]
    rows = torch.repeat_interleave(torch.tensor(segments))
    indices = torch.cat([torch.zeros(3).long(), rows[gaussian(len(rows)).argsort()]])
    bags = Bags(indices, torch.tensor([0, 3, len(indices)]))
    check(kernel_device, [(1, width), (len(segments), width)], bags, pooling="none", threshold=threshold)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_shared_and_unused_tables_with_empty_features_and_uneven_bags(kernel_device, tile, pooling):
    tables, features = [(7, 4), (3000, 4), (9, 4), (50, 4), (2, 4)], [3, 1, 3, 1, 4, 1, 3]
    lengths = (gaussian(7, 300) * 1.5).exp().long()
    lengths[[0, 3, 4]], lengths[5, 100:250], lengths[1, 17] = 0, 0, tile + 5
    offsets = offsets_of(lengths) + 11  # some lookups are in no bag
    indices = (gaussian(int(offsets[-1]) + 6, seed=1) * 40 + 30).long()
    indices[20:24] = torch.tensor([2**32, 2**32 + 1, -(2**63), 2**63 - 1])
    weights = gaussian(len(indices), seed=2) if pooling == "mean" else None
    check(kernel_device, tables, Bags(indices, offsets, weights), features, pooling, threshold=5)


def test_more_features_than_threads(kernel_device, tile):
    tables, features = [(40, 6), (3, 9), (700, 3)], [number * number % 7 % 3 for number in range(2 * MOST_THREADS + 3)]
    check(kernel_device, tables, random_bags([tables[table][0] for table in features], 2, 3), features)


@pytest.mark.parametrize("length", [100, 300, 600, 5000])
def test_bags_that_teams_of_any_size_fill(kernel_device, tile, length):
    check(kernel_device, [(50, 4)], random_bags([50], 5, length), pooling="mean")


@pytest.mark.parametrize("tile", ["own limits", thorough("turing")], indirect=True)
def test_more_tables_than_threads(kernel_device, tile):
    threads = tiling_on(kernel_device).threads
    features = [threads + 1, 0, threads - 1, threads]
    check(kernel_device, [(20, 4)] * (threads + 2), random_bags([20] * 4, 2, 1), features)


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("place", [0, 1, 99, 100, 150, 300])
def test_offsets_that_fall_or_leave_the_indices_give_no_segments(kernel_device, pooling, place):
    layout, tile = validate_layout([(9, 4), (300, 4)], [1, 0, 1], pooling), tiling_on(kernel_device).tile
    for offset in (-1, 2**32 + 7, 10**5 if place in (0, 300) else 0 if place > 1 else tile):
        bags = random_bags([300, 9, 300], 100, tile // 200, weighted=pooling == "mean")
        bags.offsets[place] = offset
        keys, segments = sort(kernel_device, layout, bags, 4)
        assert ([len(part) for part in keys], listed(segments, tile)) == ([0, 0], ([], []))
