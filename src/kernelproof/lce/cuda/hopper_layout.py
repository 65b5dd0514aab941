"""The parts of the Hopper launches' params structs that follow from the sizes alone, cached per shape."""

import struct
from functools import lru_cache
from typing import NamedTuple

from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.jit import ceil_div
from kernelproof.lce.cuda import hopper_tiles
from kernelproof.lce.cuda.divisor import divisor
from kernelproof.lce.cuda.hopper_tiles import PART_ROWS, Job, Plan, Tile
from kernelproof.lce.cuda.weights import Tiled

_PARAMS_SIZES = struct.Struct("12I48x")  # how Params ends, in params.cuh


class Launch(NamedTuple):
    """One launch of the persistent kernel."""

    tile: Tile
    job: Job
    blocks: int
    sizes: bytes


class Layout(NamedTuple):
    """The workspace holds the user's tiled weights, then the candidate's, then any per-user sums."""

    user_weights: Tiled
    cand_weights: Tiled
    workspace_bytes: int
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

    user_weights = Tiled.of(m, k_user, user_tile.rows, user_tile.depth)
    cand_weights = Tiled.of(m, k_cand, tile.rows, tile.depth)
    sum_bytes = 4 * users * col_blocks * BOX_COLUMNS * tile.padded(m)
    return Layout(
        user_weights=user_weights,
        cand_weights=cand_weights,
        workspace_bytes=user_weights.size + cand_weights.size + (sum_bytes if plan.users else 0),
        user_depth=user_tile.depth,
        of_users=launch(user_tile, Job.SUM_USERS, users, k_user) if plan.users else None,
        of_candidates=launch(tile, Job.ADD_USER_SUMS if plan.users else Job.BOTH_PRODUCTS, batch, k_cand),
    )
