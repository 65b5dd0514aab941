"""The caller's array where it lies, to be taken whole or a span of rows at a time."""

import copy
from functools import cached_property
from typing import Self

import numpy as np
import torch

from kernelproof._utils.arrays import Array, as_tensor, library_of
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS
from kernelproof.kmeans.inputs.validation import (
    WIDE_INTEGERS,
    ArrayKind,
    as_points,
    check_integer_range,
    check_shape,
    readable,
)


class Source:
    """[B, N, d]. A NumPy array is converted only in parts, since torch cannot address every dtype and layout."""

    def __init__(self, x: Array) -> None:
        self.mapped = isinstance(x, np.memmap)
        self.locked = False  # pinned where it lies, by this call
        in_parts = isinstance(x, np.ndarray) and x.ndim in (2, 3) and not hasattr(x, "mask")
        array = np.asarray(x) if in_parts else as_points(x)
        check_shape(array.shape)
        self._array = array if array.ndim == 3 else array[None]
        device = torch.device("cpu") if isinstance(array, np.ndarray) else array.device
        self.kind = ArrayKind(library_of(x), device, batched=array.ndim == 3)

    @cached_property
    def dtype(self) -> torch.dtype:
        """As the kernels take it."""
        return self._corner().dtype

    @cached_property
    def read_in_place(self) -> bool:
        array = self._array
        return self._corner().data_ptr() == (array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, n, d = self._array.shape
        return batch, n, d

    @property
    def row_bytes(self) -> int:
        """Of one row of every problem."""
        return self.shape[0] * self.shape[2] * self.dtype.itemsize

    def check_integers(self) -> None:
        """Before any conversion, which would hide the rounding."""
        batch, n, d = self.shape
        if self.part(slice(0)).dtype in WIDE_INTEGERS:
            step = max(1, BLOCK_ELEMENTS // max(1, batch * d))
            for first in range(0, n, step):
                check_integer_range(self.part(slice(first, first + step)), self.kind._replace(first_row=first), "x")

    def whole_allocation(self) -> torch.Tensor | None:
        """All of it, if it needs no conversion, is contiguous, and is not a slice of a larger array."""
        array = self._array
        is_contiguous = array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous()
        is_whole = is_contiguous and array.nbytes == _allocated_bytes(array)
        return self.part(slice(None)) if is_whole and self.read_in_place else None

    def placeholder(self) -> torch.Tensor:
        """A tensor of this shape and on this device, which takes no memory."""
        return torch.empty((), dtype=self.dtype, device=self.kind.device).expand(self.shape)

    def problems(self, span: slice) -> Self:
        part = copy.copy(self)
        part._array = self._array[span]
        return part

    def part(self, span: slice) -> torch.Tensor:
        """Where they lie, in any dtype and layout."""
        return as_tensor(self._array[:, span], "x")

    def read(self, span: slice, device: torch.device) -> torch.Tensor:
        """As the kernels take them."""
        return readable(self.part(span).to(device))

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """A copy [B, M, d] of the rows with these numbers [B, M]."""
        problems = torch.arange(len(rows), device=self.kind.device)[:, None]
        rows = rows.to(self.kind.device)
        index = (problems.numpy(), rows.numpy()) if isinstance(self._array, np.ndarray) else (problems, rows)
        return readable(as_tensor(self._array[index], "x"))

    def _corner(self) -> torch.Tensor:
        """Converted only on demand, since on a GPU that can cost a launch."""
        return readable(as_tensor(self._array[:2, :2], "x"))


def _allocated_bytes(array: Array) -> int:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray | torch.Tensor):
        array = array.base
    return int(array.nbytes if isinstance(array, np.ndarray) else array.untyped_storage().nbytes())
