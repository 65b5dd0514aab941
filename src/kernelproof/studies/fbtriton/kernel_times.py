"""The time inside chosen kernels, as torch's profiler reads it."""

from collections.abc import Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kernelproof.lab import Contender
from kernelproof.lab.bench.timing import FLUSH_BYTES


def measure(contender: Contender, kernels: Sequence[str], calls: int, device: torch.device) -> list[float]:
    """For each call, the seconds in kernels whose names contain one of `kernels`."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            arguments = [contender.setup()] if contender.setup else []
            flush.zero_()
            contender.call(*arguments)
            torch.cuda.synchronize()
    launches = [
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or ()
        if event.device_type == DeviceType.CUDA and any(kernel in event.name for kernel in kernels)
    ]
    return per_call(sorted(launches), calls)


def per_call(launches: Sequence[tuple[float, float, str]], calls: int) -> list[float]:
    """From each launch's start and end in microseconds, and its name. Kernels that run side by side count once.

    Every call launches the same kernels. Anything else means that the profiler lost some.
    """
    each = len(launches) // calls
    by_call = [launches[call * each : (call + 1) * each] for call in range(calls)]
    kinds = {tuple(sorted(name for *_, name in call)) for call in by_call}
    if len(launches) % calls or len(kinds) > 1 or not any(end > start for start, end, _ in launches):
        raise RuntimeError(f"torch's profiler gave {len(launches)} usable kernel times for {calls} calls")
    return [_covered(call) / 1e6 for call in by_call]


def _covered(launches: Sequence[tuple[float, float, str]]) -> float:
    total, reached = 0.0, launches[0][0]
    for start, end, _ in launches:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
