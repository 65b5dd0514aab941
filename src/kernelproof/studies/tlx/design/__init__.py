"""Our rebuild of steps 3 and 4 of Meta's ladder, kept for comparison.

Both compute `out[b] = w_cand @ cand[b] + w_user @ user[cand_to_user[b]]`, with shapes
[M,Ku] [M,Kc] [U,Ku,N] [B,Kc,N] [B] -> [B,M,N]. As in the release, each product is summed in fp32 and rounded to the
inputs' type before the two are added. M, N and K are compiled in; B and U are not.
"""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof.gpu.card import Card, card_of
from kernelproof.gpu.triton_launch import TESTED_TRITONS, untested_triton
from kernelproof.studies.tlx.workloads import ALIGNMENT


class FusedSettings(NamedTuple):
    """A tile of `rows` of M by `columns` of N, summed `depth` of K at a time through `stages` buffers."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}×{self.depth}, {self.stages} stages, {self.warps} warps"

    def fits(self, card: Card) -> bool:
        """With mma.sync, Triton keeps one of the stages in registers."""
        buffers = self.stages - (card.capability[0] not in (9, 10))
        return 2 * (self.rows + self.columns) * self.depth * buffers <= card.shared_limit


class PersistentSettings(NamedTuple):
    """As `FusedSettings`. The warps are fixed by their roles."""

    rows: int
    columns: int
    depth: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}×{self.depth}, {self.stages} stages"


# The release tunes over sides of 64 and 128 and three to six stages. These include its fastest on an H200.
FUSED_SETTINGS = (
    FusedSettings(128, 128, 64, 3, 4),
    FusedSettings(128, 128, 64, 3, 8),
    FusedSettings(128, 128, 64, 6, 4),
    FusedSettings(128, 128, 64, 5, 8),
    FusedSettings(128, 128, 64, 4, 4),
)
# Also the release's, for the place of those that a card's shared memory does not hold.
NARROW_FUSED_SETTINGS = (FusedSettings(64, 128, 64, 3, 4), FusedSettings(128, 64, 64, 3, 4))
# On sm_75 Triton multiplies with FMAs, for which any larger tile spills registers.
TURING_FUSED_SETTINGS = (FusedSettings(64, 64, 16, 2, 4),)
NO_TENSOR_CORES = "Triton uses no tensor cores on sm_75"
PERSISTENT_SETTINGS = (
    PersistentSettings(128, 128, 64, 3),
    PersistentSettings(128, 128, 64, 4),
    PersistentSettings(64, 128, 64, 4),
    PersistentSettings(64, 128, 128, 3),
    PersistentSettings(64, 128, 64, 5),
)
# Both kernels are bound by L2, and wider tiles than the release tries ask less of it.
WIDE_FUSED_SETTINGS = (FusedSettings(128, 256, 64, 4, 8), FusedSettings(128, 256, 64, 3, 8))
WIDE_PERSISTENT_SETTINGS = (PersistentSettings(64, 256, 64, 4),)

DEPARTURES: tuple[str, ...] = (
    "Step 4 is written in stock Triton's Gluon, because TLX needs Meta's fork of Triton.",
    "Five settings of each kernel are tried, out of the 64 and 32 that the release's autotuners search.",
    "Step 4's consumers are ordered by mbarriers, as Gluon has no named barriers, and its producer is one warp, "
    "not four.",
    "Step 4 writes exactly M rows, where the release writes whole tiles (512 rows for 433) and returns a view.",
    "Step 4 fills the last tile of K with zeros, where the release reads on into the next candidate.",
    "Step 4 polls a flag with acquiring loads, where the release polls with relaxed loads and acquires once.",
    "Step 4 is a cooperative launch, so that no block waits for a flag from one that has not started.",
    "Step 4 counts user tiles too when it sizes a small grid, and strides by the grid, not by the SMs.",
    "Row tiles are not taken in groups of eight, which changes the order only when there are more than eight.",
    "A user index out of range is clamped, where the release trusts it.",
    "Both steps also take bf16; the release's step 4 is fp16 only.",
)


def fused_settings(card: Card) -> list[FusedSettings]:
    if card.architecture == 75:
        return list(TURING_FUSED_SETTINGS)
    return [s for s in (*FUSED_SETTINGS, *NARROW_FUSED_SETTINGS) if s.fits(card)][: len(FUSED_SETTINGS)]


def wide_fused_settings(card: Card) -> list[FusedSettings]:
    return [s for s in WIDE_FUSED_SETTINGS if s.fits(card) and card.architecture != 75]


def fused(
    w_user: Tensor,
    w_cand: Tensor,
    user: Tensor,
    cand: Tensor,
    cand_to_user: Tensor,
    settings: FusedSettings | None = None,
) -> Tensor:
    """Step 3: torch's user product, then a Triton candidate product that adds it in its epilogue."""
    _check(w_user, w_cand, user, cand, cand_to_user)
    from kernelproof.studies.tlx.design import fused_kernel

    settings = settings or (fused_settings(card_of(cand.device)) if cand.is_cuda else FUSED_SETTINGS)[0]
    return fused_kernel.launch(w_cand, cand, w_user @ user, cand_to_user, *settings)


def persistent(
    w_user: Tensor,
    w_cand: Tensor,
    user: Tensor,
    cand: Tensor,
    cand_to_user: Tensor,
    settings: PersistentSettings = PERSISTENT_SETTINGS[0],
) -> Tensor:
    """Step 4: clears the flags, then runs both products in one warp-specialized kernel."""
    _check(w_user, w_cand, user, cand, cand_to_user)
    if obstacle := persistent_obstacle(cand):
        raise ValueError(f"cand: step 4 {obstacle}")
    from kernelproof.studies.tlx.design import persistent_kernel

    return persistent_kernel.launch(w_user, w_cand, user, cand, cand_to_user, *settings)


def persistent_obstacle(cand: Tensor) -> str | None:
    """Why step 4 cannot run on these candidates, or None if it can."""
    if cand.shape[-1] % ALIGNMENT:
        return f"needs N to be a multiple of {ALIGNMENT}, not {cand.shape[-1]}"
    if not cand.is_cuda:
        return "needs a GPU of the Hopper generation"
    if (card := card_of(cand.device)).capability[0] != 9:
        return f"needs a GPU of the Hopper generation, not {card.name}"
    if not find_spec("triton"):
        return "needs Triton"
    if version := untested_triton():
        return (
            f"needs one of Triton {', '.join(TESTED_TRITONS)}, not {version}: "
            "it is written in Gluon, which is experimental and changes between releases"
        )
    return None


def _check(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor) -> None:
    if cand.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"cand must be float16 or bfloat16, not {cand.dtype}")
    for name, tensor, dimensions, dtype in (
        ("w_user", w_user, 2, cand.dtype),
        ("w_cand", w_cand, 2, cand.dtype),
        ("user", user, 3, cand.dtype),
        ("cand", cand, 3, cand.dtype),
        ("cand_to_user", cand_to_user, 1, torch.int32),
    ):
        if tensor.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
        if tensor.ndim != dimensions or not tensor.numel():
            raise ValueError(f"{name} must be {dimensions}-dimensional and not empty, not {list(tensor.shape)}")
        if tensor.device != cand.device or not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous and on {cand.device}")
        if tensor.is_floating_point() and tensor.storage_offset() % ALIGNMENT:
            raise ValueError(f"{name} must start on a 16-byte boundary")

    m, (candidates, _, n) = w_cand.shape[0], cand.shape
    for name, tensor, shape in (
        ("w_user", w_user, (m, user.shape[1])),
        ("w_cand", w_cand, (m, cand.shape[1])),
        ("user", user, (*user.shape[:2], n)),
        ("cand_to_user", cand_to_user, (candidates,)),
    ):
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    for name, k in (("user", user.shape[1]), ("cand", cand.shape[1])):
        if k % ALIGNMENT:
            raise ValueError(f"{name} has K = {k}: pad it and its weights with zeros to a multiple of {ALIGNMENT}")
