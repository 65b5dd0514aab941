"""Prepares tensors for the Triton kernels, and chooses the kernels' tiles."""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.lce.kernels.padding import pad_rows
from kernelproof.lce.kernels.tiles import Tile, Vector

VECTOR_BYTES = 16
PADDED_AT_ONCE = 512
WITH_TCGEN05 = 10, 11  # major versions


class Tiling(NamedTuple):
    tile: Tile
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may have

    def programs(self, rows: int, columns: int) -> int:
        """Below 2^31 for any output that fits in memory, since a program writes at least `tile.columns` values."""
        return ceil_div(rows, self.tile.rows) * ceil_div(columns, self.tile.columns)


# Each fits the least shared memory of any card that gets it.
SQUARE = Tiling(Tile(128, 128, 32), warps=4, stages=4)
FLAT = Tiling(Tile(64, 128, 32), warps=4, stages=4)
SMALL = Tiling(Tile(64, 64, 32), warps=4, stages=3)  # fp32 values and unaligned loads each take more registers
SHALLOW = Tiling(Tile(64, 64, 16), warps=4, stages=3)  # where even those tiles would spill

_pad = Launcher(pad_rows, PADDED_AT_ONCE)


def tiling_for(rows: int, itemsize: int, stream: Stream, *vectors: Vector) -> Tiling:
    if itemsize == 2 and stream.capability < (8, 0):  # without tensor cores, each value is widened in a register
        return SHALLOW
    if itemsize > 2 or (1, 1) in vectors:
        return SMALL
    if rows <= FLAT.tile.rows:
        return FLAT
    # The sums leave tcgen05's tensor memory all at once, and four warps' registers cannot hold them.
    return SQUARE._replace(warps=8) if stream.capability[0] in WITH_TCGEN05 else SQUARE


@cache
def launcher(kernel: Any, tiling: Tiling, *constants: object) -> Launcher:
    tile, warps, stages, registers = tiling
    return Launcher(kernel, tile, *constants, num_warps=warps, num_stages=stages, maxnreg=registers)


def is_aligned(tensor: Tensor) -> bool:
    """Triton builds another binary for a pointer that is not."""
    return tensor.data_ptr() % VECTOR_BYTES == 0


def vector_of(features: Tensor) -> Vector:
    """For [items, rows, N]. It does not depend on the number of items."""
    _, rows, n = features.shape
    item_stride, row_stride, column_stride = features.stride()
    widest = gcd(VECTOR_BYTES // features.itemsize, item_stride) if is_aligned(features) else 1
    if column_stride == 1:
        return Vector(1, gcd(widest, n, row_stride))
    return Vector(gcd(widest, rows, column_stride) if row_stride == 1 else 1, 1)


def has_whole_vectors(features: Tensor) -> bool:
    """Whether each row consists of aligned runs of 16 bytes."""
    return vector_of(features).columns * features.itemsize == VECTOR_BYTES


def padded(weights: Tensor, stream: Stream, alignment: int = VECTOR_BYTES) -> Tensor:
    """The weights themselves if their rows are multiples of `alignment` bytes, or else a copy whose rows are."""
    (m, k), (row_stride, column_stride) = weights.shape, weights.stride()
    vector = alignment // weights.itemsize
    if column_stride == 1 and k % vector == row_stride % vector == 0 and is_aligned(weights):
        return weights
    width = ceil_div(k, vector) * vector
    copy = weights.new_empty((m, width))
    if k:
        programs = ceil_div(m * width, PADDED_AT_ONCE)
        _pad((stream.device, weights.dtype), programs, stream, weights, row_stride, column_stride, copy, m, k, width)
    return copy


def as_indices(cand_to_user: Tensor) -> Tensor:
    """Contiguous int32 or int64. A uint64 too large for int64 turns negative, and so stays out of range."""
    return (cand_to_user if cand_to_user.dtype in (torch.int32, torch.int64) else cand_to_user.long()).contiguous()
