"""Sums as precise as float64's from float32 operations, for cards that run float64 at 1/32 or 1/64 speed.

A sum is three float32 terms, each holding the rounding errors of the one before. Like float64's, it is exact while
every partial sum fits in 50 bits. Whatever leaves float32's range makes it infinite or NaN.
Kernels that use this are compiled without fused multiply-adds, which would change what the errors are.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import INFINITY


@triton.jit
def _two_sum(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Knuth's: the rounded sum, and exactly what rounding lost."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


@triton.jit
def add(high: tl.tensor, middle: tl.tensor, low: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high, error = _two_sum(high, x)
    middle, error = _two_sum(middle, error)
    return high, middle, low + error


@triton.jit
def _split(factors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A float64 that is not negative as two float32, to 47 bits, by integer operations."""
    bits = factors.to(tl.int64, bitcast=True)
    exponent = (bits >> 52).to(tl.int32) - 1023
    leading = ((bits >> 29) - ((1023 - 127) << 23)).to(tl.int32).to(tl.float32, bitcast=True)
    rest = (bits.to(tl.int32) & ((1 << 29) - 1)).to(tl.float32) * ((exponent + 127 - 52) << 23).to(
        tl.float32, bitcast=True
    )
    in_range = tl.abs(exponent) <= 70
    return tl.where(in_range, leading, tl.where(bits == 0, 0.0, INFINITY)), tl.where(in_range, rest, 0.0)


@triton.jit
def add_product(
    high: tl.tensor, middle: tl.tensor, low: tl.tensor, x: tl.tensor, factors: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """x is float32 [rows, dims], and factors float64 [rows]."""
    leading, rest = _split(factors)
    leading, rest = leading[:, None], rest[:, None]
    product = x * leading
    error = tl.fma(x, rest, tl.fma(x, leading, -product))
    underflows = (tl.abs(product) < 2.0**-100) & (x != 0) & (leading != 0)
    high, middle, low = add(high, middle, low, product)
    middle, error = _two_sum(middle, tl.where(underflows, INFINITY, error))
    return high, middle, low + error


@triton.jit
def total(high: tl.tensor, middle: tl.tensor, low: tl.tensor) -> tl.tensor:
    return high.to(tl.float64) + (middle.to(tl.float64) + low.to(tl.float64))
