"""How the kernels address the points."""

import math
from typing import NamedTuple

import torch

from kernelproof.kmeans.inputs.points import Points


class Rows(NamedTuple):
    """The points, as a kernel takes them."""

    values: torch.Tensor
    batch_stride: int  # both in units of the vector
    row_stride: int
    inverse_norms: torch.Tensor | None


def describe(points: Points) -> tuple[Rows, int]:
    """Also returns the vector: how many elements one aligned load can take, in every row."""
    values = points.values
    batch, n, d = values.shape
    size = values.element_size()
    batch_stride, row_stride = values.stride(0) * (batch > 1), values.stride(1) * (n > 1)
    vector = math.gcd(min(16 // size, 8), d, batch_stride, row_stride, values.data_ptr() // size)
    return Rows(values, batch_stride // vector, row_stride // vector, points.inverse_norms), vector
