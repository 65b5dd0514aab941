"""Launches the mma.sync kernel, for the forward pass and for the gradient of the candidates' features."""

import struct
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.lce.cuda import mma_tiles
from kernelproof.lce.cuda.divisor import divisor
from kernelproof.lce.cuda.mma_tiles import BLOCK_ROWS, STRIP_COLUMNS, THREADS, Job, Limits, Plan, Tile
from kernelproof.lce.cuda.operands import WITH_TCGEN05, has_whole_vectors, vector_of
from kernelproof.lce.cuda.weights import NO_WEIGHTS, Tiled, tile_weights, tiling_program

TILING = tiling_program(pdl=False)
MAX_COUNT = 1 << 30  # of strips, rows or columns, which are all counted in 32 bits
WITH_FASTER_INSTRUCTIONS = 9, *WITH_TCGEN05  # the major versions for which Triton has better than mma.sync
_PRODUCT = struct.Struct("5q2i")  # these three as in mma/params.cuh
_PARAMS = struct.Struct("48s48s4q48s")
_SIZES = struct.Struct("11I4x")


class Launch(NamedTuple):
    """One launch of the persistent kernel."""

    tile: Tile
    job: Job
    blocks: int
    sizes: bytes
    turing: bool


class Layout(NamedTuple):
    """The workspace holds the user's tiled weights, then the candidate's, then any per-user sums."""

    user_weights: Tiled
    cand_weights: Tiled
    workspace_bytes: int
    of_users: Launch | None
    of_candidates: Launch


def suits(stream: Stream, *operands: Tensor) -> bool:
    """Whether the mma.sync kernels can take these [items, rows, N], and would be faster than Triton."""
    dtype, n = operands[0].dtype, operands[0].shape[2]
    if dtype.itemsize != 2 or not STRIP_COLUMNS <= n <= MAX_COUNT:
        return False
    for items, rows, _ in (operand.shape for operand in operands):
        if not (0 < items * ceil_div(n, STRIP_COLUMNS) <= MAX_COUNT and 0 < rows <= MAX_COUNT):
            return False
    if stream.capability < (8, 0):  # where Triton uses no tensor cores, and bf16 has none
        return dtype is torch.float16
    vectors = [vector_of(operand) for operand in operands]
    if any(vector.rows > 1 for vector in vectors):  # transposed, which only Triton reads in vectors
        return False
    return (1, 1) in vectors or stream.capability[0] not in WITH_FASTER_INSTRUCTIONS


def compress(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, stream: Stream,
    plan: Plan | None = None,
) -> Tensor:  # fmt: skip
    """No size may be zero, and the indices are contiguous int32 or int64. Call it inside `stream.selected()`.

    The last argument is for tests.
    """
    (users, k_user, n), (batch, k_cand, _), m = user.shape, cand.shape, w_cand.shape[0]
    layout = _lay_out(users, batch, m, n, k_user, k_cand, Limits.of(stream), plan)
    workspace, out = stream.empty(layout.workspace_bytes), stream.empty((batch, m, n), cand.dtype)
    user_weights, weights, user_sums = tile_weights(
        TILING, w_user, layout.user_weights, w_cand, layout.cand_weights, workspace, stream
    )
    of_user, aligned = (user_weights, user), has_whole_vectors(cand)
    if layout.of_users:
        _multiply(
            layout.of_users, of_user, of_user, has_whole_vectors(user), user_sums, cand_to_user, out, users, stream
        )
    else:
        aligned = aligned and has_whole_vectors(user)
    _multiply(layout.of_candidates, (weights, cand), of_user, aligned, user_sums, cand_to_user, out, users, stream)
    return out


def feature_gradients(grad: Tensor, w_cand: Tensor, cand_to_user: Tensor, users: int, stream: Stream) -> Tensor:
    """w_cand.T @ grad[b] for each candidate, or zeros if its index is out of range. As `compress` otherwise."""
    (batch, m, n), k = grad.shape, w_cand.shape[1]
    launch, tiled = _lay_out_gradients(batch, m, n, k, Limits.of(stream))
    workspace, out = stream.empty(tiled.size), stream.empty((batch, k, n), grad.dtype)
    _, weights, _ = tile_weights(TILING, w_cand, NO_WEIGHTS, w_cand.T, tiled, workspace, stream)
    _multiply(launch, (weights, grad), (weights, grad), has_whole_vectors(grad), 0, cand_to_user, out, users, stream)
    return out


def _multiply(
    launch: Launch, own: tuple[int, Tensor], of_user: tuple[int, Tensor], aligned: bool, user_sums: int,
    cand_to_user: Tensor, out: Tensor, users: int, stream: Stream,
) -> None:  # fmt: skip
    """A product is the address of its tiled weights, and its features."""
    tile, job, blocks, sizes, turing = launch
    products = (
        _PRODUCT.pack(weights, x.data_ptr(), *x.stride(), x.shape[1], ceil_div(x.shape[1], tile.depth))
        for weights, x in (own, of_user)
    )
    params = _PARAMS.pack(*products, user_sums, cand_to_user.data_ptr(), out.data_ptr(), users, sizes)
    program = mma_tiles.program(tile, job, out.dtype, cand_to_user.dtype, aligned, turing)
    stream.launch_with_params(program, "multiply", blocks, THREADS, params, tile.shared_bytes)


@lru_cache(maxsize=4096)
def _lay_out(
    users: int, batch: int, m: int, n: int, k_user: int, k_cand: int, card: Limits, plan: Plan | None
) -> Layout:
    plan = plan or mma_tiles.plan(users, batch, m, n, k_user, k_cand, card)
    user_tile, tile = plan.users or plan.candidates, plan.candidates
    user_weights = Tiled.of(m, k_user, user_tile.rows, user_tile.depth)
    cand_weights = Tiled.of(m, k_cand, tile.rows, tile.depth)
    sum_rows, job = (tile.padded(m), Job.ADD_USER_SUMS) if plan.users else (0, Job.BOTH_PRODUCTS)
    sum_bytes = 4 * users * sum_rows * ceil_div(n, STRIP_COLUMNS) * STRIP_COLUMNS
    return Layout(
        user_weights,
        cand_weights,
        user_weights.size + cand_weights.size + sum_bytes,
        _launch(user_tile, Job.SUM_USERS, users, m, n, sum_rows, card) if plan.users else None,
        _launch(tile, job, batch, m, n, sum_rows, card),
    )


@lru_cache(maxsize=4096)
def _lay_out_gradients(batch: int, m: int, n: int, k: int, card: Limits) -> tuple[Launch, Tiled]:
    tile = mma_tiles.fastest(batch, k, n, (m,), card)
    return _launch(tile, Job.GRADIENTS, batch, k, n, 0, card), Tiled.of(k, m, tile.rows, tile.depth)


def _launch(tile: Tile, job: Job, items: int, m: int, n: int, sum_rows: int, card: Limits) -> Launch:
    per_item = ceil_div(n, STRIP_COLUMNS)
    tiles, divisors = tile.needed(items * per_item, m), (*divisor(per_item), *divisor(ceil_div(m, tile.rows)))
    sizes = _SIZES.pack(*divisors, m, n, items * per_item, sum_rows // BLOCK_ROWS, tiles)
    return Launch(tile, job, min(tiles, card.multiprocessors), sizes, card.turing)
