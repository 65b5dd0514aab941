"""The update on a GPU: sort the rows by label, then sum each cluster's. No sum goes through an atomic."""

from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda import addressing
from kernelproof.kmeans.cuda.rank_programs import work_dtype
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.sums import (
    SPLIT_GROUP,
    UNROLL,
    finish_means,
    report_iteration,
    sum_split_groups,
    sum_splits,
)

WIDEST_PART = 128  # dimensions
WANTED_SPLITS, MIN_SPLIT_ROWS, MAX_SPLIT_ROWS = 2**15, 128, 1024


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
        reducer = Reducer(points, sorter, centroids, found)
        reducer.run()
        if sorted_labels is not None:
            sorted_labels.synchronize()
    return found, reducer.totals, check and bool(sorter.bad_label_flag)


class Reducer:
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
        self._common = {"D": d, "BLOCK_D": dims, "WEIGHTED": points.weights is not None}
        compensated = stream.slow_float64 and work_dtype(points.values.dtype) == torch.float32
        self._reading = {"VECTOR": vector, "BLOCK_N": rows, "COSINE": points.cosine, "COMPENSATED": compensated}
        self._reading |= {"num_warps": 1, "enable_fp_fusion": not compensated}
        # Short splits spread a small problem over the SMs. With d rows or more, their sums take 8 bytes per point.
        split_rows = max(min(n // WANTED_SPLITS, MAX_SPLIT_ROWS), MIN_SPLIT_ROWS, d, rows * UNROLL.value)
        self._split_rows = 1 << (split_rows - 1).bit_length()
        self._splits = ceil_div(n, self._split_rows)
        self._split_sums = stream.empty(batch * self._splits * d, torch.float64)
        self._split_weights = stream.empty(batch * self._splits * self._parts, torch.float64)
        self._shifts = stream.empty(batch * k * self._parts, torch.float64) if iteration else None
        self.totals = stream.empty(batch * k, torch.float64).view(batch, k)

    def run(self) -> None:
        (batch, k, _), n = self._centroids.shape, self._labels.shape[1]
        sums = self._sorter.order, self._sorter.offsets, self._split_sums, self._split_weights
        sizes = n, k, self._split_rows
        frozen, previous, report = self._iteration or (None, None, None)
        sum_splits[(batch * self._splits * self._parts,)](
            *self._rows, self._weights, self._labels, *sums, *sizes, **self._common, **self._reading
        )
        sum_split_groups[(batch * ceil_div(self._splits, SPLIT_GROUP.value) * self._parts,)](
            self._labels, *sums, *sizes, BLOCK_N=16, **self._common, enable_fp_fusion=True
        )
        finish_means[(batch * k * self._parts,)](
            *self._rows, self._weights, *sums, frozen, self._centroids, previous, self._means, self.totals,
            self._shifts, *sizes, ITERATING=report is not None, **self._common, **self._reading,
        )  # fmt: skip
        if report is not None:
            report_iteration[(batch,)](
                self._shifts, self.totals, report, k, self._parts, 2048, num_warps=16, enable_fp_fusion=True
            )
