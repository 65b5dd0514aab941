"""What the release and flashlib make of a card that they were not tuned for, real or emulated.

Their modules for the assignment have the same private names, and choose a tile by the card's name.
"""

from typing import Any

import torch

from kernelproof.gpu import card


def lacks_tensor_cores(device: torch.device) -> bool:
    """For Triton, that is: cuBLAS and our own kernel do use Turing's."""
    return device.type == "cuda" and card.card_of(device).architecture < 80


def hold_to_card(assignment: Any, device: torch.device) -> None:
    """They ask torch about the card, so under emulation they would launch tiles that it has no room for.

    They keep the real card's tile, which is their best case, shrunk by their own rule. Without tensor cores that
    would compile for minutes, so there they get the fallback that such a card would.
    """
    found = card.card_of(device)
    if not found.emulated or found.shared_limit >= assignment._smem_limit(device):
        return
    limit, heuristic = found.shared_limit, assignment._heuristic_euclid_config

    def shrunk(n: int, k: int, d: int, *, device: torch.device, dtype: torch.dtype) -> dict[str, int]:
        return assignment._fit_config_to_smem(heuristic(n, k, d, device=device, dtype=dtype), d, dtype.itemsize, limit)

    assignment._smem_limit, assignment._heuristic_euclid_config = lambda _: limit, shrunk
    if lacks_tensor_cores(device):
        assignment._need_split_d = lambda *_: True
        assignment._arch_largeD_picker = lambda _: assignment._heuristic_euclid_config_fallback_largeD


def departures(name: str, assignment: Any, device: torch.device) -> list[str]:
    """What holds this library's assignment back here, the main one first."""
    found = card.card_of(device)
    notes = [f"Triton uses no tensor cores on sm_{found.architecture}, and cuBLAS does"] * lacks_tensor_cores(device)
    if assignment._need_split_d(128, torch.float16, device):  # at so small a d, only on a card that it does not know
        notes.append(f"{name}'s heuristic has no tile for this card, and takes a small, untuned one")
    elif found.emulated and found.architecture != 90:
        notes.append(f"{name} keeps the real card's tiles, shrunk where they do not fit")
    return notes
