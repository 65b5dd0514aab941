"""Where rows go, what they start as, and the arguments that say so."""

import copy
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from sharded_bags import on_ranks, sharded
from tbe_oracles import assert_same

from kernelproof.tbe.layout import validate_layout
from kernelproof.tbe.sharded import seeding
from kernelproof.tbe.sharded.placement import validate_placement


def placed(tables, sharding, size):
    placement = validate_placement(validate_layout(tables, None, "sum"), sharding, size)
    return [[list(placement.rows(table, rank)) for rank in range(size)] for table in range(len(tables))]


def test_each_kind_of_sharding():
    assert placed([(5, 1), (2, 1), (2, 9), (1, 1)], ["row", "row", 1, "table"], 3) == [
        [[0, 1], [2, 3], [4]],
        [[0], [1], []],
        [[], [0, 1], []],
        [[], [], [0]],
    ]


def test_by_default_only_what_unbalances_the_ranks_is_cut():
    assert placed([(2, 4)] * 2, "auto", 2) == [[[0, 1], []], [[], [0, 1]]]
    assert placed([(1, 1), (4, 9), (1, 1)], "auto", 2) == [[[0], []], [[0, 1], [2, 3]], [[], [0]]]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_by_default_every_row_has_one_rank_and_the_load_is_even(size):
    draw = random.Random(size)
    for _ in range(20):
        tables = [(int(40 * 30 ** draw.random()), draw.choice([4, 64])) for _ in range(draw.randint(1, 12))]
        loads = [0] * size
        for (rows, width), shards in zip(tables, placed(tables, "auto", size), strict=True):
            assert [row for shard in shards for row in shard] == list(range(rows))
            loads = [load + len(shard) * width for load, shard in zip(loads, shards, strict=True)]
        assert max(loads) <= 1.25 * sum(loads) / size


def test_first_tables_depend_on_the_seed_alone():
    tables = [(1001, 16), (1001, 16), (2, 3)]

    def drawn(seed, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return sharded(tables, seed=None, **options)

    def work(group):
        seeding.ELEMENTS_AT_ONCE = 1000
        modules = [drawn(5 + group.rank(), sharding=sharding) for sharding in ("row", "table")]
        assert [len(shard.rows) for shard in modules[0].shards()] == [[334, 334, 1], [334, 334, 1], [333, 333]][
            dist.get_rank()
        ]
        return [module.full_state_dict() for module in modules]

    alone = drawn(5).full_state_dict()
    assert_same(on_ranks(3, work), [[alone, alone], [None, None], [None, None]])
    samples = [alone["weights.0"], alone["weights.1"], sharded(tables, seed=6).shards()[0].weights]
    samples = torch.stack(samples).flatten(1) * 1001**0.5
    for sample in samples:
        assert sample.abs().max() <= 1
        assert torch.histc(sample, 8, -1, 1).tolist() == pytest.approx([2002] * 8, rel=0.1)
    assert torch.cat([samples, samples.roll(1, 1)]).corrcoef().fill_diagonal_(0).abs().max() < 0.03


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"sharding": "column"}, ValueError, "sharding must be one of 'auto', 'table', 'row'"),
        ({"sharding": None}, TypeError, "sharding must be a list"),
        ({"sharding": ["row"]}, ValueError, "an entry for each of the 4 tables, not 1"),
        ({"sharding": [0, 0, 1, 0]}, ValueError, r"sharding\[2\], as a rank, must be from 0 to 0"),
        ({"process_group": "world"}, TypeError, "process_group"),
        ({"average_gradients": 1}, TypeError, "average_gradients"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype"),
        ({"bounds_check": "never"}, ValueError, "bounds_check"),
        ({"learning_rate": 1}, TypeError, "learning_rate"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        sharded(**options)


def test_a_launched_rank_must_have_joined_its_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        sharded()


def test_it_describes_itself_and_refuses_to_be_copied():
    assert "36 of 36 rows on rank 0 of 1" in repr(sharded())
    with pytest.raises(TypeError, match=r"use save\(\)"):
        copy.deepcopy(sharded())


@pytest.mark.thorough
def test_the_unsharded_module_does_not_load_the_sharded_one():
    code = "import sys, kernelproof.tbe; sys.exit('kernelproof.tbe.sharded' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
