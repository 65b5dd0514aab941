"""A SciPy sparse matrix as rows. A chunk's stored values go to the device, and are spread out there."""

from collections.abc import Iterator

import numpy as np
import torch

from kernelproof._utils.arrays import Array, as_tensor
from kernelproof.kmeans.inputs.source import Source, spans
from kernelproof.kmeans.inputs.stats import BLOCK_ELEMENTS
from kernelproof.kmeans.inputs.validation import ArrayKind, check_shape

_HOST = torch.device("cpu")


class SparseSource(Source):
    sparse = True

    def __init__(self, matrix: Array) -> None:
        if matrix.ndim != 2:
            raise ValueError(f"sparse x must be [N, d], not {list(matrix.shape)}")
        check_shape(matrix.shape)
        self._matrix = matrix.tocsr()
        if not self._matrix.has_canonical_format:  # entries at one place add up, which a scatter would not do
            self._matrix = self._matrix.copy()
            self._matrix.sum_duplicates()
        self.shape = 1, matrix.shape[0], matrix.shape[1]
        self.kind = ArrayKind("numpy", _HOST, batched=False)

    def corner(self) -> torch.Tensor:
        return as_tensor(self._matrix.data[:0], "x")

    def pieces(self, span: slice) -> Iterator[tuple[slice, torch.Tensor]]:
        yield slice(0, None), as_tensor(self._matrix[span].toarray(), "x")[None]

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return self.subset(rows).read(slice(None), _HOST)

    def indexable(self, problem: int, protect: bool) -> Array:
        return self._matrix.copy() if protect else self._matrix

    def read(self, span: slice, device: torch.device) -> torch.Tensor:
        matrix, (first, last, _) = self._matrix, span.indices(self.shape[1])
        dense = torch.zeros((last - first, self.shape[2]), dtype=self.dtype, device=device)
        stored = slice(matrix.indptr[first], matrix.indptr[last])
        values, columns = as_tensor(matrix.data[stored], "x"), as_tensor(matrix.indices[stored], "x")
        ends = torch.from_numpy(matrix.indptr[first + 1 : last + 1].astype(np.int64) - stored.start).to(device)
        for block in spans(len(values), BLOCK_ELEMENTS):
            rows = torch.searchsorted(ends, torch.arange(block.start, block.stop, device=device), right=True)
            dense[rows, columns[block].to(device)] = values[block].to(device, self.dtype)
        return dense[None]

    def subset(self, rows: torch.Tensor) -> Source:
        part = SparseSource(self._matrix[rows[0].cpu().numpy()])
        part.kind = self.kind.of_rows(rows)
        return part

    def check_integers(self) -> None:
        """Only a fault is worth the dense pass that finds its row."""
        values = self._matrix.data
        if values.dtype.kind in "iu" and max(int(values.max(initial=0)), -int(values.min(initial=0))) > 2**53:
            super().check_integers()
