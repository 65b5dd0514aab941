"""From the caller's data to a data set: whole on the device if it fits, and otherwise where it lies."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse
import torch

from kernelproof._utils.arrays import Array, Device
from kernelproof._utils.validation import check_integer
from kernelproof.kmeans import budget
from kernelproof.kmeans.chunked import pipeline
from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.inputs import files, stats
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.inputs.source import ArraySource, Source
from kernelproof.kmeans.inputs.sparse import SparseSource
from kernelproof.kmeans.inputs.validation import validate_weights, working_device


def open_source(x: Array) -> Source:
    if isinstance(x, torch.Tensor):  # first, since only a GPU's fits are short enough to notice the other tests
        return ArraySource(x)
    if isinstance(x, str | os.PathLike):
        return files.open_file(x)
    if isinstance(x, Sequence) or (isinstance(x, np.ndarray) and x.ndim == 1):  # as `np.array_split(paths)` gives
        if not len(x):
            raise ValueError(f"x is an empty {type(x).__name__}: it has no rows, and names no files")
        if isinstance(x[0], str | os.PathLike):
            return files.open_files(list(x))
    if isinstance(x, Iterator):
        raise TypeError(
            f"x is a {type(x).__name__}, but must be read many times. "
            "For files pass sorted(paths), and for a stream of arrays call partial_fit on each"
        )
    return SparseSource(x) if scipy.sparse.issparse(x) else ArraySource(x)


class Placement:
    def __init__(self, device: Device, metric: str, memory_limit: int | None) -> None:
        if memory_limit is not None:
            check_integer("memory_limit", memory_limit, 1)
        self.metric, self.cosine = metric, stats.is_cosine(metric)
        self._device, self._limit = device, None if memory_limit is None else int(memory_limit)

    def place(
        self, source: Source, weights: torch.Tensor | None, work: budget.Work
    ) -> InMemoryDataset | ChunkedDataset:
        source.check_integers()
        kind, cosine, device = source.kind, self.cosine, working_device(self._device, source.kind)
        plan = budget.plan(source, device, self._limit, work._replace(weighted=weights is not None, cosine=cosine))
        if not plan.resident or work.chunked:
            return ChunkedDataset(source, weights, cosine, device, plan)
        values = pipeline.load(source, device)
        return InMemoryDataset(
            stats.checked_points(values, kind, cosine, None if weights is None else weights.to(device))
        )


def checked_weights(sample_weight: Array, source: Source) -> torch.Tensor | None:
    """float64 [B, N], beside the rows."""
    if sample_weight is None:
        return None
    return validate_weights(sample_weight, source.placeholder(), source.kind.numbered())
