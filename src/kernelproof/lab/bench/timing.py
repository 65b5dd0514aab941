"""The one timer: it alternates the contenders and keeps every sample."""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd
import torch

from kernelproof._utils import torch_internals

Clock = Literal["host", "wall", "events", "queued"]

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

    call: Callable[..., Any]
    clock: Clock = "wall"
    setup: Callable[[], object] | None = None


class RemoteContender(Contender):
    """Its `call(inputs, flush_l2)` takes a sample in another process, and returns the seconds and their clock."""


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
    """Time the contenders in turn, in a new order each round.

    Parameters
    ----------
    contenders : dict
        A function or a `Contender` for each name.
    device : torch.device
    inputs : list or function, optional
        A contender's i-th call gets `inputs(i)`, or `inputs[i]` cyclically, as its last argument. Warm-up calls
        count, so they never see a sample's input unless the list wraps around.
    samples, warmup : int
        Calls per contender.
    budget, at_least
        Seconds per contender, set-up and warm-up included. A slow one stops early, after `at_least` samples.
    burst : int
        Samples in a row per turn. Raise it when a short call would otherwise always follow a very long one.
    flush_l2 : bool
        Evict the GPU's L2 cache before each call that is not on the host clock.
    **columns
        Constant columns.

    Returns
    -------
    DataFrame
        A row per sample: `columns`, contender, clock, sample, seconds.

    Examples
    --------
    >>> len(measure({"sum": torch.ones(8).sum}, device=torch.device("cpu"), samples=3, n=8))
    3
    """
    if not contenders:
        raise ValueError("contenders: there is nothing to time")
    if taken := {"contender", "clock", "sample", "seconds"} & set(columns):
        raise ValueError(f"{min(taken)}: the timer fills that column. To choose a clock, give Contender(call, clock)")
    if at_least < 1:
        raise ValueError(f"at_least: expected 1 or more, got {at_least}")
    if samples < 1 or burst < 1 or warmup < 0:
        raise ValueError(f"need samples >= 1, burst >= 1 and warmup >= 0, got {samples}, {burst} and {warmup}")
    if inputs is not None and not callable(inputs) and (isinstance(inputs, str | bytes) or len(inputs) == 0):
        raise ValueError("inputs: expected a non-empty list of inputs, or a function of the call's number")

    flush, rows = _flush_buffer(device) if flush_l2 else None, []
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(), _no_garbage_collection():
        waiting = [_Series(name, entry, inputs, device, flush) for name, entry in contenders.items()]
        for series in waiting:
            while series.calls < warmup and (series.calls == 0 or series.spent < budget):
                series.time_one()
            series.calls = warmup  # sample i has the same input for everyone, even after a shortened warm-up

        def finished(series: _Series) -> bool:
            taken = series.calls - warmup
            return taken >= samples or (taken >= at_least and series.spent >= budget)

        order = random.Random(0)
        while waiting:
            order.shuffle(waiting)  # so that nobody always inherits the same neighbour's caches
            for series in waiting:
                for _ in range(burst):
                    if not finished(series):
                        sample, seconds = series.calls - warmup, series.time_one()
                        row = {"contender": series.name, "clock": series.stopwatch.clock, "sample": sample}
                        rows.append({**columns, **row, "seconds": seconds})
            waiting = [series for series in waiting if not finished(series)]

    names = list(contenders)
    return pd.DataFrame(sorted(rows, key=lambda row: names.index(str(row["contender"]))))


class _Series:
    """One contender's progress."""

    def __init__(self, name: str, entry: Any, inputs: Any, device: torch.device, flush: torch.Tensor | None) -> None:
        contender = entry if isinstance(entry, Contender) else Contender(entry)
        if contender.clock not in get_args(Clock):
            raise ValueError(f"{name}: clock must be host, wall, events or queued, got {contender.clock!r}")
        self.name, self.inputs, self.flush, self.stopwatch = name, inputs, flush, Stopwatch(contender, device)
        self.calls, self.spent = 0, 0.0

    def time_one(self) -> float:
        began = time.perf_counter()
        seconds = self.stopwatch.time(self._input, self.flush)
        self.calls += 1
        self.spent += time.perf_counter() - began
        return seconds

    def _input(self) -> tuple[Any, ...]:
        if self.inputs is None:
            return ()
        return (self.inputs(self.calls) if callable(self.inputs) else self.inputs[self.calls % len(self.inputs)],)


class Stopwatch:
    """Times one contender's calls. `clock` is the one that the latest was taken on."""

    def __init__(self, contender: Contender, device: torch.device) -> None:
        self._contender, self._device = contender, device
        self.clock: Clock = contender.clock if device.type == "cuda" else "host"
        self._hold = 1e-3  # seconds; from the first call on, it follows the host's own time

    def time(self, inputs: Callable[[], tuple[Any, ...]], flush: torch.Tensor | None) -> float:
        call, setup = self._contender.call, self._contender.setup
        if isinstance(self._contender, RemoteContender):
            seconds, self.clock = call(inputs(), flush is not None)
            return seconds

        def arguments() -> tuple[Any, ...]:
            return (setup(), *inputs()) if setup else inputs()

        if self.clock == "queued":
            for _ in range(HOLD_TRIES):  # if a hold ended too soon, the GPU may have waited for the host
                reading = _between_events(call, arguments(), flush, self._hold)
                needed = 1.5 * reading.host_seconds + 2e-4
                self._hold = min(max(needed, 2 * self._hold) if reading.started_early else needed, LONGEST_HOLD)
                if not reading.started_early:
                    return reading.gpu_seconds
            self.clock = "events"
        if self.clock == "events":
            return _between_events(call, arguments(), flush).gpu_seconds
        return _host_seconds(call, arguments()) if self.clock == "host" else _wall_seconds(call, arguments(), flush)

    def time_alone(self, inputs: tuple[Any, ...], flush_l2: bool) -> tuple[float, Clock]:
        """One sample outside `measure`, as a `RemoteContender` returns it."""
        with _no_garbage_collection():
            seconds = self.time(lambda: inputs, _flush_buffer(self._device) if flush_l2 else None)
        return seconds, self.clock


def _flush_buffer(device: torch.device) -> torch.Tensor | None:
    return torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device) if device.type == "cuda" else None


# Each clock holds on to the result until the clock has stopped, so that freeing it is not timed.


def _host_seconds(call: Callable[..., object], arguments: tuple[Any, ...]) -> float:
    now = time.perf_counter
    start = now()
    _result = call(*arguments)
    return now() - start


def _wall_seconds(call: Callable[..., object], arguments: tuple[Any, ...], flush: torch.Tensor | None) -> float:
    # torch.cuda.synchronize wraps this same call in a device switch that costs several microseconds.
    now, synchronize = time.perf_counter, torch_internals.cuda_synchronize
    if flush is not None:
        flush.zero_()
    torch.cuda.synchronize()
    start = now()
    _result = call(*arguments)
    synchronize()
    return now() - start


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
        torch_internals.cuda_sleep(int(hold * CYCLES_PER_SECOND))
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
