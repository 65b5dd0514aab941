"""The layout of the structs that kernels read from global memory, and the constexpr settings that they compile for."""

from dataclasses import dataclass

import triton.language as tl

FIELDS = tl.constexpr(8)  # in each kind of struct. tiles.cuh has the same for Table and Tile.

# Table, in int64. The first three are addresses.
WEIGHTS, FIRST_STATE, SECOND_STATE, ROWS, WIDTH, DIMS = map(tl.constexpr, range(6))

# Slot, in int64: a share of one feature's bags and of its table's width. WEIGHTS, ROWS, WIDTH and DIMS are as in Table.
FEATURE, COLUMN, FIRST_DIM, SHARE = map(tl.constexpr, (1, 2, 6, 7))

# Tile, in int32.
TABLE, BEGIN, SIZE, SEGMENTS, FIRST_TILE, TABLE_BEGIN = map(tl.constexpr, range(6))

PLACE_BITS = tl.constexpr(14)  # of a short segment's extent
PLACE_MASK = tl.constexpr(2**PLACE_BITS.value - 1)


@dataclass(frozen=True)
class Block:
    """How a program holds rows of one class of widths. A kernel has a branch for each class among the tables."""

    dims: int  # the width, rounded up to a power of two
    vector: int  # elements that one aligned load of a row may take
    rows: int  # side by side
    at_once: int  # loads in flight for each of them


@dataclass(frozen=True)
class Rule:
    """How rows are updated."""

    optimizer: str
    decay: str | None
    stochastic: bool
    dtype: tl.dtype
    order: float = 2.0  # of the norm, where that is recorded instead
    slow_float64: bool = False
