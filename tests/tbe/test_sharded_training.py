"""Real ranks against the unsharded module and float64 torch."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from marks import thorough
from sharded_bags import ON_GPU, TABLES, Trio, concatenate, on_ranks, own_state, sharded
from tbe_oracles import assert_near, assert_same, bags_of, gaussian, random_bags
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

ROOT = Path(__file__).parents[2]
GROUPS = ("size", "backend", "device")
TWO_AND_THREE = pytest.mark.parametrize(GROUPS, [(2, "gloo", "cpu"), (3, "gloo", "cpu"), *ON_GPU])
THREE = pytest.mark.parametrize(GROUPS, [(3, "gloo", "cpu"), thorough(2, "gloo", "cpu"), *ON_GPU])


@TWO_AND_THREE
def test_every_pooling_and_sharding(size, backend, device):
    def work(group):
        # The third leaves the middle ranks idle. The map serves one table twice, and another never.
        shardings = ["table", "row", [0, 0, size - 1, 0], ["row", "auto", "table", "row"]]
        for pooling, sharding in itertools.product(["sum", "mean", "none"], shardings):
            tables = [(rows, 4) for rows, _ in TABLES] if pooling == "none" else TABLES
            trio = Trio(
                group, tables, pooling=pooling, sharding=sharding, feature_table_map=[1, 0, 3, 0], device=device
            )
            trio.check_step(trio.batches((5, 0, 3)))
            trio.check_step(trio.batches((1, 4, 0), seed=1, weighted=pooling != "none"))

    on_ranks(size, work, backend=backend, seconds=600)


@THREE
def test_every_optimizer_and_type(size, backend, device):
    def work(group):
        half, brain = torch.float16, torch.bfloat16
        for options in [
            {"optimizer": "sgd", "weight_decay": 0.1, "dtype": half, "output_dtype": brain, "sharding": "table"},
            {"optimizer": "adagrad", "dtype": brain, "output_dtype": half, "sharding": "row"},
            {"optimizer": "adam", "weight_decay": 0.1, "weight_decay_mode": "l2", "sharding": "row"},
            {"optimizer": "rowwise_adagrad", "output_dtype": half, "pooling": "mean", "sharding": "table"},
            {"optimizer": "sgd", "average_gradients": True},
        ]:
            trio = Trio(group, device=device, **options)
            for step, sizes in enumerate([(2, 0, 0), (3, 4, 1)]):  # Adam counts the steps that a rank sits out
                trio.check_step(trio.batches(sizes, seed=step, weighted=True))

    on_ranks(size, work, backend=backend, seconds=600)


def test_on_cpus_sums_train_to_the_same_bits_and_whole_tables_pool_to_them():
    def work(group):
        for sharding in ("table", "row"):
            trio = Trio(group, sharding=sharding, optimizer="adam")
            batches = trio.batches((20, 9, 30), weighted=True)
            whole, places = concatenate(batches, 4)
            expected = trio.whole(*whole[:2], torch.cat([batch.weights for batch in batches])[places])
            out, grad = trio.module(*batches[trio.rank]), gaussian(*expected.shape)
            if sharding == "table":
                assert_same(out, expected.split([20, 9, 30])[trio.rank])
            torch.autograd.backward([expected, out], [grad, grad.split([20, 9, 30])[trio.rank]])
            for table, rows, weights, _ in trio.module.shards():
                assert_same(weights, trio.whole.tables()[table][rows.start : rows.stop])

    on_ranks(3, work)


@THREE
def test_ways_through_autograd(size, backend, device):
    def work(group):
        trio = Trio(group, sharding=["row", 0, 0, 0], optimizer="adam", device=device)
        module, weighted = trio.module, trio.batches((2, 3, 4), weighted=True)
        trio.check_step(weighted, trio.batches(seed=1), trio.batches((0, 1, 2), seed=2, weighted=True))
        trio.check_step(weighted, weighing=[0])
        trio.check_step([weighted[0], *trio.batches((1, 2, 3))[1:]])  # only one rank has weights
        for reentrant in (False, True):
            trio.check_step(weighted, call=lambda *batch, r=reentrant: checkpoint(module, *batch, use_reentrant=r))

        before, (indices, offsets, weights) = own_state(module), weighted[trio.rank].to(device)
        expected = module(indices, offsets, weights.requires_grad_())
        (weight_grad,) = torch.autograd.grad(expected.sum(), weights)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_same(module(indices, offsets, weights), expected)
        assert not module.requires_grad_(False)(indices, offsets).requires_grad
        module(indices, offsets, weights).sum().backward()
        assert_same(weights.grad, weight_grad)
        assert_same(own_state(module), before)

        empty = module.requires_grad_()([], [0])
        empty.sum().backward()
        assert empty.shape == (0, 24)
        assert_same(own_state(module), before)
        assert module.state_dict()["state.steps"] == 6

    on_ranks(size, work, backend=backend, seconds=600)


@THREE
def test_sparse_gradients_accumulate(size, backend, device):
    def work(group):
        trio = Trio(group, optimizer=None, sharding=["row", 0, 0, "row"], pooling="mean", device=device)
        for seed in range(2):
            trio.check_step(trio.batches(seed=seed, weighted=True))
        for shard, parameter in zip(trio.module.shards(), trio.module.parameters(), strict=True):
            assert parameter.grad.is_sparse
            exact = trio.oracle.gradients()[shard.table][shard.rows.start : shard.rows.stop]
            assert_near(parameter.grad.to_dense(), exact)

    on_ranks(size, work, backend=backend, seconds=600)


def test_a_mean_divides_by_the_whole_bag_and_is_rounded_once():
    def work(group):
        found = []
        for values, options in [
            ([1, 2, 3, 4], {"pooling": "mean"}),
            ([256, 1, 0, 1], {"output_dtype": torch.bfloat16}),
        ]:
            module = sharded([(4, 2)], sharding="row", **options)
            ((_, rows, weights, _),) = module.shards()
            weights.copy_(torch.tensor(values)[rows.start : rows.stop, None])
            found.append(module(*bags_of([0, 1, 3]))[0, 0].item())
        return found  # 257 is no bf16, so partial sums in that type would give 256

    assert on_ranks(2, work) == [[pytest.approx(7 / 3), 258]] * 2


def test_stochastic_rounding_is_unbiased_and_differs_between_shards():
    def work(group):
        module = sharded([(2, 2048)], optimizer="sgd", lr=2**-10, dtype=torch.bfloat16, sharding="row")
        (shard,) = module.shards()
        shard.weights.fill_(1)
        module(*bags_of([group.rank()])).sum().backward()
        return shard.weights.tolist()

    first, second = torch.tensor(on_ranks(2, work))
    assert not torch.equal(first, second)
    for shard in (first, second):  # a quarter of the way to the next bf16 down
        assert set(shard.unique().tolist()) == {1 - 2**-8, 1}
        assert (shard < 1).float().mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    (*GROUPS, "wrapped"),
    [(2, "gloo", "cpu", "dense"), (2, "gloo", "cpu", "all")]
    + [pytest.param(*case.values, "dense", marks=case.marks) for case in ON_GPU],
)
def test_beside_data_parallel_it_trains_as_one_process_does(size, backend, device, wrapped):
    class Model(torch.nn.Module):
        def __init__(self, bags):
            super().__init__()
            torch.manual_seed(0)
            self.bags, self.dense = bags, torch.nn.Linear(24, 1, device=device)

        def forward(self, indices, offsets):
            return self.dense(self.bags(indices, offsets).tanh()).square().mean()

    def work(group):
        trio = Trio(group, optimizer="sgd", average_gradients=True, sharding=["row", 0, "row", 0], device=device)
        model, alone = Model(trio.module), Model(trio.whole)
        if wrapped == "all":
            model = DistributedDataParallel(model)
        else:
            model.dense = DistributedDataParallel(model.dense)
        optimizer = torch.optim.SGD([*model.parameters(), *alone.parameters()], lr=0.1)
        for step in range(3):
            batches = trio.batches((4, 4), seed=step)
            optimizer.zero_grad()
            model(*batches[trio.rank][:2]).backward()
            alone(*concatenate(batches, 4)[0][:2]).backward()
            optimizer.step()
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(found, expected)
        for table, rows, weights, _ in trio.module.shards():
            assert_near(weights, trio.whole.tables()[table][rows.start : rows.stop])

    on_ranks(size, work, backend=backend, seconds=600)


def test_a_step_s_collectives_and_bytes_are_as_documented():
    def work(group):
        me, size, calls = group.rank(), group.size(), []
        exchange, gather, add = dist.all_to_all_single, dist.all_gather, dist.all_reduce

        def counted_exchange(result, tensor, received, sent, **options):
            calls.append([rows * tensor.shape[1:].numel() * tensor.element_size() for rows in sent])
            exchange(result, tensor, received, sent, **options)

        def counted_gather(results, tensor, **options):
            calls.append([tensor.nbytes] * size)
            gather(results, tensor, **options)

        def counted_sum(tensor, **options):
            calls.append([tensor.nbytes] * size)
            add(tensor, **options)

        dist.all_to_all_single, dist.all_gather, dist.all_reduce = counted_exchange, counted_gather, counted_sum
        for tables, weighted, value_bytes, options in [
            (TABLES, False, 2, {"sharding": "table"}),
            (TABLES, False, 4, {"sharding": "table", "pooling": "mean"}),
            (TABLES * 10, True, 4, {"sharding": ["row", "table"] * 20}),
            ([(9, 4), (5, 4)], False, 2, {"sharding": "row", "pooling": "none"}),
        ]:
            module = sharded(tables, output_dtype=torch.float16, **options)
            bags = [3 + rank for rank in range(size)]
            batches = [random_bags([rows for rows, _ in tables], b, 2, weighted, seed=b) for b in bags]
            calls.clear()
            module(*batches[me][:2], batches[me].weights.requires_grad_() if weighted else None).sum().backward()
            assert len(calls) == 6 + weighted

            def lookups(source, holder, module=module, batches=batches, bags=bags):
                indices, offsets, _ = batches[source]
                by_table = indices.split(offsets[:: bags[source]].diff().tolist())
                held = [ranks.get(holder, ()) for ranks in module.placement()]
                return sum(row in rows for part, rows in zip(by_table, held, strict=True) for row in part.tolist())

            widths = [
                [width for (_, width), ranks in zip(tables, module.placement(), strict=True) if rank in ranks]
                for rank in range(size)
            ]
            for other in range(size):
                out, back = lookups(me, other), lookups(other, me)
                if options.get("pooling") == "none":
                    lengths, values = len(widths[other]), 4 * (out + back)
                else:
                    lengths = bags[me] * len(widths[other])
                    values = bags[me] * sum(widths[other]) + bags[other] * sum(widths[me])
                expected = 16 * (size + 6) + 4 * (lengths + out) + value_bytes * values + weighted * 4 * (out + back)
                assert sum(call[other] for call in calls) == expected + 4

    on_ranks(3, work)


@pytest.mark.parametrize("pooling", ["mean", thorough("none")])
def test_a_process_on_its_own_is_the_only_rank(device, pooling):
    """Also what puts the kernels, interpreted, behind the exchange."""
    trio = Trio(None, [(9, 4), (5, 4)], pooling=pooling, device=device.type)
    trio.check_step(trio.batches(weighted=pooling != "none"))
    trio.module.to(torch.bfloat16)
    assert {shard.weights.dtype for shard in trio.module.shards()} == {torch.bfloat16}


def test_torch_s_defaults_and_autocast_do_not_reach_it():
    """A tensor made without a device would be a meta one, as it would be on the wrong side of a GPU."""

    def work(group):
        def train(batch, pooling):
            module = sharded([(9, 4), (5, 4)], pooling=pooling, sharding=["row", 0], bounds_check="warn")
            weights = None if pooling == "none" else batch.weights.clone().requires_grad_()
            outs = [module(batch.indices, offsets, weights) for offsets in (batch.offsets, batch.offsets.flip(0))]
            torch.cat(outs).sum().backward()
            module.load_state_dict(module.state_dict())
            return outs, own_state(module), (module.full_state_dict() or {}).get("weights.0")

        batch = random_bags([9, 5], 3, 2, weighted=True, seed=group.rank())
        with pytest.warns(RuntimeWarning, match="ShardedEmbeddingBag has skipped"):
            expected = [train(batch, pooling) for pooling in ("mean", "none")]
            torch.set_default_dtype(torch.float64)
            with torch.device("meta"), torch.autocast("cpu"):
                found = [train(batch, pooling) for pooling in ("mean", "none")]
        assert_same(found, expected)

    on_ranks(2, work)


@pytest.mark.thorough
def test_it_runs_between_compiled_graphs():
    def work(group):
        trio = Trio(group, sharding="row")
        compiled = torch.compile(lambda *batch: trio.module(*batch) * 1, backend="aot_eager")
        trio.check_step(trio.batches((2, 3), weighted=True), call=compiled)

    on_ranks(2, work)


@pytest.mark.thorough
def test_the_manual_s_example_runs_under_torchrun(tmp_path):
    manual = (ROOT / "docs" / "embeddings-sharded.md").read_text(encoding="utf-8")
    (tmp_path / "train.py").write_text(manual.split("```python\n")[1].split("```")[0], encoding="utf-8")
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(ROOT / "src"),
    }
    for ranks, step in [(2, 20), (3, 40)]:
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        subprocess.run([sys.executable, *launch, "train.py"], cwd=tmp_path, env=environment, check=True, timeout=300)
        assert (tmp_path / "checkpoints" / f"{step:06}" / ".metadata").exists()


@pytest.mark.gpu
def test_a_module_moves_between_devices():
    def work(group):
        trio = Trio(group, sharding="row", device="cuda")
        trio.module.cpu()(*trio.batches()[trio.rank])
        trio.module.cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            trio.check_step(trio.batches(weighted=True))

    on_ranks(2, work, seconds=600)
