"""What the Triton kernels share: reading points, and the layout of the candidates that ranking finds.

A kernel that reads points begins with the same four arguments:

    x_ptr                           [B, N, D], of any real dtype, with a last stride of 1
    x_batch_stride, x_row_stride    in units of VECTOR elements, which is one aligned load
    inverse_norms_ptr               float64 [B, N]. With COSINE a point is x / ‖x‖; without, this is None

Every other array is contiguous. B is the number of problems, and `n` and `k` are N and K.
"""

import triton
import triton.language as tl

# Centroid j is in group j // GROUP and class j % GROUP. An uncertain row keeps a bit for each class that came close,
# and one for each such group's number modulo GROUP_BITS.
GROUP = tl.constexpr(64)
GROUP_BITS = tl.constexpr(30)
TILE = tl.constexpr(128)  # centroids are padded to whole tiles
CHUNK = tl.constexpr(64)  # and dimensions to whole chunks
AFFINE_TAIL = tl.constexpr(8)  # an affine map is its padded shift, then the scale, then whether it is the identity
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def row_pointers(
    x_ptr: tl.tensor, x_batch_stride: tl.tensor, x_row_stride: tl.tensor, problem: tl.tensor, rows: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Strides come in units of VECTOR, which tells the compiler the alignment without tying it to their values."""
    return x_ptr + (problem * x_batch_stride + rows.to(tl.int64) * x_row_stride) * VECTOR


@triton.jit
def load_float64(x_ptrs: tl.tensor, mask: tl.tensor, inverse_norms: tl.tensor, COSINE: tl.constexpr) -> tl.tensor:
    """[rows, dims], and zero where masked."""
    x = to_float64(tl.load(x_ptrs, mask=mask, other=0.0))
    if COSINE:
        x *= inverse_norms[:, None]
    return x


@triton.jit
def load_float32(x_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x_ptrs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_per_row(array_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, GIVEN: tl.constexpr) -> tl.tensor:
    """Weights or inverse norms, which are 1 unless given, and zero where masked."""
    return tl.load(array_ptr + index, mask=mask, other=0.0) if GIVEN else mask.to(tl.float64)


@triton.jit
def to_float64(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return x.to(tl.float64)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INFINITY


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
