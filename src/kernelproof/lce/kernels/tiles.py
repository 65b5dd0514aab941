"""Tiles of an [items, rows, N] tensor, seen as one wide matrix in which the items' columns lie side by side.

A tile may span several items, so no N wastes part of one. Columns never mix in a product, so neither do items.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Vector(NamedTuple):
    """How many neighbours one aligned access may take, down a column or along a row. At least one of the two is 1."""

    rows: int
    columns: int


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # how much of the summed dimension one step takes


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def locate(first: tl.tensor, n: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The item of each column from `first` on, and its place in that item."""
    columns = first + tl.arange(0, COLUMNS)
    item = columns // n
    return item, columns - item * n


@triton.jit
def own_tile(rows: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and column. Neighbours share columns, so the features come from memory once."""
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, TILE.rows)
    return program % down * TILE.rows, program // down * TILE.columns


@triton.jit
def look_up(owners_ptr: tl.tensor, item: tl.tensor, inside: tl.tensor, users: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each column's user, and whether there is such a user."""
    owner = tl.load(owners_ptr + item, mask=inside, other=-1).to(tl.int64)
    return owner, (owner >= 0) & (owner < users)


@triton.jit
def address(
    x_ptr: tl.tensor, item_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor, rows: tl.tensor,
    first_row: tl.tensor, item: tl.tensor, place: tl.tensor, live: tl.tensor, ROWS: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers and their mask. Triton cannot work out the alignment from strides that it is not specialised on."""
    TALL: tl.constexpr = VECTOR.rows
    WIDE: tl.constexpr = VECTOR.columns
    down = tl.arange(0, ROWS)
    offsets = down.to(tl.int64)[:, None] * row_stride + (item * item_stride + place * col_stride)[None, :]
    offsets = tl.max_contiguous(tl.multiple_of(offsets, [TALL, WIDE]), [TALL, WIDE])
    mask = (down < tl.minimum(rows - first_row, ROWS).to(tl.int32))[:, None] & live[None, :]
    return x_ptr + first_row * row_stride + offsets, tl.max_constancy(mask, [TALL, WIDE])


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if left.dtype == right.dtype:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    else:  # one side holds fp32 sums of a 16-bit type, which could overflow that type
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="tf32x3")
    return sums


@triton.jit
def add_product(
    sums: tl.tensor, w_ptr: tl.tensor, w_row_stride: tl.tensor, m: tl.tensor, k: tl.tensor, first_row: tl.tensor,
    x_ptr: tl.tensor, x_item_stride: tl.tensor, x_row_stride: tl.tensor, x_col_stride: tl.tensor,
    item: tl.tensor, place: tl.tensor, live: tl.tensor, TILE: tl.constexpr, VECTOR: tl.constexpr,
    END_APART: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """sums + w[m, k] @ x[item, k, place]. The rows of w start on 16 bytes, and zeros fill their last 16.

    With END_APART the end of k comes first, in small steps, so that the rest needs no mask along it.
    """
    WIDTH: tl.constexpr = 128 // w_ptr.dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = 16 if END_APART else TILE.depth
    whole = k // TILE.depth * TILE.depth if END_APART else 0
    rows, along = first_row + tl.arange(0, TILE.rows), tl.arange(0, STEP)
    offsets = rows[:, None] * (w_row_stride // WIDTH * WIDTH) + along[None, :]
    for first in tl.range(whole, k, STEP, num_stages=1 if END_APART else None):
        remaining = tl.cdiv(tl.minimum(k - first, STEP).to(tl.int32), WIDTH) * WIDTH
        left = tl.load(w_ptr + first + offsets, mask=(rows < m)[:, None] & (along < remaining)[None, :], other=0.0)
        ptrs, mask = address(
            x_ptr, x_item_stride, x_row_stride, x_col_stride, k, first, item, place, live, STEP, VECTOR
        )
        sums = multiply(left, tl.load(ptrs, mask=mask, other=0.0), sums)
    if END_APART:
        w_ptrs = w_ptr + tl.minimum(rows, m - 1)[:, None] * (w_row_stride // WIDTH * WIDTH)
        w_ptrs += tl.arange(0, TILE.depth)[None, :]
        x_ptrs, columns = address(
            x_ptr, x_item_stride, x_row_stride, x_col_stride, TILE.depth, 0, item, place, live, TILE.depth, VECTOR
        )
        for first in range(0, whole, TILE.depth):
            right = tl.load(x_ptrs + first * x_row_stride, mask=columns, other=0.0)
            sums = multiply(tl.load(w_ptrs + first), right, sums)
    return sums
