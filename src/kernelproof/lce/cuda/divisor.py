"""Prepares the divisions that the CUDA kernels make by multiplying."""

from kernelproof.gpu.jit import ceil_div


def divisor(value: int) -> tuple[int, int, int]:
    """As Divisor in divisor.cuh."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift
