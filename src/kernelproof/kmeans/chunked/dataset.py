"""One rank's shard of the rows, visited a chunk at a time. Without a process group, the shard is all of them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.chunked import pipeline
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset, InMemoryDataset, RowWork
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, Points, centre_dtype_of
from kernelproof.kmeans.inputs.source import ArraySource, Source, spans
from kernelproof.kmeans.inputs.stats import one_cluster


class Plan(NamedTuple):
    resident: bool  # the whole of the data goes to the device, once
    chunk_rows: int


class ChunkedDataset(Dataset):
    """Every method is a collective of the `ranks`. The first pass also checks the rows."""

    def __init__(
        self, source: Source, weights: torch.Tensor | None, cosine: bool, device: torch.device, plan: Plan
    ) -> None:
        self._kind, (self._resident, self._chunk_rows), self._checked = source.kind, plan, False
        self._streamed = not plan.resident and source.kind.device.type == "cpu" and not source.sparse
        self._source = ArraySource(pipeline.load(source, device)) if plan.resident else source
        self.device, self.row_device = device, self._source.kind.device
        self.weights, self.cosine = None if weights is None else weights.to(self.row_device), cosine
        self.shape, self.local_rows = source.shape, source.shape[1]
        self.dtype, self.centre_dtype = source.dtype, centre_dtype_of(source.dtype)
        self.ranks, self.first_row = Ranks(), 0

    def join(self, ranks: Ranks, rows: Sequence[int], dtype: torch.dtype, weighted: bool) -> None:
        """Becomes one of several shards of these lengths. An empty one takes the others' dtype, and weights or none."""
        self.ranks, self.first_row = ranks, sum(rows[: ranks.rank])
        self.dtype, self.centre_dtype = dtype, centre_dtype_of(dtype)
        self.shape = self.shape[0], sum(rows), self.shape[2]
        if not self.local_rows:
            self.weights = (
                torch.empty((self.shape[0], 0), dtype=torch.float64, device=self.row_device) if weighted else None
            )

    def host_registered(self) -> AbstractContextManager[None]:
        return pipeline.host_registered(self._source, self.device) if self._streamed else nullcontext()

    def for_each_chunk(self, work: Callable[[slice, Points], None]) -> None:
        """One pass. `work` gets the span of this rank's rows, and must not keep the points or call a collective."""

        def visit(span: slice, parts: list[torch.Tensor]) -> None:
            values, weights = parts[0], parts[1][..., 0].contiguous() if parts[1:] else None
            if self._checked:
                points = Points(values, weights, stats.inverse_norms(values) if self.cosine else None)
            else:
                kind = self._kind._replace(first_row=span.start)
                points = stats.checked_points(values, kind, self.cosine, weights)
            work(span, points)

        chunks = spans(self.local_rows, self._chunk_rows)
        sources = [self._source] if self.weights is None else [self._source, ArraySource(self.weights[..., None])]
        with self.ranks.together():
            if self._streamed:
                pipeline.run(sources, chunks, self.device, visit)
            else:
                for span in chunks:
                    visit(span, [source.read(span, self.device) for source in sources])
        self._checked = True

    def sum_chunks(self, work: Callable[[slice, Points], torch.Tensor], *tail: int) -> torch.Tensor:
        """float64 [B, *tail]: the chunks' results in order, and then the ranks'."""
        total = torch.zeros((self.shape[0], *tail), dtype=torch.float64, device=self.device)

        def add(span: slice, points: Points) -> None:
            total.add_(work(span, points))

        self.for_each_chunk(add)
        return self.ranks.sum(total)

    def sum_rows(self, work: Callable[[Points], torch.Tensor], *tail: int) -> torch.Tensor:
        return self.sum_chunks(lambda _, points: work(points), *tail)

    def map_rows(self, work: RowWork, *dtypes: torch.dtype, tail: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        shape = self.shape[0], self.local_rows, *tail
        results = tuple(torch.empty(shape, dtype=dtype, device=self.row_device) for dtype in dtypes)

        def store(span: slice, points: Points) -> None:
            for result, found in zip(results, work(points), strict=True):
                result[:, span] = found.to(self.row_device)

        self.for_each_chunk(store)
        return results

    def problems(self, span: slice) -> Dataset:
        batch = len(range(self.shape[0])[span])
        if batch == self.shape[0]:
            return self
        if not self._checked:  # here, where an error gives the problem its true number
            self.for_each_chunk(lambda *_: None)
        part = copy.copy(self)
        part._source, part.shape = self._source.problems(span), (batch, *self.shape[1:])
        part.weights = None if self.weights is None else self.weights[span]
        return part

    def subset(self, rows: torch.Tensor) -> Dataset:
        values = self._fetch(self._source.take, rows, self.dtype, self.shape[2])
        chunk_rows = max(self._chunk_rows, MAX_SUBSAMPLE)  # a small shard's chunks are no longer than itself
        if not self._resident and rows.shape[1] > chunk_rows:
            return ChunkedDataset(ArraySource(values), None, self.cosine, self.device, Plan(False, chunk_rows))
        values = values.to(self.device)
        return InMemoryDataset(Points(values, None, stats.inverse_norms(values) if self.cosine else None))

    def values_at(self, rows: torch.Tensor) -> torch.Tensor:
        return self._fetch(self._source.take, rows, self.dtype, self.shape[2]).to(self.device)

    def gather(self, per_row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return self._fetch(lambda own: per_row.gather(1, own)[..., None], rows, per_row.dtype, 1)[..., 0]

    def all_gather(self, per_row: torch.Tensor) -> torch.Tensor:
        if self.ranks.size == 1:
            return per_row
        whole = per_row.new_zeros(self.shape[:2])
        whole[:, self.first_row : self.first_row + self.local_rows] = per_row
        return self.ranks.sum(whole)

    def global_max(self, per_row: torch.Tensor) -> torch.Tensor:
        own = per_row.amax(1, keepdim=True) if self.local_rows else per_row.new_zeros((len(per_row), 1))
        return self.ranks.gather(own).amax(0)

    def rows_at_quantiles(self, masses: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        held = self.ranks.gather(masses.sum(1, keepdim=True))  # whole numbers, so every sum is exact
        total = held.sum(0)
        drawn = (quantiles * total).floor_().minimum(total - 1) - held[: self.ranks.rank].sum(0)
        rows = torch.zeros_like(drawn, dtype=torch.int64)
        if self.local_rows:
            found = torch.searchsorted(masses.cumsum_(1), drawn, right=True) + self.first_row
            rows = found.where((drawn >= 0) & (drawn < held[self.ranks.rank]), rows)
        return self.ranks.sum(rows)

    def mean_variance(self) -> torch.Tensor:
        batch, n, d = self.shape

        def sums(_: slice, points: Points) -> torch.Tensor:
            return dispatch.sums(Points(points.values, None, points.inverse_norms), one_cluster(points.values), 1)

        def spread(points: Points) -> torch.Tensor:
            return dispatch.squared_distances(points, one_cluster(points.values), mean).sum(1)

        first = self.values_at(torch.zeros((batch, 1), dtype=torch.int64, device=self.row_device)).to(self.centre_dtype)
        mean, _ = dispatch.update_from_sums(self.sum_chunks(sums, 1, d + 1), first, self.cosine)
        return stats.variance_of(self.sum_rows(spread) / n, d, self.cosine)

    def _fetch(
        self, take: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor, dtype: torch.dtype, width: int
    ) -> torch.Tensor:
        """[B, M, width], each row from the rank that holds it. The others add zero bytes, which keeps every bit."""
        found = torch.zeros((*rows.shape, width), dtype=dtype, device=self.row_device)
        own = rows - self.first_row
        with self.ranks.together():
            if self.local_rows:
                found.copy_(take(own.clamp(0, self.local_rows - 1)))
                found.masked_fill_(((own < 0) | (own >= self.local_rows))[..., None], 0)
        self.ranks.sum(found.view(torch.uint8))
        return found
