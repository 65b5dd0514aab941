import os
import signal

import pytest
import torch
from real_ranks import Died, outcomes, results

from kernelproof.gpu.ranks import RankError, Ranks, require_same


@pytest.mark.parametrize(
    ("size", "backend", "device"),
    [
        (3, "gloo", "cpu"),
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param(1, "nccl", "cpu", marks=pytest.mark.gpu),
    ],
)
def test_collectives(size, backend, device):
    def work(group):
        ranks = Ranks(group)
        mine = torch.full((2, 2), ranks.rank + 1.0, device=device)
        sent = torch.full((sum(range(size)),), ranks.rank, device=device)  # r of them to rank r
        tensors = [
            ranks.sum(mine.clone()[:, 0]),
            ranks.broadcast(mine.clone()[:, 0], size - 1),
            ranks.gather(mine[0, 0]),
            ranks.exchange(sent, range(size), [ranks.rank] * size),
        ]
        assert {tensor.device.type for tensor in tensors} == {device}
        return [*(tensor.tolist() for tensor in tensors), ranks.gather_objects(str(ranks.rank))]

    for rank, found in enumerate(results(size, work, backend=backend)):
        counted = list(range(1, size + 1))
        received = [source for source in range(size) for _ in range(rank)]
        assert found == [[sum(counted)] * 2, [size] * 2, counted, received, list(map(str, range(size)))]


def test_a_process_without_a_group_is_the_only_rank():
    ranks, tensor = Ranks(), torch.tensor([1, 2])
    assert (ranks.rank, ranks.size) == (0, 1)
    assert ranks.gather(ranks.sum(tensor)).tolist() == [[1, 2]]
    with pytest.raises(TypeError, match="process_group"):
        Ranks("world")


def test_one_rank_s_error_reaches_the_others():
    def work(group):
        ranks = Ranks(group)
        with ranks.together():
            if ranks.rank == 1:
                raise ValueError("bad share")

    first, second, third = outcomes(3, work)
    assert type(second) is ValueError
    for other in (first, third):
        assert type(other) is RankError and str(other) == "rank 1 failed with ValueError: bad share"


def test_a_killed_rank_stops_the_others():
    def work(group):
        ranks = Ranks(group)
        ranks.sum(torch.ones(1))
        if ranks.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.sum(torch.ones(1000))

    *others, killed = outcomes(3, work, seconds=60)
    assert isinstance(killed, Died)
    assert all(type(other) is RankError and "has died" in str(other) for other in others)


def test_a_disagreement_shows_a_difference_at_the_end_of_long_values():
    names = [f"column {index}" for index in range(100)]
    with pytest.raises(ValueError, match=r"names: rank 1 has .*'column 99'\], and rank 2 has .*'other'\]$"):
        require_same({1: {"names": names}, 2: {"names": [*names[:-1], "other"]}})
