"""Stepping down to the largest workload that fits, on a made-up card that counts what is held."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch

from kernelproof.gpu import card
from kernelproof.lab import Benchmark, Provider, Run, Suite, Workload
from kernelproof.lab.bench import sizing

CAPACITY, HELD = 1000, weakref.WeakSet()
CPU = torch.device("cpu")


class Block:
    """Memory of the made-up card, which is free again when nothing refers to it."""

    def __init__(self, size):
        if size + sum(block.size for block in HELD) > CAPACITY:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.size, self.cycle = size, None
        HELD.add(self)


@dataclass(frozen=True)
class Length(Workload):
    n: int


class Hold(Benchmark):
    def __init__(self, workload, device, seed):
        super().__init__(workload, device, seed)
        self.data = Block(workload.n)

    def prepare(self, provider):
        return provider.prepare(self.workload.n)

    def check(self, provider, call):
        call()


class Takes(Provider):
    """Keeps some multiple of the data while it is prepared, and takes more for each call."""

    def __init__(self, name, *, kept=0, per_call=0):
        super().__init__(name)
        self.kept, self.per_call, self.sizes = kept, per_call, []

    def prepare(self, n):
        kept = Block(self.kept * n)
        kept.cycle = kept

        def call():
            self.sizes.append(n)
            return kept, Block(self.per_call * n)

        return call


@pytest.fixture
def run(project, shown):
    gc.collect()
    return Run("11_bpe_latency", device="cpu")


def measure_largest(suite, sizes, needs):
    cases = [Length(n) for n in sizes]
    return suite.largest(cases, lambda case: suite.measure(Hold, [case], samples=1, warmup=0), needs=needs)


def test_it_steps_down_until_the_data_the_design_and_the_baseline_fit_together(run, shown):
    peer = Takes("peer", per_call=50)
    suite = Suite(run, [Takes("design", kept=2), Takes("baseline", per_call=7), peer])
    case, (samples, _) = measure_largest(suite, [2000, 400, 101, 100, 50], ["design", "baseline"])
    assert case == Length(100)  # which fills the card, so nothing of the larger ones is still held
    assert list(samples["contender"]) == ["design", "baseline"]
    assert suite.left_out == {("peer", "n=100"): "ran out of memory"}
    assert peer.sizes == [100] and not shown


def test_a_size_that_must_not_shrink_is_reported_and_the_rest_is_measured(run, shown):
    suite = Suite(run, [Takes("design"), Takes("baseline", per_call=7)])
    case, (samples, _) = measure_largest(suite, [200], ["design", "baseline"])
    assert case == Length(200) and list(samples["contender"]) == ["design"]
    assert suite.reason(case, "baseline") == "baseline ran out of memory at n=200"
    assert len(shown) == 1 and "n=200 does not fit: baseline ran out of memory" in shown[0]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        MemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("std::bad_alloc: out_of_memory: RMM failure"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_each_librarys_way_to_run_out_of_memory_steps_down(error):
    def action(size):
        if size > 2:
            raise error
        return -size

    assert sizing.largest([8, 4, 2, 1], action, CPU) == (2, -2)
    with pytest.raises(type(error)):
        sizing.largest([8, 4], action, CPU)


def test_another_error_does_not_step_down():
    with pytest.raises(ZeroDivisionError):
        sizing.largest([0, 1], lambda size: 1 / size, CPU)


def test_an_estimate_passes_over_what_cannot_fit_but_keeps_the_last_size():
    sizes = sizing.ladder(2**20, least=2**18)
    assert sizes == [2**20, 3 * 2**18, 2**19, 3 * 2**17, 2**18]
    assert sizing.fitting(sizes, lambda n: 4 * n, 2**22) == sizes
    assert sizing.fitting(sizes, lambda n: 4 * n, 2**21) == sizes[2:]
    assert sizing.fitting(sizes, lambda n: 4 * n, 0) == [2**18]
    assert sizing.ladder(5, least=9) == [5]


def test_the_departure_says_from_what_to_what_and_why(monkeypatch):
    monkeypatch.setattr(card, "card_of", lambda _: card.Card("T4", (7, 5), 40, 65_536, 65_536, 15_100_000_000))
    on_a_card = sizing.departure("N", "256K", "1M", torch.device("cuda"))
    assert on_a_card == "N is 256K, not 1M, to fit the free part of the card's 15 GB"
    assert sizing.departure("B", 1024, 4096, CPU) == "B is 1,024, not 4,096, to fit the host's memory"
    assert not sizing.departure("B", 4096, 4096, CPU)
