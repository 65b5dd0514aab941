"""Addresses and masks for blocks of rows, with what Triton must know to use wide loads."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.structs import WIDTH


@triton.jit
def load_address(field: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Every table and optimizer state starts on a multiple of 16 bytes."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def load_width(record: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(record + WIDTH).to(tl.int32) // BLOCK.vector * BLOCK.vector


@triton.jit
def locate(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, dims: tl.tensor) -> tl.tensor:
    return base + dims[None, :] + (rows.to(tl.int64) * stride)[:, None]
