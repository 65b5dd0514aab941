"""Launches the Hopper kernels: one tiles the weights, one may sum the users, and one does the candidates."""

import struct
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.streams import Stream
from kernelproof.lce.cuda import hopper_tiles
from kernelproof.lce.cuda.hopper_layout import Launch, lay_out
from kernelproof.lce.cuda.hopper_tiles import PART_ROWS, Plan
from kernelproof.lce.cuda.weights import tile_weights, tiling_program

TILING = tiling_program(pdl=True)
MAX_COUNT = 1 << 30  # of column blocks, rows or columns, which are all counted in 32 bits
_POINTERS = struct.Struct("4q")  # of Params, in params.cuh

Multiply = Callable[[Launch, bytes, torch.dtype, torch.dtype, Stream], None]


def obstacle(user: Tensor, cand: Tensor, stream: Stream) -> str | None:
    """Why these 16-bit features need another kernel, if they do."""
    if cand.shape[2] % 8:
        return "N is not a multiple of 8"
    for name, features in ("user", user), ("cand", cand):
        if reason := _why_unmappable(name, features.shape, features.stride(), features.data_ptr() % 16):
            return reason
    error = stream.compile_error(TILING)
    return error and f"the Hopper kernels did not compile: {error}"


def multiply(launch: Launch, params: bytes, dtype: torch.dtype, index_dtype: torch.dtype, stream: Stream) -> None:
    tile, job, blocks, _ = launch
    program = hopper_tiles.program(tile, job, dtype, index_dtype)
    threads = 128 * (tile.consumers + 1)
    stream.launch_with_params(program, "multiply", blocks, threads, params, tile.shared_bytes, pdl=True)


def compress(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, stream: Stream,
    plan: Plan | None = None, multiply_candidates: Multiply = multiply,
) -> Tensor:  # fmt: skip
    """No size may be zero, and the indices are contiguous int32 or int64. Call it inside `stream.selected()`.

    The last two arguments are for tests and studies.
    """
    (users, k_user, n), (batch, k_cand, _), m = user.shape, cand.shape, w_cand.shape[0]
    layout = lay_out(users, batch, m, n, k_user, k_cand, stream.multiprocessors, plan)
    workspace, out = stream.empty(layout.workspace_bytes), stream.empty((batch, m, n), cand.dtype)
    user_weights, weights, user_sums = tile_weights(
        TILING, w_user, layout.user_weights, w_cand, layout.cand_weights, workspace, stream
    )

    user_map, out_map = _map(user, layout.user_depth, stream), _map(out, PART_ROWS, stream)
    kinds, rest = (cand.dtype, cand_to_user.dtype), (user_weights, user_sums, cand_to_user.data_ptr())
    if launch := layout.of_users:
        params = user_map + user_map + out_map + _POINTERS.pack(user_weights, *rest) + launch.sizes
        multiply(launch, params, *kinds, stream)
    launch = layout.of_candidates
    params = _map(cand, launch.tile.depth, stream) + user_map + out_map + _POINTERS.pack(weights, *rest) + launch.sizes
    multiply_candidates(launch, params, *kinds, stream)
    return out


@lru_cache(maxsize=4096)  # every call asks, and a service has few shapes
def _why_unmappable(name: str, shape: torch.Size, strides: tuple[int, ...], misalignment: int) -> str | None:
    items, k, n = shape
    between_items, between_rows, between_columns = _strides(shape, strides)
    if between_columns != 1 or not between_items or not between_rows:
        return f"{name} is a transposed or expanded view"
    if misalignment or between_items % 8 or between_rows % 8:
        return f"the rows of {name} do not start at multiples of 16 bytes"
    if max(items * (n // BOX_COLUMNS + 1), k, n) > MAX_COUNT:
        return f"{name} is too large for TMA's 32-bit coordinates"
    return None


def _map(tensor: Tensor, box_rows: int, stream: Stream) -> bytes:
    shape = tensor.shape
    return stream.tensor_map(tensor.data_ptr(), shape, _strides(shape, tensor.stride()), box_rows)


def _strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, int, int]:
    """torch leaves the stride of an axis of length 1 arbitrary, and a tensor map checks it all the same."""
    (items, rows, columns), (between_items, between_rows, between_columns) = shape, strides
    between_rows = between_rows if rows > 1 else columns
    return between_items if items > 1 else rows * between_rows, between_rows, between_columns
