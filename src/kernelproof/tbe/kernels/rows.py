"""Addresses and masks for blocks of rows, with what Triton must know to use wide loads."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.structs import WIDTH


@triton.jit
def load_address(field_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Every table and optimizer state starts on a multiple of 16 bytes."""
    return tl.multiple_of(tl.load(field_ptr).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def load_width(struct_ptr: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(struct_ptr + WIDTH).to(tl.int32) // BLOCK.vector * BLOCK.vector


@triton.jit
def locate(base_ptr: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, dims: tl.tensor) -> tl.tensor:
    return base_ptr + dims[None, :] + (rows.to(tl.int64) * row_stride)[:, None]
