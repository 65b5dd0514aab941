"""The one timer: it alternates the contenders and keeps every sample."""

import contextlib
import functools
import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd
import torch

Clock = Literal["host", "wall", "events", "queued"]
Stopwatch = Callable[[Callable[..., object], tuple[Any, ...]], float]

MIN_SAMPLES = 5  # taken even when the budget is spent
FEW_SAMPLES = 3  # for calls so long that their noise is small, or so far behind that it decides nothing
FLUSH_BYTES = 256 << 20  # twice the largest L2 cache of any current card
HOLD_TRIES = 4  # a call that outlasts this many ever longer holds in a row must be waiting for the GPU
LONGEST_HOLD = 0.05  # seconds
CYCLES_PER_SECOND = 2e9  # only a guess: every hold is checked


@dataclass(frozen=True)
class Contender:
    """Something to time, when a bare function does not say enough.

    `clock` is "host" (wall time of the call alone, for CPU code), "wall" (wall time until the GPU is idle),
    "events" (GPU time on the current stream) or "queued" (the same, with the GPU held back until the host has queued
    the whole call). A call that waits for the GPU cannot be queued, and its samples say "events" instead.

    `setup` runs untimed before every call; what it returns becomes the call's first argument.
    """

    call: Callable[..., object]
    clock: Clock = "wall"
    setup: Callable[[], object] | None = None


def measure(
    contenders: Mapping[str, Contender | Callable[..., object]],
    *,
    device: torch.device,
    inputs: Sequence[Any] | Callable[[int], Any] | None = None,
    samples: int = 30,
    warmup: int = 2,
    budget: float = 2.0,
    at_least: int = MIN_SAMPLES,
    burst: int = 1,
    flush_l2: bool = False,
    **columns: object,
) -> pd.DataFrame:
    """Time the contenders in turn. Returns a row per sample: `columns`, contender, clock, sample, seconds.

    inputs: a contender's i-th call gets `inputs(i)`, or `inputs[i]` cyclically, as its last argument. Warm-up calls
        count, so they never see a sample's input unless the sequence wraps around.
    budget: seconds per contender, set-up and warm-up included. A slow one stops early, after `at_least` samples.
    burst: samples in a row per turn. Raise it when a short call would otherwise always follow a very long one.
    flush_l2: evict the GPU's L2 cache before each call that is not on the host clock.
    """
    if not contenders:
        raise ValueError("contenders: there is nothing to time")
    if at_least < 1:
        raise ValueError(f"at_least: expected 1 or more, got {at_least}")
    if samples < 1 or burst < 1 or warmup < 0:
        raise ValueError(f"need samples >= 1, burst >= 1 and warmup >= 0, got {samples}, {burst} and {warmup}")
    if inputs is not None and not callable(inputs) and (isinstance(inputs, str | bytes) or len(inputs) == 0):
        raise ValueError("inputs: expected a non-empty list of inputs, or a function of the call's number")

    on_gpu = device.type == "cuda"
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device) if flush_l2 and on_gpu else None
    rows = []
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext(), _no_garbage_collection():
        waiting = [_Lane(name, entry, inputs, on_gpu, flush) for name, entry in contenders.items()]
        for lane in waiting:
            while lane.calls < warmup and (lane.calls == 0 or lane.spent < budget):
                lane.time_one()
            lane.calls = warmup  # sample i has the same input for everyone, even after a shortened warm-up

        def finished(lane: _Lane) -> bool:
            taken = lane.calls - warmup
            return taken >= samples or (taken >= at_least and lane.spent >= budget)

        order = random.Random(0)
        while waiting:
            order.shuffle(waiting)  # so that nobody always inherits the same neighbour's caches
            for lane in waiting:
                for _ in range(burst):
                    if not finished(lane):
                        sample, seconds = lane.calls - warmup, lane.time_one()
                        row = {"contender": lane.name, "clock": lane.clock, "sample": sample, "seconds": seconds}
                        rows.append({**columns, **row})
            waiting = [lane for lane in waiting if not finished(lane)]

    names = list(contenders)
    return pd.DataFrame(sorted(rows, key=lambda row: names.index(str(row["contender"]))))


class _Lane:
    """One contender's stopwatch and progress."""

    def __init__(self, name: str, entry: Any, inputs: Any, on_gpu: bool, flush: torch.Tensor | None) -> None:
        self.contender = entry if isinstance(entry, Contender) else Contender(entry)
        if self.contender.clock not in get_args(Clock):
            raise ValueError(f"{name}: clock must be host, wall, events or queued, got {self.contender.clock!r}")
        self.name, self.inputs, self.flush = name, inputs, flush
        self.clock = self.contender.clock if on_gpu else "host"
        self.calls, self.spent = 0, 0.0
        self.hold = 1e-3  # seconds; from the first call on, it follows the host's own time

    def time_one(self) -> float:
        began = time.perf_counter()
        seconds = self._queued_seconds() if self.clock == "queued" else None
        if seconds is None:
            seconds = self._stopwatch()(self.contender.call, self._arguments())
        self.calls += 1
        self.spent += time.perf_counter() - began
        return seconds

    def _stopwatch(self) -> Stopwatch:
        if self.clock == "host":
            return _host_seconds
        return functools.partial(_wall_seconds if self.clock == "wall" else _event_seconds, flush=self.flush)

    def _queued_seconds(self) -> float | None:
        """Repeats a call whose hold ended too soon, since the GPU may then have waited for the host."""
        for _ in range(HOLD_TRIES):
            reading = _between_events(self.contender.call, self._arguments(), self.flush, self.hold)
            needed = 1.5 * reading.host_seconds + 2e-4
            self.hold = min(max(needed, 2 * self.hold) if reading.started_early else needed, LONGEST_HOLD)
            if not reading.started_early:
                return reading.gpu_seconds
        self.clock = "events"
        return None

    def _arguments(self) -> tuple[Any, ...]:
        arguments = [self.contender.setup()] if self.contender.setup else []
        if callable(self.inputs):
            arguments.append(self.inputs(self.calls))
        elif self.inputs is not None:
            arguments.append(self.inputs[self.calls % len(self.inputs)])
        return tuple(arguments)


# Each stopwatch holds on to the result until the clock has stopped, so that freeing it is not timed.


def _host_seconds(call: Callable[..., object], arguments: tuple[Any, ...]) -> float:
    now = time.perf_counter
    start = now()
    _result = call(*arguments)
    return now() - start


def _wall_seconds(call: Callable[..., object], arguments: tuple[Any, ...], flush: torch.Tensor | None) -> float:
    # torch.cuda.synchronize wraps this same call in a device switch that costs several microseconds.
    now, synchronize = time.perf_counter, getattr(torch._C, "_cuda_synchronize", torch.cuda.synchronize)
    if flush is not None:
        flush.zero_()
    torch.cuda.synchronize()
    start = now()
    _result = call(*arguments)
    synchronize()
    return now() - start


def _event_seconds(call: Callable[..., object], arguments: tuple[Any, ...], flush: torch.Tensor | None) -> float:
    return _between_events(call, arguments, flush).gpu_seconds


class _Reading(NamedTuple):
    gpu_seconds: float
    host_seconds: float
    started_early: bool  # the GPU began before the whole call was queued


def _between_events(
    call: Callable[..., object], arguments: tuple[Any, ...], flush: torch.Tensor | None, hold: float = 0.0
) -> _Reading:
    """The GPU first spins for about `hold` seconds."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    began = time.perf_counter()
    if hold:
        torch.cuda._sleep(int(hold * CYCLES_PER_SECOND))
    if flush is not None:
        flush.zero_()  # still running while the host launches the call, which keeps launch time off this clock
    start.record()
    _result = call(*arguments)
    end.record()
    started_early, host_seconds = start.query(), time.perf_counter() - began
    end.synchronize()
    return _Reading(start.elapsed_time(end) / 1e3, host_seconds, started_early)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
