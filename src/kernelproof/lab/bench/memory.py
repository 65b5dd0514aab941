"""The GPU memory that a call takes."""

from collections.abc import Callable
from typing import Literal, TypeVar

import torch

T = TypeVar("T")


def with_peak_memory(
    call: Callable[[], T], device: torch.device, counter: Literal["allocated", "requested"] = "allocated"
) -> tuple[T, int | None]:
    """The result, and the most bytes that the call held at once through torch, its result included. None on a CPU.

    "requested" leaves out the allocator's rounding, which can be as much as a small call needs in all.
    """
    if device.type != "cuda":
        return call(), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)[f"{counter}_bytes.all.current"]
    result = call()
    torch.cuda.synchronize(device)
    return result, torch.cuda.memory_stats(device)[f"{counter}_bytes.all.peak"] - before
