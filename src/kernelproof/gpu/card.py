"""A card's limits, from which launch shapes and workloads follow, and the switch that makes it act as a lesser one."""

import math
import os
import re
from dataclasses import dataclass, replace
from functools import cache

import torch

OLDEST = (7, 5)  # where NVRTC 13 and torch's CUDA 13 builds start
SHARED_LIMITS = {
    architecture: 1024 * kibibytes
    for architecture, kibibytes in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
SWITCH = "KERNELPROOF_EMULATE"
_FAST_FLOAT64 = (8, 0), (9, 0), (10, 0)  # the others run it at 1/32 or 1/64 of float32's speed
_EMULATION = re.compile(
    r"(?:sm_?(?P<architecture>\d+))?[ ,]*(?:(?<!\d)(?P<gigabytes>\d+(?:\.\d+)?) ?GB)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Card:
    """An emulated one says so in its name, which is what results carry."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int  # bytes that a block may opt in to
    shared_per_multiprocessor: int
    memory_bytes: int
    emulated: bool = False
    emulated_architecture: bool = False  # and not only less memory, or the real card's own architecture

    @property
    def architecture(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def slow_float64(self) -> bool:
        return self.capability not in _FAST_FLOAT64


def card_of(device: torch.device) -> Card:
    """The first call for a device reads the switch, and holds torch and Triton to it."""
    return _card(torch.cuda.current_device() if device.index is None else device.index)


def free_memory(device: torch.device) -> float:
    """What torch could still allocate: the driver's free memory and its own cache, within this process's fraction."""
    card_of(device)  # which sets an emulated card's fraction
    free, total = torch.cuda.mem_get_info(device)
    try:
        used = torch.cuda.memory_allocated(device)
    except RuntimeError:  # a plugged-in allocator, such as RMM's, keeps no count, and the driver cannot see its pool
        return math.inf
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - used


def emulate(real: Card, setting: str) -> Card:
    """The card that `setting` makes of a real one, such as "sm_89", "7GB" or "sm_75,15GB"."""
    parts = _EMULATION.fullmatch(setting.strip())
    if not parts or not any(parts.groups()):
        raise ValueError(
            f'{SWITCH}: expected an architecture, a memory size or both, as in "sm_89,7GB"; got {setting!r}'
        )
    card, names = real, []
    if parts["architecture"]:
        card = _with_architecture(card, int(parts["architecture"]))
        names.append(f"sm_{card.architecture}")
    if parts["gigabytes"]:
        card = replace(card, memory_bytes=int(float(parts["gigabytes"]) * 1e9))
        if not 0 < card.memory_bytes <= real.memory_bytes:
            raise ValueError(f"{SWITCH}: {real.name} has {real.memory_bytes / 1e9:.1f} GB, and cannot act as {setting}")
        names.append(f"{card.memory_bytes / 1e9:g} GB")
    name = f"{real.name} emulating {' with '.join(names)}"
    return replace(card, name=name, emulated=True, emulated_architecture=card.capability != real.capability)


def _with_architecture(real: Card, architecture: int) -> Card:
    if architecture not in SHARED_LIMITS:
        raise ValueError(f"{SWITCH}: sm_{architecture} is not one of sm_{', sm_'.join(map(str, SHARED_LIMITS))}")
    shared = SHARED_LIMITS[architecture]
    has_instructions = real.architecture == 90 if architecture == 90 else real.architecture >= min(architecture, 89)
    if not has_instructions or shared > real.shared_limit:
        raise ValueError(f"{SWITCH}: {real.name} is sm_{real.architecture}, and cannot act as sm_{architecture}")
    reserved = 1024 * (architecture >= 80)  # by the system, for each block
    return replace(
        real, capability=divmod(architecture, 10), shared_limit=shared, shared_per_multiprocessor=shared + reserved
    )


@cache
def _card(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    real = Card(
        found.name,
        (found.major, found.minor),
        found.multi_processor_count,
        found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        found.shared_memory_per_multiprocessor,
        found.total_memory,
    )
    if not (setting := os.environ.get(SWITCH)):
        return real
    card = emulate(real, setting)
    if card.memory_bytes < real.memory_bytes:
        torch.cuda.set_per_process_memory_fraction(card.memory_bytes / real.memory_bytes, index)
    if card.emulated_architecture:
        _hold_triton_to(card)
    return card


def _hold_triton_to(card: Card) -> None:
    """Every Triton kernel, a peer's too, is then lowered as for this card and assembled for the real one."""
    from triton.compiler import compiler

    compiler.max_shared_mem = lambda device: card.shared_limit
    if card.architecture not in (90, 100):  # sm_100's tensor core instructions run nowhere else; sm_120's are sm_89's
        os.environ["TRITON_OVERRIDE_ARCH"] = f"sm{min(card.architecture, 89)}"
