"""`EmbeddingOptimizer` over ranks, against one process with all the samples in float64."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from sharded_bags import ON_GPU, concatenate, on_ranks, own_state, sharded
from tbe_loops import ROWS, WIDTH, Model, batch, exact_twin, train
from tbe_oracles import assert_near, assert_same, bags_of
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from kernelproof import EmbeddingOptimizer, TableBatchedEmbeddingBag

GROUPS = "size", "backend", "device"
TABLES = [(rows, WIDTH) for rows in ROWS]


@pytest.mark.parametrize(
    (*GROUPS, "wrapped"),
    [(2, "gloo", "cpu", "dense"), (2, "gloo", "cpu", "all")]
    + [pytest.param(*case.values, "dense", marks=case.marks) for case in ON_GPU],
)
def test_a_loop_with_everything_trains_as_one_process_does(size, backend, device, wrapped):
    def work(group):
        whole = TableBatchedEmbeddingBag(TABLES, optimizer="adagrad", lr=0.1, seed=0, device=device)
        bags = sharded(TABLES, optimizer="adagrad", sharding=["row", 0], average_gradients=True, device=device)
        bags.load_state_dict(whole.state_dict())
        model, (twin, optimizers) = Model(bags, device), exact_twin(whole.tables(), "adagrad")
        if wrapped == "all":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        else:
            model.dense = DistributedDataParallel(model.dense)
        loop = {"micro_batches": 2, "clip": 0.5, "schedule": lambda each: torch.optim.lr_scheduler.StepLR(each, 1)}

        def own(seed, device):
            return batch(seed + 100 * group.rank(), device)

        def everyone_s(seed, device):
            return concatenate([batch(seed + 100 * rank) for rank in range(size)], len(TABLES))[0].to(device)

        optimizer = EmbeddingOptimizer(model, SGD(model.parameters(), lr=0.05))
        norms = train(model, [optimizer], scaler=torch.amp.GradScaler(device), batches=own, **loop)
        assert_near(torch.stack(norms).float(), torch.stack(train(twin, optimizers, batches=everyone_s, **loop)))
        for table, rows, weights, _ in bags.shards():
            assert_near(weights, twin.bags[table].weight[rows.start : rows.stop])

    on_ranks(size, work, backend=backend, seconds=600)


@pytest.mark.parametrize(GROUPS, [(2, "gloo", "cpu"), *ON_GPU])
def test_one_rank_s_non_finite_gradient_stops_every_rank_s_step(size, backend, device):
    def work(group):
        for mode in ("in backward", "optimizer", "sparse"):
            rule = None if mode == "sparse" else "adam"
            bags = sharded(TABLES, optimizer=rule, sharding=[0, size - 1], device=device)
            optimizer = EmbeddingOptimizer(bags) if mode == "optimizer" else SGD(bags.parameters())
            before, out = own_state(bags), bags(*bags_of([1], [2]))
            grad = torch.ones_like(out)
            grad[0, 0] = torch.nan if group.rank() == size - 1 else 1
            out.backward(grad)
            optimizer.step()
            assert_same(own_state(bags), before)
            assert (bags.skipped_steps, bags.state_dict()["state.steps"]) == (1, 0)

    on_ranks(size, work, backend=backend, seconds=600)


def test_its_state_goes_to_other_ranks_through_a_distributed_checkpoint(tmp_path):
    def start(sharding):
        bags = sharded(TABLES, optimizer="adam", sharding=sharding)
        return bags, EmbeddingOptimizer(bags)

    def save(group):
        bags, optimizer = start(["row", 1])
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
        bags(*batch(0)[:2]).sum().backward()
        optimizer.step()
        dcp.save({"bags": bags.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
        return bags.full_state_dict()

    def load(group):
        bags, optimizer = start([2, "row"])
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.25)
        dcp.load(state := {"bags": bags.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
        bags.load_state_dict(state["bags"])
        optimizer.load_state_dict(state["optimizer"])
        assert (bags.lr, optimizer.param_groups[0]["initial_lr"]) == (0.05, 0.1)
        return bags.full_state_dict()

    saved = on_ranks(2, save)[0]
    assert_same(on_ranks(3, load)[0], saved)


def test_every_rank_refuses_what_would_go_wrong():
    def work(group):
        model = Model(sharded(TABLES), "cpu")
        with pytest.raises(RuntimeError, match="EmbeddingOptimizer"):
            train(model, [SGD(model.dense.parameters())], 1, scaler=torch.amp.GradScaler("cpu"))
        with pytest.raises(ValueError, match="sparse=False"):
            sharded(TABLES, optimizer=None, sparse=False)

    on_ranks(2, work)
