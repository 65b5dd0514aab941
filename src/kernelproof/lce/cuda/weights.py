"""Launches the kernel that pads and reorders the weights for the CUDA kernels."""

import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from kernelproof.gpu.jit import HOPPER_ONLY, Program, ceil_div
from kernelproof.gpu.streams import Stream

THREADS = 256
_MATRICES = struct.Struct("4q24s4q24s")  # as in tile_weights.cu
_MATRIX_SIZES = struct.Struct("q4I")  # how Matrix ends there


class Tiled(NamedTuple):
    """A weight matrix in whole tiles."""

    size: int  # in bytes
    description: bytes

    @classmethod
    def of(cls, m: int, k: int, tile_rows: int, depth: int) -> "Tiled":
        padded_k = ceil_div(k, depth) * depth
        size = 2 * ceil_div(m, tile_rows) * tile_rows * padded_k
        return cls(size, _MATRIX_SIZES.pack(size // 16, m, k, tile_rows, padded_k // 16))


NO_WEIGHTS = Tiled.of(0, 0, 8, 16)


@cache
def tiling_program(*, pdl: bool) -> Program:
    source = Path(__file__).parents[1] / "kernels" / "tile_weights.cu"
    return Program(source, {"TILING_THREADS": THREADS, "PDL": int(pdl)}, (HOPPER_ONLY,) if pdl else ())


def tile_weights(
    program: Program, w_user: Tensor, of_user: Tiled, w_cand: Tensor, of_cand: Tiled, workspace: Tensor, stream: Stream
) -> tuple[int, int, int]:
    """Returns three addresses in the workspace: the user's weights, the candidate's, and what follows them."""
    user_at = workspace.data_ptr()
    cand_at, size = user_at + of_user.size, of_user.size + of_cand.size
    matrices = _MATRICES.pack(
        w_user.data_ptr(), user_at, *w_user.stride(), of_user.description,
        w_cand.data_ptr(), cand_at, *w_cand.stride(), of_cand.description,
    )  # fmt: skip
    stream.launch_with_params(program, "tile_weights", ceil_div(size, 16 * THREADS), THREADS, matrices)
    return user_at, cand_at, user_at + size
