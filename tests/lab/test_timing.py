import contextlib
import gc
import math
import time

import numpy as np
import pandas as pd
import pytest
import torch

from kernelproof.gpu.device import resolve_device
from kernelproof.lab import Contender, break_even, measure, median, ratio, speedup, speedups, summarize

CPU = torch.device("cpu")


@pytest.fixture
def spend(monkeypatch):
    """A clock that moves only when told to."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_contenders_alternate_and_get_the_same_unseen_inputs():
    calls = []
    contenders = {name: lambda text, name=name: calls.append((name, text)) for name in "ab"}
    samples = measure(contenders, device=CPU, inputs=lambda i: i, samples=20, warmup=2, tokens=7)

    assert list(samples.columns) == ["tokens", "contender", "clock", "sample", "seconds"]
    assert list(samples["contender"]) == ["a"] * 20 + ["b"] * 20
    assert [text for _, text in calls] == [0, 1, 0, 1, *np.repeat(range(2, 22), 2)]
    assert {name for name, _ in calls[4::2]} == {"a", "b"}  # each goes first sometimes


def test_bursts_keep_a_contender_warm():
    calls = []
    measure({name: lambda name=name: calls.append(name) for name in "ab"}, device=CPU, samples=3, warmup=0, burst=3)
    assert "".join(calls) in ("aaabbb", "bbbaaa")


def test_setup_is_not_timed_and_is_passed_on(spend):
    contender = Contender(lambda state, seconds: spend(state * seconds), setup=lambda: spend(100) or 2)
    samples = measure({"a": contender}, device=CPU, inputs=[1, 3], samples=4, warmup=0)
    assert list(samples["seconds"]) == [2, 6, 2, 6]


def test_the_budget_stops_only_slow_contenders(spend):
    contenders = {"fast": lambda: spend(0.001), "slow": lambda: spend(1), "glacial": lambda: spend(60)}
    samples = measure(contenders, device=CPU, samples=30, warmup=2, budget=9.5)
    assert samples["contender"].value_counts().to_dict() == {"fast": 30, "slow": 8, "glacial": 5}


@pytest.fixture
def fake_gpu(spend, monkeypatch):
    """One stream, on the test's clock. Returns a function that queues so many seconds of work on it."""
    idle_at = [0.0]

    def queue(seconds):
        idle_at[0] = max(idle_at[0], time.perf_counter()) + seconds
        return idle_at[0]

    def synchronize(_event=None):
        spend(queue(0) - time.perf_counter())

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = synchronize

        def record(self):
            self.reached = queue(0)

        def query(self):
            return self.reached <= time.perf_counter()

        def elapsed_time(self, end):
            return (end.reached - self.reached) * 1e3

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr("kernelproof._utils.torch_internals.cuda_sleep", lambda cycles: queue(cycles / 2.7e9))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    return queue


def test_the_queued_clock_leaves_out_the_hosts_time_unless_the_call_waits(fake_gpu, spend):
    host_seconds = iter([4.0, 0.003, 0.003, 0.02] + [0.003] * 20)  # a compilation, and later a hiccup

    def slow_to_launch(seconds=None):
        spend(seconds or next(host_seconds))
        fake_gpu(0.001)

    contenders = {
        "queued": Contender(slow_to_launch, "queued"),
        "events": Contender(lambda: slow_to_launch(0.003), "events"),
        "waits": Contender(lambda: (fake_gpu(0.001), torch.cuda.synchronize(), slow_to_launch(0.003)), "queued"),
    }
    samples = measure(contenders, device=torch.device("cuda"), samples=5, warmup=0).set_index("contender")
    assert list(samples["seconds"]) == pytest.approx([0.001] * 5 + [0.004] * 5 + [0.005] * 5)
    assert list(samples["clock"]) == ["queued"] * 5 + ["events"] * 10


def test_the_timer_adds_under_two_microseconds():
    assert median(measure({"nothing": lambda: None}, device=CPU, samples=500)["seconds"]).value < 2e-6


def test_a_failing_contender_leaves_garbage_collection_on():
    with pytest.raises(ZeroDivisionError):
        measure({"a": lambda: 1 / 0}, device=CPU)
    assert gc.isenabled()


@pytest.mark.parametrize("options", [{"samples": 0}, {"inputs": []}, {"inputs": "one text"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        measure({"a": print}, device=CPU, **options)


def test_intervals_cover_the_truth_about_95_times_in_100():
    draws = np.random.default_rng(0).lognormal(sigma=0.3, size=(200, 2, 30))
    medians = [median(a) for a, _ in draws]
    ratios = [ratio(3 * a, b) for a, b in draws]
    assert 0.9 <= np.mean([m.low <= 1 <= m.high for m in medians]) <= 0.99
    assert 0.9 <= np.mean([r.low <= 3 <= r.high for r in ratios]) <= 0.99


@pytest.mark.parametrize("values", [[], [1.0, math.nan]])
def test_no_median_of_nothing(values):
    with pytest.raises(ValueError, match="finite"):
        median(values)


def test_a_clock_given_as_a_column_is_refused():
    with pytest.raises(ValueError, match="clock: the timer fills"):
        measure({"a": print}, device=CPU, clock="events")


def race(*gpu_seconds):
    """The CPU always takes one second; sizes are 100, 400, 1600 and so on."""
    rows = [(100 * 4**i, name, t) for i, gpu in enumerate(gpu_seconds) for name, t in [("gpu", gpu), ("cpu", 1.0)]]
    return pd.DataFrame(rows, columns=["tokens", "contender", "seconds"])


def test_summaries():
    samples = race(2, 0.25)
    assert list(summarize(samples, "tokens")["median"]) == [2, 1, 0.25, 1]
    assert list(speedups(samples, "cpu", "tokens")["speedup"]) == [0.5, 4]
    assert speedup(samples[samples["tokens"] == 400], "gpu", over="cpu") == (4, 4, 4)
    with pytest.raises(ValueError, match="no samples of 'tpu'"):
        speedup(samples, "tpu", over="cpu")


@pytest.mark.parametrize(
    ("gpu_seconds", "expected"),
    [
        ((2, 0.5), (200, 200, 200)),
        ((0.5, 2, 0.5), (800, 800, 800)),  # an early lead that is lost again does not count
        ((0.5, 0.5), (100, 0, 100)),
        ((0.5, 2), (math.inf,) * 3),
    ],
)
def test_break_even(gpu_seconds, expected):
    assert tuple(break_even(race(*gpu_seconds), "gpu", "cpu", "tokens")) == pytest.approx(expected)


@pytest.mark.gpu
def test_gpu_clocks_wait_for_the_work_and_the_host_clock_does_not():
    device = resolve_device()
    a = torch.ones(8192, 8192, device=device)
    contenders = {clock: Contender(lambda: a @ a, clock) for clock in ("host", "wall", "events")}
    seconds = measure(contenders, device=device, samples=5, flush_l2=True).groupby("contender")["seconds"].median()
    assert seconds["wall"] == pytest.approx(seconds["events"], rel=0.3)
    assert seconds["host"] < seconds["events"] / 5


@pytest.mark.gpu
def test_the_queued_clock_hides_a_slow_host():
    number = torch.zeros(1, device=resolve_device())
    slow = Contender(lambda: (number.add_(1), time.sleep(0.005), number.add_(1)), "queued")
    samples = measure({"slow": slow}, device=number.device, samples=5)
    assert set(samples["clock"]) == {"queued"}
    assert samples["seconds"].median() < 5e-4
