"""The caller's rows where they lie, to be taken whole or a span at a time."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import torch

from kernelproof._utils.arrays import Array, as_tensor, export, library_of
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS
from kernelproof.kmeans.inputs.validation import (
    WIDE_INTEGERS,
    ArrayKind,
    as_points,
    check_integer_range,
    check_shape,
    readable,
)


class Source(ABC):
    """B problems of N rows. The defaults are for one problem that is not an array."""

    shape: tuple[int, int, int]  # B, N, d
    kind: ArrayKind
    mapped = False  # from files, so it may be larger than the host's memory
    sparse = False
    locked = False  # pinned where it lies, by this call

    @cached_property
    def dtype(self) -> torch.dtype:
        """As the kernels take it."""
        return readable(self.corner()).dtype

    @cached_property
    def read_in_place(self) -> bool:
        return False

    @property
    def row_bytes(self) -> int:
        """Of one row of every problem."""
        return self.shape[0] * self.shape[2] * self.dtype.itemsize

    @abstractmethod
    def corner(self) -> torch.Tensor:
        """A few rows or none, which show the dtype."""

    @abstractmethod
    def pieces(self, span: slice) -> Iterator[tuple[slice, torch.Tensor]]:
        """Tensors [B, M, d] in any dtype and layout, where the rows lie, each with its place within `span`."""

    @abstractmethod
    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """A copy [B, M, d] of the rows with these numbers [B, M]."""

    @abstractmethod
    def indexable(self, problem: int, protect: bool) -> Array:
        """One problem for a callable `init`: it has a `shape`, and gives rows by their numbers.

        With `protect`, no write to it reaches the caller's rows.
        """

    def read(self, span: slice, device: torch.device) -> torch.Tensor:
        """As the kernels take them."""
        batch, n, d = self.shape
        values = torch.empty((batch, len(range(n)[span]), d), dtype=self.dtype, device=device)
        for place, piece in self.pieces(span):
            values[:, place] = piece
        return values

    def subset(self, rows: torch.Tensor) -> "Source":
        """The rows with these numbers [B, M]."""
        return _Subset(self, rows)

    def problems(self, span: slice) -> Self:
        return self

    def whole_allocation(self) -> torch.Tensor | None:
        """All of it, if it needs no conversion, is contiguous, and is not a slice of a larger array."""
        return None

    def check_integers(self) -> None:
        """Before any conversion, which would hide the rounding."""
        batch, n, d = self.shape
        if self.corner().dtype in WIDE_INTEGERS:
            for span in spans(n, max(1, BLOCK_ELEMENTS // max(1, batch * d))):
                for place, piece in self.pieces(span):
                    check_integer_range(piece, self.kind._replace(first_row=span.start + place.start), "x")

    def placeholder(self) -> torch.Tensor:
        """A tensor of this shape and on this device, which takes no memory."""
        return torch.empty((), dtype=self.dtype, device=self.kind.device).expand(self.shape)


class ArraySource(Source):
    """A NumPy array is converted only in parts, since torch cannot address every dtype and layout."""

    def __init__(self, x: Array) -> None:
        self.mapped = isinstance(x, np.memmap)
        in_parts = isinstance(x, np.ndarray) and x.ndim in (2, 3) and not hasattr(x, "mask")
        array = np.asarray(x) if in_parts else as_points(x)
        check_shape(array.shape)
        self._array = array if array.ndim == 3 else array[None]
        batch, n, d = self._array.shape
        self.shape = batch, n, d
        device = torch.device("cpu") if isinstance(array, np.ndarray) else array.device
        self.kind = ArrayKind(library_of(x), device, batched=array.ndim == 3)

    @cached_property
    def read_in_place(self) -> bool:
        array = self._array
        address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
        return readable(self.corner()).data_ptr() == address

    def corner(self) -> torch.Tensor:
        return as_tensor(self._array[:2, :2], "x")

    def part(self, span: slice) -> torch.Tensor:
        is_all = span == slice(None)  # slicing a tensor costs the host as much as a launch
        return as_tensor(self._array if is_all else self._array[:, span], "x")

    def pieces(self, span: slice) -> Iterator[tuple[slice, torch.Tensor]]:
        yield slice(0, None), self.part(span)

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        problems = torch.arange(len(rows), device=self.kind.device)[:, None]
        rows = rows.to(self.kind.device)
        index = (problems.numpy(), rows.numpy()) if isinstance(self._array, np.ndarray) else (problems, rows)
        return readable(as_tensor(self._array[index], "x"))

    def indexable(self, problem: int, protect: bool) -> Array:
        rows = self._array[problem]
        if not isinstance(rows, np.ndarray):
            return export(rows.clone() if protect else rows, self.kind.library, self.kind.device)
        if protect and self.mapped:  # a copy may not fit the memory
            return np.lib.stride_tricks.as_strided(rows, writeable=False)
        return rows.copy() if protect else rows

    def read(self, span: slice, device: torch.device) -> torch.Tensor:
        return readable(self.part(span).to(device))

    def problems(self, span: slice) -> Self:
        part = copy.copy(self)
        part._array = self._array[span]
        part.shape = len(part._array), *self.shape[1:]
        return part

    def whole_allocation(self) -> torch.Tensor | None:
        array = self._array
        is_contiguous = array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous()
        is_whole = is_contiguous and array.nbytes == _allocated_bytes(array)
        return self.part(slice(None)) if is_whole and self.read_in_place else None

    def check_integers(self) -> None:
        if isinstance(self._array, np.ndarray) or self._array.dtype in WIDE_INTEGERS:
            super().check_integers()


class _Subset(Source):
    """Gathered only as it is read, since a sample too may be larger than the memory."""

    def __init__(self, whole: Source, rows: torch.Tensor) -> None:
        self._whole, self._rows, self.mapped = whole, rows, whole.mapped
        self.shape = len(rows), rows.shape[1], whole.shape[2]
        self.kind = whole.kind.of_rows(rows)

    def corner(self) -> torch.Tensor:
        return self._whole.corner()

    def pieces(self, span: slice) -> Iterator[tuple[slice, torch.Tensor]]:
        yield slice(0, None), self._whole.take(self._rows[:, span])

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return self._whole.take(self._rows.gather(1, rows.cpu()))

    def indexable(self, problem: int, protect: bool) -> Array:
        rows = self.problems(slice(problem, problem + 1)).read(slice(None), self.kind.device)
        return export(rows[0], self.kind.library, self.kind.device)

    def read(self, span: slice, device: torch.device) -> torch.Tensor:
        return self._whole.take(self._rows[:, span]).to(device)

    def problems(self, span: slice) -> Self:
        return type(self)(self._whole.problems(span), self._rows[span])

    def check_integers(self) -> None:
        """Left to the pass that labels all the rows, since `take` converts them."""


def spans(n: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, n)) for first in range(0, n, length)]


def _allocated_bytes(array: Array) -> int:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray | torch.Tensor):
        array = array.base
    return int(array.nbytes if isinstance(array, np.ndarray) else array.untyped_storage().nbytes())
