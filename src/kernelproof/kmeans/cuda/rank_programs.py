"""Chooses the ranking kernel and its shape. They depend on the card, d and the dtype, never on N or K."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import HOPPER_ONLY, SHARED_LIMIT, Program, ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.kmeans.kernels.assign import layout

HOPPER_DIMENSIONS = 1664  # beyond this, 64 points no longer fit on an SM
SLICE = 32  # dimensions
# float32 holds the first six exactly.
DTYPES = (
    torch.float16, torch.bfloat16, torch.float32, torch.uint8, torch.int8, torch.int16,
    torch.float64, torch.int32, torch.int64,
)  # fmt: skip
# The error bound has room for both short cuts. CuPy adds the second itself, and NVRTC 12 refuses an option twice.
OPTIONS = ("--prec-sqrt=false",)
HOPPER_OPTIONS = (HOPPER_ONLY, *OPTIONS, "--ftz=true")
KERNELS = Path(__file__).parents[1] / "kernels" / "assign"


class Problem(NamedTuple):
    d: int
    dtype: torch.dtype
    vector: int
    cosine: bool
    exact: bool
    prune: bool = False

    def constants(self) -> dict[str, int]:
        return {
            "DIMS": self.d,
            "SLICES": ceil_div(self.d, SLICE),
            "DTYPE": DTYPES.index(self.dtype),
            "WORK_IN_DOUBLE": int(work_dtype(self.dtype) == torch.float64),
            "VECTOR": self.vector,
            "COSINE": int(self.cosine),
            "EXACT": int(self.exact),
            "GROUP_BITS": layout.GROUP_BITS,
            "AFFINE_LENGTH": ceil_div(self.d, layout.CHUNK) * layout.CHUNK + layout.AFFINE_TAIL,
            "ROOT_DIMS": math.ceil(math.sqrt(self.d)),
        }


class Kernel(NamedTuple):
    program: Program
    instruction: str  # "wgmma" or "mma", which decides how centroids are packed
    rows: int  # that a block takes at a time
    threads: int
    shared_bytes: int


class TritonTile(NamedTuple):
    rows: int
    centroids: int
    dims: int
    warps: int
    stages: int


def work_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which points are centred and scaled."""
    return torch.float32 if dtype in DTYPES[:6] else torch.float64


def assignment_constants(problem: Problem, centroid_dtype: torch.dtype = torch.float32) -> dict[str, int | str]:
    """Those of params.cuh. The ranking kernels read only packed centroids, so one serves every `centroid_dtype`."""
    shared = ("CROWDED_BITS", "CROWD_ROWS", "CROWD_ROUNDS", "LEVELS", "COUNTERS_BYTES", "HISTORY_BYTES")
    own = {"PRUNE": int(problem.prune), "CENTROID_DTYPE": DTYPES.index(centroid_dtype)}
    return {name: getattr(layout, name) for name in shared} | problem.constants() | own


def _is_awkward(dtype: torch.dtype, vector: int) -> bool:
    """Whether points take many registers to load: they are mapped in float64, or come in less than a word at a time."""
    return work_dtype(dtype) == torch.float64 or vector * dtype.itemsize < 4


def choose(problem: Problem, stream: Stream) -> Kernel | None:
    """None where Triton has quicker instructions than mma.sync: on Blackwell's data centre cards, and on Hopper."""
    if stream.capability == (9, 0) and problem.d <= HOPPER_DIMENSIONS:
        return with_wgmma(problem)
    if stream.capability[0] in (9, 10, 11):
        return None
    return with_mma(problem, stream.capability < (8, 0), stream.shared_per_multiprocessor)


@cache
def with_wgmma(problem: Problem) -> Kernel:
    slices = ceil_div(problem.d, SLICE)
    # Three consumers have 160 registers per thread and two have 240. Scores and minima take about 125.
    consumers, register_slices = (3, min(slices, 4)) if slices <= 12 else (2 if slices <= 32 else 1, 12)
    overflow_bytes = consumers * ceil_div(slices - register_slices, 2) * 64 * 128
    stage_bytes = 128 * 128 + 512 + 16  # a chunk of a tile, its norms and two mbarriers
    stages = min((SHARED_LIMIT - overflow_bytes) // stage_bytes, 12)
    shared_bytes = overflow_bytes + stages * stage_bytes
    shape = {"REGISTER_SLICES": register_slices, "CONSUMERS": consumers, "STAGES": stages, "SHARED_BYTES": shared_bytes}
    program = Program(KERNELS / "rank_hopper.cu", assignment_constants(problem) | shape, HOPPER_OPTIONS)
    return Kernel(program, "wgmma", 64 * consumers, 128 * (consumers + 1), shared_bytes)


@cache
def with_mma(problem: Problem, turing: bool, shared_per_multiprocessor: int) -> Kernel:
    """More rows for a warp mean fewer reads of shared memory, but awkward points need the registers for loading."""
    awkward = _is_awkward(problem.dtype, problem.vector)
    slices = ceil_div(problem.d, SLICE)
    if slices <= 4:
        row_tiles, stage_groups = 2 if awkward or turing else 3, 2 if slices <= 2 else 1
        row_tiles -= problem.dtype.itemsize == 8
        source, blocks, threads, rows = "rank_mma.cu", 2, 128, 64 * row_tiles
        stage_bytes, candidate_bytes = stage_groups * 64 * (2 * SLICE * slices + 4), 80 * rows
        shape = {"STAGE_GROUPS": stage_groups}
    else:
        row_tiles = 2 if awkward else 4
        source, blocks, threads, rows = "rank_mma_wide.cu", 1, 256, 32 * row_tiles
        stage_bytes, candidate_bytes = 2 * SLICE * (rows + 256), 104 * rows
        shape = {}
    room = shared_per_multiprocessor // blocks - 1024 - candidate_bytes
    stages = 2 // blocks if turing else min(room // stage_bytes, 4)  # without cp.async, more would not help
    shared_bytes = stages * stage_bytes + candidate_bytes
    shape |= {"TURING": int(turing), "ROW_TILES": row_tiles, "STAGES": stages, "SHARED_BYTES": shared_bytes}
    program = Program(KERNELS / source, assignment_constants(problem) | shape, OPTIONS)
    return Kernel(program, "mma", rows, threads, shared_bytes)


def triton_tile(d: int, dtype: torch.dtype, vector: int) -> TritonTile:
    """For 227 KB of shared memory, which every card that gets the Triton kernel has."""
    awkward = _is_awkward(dtype, vector)
    if d <= 128:
        return TritonTile(128, 64, max(1 << (d - 1).bit_length(), 16), 8 if awkward else 4, 3)
    return TritonTile(128, 128 if awkward else 256, 64 if dtype.itemsize <= 2 and not awkward else 32, 8, 4)
