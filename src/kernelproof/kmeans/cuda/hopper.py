"""Chooses the shape of the Hopper ranking kernel. It depends on d and the dtype, never on N or K."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import HOPPER_ONLY, SHARED_LIMIT, Program, ceil_div
from kernelproof.kmeans.kernels.common import AFFINE_TAIL, CHUNK, GROUP_BITS

MAX_DIMENSIONS = 1664  # beyond this, 64 points no longer fit on an SM
SLICE = 32  # dimensions
STAGE_BYTES = 128 * 128 + 512 + 16  # a chunk of a tile, its norms and two mbarriers
MAX_STAGES = 12
# float32 holds the first six exactly.
DTYPES = (
    torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int8, torch.int16,
    torch.float64, torch.int32, torch.int64,
)  # fmt: skip
OPTIONS = (HOPPER_ONLY, "--ftz=true", "--prec-sqrt=false")  # the error bound has room for both short cuts


class Kernel(NamedTuple):
    program: Program
    rows: int  # that a block takes at a time
    threads: int
    shared_bytes: int


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which points are centred and scaled."""
    return torch.float32 if dtype in DTYPES[:6] else torch.float64


@cache
def kernel(d: int, dtype: torch.dtype, vector: int, cosine: bool, exact: bool) -> Kernel:
    slices = ceil_div(d, SLICE)
    # Three consumers have 160 registers per thread and two have 240. Scores and minima take about 125.
    consumers, register_slices = (3, min(slices, 4)) if slices <= 12 else (2 if slices <= 32 else 1, 12)
    overflow_bytes = consumers * ceil_div(slices - register_slices, 2) * 64 * 128
    stages = min((SHARED_LIMIT - overflow_bytes) // STAGE_BYTES, MAX_STAGES)
    constants = {
        "DIMS": d,
        "SLICES": slices,
        "REGISTER_SLICES": register_slices,
        "CONSUMERS": consumers,
        "STAGES": stages,
        "SHARED_BYTES": overflow_bytes + stages * STAGE_BYTES,
        "DTYPE": DTYPES.index(dtype),
        "WORK_IN_DOUBLE": int(work_dtype(dtype) == torch.float64),
        "VECTOR": vector,
        "COSINE": int(cosine),
        "EXACT": int(exact),
        "GROUP_BITS": GROUP_BITS.value,
        "AFFINE_LENGTH": ceil_div(d, CHUNK.value) * CHUNK.value + AFFINE_TAIL.value,
        "ROOT_DIMS": math.ceil(math.sqrt(d)),
    }
    program = Program(Path(__file__).parents[1] / "kernels" / "rank_hopper.cu", constants, OPTIONS)
    return Kernel(program, 64 * consumers, 128 * (consumers + 1), constants["SHARED_BYTES"])
