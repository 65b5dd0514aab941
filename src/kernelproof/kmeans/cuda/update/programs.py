"""Builds the update's kernels that read points. They depend on d, the dtype and the options, never on N or K."""

import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import Program
from kernelproof.gpu.streams import Stream
from kernelproof.kmeans.cuda import addressing
from kernelproof.kmeans.cuda.rank_programs import DTYPES, work_dtype
from kernelproof.kmeans.inputs.points import Points

KERNELS = Path(__file__).parents[2] / "kernels" / "update"
_ROWS = struct.Struct("6q")  # of rows.cuh


class Layout(NamedTuple):
    d: int
    dtype: torch.dtype
    vector: int  # elements of a piece, which is one aligned load

    @property
    def pieces(self) -> int:
        return self.d // self.vector


def describe(points: Points) -> tuple[Layout, bytes]:
    """Also the `Rows` that a kernel's params begin with."""
    (values, batch_stride, row_stride, inverse_norms), vector = addressing.describe(points)
    _, n, d = values.shape
    strides = batch_stride * vector, row_stride * vector
    rows = _ROWS.pack(values.data_ptr(), *strides, address(inverse_norms), address(points.weights), n)
    return Layout(d, values.dtype, vector), rows


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@cache
def program(file: str, layout: Layout, **constants: int) -> Program:
    d, dtype, vector = layout
    in_double = work_dtype(dtype) == torch.float64
    constants |= {"DIMS": d, "DTYPE": DTYPES.index(dtype), "WORK_IN_DOUBLE": in_double, "VECTOR": vector}
    return Program(KERNELS / file, {name: int(value) for name, value in constants.items()})


def blocks_per_problem(stream: Stream, batch: int, wanted: int, per_multiprocessor: int = 1) -> int:
    """No more than the GPU holds at once, unless there are more problems than that."""
    return max(min(wanted, per_multiprocessor * stream.multiprocessors // batch), 1)


def power_of_two_above(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()
