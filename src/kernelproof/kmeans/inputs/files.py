"""`.npy` files as one data set. They are mapped, and never joined: a span of rows comes in a piece from each file."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.lib import format as npy

from kernelproof._utils.arrays import Array, as_tensor
from kernelproof._utils.io import absolute
from kernelproof.kmeans.inputs.source import ArraySource, Source
from kernelproof.kmeans.inputs.validation import ArrayKind, check_shape, readable

FilePath: TypeAlias = str | os.PathLike[str]

MAPPED_AT_ONCE = 64  # a map holds a file descriptor, and a data set may have more files than a process may open


class _File(NamedTuple):
    name: str  # as it was given
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype  # in native byte order


def open_file(name: FilePath) -> Source:
    """[N, d] or [B, N, d]."""
    file = _inspect(name)
    source = ArraySource(_map(file))
    source.kind = source.kind._replace(name_row=lambda _, row: f"row {row} of {file.name}")
    return source


def open_files(names: Sequence[FilePath]) -> Source:
    """The rows of each in turn. A file without rows may have any width and dtype, as `np.array([])` has."""
    files = [_inspect(name) for name in names]
    files = [file for file in files if file.shape[0]] or [max(files, key=lambda file: len(file.shape))]
    first = files[0]
    for file in files:
        if len(file.shape) != 2:
            raise ValueError(f"each file in a list must be [N, d], but {file.name} is {list(file.shape)}")
        if file.shape[1] != first.shape[1]:
            raise ValueError(f"{file.name} has {file.shape[1]} features, but {first.name} has {first.shape[1]}")
        if file.dtype != first.dtype:
            raise ValueError(f"{file.name} is {file.dtype}, but {first.name} is {first.dtype}")
    return open_file(first.name) if len(files) == 1 else FileSource(files)


class FileSource(Source):
    mapped = True

    def __init__(self, files: list[_File]) -> None:
        self._files, self._map = files, lru_cache(MAPPED_AT_ONCE)(_map)
        self._starts = list(accumulate((file.shape[0] for file in files), initial=0))
        self.shape = 1, self._starts[-1], files[0].shape[1]
        check_shape(self.shape[1:])
        # Not a method: the cycle would keep the files open until the next garbage collection.
        self.kind = ArrayKind("numpy", torch.device("cpu"), False, name_row=partial(_name_row, files, self._starts))

    def corner(self) -> torch.Tensor:
        return as_tensor(np.empty(0, self._files[0].dtype), "x")

    def pieces(self, span: slice) -> Iterator[tuple[slice, torch.Tensor]]:
        first, last, _ = span.indices(self.shape[1])
        for number in range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, last - 1)):
            start = self._starts[number]
            begin, end = max(first, start), min(last, self._starts[number + 1])
            rows = self._map(self._files[number])[begin - start : end - start]
            yield slice(begin - first, end - first), as_tensor(rows, "x")[None]

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return readable(as_tensor(self.rows_at(rows[0].cpu().numpy()), "x"))[None]

    def rows_at(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.shape[2]), self._files[0].dtype)
        order = rows.argsort(kind="stable")
        edges = rows[order].searchsorted(self._starts)
        for number in np.diff(edges).nonzero()[0]:
            places = order[edges[number] : edges[number + 1]]
            found[places] = self._map(self._files[number])[rows[places] - self._starts[number]]
        return found

    def indexable(self, problem: int, protect: bool) -> Array:
        return _Rows(self)


class _Rows:
    """What a callable `init` gets for several files."""

    def __init__(self, source: FileSource) -> None:
        self._source, self.shape = source, source.shape[1:]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        n = len(self)
        rows = np.arange(*index.indices(n)) if isinstance(index, slice) else np.asarray(index)
        if isinstance(index, tuple) or rows.dtype.kind not in "iu" or ((rows < -n) | (rows >= n)).any():
            raise IndexError(f"the {n:,} rows of these files can be taken by a slice or by their numbers only")
        return self._source.rows_at(rows.astype(np.int64).ravel() % n).reshape(*rows.shape, self.shape[1])


def _inspect(name: FilePath) -> _File:
    """Reads only the header."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"x is a list of paths, but also holds a {type(name).__name__}")
    name, path = os.fspath(name), absolute(name)
    with path.open("rb") as file:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except Exception as error:  # a damaged header can raise nearly anything
            raise ValueError(f"{name} is cut short, or is not a .npy file ({error})") from error
        held = os.fstat(file.fileno()).st_size - file.tell()
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never loaded: save an array of numbers")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {dtype}")
    if held < (needed := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{name} is cut short: {list(shape)} of {dtype} takes {needed:,} bytes, and it has {held:,}")
    if held > needed:  # as after several `np.save`s to one open file
        raise ValueError(f"{name} has {held - needed:,} bytes after its array: save each array to a file of its own")
    if shape[:1] != (0,):
        try:
            check_shape(shape)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return _File(name, path, shape, dtype.newbyteorder("="))


def _map(file: _File) -> np.memmap:
    if _inspect(file.path)[1:] != file[1:]:
        raise ValueError(f"{file.name} has changed since the call began")
    return npy.open_memmap(file.path, mode="r")


def _name_row(files: list[_File], starts: list[int], _problem: int, row: int) -> str:
    number = bisect_right(starts, row) - 1
    return f"row {row - starts[number]} of {files[number].name}"
