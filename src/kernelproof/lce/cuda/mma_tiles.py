"""The shapes of tile that the mma.sync kernel comes in, and the choice among them."""

from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.gpu.streams import Stream

SOURCE = Path(__file__).parents[1] / "kernels" / "mma.cu"
BLOCK_ROWS, STRIP_COLUMNS = 16, 8  # of one mma.sync
WARPS_DOWN, WARPS_ACROSS = 2, 4  # in the one block on each SM, so that a thread may have 255 registers
THREADS = 32 * WARPS_DOWN * WARPS_ACROSS
MOST_STAGES = 4
# A warp's most row blocks and its strips, and depth. Small tiles spread a small batch over the card, and large ones
# load the least. Turing has less shared memory, and needs registers for the chunk that is on its way.
SHAPES = (7, 6, 32), (8, 4, 32), (8, 2, 32), (2, 2, 64)
TURING_SHAPES = (5, 6, 32), *SHAPES[1:]

# In one SM's multiply-adds, fitted to the times of these shapes on an H100. They only rank the choices.
LOAD_COST = 40  # of a value
EPILOGUE_COST = 150  # for each element of a tile
LAUNCH_COST = 1.2e7


class Job(IntEnum):
    """As in mma/params.cuh."""

    SUM_USERS = 0
    ADD_USER_SUMS = 1
    BOTH_PRODUCTS = 2
    GRADIENTS = 3


class Limits(NamedTuple):
    """What the choice depends on, of a card."""

    multiprocessors: int
    shared_bytes: int
    turing: bool

    @classmethod
    def of(cls, stream: Stream) -> "Limits":
        return cls(stream.multiprocessors, stream.shared_limit, stream.capability < (8, 0))


class Tile(NamedTuple):
    warp_blocks: int  # row blocks of the weights, for each warp
    warp_strips: int  # of the features, for each warp
    depth: int  # of K in a pipeline stage
    stages: int

    @property
    def rows(self) -> int:
        return WARPS_DOWN * self.warp_blocks * BLOCK_ROWS

    @property
    def columns(self) -> int:
        return WARPS_ACROSS * self.warp_strips * STRIP_COLUMNS

    @property
    def shared_bytes(self) -> int:
        staging = WARPS_DOWN * BLOCK_ROWS * (self.columns + STRIP_COLUMNS)
        return 2 * (self.stages * self.depth * (self.rows + self.columns) + staging)

    def padded(self, m: int) -> int:
        return ceil_div(m, self.rows) * self.rows

    def needed(self, strips: int, m: int) -> int:
        return ceil_div(strips * STRIP_COLUMNS, self.columns) * ceil_div(m, self.rows)


class Plan(NamedTuple):
    users: Tile | None  # None if each candidate's tile does its user's product too
    candidates: Tile


@cache
def program(tile: Tile, job: Job, dtype: torch.dtype, index_dtype: torch.dtype, aligned: bool, turing: bool) -> Program:
    constants = operand_constants(dtype, index_dtype, aligned, turing)
    constants |= {name.upper(): size for name, size in tile._asdict().items()}
    constants |= {"WARPS_DOWN": WARPS_DOWN, "WARPS_ACROSS": WARPS_ACROSS}
    return Program(SOURCE, constants | {"JOB": job.name, "SHARED_BYTES": tile.shared_bytes})


def operand_constants(
    dtype: torch.dtype, index_dtype: torch.dtype, aligned: bool, turing: bool
) -> dict[str, int | str]:
    return {
        "BFLOAT": int(dtype == torch.bfloat16),
        "INDEX_TYPE": "i64" if index_dtype == torch.int64 else "int",
        "ALIGNED": int(aligned),
        "TURING": int(turing),
    }


def plan(users: int, batch: int, m: int, n: int, k_user: int, k_cand: int, card: Limits) -> Plan:
    """Per-user results pay unless users are nearly as many as candidates, or a launch is most of the time."""

    def best(items: int, *ks: int) -> tuple[Tile, float]:
        tile = fastest(items, m, n, ks, card)
        return tile, _cost(tile, items, m, n, ks, card)

    (user_tile, user_cost), (cand_tile, cand_cost) = best(users, k_user), best(batch, k_cand)
    both_tile, both_cost = best(batch, k_user, k_cand)
    pays = users < batch and user_cost + LAUNCH_COST + cand_cost < both_cost
    return Plan(user_tile, cand_tile) if pays else Plan(None, both_tile)


def fastest(items: int, m: int, n: int, ks: tuple[int, ...], card: Limits) -> Tile:
    return min(tiles_for(m, card), key=lambda tile: _cost(tile, items, m, n, ks, card))


@cache
def tiles_for(m: int, card: Limits) -> tuple[Tile, ...]:
    """Each shape, with no more rows than it takes to cover M in as few tiles, and as many stages as fit."""
    tiles, blocks = [], ceil_div(m, WARPS_DOWN * BLOCK_ROWS)
    most_stages = 2 if card.turing else MOST_STAGES  # without cp.async, only one chunk is ever on its way
    for most_blocks, strips, depth in TURING_SHAPES if card.turing else SHAPES:
        shape = ceil_div(blocks, ceil_div(blocks, most_blocks)), strips, depth
        none, one = (Tile(*shape, stages).shared_bytes for stages in (0, 1))
        tiles.append(Tile(*shape, min((card.shared_bytes - none) // (one - none), most_stages)))
    return tuple(tiles)


def _cost(tile: Tile, items: int, m: int, n: int, ks: tuple[int, ...], card: Limits) -> float:
    k, area = sum(ceil_div(k, tile.depth) for k in ks) * tile.depth, tile.rows * tile.columns
    rounds = ceil_div(tile.needed(items * ceil_div(n, STRIP_COLUMNS), m), card.multiprocessors)
    return rounds * (k * (area + LOAD_COST * (tile.rows + tile.columns)) + EPILOGUE_COST * area)
