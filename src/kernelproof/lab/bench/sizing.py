"""Sizes a workload to the machine: an estimate passes over what cannot fit, and a trial decides among the rest."""

import gc
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from kernelproof.gpu import card
from kernelproof.lab.bench import host

S = TypeVar("S")
T = TypeVar("T")

# CUDA, cuBLAS, FAISS, RMM and torch's CPU allocator raise a plain RuntimeError.
NO_MEMORY = re.compile(
    r"MemoryError|out.of.memory|(can't|cannot|unable to) allocate|bad_alloc|STATUS_ALLOC_FAILED", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or (isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error))))


def room(device: torch.device) -> float:
    """The bytes that can still be allocated on this card, or on the host."""
    return card.free_memory(device) if device.type == "cuda" else host.host_bytes()


def require_host(size: float) -> None:
    """A host that runs out of memory kills a process, so this raises beforehand what a card would."""
    if size > (free := host.host_bytes()):
        raise MemoryError(f"needs {size / 1e9:.3g} GB of host memory, and {free / 1e9:.3g} GB are free")


def reclaim(device: torch.device) -> None:
    """Frees what a failed call held. Its traceback and its frames may keep each other alive."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def ladder(most: int, least: int = 1) -> list[int]:
    """`most`, then the powers of two and their halfway points below it, down to `least`.

    Examples
    --------
    >>> ladder(1000, least=200)
    [1000, 768, 512, 384, 256]
    """
    rungs = {step << shift for shift in range(most.bit_length()) for step in (1, 3)}
    return [most, *sorted((rung for rung in rungs if least <= rung < most), reverse=True)]


def fitting(sizes: Sequence[S], footprint: Callable[[S], float], free: float) -> list[S]:
    """`sizes`, from the first whose footprint in bytes is within `free`. The last one always stays."""
    first = next((index for index, size in enumerate(sizes) if footprint(size) <= free), len(sizes) - 1)
    return list(sizes[first:])


def largest(sizes: Sequence[S], action: Callable[[S], T], device: torch.device) -> tuple[S, T]:
    """The first of `sizes` at which `action` does not run out of memory, and its result. At the last, that raises."""
    for size in sizes[:-1]:
        try:
            return size, action(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        reclaim(device)
    return sizes[-1], action(sizes[-1])


def departure(what: str, used: object, wanted: object, device: torch.device) -> str:
    """As in "N is 256K, not 1M, to fit the free part of the card's 15 GB". Empty if nothing was shrunk."""
    if used == wanted:
        return ""
    used, wanted = (f"{size:,}" if isinstance(size, int) else size for size in (used, wanted))
    where = "host's memory"
    if device.type == "cuda":
        where = f"free part of the card's {card.card_of(device).memory_bytes / 1e9:.0f} GB"
    return f"{what} is {used}, not {wanted}, to fit the {where}"
