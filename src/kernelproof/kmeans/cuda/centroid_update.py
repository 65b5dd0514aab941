"""The update on a GPU: sort the rows by label, then sum each cluster's. No sum goes through an atomic."""

from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda import addressing
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.sums import AT_ONCE, STRETCH, finish_means, report_iteration, sum_spans, sum_stretches

WIDEST_PART = 128  # dimensions
WANTED_SPANS, SHORTEST_SPAN, LONGEST_SPAN = 2**15, 128, 1024


class Iteration(NamedTuple):
    """What Lloyd's loop adds to an update."""

    frozen: torch.Tensor  # bool [B]: problems to leave alone
    previous: torch.Tensor  # gets the centres before the update
    report: torch.Tensor  # pinned float64 [B, 2]: gets each problem's squared shift and number of empty clusters


def means(
    points: Points, labels: torch.Tensor, centroids: torch.Tensor, check: bool = True
) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Also each cluster's weight, and whether a label was out of range and so ignored. Only that `check` waits."""
    stream = streams.current_stream(labels.device)
    with stream.selected():
        sorter = Sorter(labels, centroids.shape[1])
        sorter.run()
        sorted_labels = stream.record_event() if check else None
        found = torch.empty_like(centroids)
        summer = Summer(points, sorter, centroids, found)
        summer.run()
        if sorted_labels is not None:
            sorted_labels.synchronize()
    return found, summer.totals, check and bool(sorter.bad_label_flag)


class Summer:
    """Runs after its sorter. Owns its working memory, so that `run` allocates nothing. `means` may be `centroids`."""

    def __init__(
        self,
        points: Points,
        sorter: Sorter,
        centroids: torch.Tensor,
        means: torch.Tensor,
        iteration: Iteration | None = None,
    ) -> None:
        stream = streams.current_stream(centroids.device)
        self._rows, vector = addressing.describe(points)
        self._weights, self._labels, self._centroids, self._means = points.weights, sorter.labels, centroids, means
        self._sorter, self._iteration = sorter, iteration
        (batch, k, d), n = centroids.shape, sorter.labels.shape[1]

        rows, dims = addressing.tile(d, elements=32 * vector, widest=WIDEST_PART)  # one load by one warp
        self._parts = ceil_div(d, dims)
        self._common = {"D": d, "DIMS": dims, "WEIGHTED": points.weights is not None}
        self._reading = {"VECTOR": vector, "ROWS": rows, "COSINE": points.cosine, "num_warps": 1}
        # Short spans spread a small problem over the card. With d rows or more, their sums take 8 bytes a point.
        span = max(min(n // WANTED_SPANS, LONGEST_SPAN), SHORTEST_SPAN, d, rows * AT_ONCE.value)
        self._span = 1 << (span - 1).bit_length()
        self._spans = ceil_div(n, self._span)
        self._span_sums = stream.empty(batch * self._spans * d, torch.float64)
        self._span_weights = stream.empty(batch * self._spans * self._parts, torch.float64)
        self._movements = stream.empty(batch * k * self._parts, torch.float64) if iteration else None
        self.totals = stream.empty(batch * k, torch.float64).view(batch, k)

    def run(self) -> None:
        (batch, k, _), n = self._centroids.shape, self._labels.shape[1]
        sums = self._sorter.order, self._sorter.starts, self._span_sums, self._span_weights
        sizes = n, k, self._span
        frozen, previous, report = self._iteration or (None, None, None)
        sum_spans[(batch * self._spans * self._parts,)](
            *self._rows, self._weights, self._labels, *sums, *sizes, **self._common, **self._reading
        )
        sum_stretches[(batch * ceil_div(self._spans, STRETCH.value) * self._parts,)](
            self._labels, *sums, *sizes, ROWS=16, **self._common
        )
        finish_means[(batch * k * self._parts,)](
            *self._rows, self._weights, *sums, frozen, self._centroids, previous, self._means, self.totals,
            self._movements, *sizes, ITERATING=report is not None, **self._common, **self._reading,
        )  # fmt: skip
        if report is not None:
            report_iteration[(batch,)](self._movements, self.totals, report, k, self._parts, 2048, num_warps=16)
