"""Bad input, ranks that disagree, and ranks that die."""

import os
import signal
import warnings

import pytest
import torch
from marks import thorough
from real_ranks import Died, outcomes
from sharded_bags import ON_GPU, TABLES, Trio, on_ranks, own_state, sharded
from tbe_oracles import Bags, assert_near, assert_same, bags_of
from torch.nn.parallel import DistributedDataParallel

from kernelproof.gpu.ranks import RankError

GROUPS = pytest.mark.parametrize(("size", "backend", "device"), [(3, "gloo", "cpu"), *ON_GPU])


@GROUPS
def test_one_rank_s_bad_batch_raises_on_all_and_changes_nothing(size, backend, device):
    def work(group):
        trio = Trio(group, [(4, 2), (9, 2)], sharding=["row", 0], device=device)
        before, culprit = own_state(trio.module), size - 1
        for batch, kind, message in [
            (bags_of([1], [3, 9]), IndexError, r"indices\[2\] is 9, outside the 9 rows of table 1"),
            (bags_of([-1], []), IndexError, r"indices\[0\] is -1"),
            (([1, 2], [0, 5, 2]), IndexError, r"offsets\[0\] and offsets\[1\] are 0 and 5"),
            (([1, 2], [1, 1, 2]), IndexError, r"offsets\[0\] must be 0"),
            (([], [3]), IndexError, r"offsets\[0\] must be 0"),
            (([1.5], [0, 1, 1]), TypeError, "indices must be int32 or int64"),
            (([1], [0, 1]), ValueError, "offsets must have an entry for each bag"),
        ]:
            guilty = trio.rank == culprit
            told = message if guilty else f"rank {culprit} failed with {kind.__name__}: {message}"
            with pytest.raises(kind if guilty else RankError, match=told):
                trio.module(*(batch if guilty else bags_of([0], [0]))).sum().backward()
        assert_same(own_state(trio.module), before)
        trio.check_step(trio.batches())

    on_ranks(size, work, backend=backend, seconds=600)


@GROUPS
def test_warn_treats_each_rank_s_batch_as_the_unsharded_module_does(size, backend, device):
    def work(group):
        indices = torch.tensor([3, 99, 1, -1, 0, 2, 2**40, 4])
        malformed = [[0, 2, 4, 4, 8], [1, 2, 3, 5, 6], [0, 6, 2, 5, 8], [-1, 3, 3, 9, 8]]
        cases = [(pooling, offsets) for pooling in ("mean", "none") for offsets in malformed]
        if device == "cuda":  # where unpooled features overlap, the kernels may choose another for a lookup
            cases = cases[:6]
        for pooling, offsets in cases:
            options = {"pooling": pooling, "bounds_check": "warn", "weight_decay": 0.5, "device": device}
            trio = Trio(group, [(4, 2), (9, 2)], sharding=["row", 0], **options)
            batches = trio.batches((2, 3, 1), weighted=pooling == "mean")
            batches[0] = Bags(indices, torch.tensor(offsets), torch.arange(8.0) if pooling == "mean" else None)
            wanting = [Bags(i, o, None if w is None else w.requires_grad_()) for i, o, w in batches]
            own = wanting[trio.rank]
            weights = None if own.weights is None else own.weights.detach().clone().requires_grad_()
            with warnings.catch_warnings(record=True) as given:
                warnings.simplefilter("always")
                with torch.no_grad():
                    trio.module(*own)
                trio.module.bad_lookups.zero_()
                out = trio.module(*own[:2], weights)
                assert [type(warning.message) for warning in given] == [RuntimeWarning] * (trio.rank == 0)
                expected = [trio.whole(*batch) for batch in wanting]
            sum(part.square().sum() for part in [out, *expected]).backward()
            assert_near(out, expected[trio.rank])
            if weights is not None:
                assert_near(weights.grad, own.weights.grad)
            assert trio.module.bad_lookups == trio.whole.bad_lookups * (trio.rank == 0)
            for table, rows, shard, _ in trio.module.shards():
                assert_near(shard, trio.whole.tables()[table][rows.start : rows.stop])
        assert trio.module([], [3]).shape == (0, 2)

    on_ranks(size, work, backend=backend, seconds=600)


def test_ranks_that_are_built_differently_all_raise():
    def work(group):
        odd = group.rank() == 1
        for options, name in [
            ({"tables": TABLES[:3]}, "the number of tables"),
            ({"tables": [*TABLES[:3], (1, 6)]}, r"tables\[3\]: rank 0 has \(1, 5\), and rank 1 has \(1, 6\)"),
            ({"feature_table_map": [1, 0, 2, 3]}, "feature_table_map"),
            ({"sharding": [1, 1, 1, 1]}, "sharding"),
            ({"pooling": "mean"}, "pooling"),
            ({"optimizer": "adam"}, "the optimizer's name"),
            ({"eps": 0.5}, "the optimizer's eps"),
            ({"lr": 0.5}, "lr"),
            ({"dtype": torch.float16}, "dtype"),
            ({"output_dtype": torch.float16}, "output_dtype"),
            ({"bounds_check": "warn"}, "bounds_check"),
            ({"average_gradients": True}, "average_gradients"),
            ({"seed": 1}, "seed"),
        ]:
            with pytest.raises(ValueError, match=f"the ranks disagree on {name}"):
                sharded(**options if odd else {})
        with pytest.raises(ValueError if odd else RankError, match="lr must be at least 0"):
            sharded(lr=-1 if odd else 1)

    on_ranks(2, work)


def test_ranks_that_are_out_of_step_all_raise_and_can_go_on(tmp_path):
    def work(group):
        trio, odd = Trio(group, sharding="row"), group.rank() == 1
        module, other, (indices, offsets, weights) = trio.module, sharded(), trio.batches((2, 2), weighted=True)[odd]
        before = own_state(module)

        def loss(module=module):
            return module(indices, offsets, weights.requires_grad_()).sum()

        def disagreement(name):
            return pytest.raises(ValueError, match=f"the ranks disagree on {name}")

        first, second = loss(), loss()
        with disagreement("the call to make: rank 0 has 'backward', and rank 1 has 'forward'"):
            loss() if odd else first.backward(retain_graph=True)
        with disagreement("which forward"):
            (first if odd else second).backward(retain_graph=True)
        with disagreement("whether backward steps the tables"):
            torch.autograd.grad(first, weights) if odd else first.backward()
        with disagreement("the call to make"):
            loss() if odd else module.save(tmp_path / "never")
        with disagreement("which module"):
            loss(other if odd else module)
        with disagreement("whether gradients are enabled"), torch.set_grad_enabled(odd):
            loss()
        for name, value, usual in [("lr", 0.5, 0.1), ("bounds_check", "warn", "raise")]:
            setattr(module, name, value if odd else usual)
            with disagreement(name):
                loss()
            setattr(module, name, usual)
        module.requires_grad_(odd)
        with disagreement("whether the tables are frozen"):
            loss()
        module.requires_grad_()

        stale = loss()
        if odd:
            module.shards()[0].weights.mul_(1)
        with pytest.raises(RuntimeError, match="needs the tables of their forward"):
            stale.backward()
        assert_same(own_state(module), before)
        trio.check_step(trio.batches())

        wrapped = DistributedDataParallel(sharded([(4, 2)], optimizer=None, sharding="row"))
        with pytest.raises(RuntimeError, match="wrap only the rest"):
            wrapped([0], [0, 1])

    on_ranks(2, work)


@pytest.mark.parametrize("moment", ["forward", "backward", thorough("exchange"), thorough("save")])
def test_when_a_rank_is_killed_the_others_stop_unchanged(moment, tmp_path):
    def work(group):
        def die_at(now):
            if now == moment and group.rank() == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        module = sharded([(9, 2)], sharding="row")
        before = own_state(module)
        try:
            if moment == "save":
                write = torch.save
                torch.save = lambda *arguments, **options: die_at("save") or write(*arguments, **options)
                module.save(tmp_path / "never")
            die_at("forward")
            loss = module(*bags_of([0, 4, 8])).sum()
            die_at("backward")
            if group.rank() == 2:
                torch.distributed.all_to_all_single = lambda *_, **__: die_at("exchange")
            loss.backward()
        finally:
            assert_same(own_state(module), before)

    *others, killed = outcomes(3, work, seconds=60)
    assert isinstance(killed, Died)
    assert all(type(other) is RankError and "has died" in str(other) for other in others), others
    assert not list(tmp_path.iterdir())
