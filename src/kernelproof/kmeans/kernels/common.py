"""What the Triton kernels share: reading points, and the layout of a ranking's results."""

import triton
import triton.language as tl

# Centroid j is in group j // GROUP and class j % GROUP. An uncertain row keeps a bit for each class that came close,
# and one for each such group's number modulo GROUP_BITS.
GROUP = tl.constexpr(64)
GROUP_BITS = tl.constexpr(30)
TILE = tl.constexpr(128)  # centroids are padded to whole tiles
CHUNK = tl.constexpr(64)  # and dimensions to whole chunks
FRAME_TAIL = tl.constexpr(8)  # a frame is its padded shift, then the scale, then whether it is the identity
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def row_addresses(
    values: tl.tensor, batch_stride: tl.tensor, row_stride: tl.tensor, problem: tl.tensor, rows: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Strides come in units of VECTOR, which tells the compiler the alignment without tying it to their values."""
    return values + (problem * batch_stride + rows.to(tl.int64) * row_stride) * VECTOR


@triton.jit
def load_float64(addresses: tl.tensor, mask: tl.tensor, inverse_norms: tl.tensor, COSINE: tl.constexpr) -> tl.tensor:
    """[rows, dims], and zero where masked."""
    x = to_float64(tl.load(addresses, mask=mask, other=0.0))
    if COSINE:
        x *= inverse_norms[:, None]
    return x


@triton.jit
def load_per_row(array: tl.tensor, index: tl.tensor, mask: tl.tensor, GIVEN: tl.constexpr) -> tl.tensor:
    """Weights or inverse norms, which are 1 unless given, and zero where masked."""
    return tl.load(array + index, mask=mask, other=0.0) if GIVEN else mask.to(tl.float64)


@triton.jit
def to_float64(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return x.to(tl.float64)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INFINITY
