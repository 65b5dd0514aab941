"""The shapes of tile that the Hopper kernel comes in, and the choice among them."""

from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.jit import HOPPER_ONLY, SHARED_LIMIT, Program, ceil_div

SOURCE = Path(__file__).parents[1] / "kernels" / "hopper.cu"
PART_ROWS = 32
# A block of four warpgroups starts with 128 registers per thread, and ptxas holds each instruction to that,
# however many the thread is given later. So there a tile with more rows takes two WGMMAs per step.
WIDEST_WGMMA = 192
# Consumers, most rows and depth. Small tiles spread a small batch over the card, and large ones load the least.
SHAPES = (3, 224, 32), (2, 256, 64), (2, 128, 64), (1, 128, 128), (1, 64, 128), (1, 32, 128)

# An H100's rates, fitted to the times of all these shapes. They only rank the choices, so other Hoppers can share them.
OPERATIONS_PER_US = 6.3e6  # of one SM
BYTES_PER_US = 93e3  # into one SM
CARD_BYTES_PER_US = 8.8e6  # out of the L2 cache
EPILOGUE_US = 1.8e-4, 0.7e-4, 0.1e-4  # for each element of a tile, by job
LAUNCH_US = 2


class Job(IntEnum):
    """As in params.cuh."""

    SUM_USERS = 0
    ADD_USER_SUMS = 1
    BOTH_PRODUCTS = 2


class Tile(NamedTuple):
    consumers: int  # warpgroups, each with a block of the features' columns
    rows: int  # of the weights; a multiple of PART_ROWS, up to 256
    depth: int  # of K in a pipeline stage
    stages: int

    @classmethod
    def deepest(cls, consumers: int, rows: int, depth: int) -> "Tile":
        """With as many stages as shared memory holds."""
        none, one = (cls(consumers, rows, depth, stages).shared_bytes for stages in (0, 1))
        return cls(consumers, rows, depth, (SHARED_LIMIT - none) // (one - none))

    @property
    def columns(self) -> int:
        return self.consumers * BOX_COLUMNS

    @property
    def stage_bytes(self) -> int:
        return 2 * self.depth * (self.rows + self.columns)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + 16) + 2 * self.rows * self.columns

    def padded(self, m: int) -> int:
        return ceil_div(m, self.rows) * self.rows

    def needed(self, col_blocks: int, m: int) -> int:
        return ceil_div(col_blocks, self.consumers) * ceil_div(m, self.rows)


class Plan(NamedTuple):
    users: Tile | None  # None if each candidate's tile does its user's product too
    candidates: Tile


@cache
def program(tile: Tile, job: Job, dtype: torch.dtype, index_dtype: torch.dtype) -> Program:
    constants: dict[str, int | str] = {
        "JOB_OF_LAUNCH": job.name,
        "CONSUMERS": tile.consumers,
        "ROWS": tile.rows,
        "DEPTH": tile.depth,
        "STAGES": tile.stages,
        "BOX_COLUMNS": BOX_COLUMNS,
        "PART_ROWS": PART_ROWS,
        "SHARED_BYTES": tile.shared_bytes,
        "BFLOAT": int(dtype == torch.bfloat16),
        "INDEX_TYPE": "i64" if index_dtype == torch.int64 else "int",
    }
    return Program(SOURCE, constants | product_constants(tile.rows, tile.consumers + 1, dtype), (HOPPER_ONLY,))


def product_constants(tile_rows: int, warpgroups: int, dtype: torch.dtype) -> dict[str, int | str]:
    """Inline assembly must name each register, and C++ cannot loop over text."""
    rows = tile_rows // 2 if warpgroups > 3 and tile_rows > WIDEST_WGMMA else tile_rows
    sums, kind = range(rows // 2), "bf16" if dtype == torch.bfloat16 else "f16"
    registers = ",".join(f"%{3 + i}" for i in sums)
    return {
        "WGMMA_N": rows,
        "WGMMA_INSTRUCTION": f'"wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.{kind}.{kind} {{{registers}}}"',
        "WGMMA_ACCUMULATORS": ", ".join(f'"+f"(sums[{i}])' for i in sums),
    }


def plan(users: int, batch: int, m: int, n: int, k_user: int, k_cand: int, multiprocessors: int) -> Plan:
    """Per-user results pay unless users are nearly as many as candidates, or a launch is most of the time."""

    def best(job: Job, items: int, *ks: int) -> tuple[Tile, float]:
        tile = fastest(job, items, m, n, ks, multiprocessors)
        return tile, _microseconds(tile, job, items, m, n, ks, multiprocessors)

    user_tile, user_time = best(Job.SUM_USERS, users, k_user)
    cand_tile, cand_time = best(Job.ADD_USER_SUMS, batch, k_cand)
    both_tile, both_time = best(Job.BOTH_PRODUCTS, batch, k_user, k_cand)
    pays = users < batch and user_time + LAUNCH_US + cand_time < both_time
    return Plan(user_tile, cand_tile) if pays else Plan(None, both_tile)


def fastest(job: Job, items: int, m: int, n: int, ks: tuple[int, ...], multiprocessors: int) -> Tile:
    return min(tiles_for(m), key=lambda tile: _microseconds(tile, job, items, m, n, ks, multiprocessors))


@cache
def tiles_for(m: int) -> tuple[Tile, ...]:
    """Each shape, with no more rows than it takes to cover M in as few tiles."""
    tiles = []
    for consumers, most_rows, depth in SHAPES:
        rows = ceil_div(m, ceil_div(m, most_rows) * PART_ROWS) * PART_ROWS
        # With few rows a shallow chunk is over too soon to repay its barriers, and there is room for a deeper one.
        tiles.append(Tile.deepest(consumers, rows, max(depth, 64) if rows <= 128 else depth))
    return tuple(tiles)


def _microseconds(tile: Tile, job: Job, items: int, m: int, n: int, ks: tuple[int, ...], multiprocessors: int) -> float:
    tiles, chunks = tile.needed(items * ceil_div(n, BOX_COLUMNS), m), sum(ceil_div(k, tile.depth) for k in ks)
    loaded, operations = chunks * tile.stage_bytes, 2 * chunks * tile.depth * tile.rows * tile.columns
    epilogue = EPILOGUE_US[job] * tile.rows * tile.columns
    alone = max(operations / OPERATIONS_PER_US, loaded / BYTES_PER_US) + epilogue
    together = tiles * (loaded / CARD_BYTES_PER_US + epilogue / multiprocessors)
    return max(ceil_div(tiles, multiprocessors) * alone, together)
