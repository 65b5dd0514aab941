"""The sizes of a linear compression, and seeded inputs of those sizes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof._utils.validation import check_integer
from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Run, Workload
from kernelproof.lab.bench import sizing
from kernelproof.lab.validation import DTYPES, one_of

ALIGNMENT = 8  # elements of fp16 in 16 bytes, which vectorized loads and TMA need a row of weights to start on
MOST_IN_A_MATRIX = 2**30  # elements, as the rebuilt kernels count them in 32 bits
MOST_IN_A_BATCH = 2**36  # of the joined features and the output: 128 GiB in fp16


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True)
class Shape:
    """By default, Meta's."""

    batch: int = 1024  # candidates
    m: int = 433
    n: int = 256
    k_user: int = 1178
    k_cand: int = 866
    per_user: int = 70  # candidates of each user but the last

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            check_integer(name, size, 1)

    def __str__(self) -> str:
        return f"B={self.batch}, M={self.m}, N={self.n}, K={self.k_user}+{self.k_cand}, {self.per_user} a user"

    @property
    def users(self) -> int:
        return ceil_div(self.batch, self.per_user)

    @property
    def operations(self) -> int:
        """With one product for each user and one for each candidate."""
        return 2 * self.m * self.n * (self.users * self.k_user + self.batch * self.k_cand)


META = Shape()
SMALL = Shape(batch=64, m=27, n=32, k_user=74, k_cand=54, per_user=7)  # for a CPU; as awkward as Meta's


@dataclass(frozen=True)
class Case(Workload):
    shape: Shape
    dtype: torch.dtype
    name: str = ""  # in place of the shape's
    with_host: bool = False  # also timed on the wall clock

    def __str__(self) -> str:
        return self.name or str(self.shape)


def main_case(
    run: Run,
    lce_shape: Sequence[int] | None = None,
    dtype: str | None = None,
    *,
    user_share: float | None = None,
    cpu: Shape = SMALL,
) -> Case:
    """By default, Meta's shape in fp16. Most CPUs only emulate that type, so they get fp32."""
    one_of("dtype", dtype, DTYPES)
    shape = (META if run.on_gpu else cpu) if lce_shape is None else _checked_shape(lce_shape)
    if user_share is not None:
        shape = _with_user_share(shape, user_share)
    run.depart(
        "" if shape == META or (lce_shape is None and user_share is None) else f"not Meta's shape but {shape}",
        "" if dtype in (None, "fp16") else f"{dtype}, not Meta's fp16",
        "this card has no bf16 instructions" if dtype == "bf16" and run.on_turing else "",
    )
    return Case(shape, DTYPES[dtype or ("fp16" if run.on_gpu else "fp32")])


def cuts(run: Run, case: Case) -> list[Case]:
    """`case`, then with ever fewer candidates, which leaves each product as it is. A reader's shape is never cut."""
    batch = case.shape.batch
    batches = sizing.ladder(batch, least=ceil_div(batch, 8)) if run.parameters.get("lce_shape") is None else [batch]
    return [replace(case, shape=replace(case.shape, batch=each)) for each in batches]


def cut_note(run: Run, used: Case, wanted: Case) -> str:
    return sizing.departure("B", used.shape.batch, wanted.shape.batch, run.device)


def _checked_shape(sizes: Sequence[int]) -> Shape:
    if not (isinstance(sizes, list | tuple) and len(sizes) == len(asdict(META))):
        raise ValueError(f"lce_shape: expected the 6 sizes B, M, N, Ku, Kc and candidates per user, got {sizes!r}")
    try:
        shape = Shape(*sizes)
    except (TypeError, ValueError) as error:
        raise type(error)(f"lce_shape: {error}") from None
    k = shape.k_user + shape.k_cand
    if max(shape.m * k, k * shape.n, shape.m * shape.n) > MOST_IN_A_MATRIX:
        raise ValueError(f"lce_shape: M×K, K×N and M×N may each be at most {MOST_IN_A_MATRIX:,}, got {shape}")
    if shape.batch * (k + shape.m) * shape.n > MOST_IN_A_BATCH:
        raise ValueError(f"lce_shape: B×(K+M)×N may be at most {MOST_IN_A_BATCH:,}, got {shape}")
    return shape


def _with_user_share(shape: Shape, share: float) -> Shape:
    """Features change sides in eights, so that K and both parts stay as aligned or unaligned as they were."""
    k = shape.k_user + shape.k_cand
    if not 0 < share < 1:
        raise ValueError(f"user_share: expected a fraction above 0 and below 1, such as 0.4 for 40%, got {share!r}")
    sizes = range(shape.k_user % ALIGNMENT or ALIGNMENT, k, ALIGNMENT)
    k_user = sizes[min(max(round((share * k - sizes[0]) / ALIGNMENT), 0), len(sizes) - 1)]
    return replace(shape, k_user=k_user, k_cand=k - k_user)


class Inputs(NamedTuple):
    """In the order of `linear_compress`'s arguments."""

    w_user: Tensor  # [M, Ku]
    w_cand: Tensor  # [M, Kc]
    user: Tensor  # [U, Ku, N]
    cand: Tensor  # [B, Kc, N]
    cand_to_user: Tensor  # [B], int32

    def padded(self) -> "Inputs":
        """Each K filled up with zeros, which leaves the answer as it was."""
        w_user, w_cand = (_pad(weights, axis=-1) for weights in (self.w_user, self.w_cand))
        return Inputs(w_user, w_cand, _pad(self.user, axis=-2), _pad(self.cand, axis=-2), self.cand_to_user)


def generate(
    shape: Shape,
    device: torch.device,
    seed: int = 0,
    *,
    dtype: torch.dtype = torch.float16,
    padded: bool = False,
    shuffled: bool = False,
) -> Inputs:
    """Gaussian, and scaled so that the output is too. A user's candidates are adjacent unless `shuffled`."""
    generator = torch.Generator(device).manual_seed(seed)

    def gaussian(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dtype)

    scale = (shape.k_user + shape.k_cand) ** -0.5
    w_user, w_cand = (gaussian(shape.m, k) * scale for k in (shape.k_user, shape.k_cand))
    user, cand = gaussian(shape.users, shape.k_user, shape.n), gaussian(shape.batch, shape.k_cand, shape.n)
    cand_to_user = torch.arange(shape.batch, device=device, dtype=torch.int32) // shape.per_user
    if shuffled:
        cand_to_user = cand_to_user[torch.randperm(shape.batch, generator=generator, device=device)]
    inputs = Inputs(w_user, w_cand, user, cand, cand_to_user)
    return inputs.padded() if padded else inputs


def _pad(tensor: Tensor, axis: int) -> Tensor:
    missing = -tensor.shape[axis] % ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, 0) * (-axis - 1) + (0, missing))
