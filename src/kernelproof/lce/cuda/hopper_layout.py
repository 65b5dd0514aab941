"""The parts of the Hopper launches' params structs that follow from the sizes alone, cached per shape."""

import struct
from functools import lru_cache
from typing import NamedTuple

from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.jit import ceil_div
from kernelproof.lce.cuda import hopper_tiles
from kernelproof.lce.cuda.hopper_tiles import PART_ROWS, Job, Plan, Tile

TILING_THREADS = 256
_MATRIX_SIZES = struct.Struct("q4I")  # how Matrix ends, in tile_weights.cu
_PARAMS_SIZES = struct.Struct("12I48x")  # how Params ends, in params.cuh


class Launch(NamedTuple):
    """One launch of the persistent kernel."""

    tile: Tile
    job: Job
    blocks: int
    sizes: bytes


class Layout(NamedTuple):
    """The workspace holds the user's tiled weights, then the candidate's, then any per-user sums."""

    weights_at: int
    user_sums_at: int
    workspace_bytes: int
    tiling_blocks: int
    user_matrix: bytes
    cand_matrix: bytes
    user_depth: int
    of_users: Launch | None
    of_candidates: Launch


@lru_cache(maxsize=4096)
def lay_out(
    users: int, batch: int, m: int, n: int, k_user: int, k_cand: int, multiprocessors: int, plan: Plan | None
) -> Layout:
    plan = plan or hopper_tiles.plan(users, batch, m, n, k_user, k_cand, multiprocessors)
    user_tile, tile = plan.users or plan.candidates, plan.candidates
    col_blocks, parts = ceil_div(n, BOX_COLUMNS), tile.padded(m) // PART_ROWS
    user_chunks = ceil_div(k_user, user_tile.depth)

    def launch(tile: Tile, job: Job, items: int, k: int) -> Launch:
        tiles, divisors = tile.needed(items * col_blocks, m), (*divisor(col_blocks), *divisor(ceil_div(m, tile.rows)))
        sizes = _PARAMS_SIZES.pack(*divisors, items, users, parts, tiles, ceil_div(k, tile.depth), user_chunks)
        return Launch(tile, job, min(tiles, multiprocessors), sizes)

    (user_bytes, user_matrix), (cand_bytes, cand_matrix) = _tiled(m, k_user, user_tile), _tiled(m, k_cand, tile)
    weight_bytes, sum_bytes = user_bytes + cand_bytes, 4 * users * col_blocks * BOX_COLUMNS * tile.padded(m)
    return Layout(
        weights_at=user_bytes,
        user_sums_at=weight_bytes,
        workspace_bytes=weight_bytes + (sum_bytes if plan.users else 0),
        tiling_blocks=ceil_div(weight_bytes, 16 * TILING_THREADS),
        user_matrix=user_matrix,
        cand_matrix=cand_matrix,
        user_depth=user_tile.depth,
        of_users=launch(user_tile, Job.SUM_USERS, users, k_user) if plan.users else None,
        of_candidates=launch(tile, Job.ADD_USER_SUMS if plan.users else Job.BOTH_PRODUCTS, batch, k_cand),
    )


def divisor(value: int) -> tuple[int, int, int]:
    """As Divisor in params.cuh."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _tiled(m: int, k: int, tile: Tile) -> tuple[int, bytes]:
    padded_k = ceil_div(k, tile.depth) * tile.depth
    size = 2 * tile.padded(m) * padded_k
    return size, _MATRIX_SIZES.pack(size // 16, m, k, tile.rows, padded_k // 16)
