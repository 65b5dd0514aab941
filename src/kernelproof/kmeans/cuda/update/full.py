"""The full update on a GPU: sort the rows by label, then sum each cluster's. No sum goes through an atomic."""

import struct
from functools import cache

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.cuda.rank_programs import work_dtype
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.cuda.update.programs import address, power_of_two_above
from kernelproof.kmeans.inputs.points import Points

WIDEST_PART = 128  # dimensions
UNROLL = 8  # loads in flight together
WANTED_SPLITS, MIN_SPLIT_ROWS, MAX_SPLIT_ROWS = 2**15, 128, 1024
MEANS_THREADS, MEANS_BLOCKS_PER_SM = 256, 4
_PARAMS = struct.Struct("8q3I4x")


def cluster_sums(points: Points, labels: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As `reference.cluster_sums`. A label out of range is ignored. Does not synchronise."""
    with streams.current_stream(labels.device).selected():
        sorter = Sorter(labels, k)
        sorter.run()
        return _sums_after(sorter, points, k)


def means(points: Points, labels: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Also each cluster's weight, and whether a label was out of range and so ignored. It waits only for the sort."""
    stream = streams.current_stream(labels.device)
    _, k, d = centroids.shape
    with stream.selected():
        bad_label_flag = stream.pinned(1, torch.int32).zero_()
        sorter = Sorter(labels, k)
        sorter.run(bad_label_flag.data_ptr())
        sorted_labels = stream.record_event()
        sums, totals = _sums_after(sorter, points, k)
        found, count = torch.empty_like(centroids), centroids.numel()
        stream.launch(
            means_program(d, centroids.dtype, False), "divide_sums", ceil_div(count, MEANS_THREADS), MEANS_THREADS,
            sums.data_ptr(), totals.data_ptr(), centroids.data_ptr(), found.data_ptr(), count,
        )  # fmt: skip
        sorted_labels.synchronize()
    return found, totals, bool(bad_label_flag)


def _sums_after(sorter: Sorter, points: Points, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    stream = streams.current_stream(points.values.device)
    batch, _, d = points.values.shape
    sums, totals = stream.empty((batch, k, d), torch.float64), stream.empty((batch, k), torch.float64)
    Reducer(points, sorter, sums, totals).run()
    return sums, totals


@cache
def means_program(d: int, centre_dtype: torch.dtype, cosine: bool) -> Program:
    constants = {"DIMS": d, "BLOCK": MEANS_THREADS, "LANES": min(power_of_two_above(d), 32), "COSINE": int(cosine)}
    constants |= {"CENTRES_IN_DOUBLE": int(centre_dtype == torch.float64), "MEANS_BLOCKS_PER_SM": MEANS_BLOCKS_PER_SM}
    return Program(programs.KERNELS / "means.cu", constants)


class Reducer:
    """After its sorter, fills float64 `sums` [B, K, d] and `totals` [B, K].

    `spare`, with 8 bytes for each label, may be lent by the caller.
    """

    def __init__(
        self,
        points: Points,
        sorter: Sorter,
        sums: torch.Tensor,
        totals: torch.Tensor,
        spare: torch.Tensor | None = None,
    ) -> None:
        self._stream = stream = streams.current_stream(sums.device)
        layout, rows = programs.describe(points)
        (batch, k, d), n = sums.shape, sorter.labels.shape[1]
        lanes = min(power_of_two_above(layout.pieces), WIDEST_PART // layout.vector, 32)
        parts = ceil_div(layout.pieces, lanes)
        self._program = programs.program(
            "sums.cu", layout, LANES=lanes, UNROLL=UNROLL, COSINE=points.cosine, WEIGHTED=points.weights is not None,
            COMPENSATED=stream.slow_float64 and work_dtype(layout.dtype) == torch.float32,
        )  # fmt: skip
        # Short splits spread a small problem over the SMs. With d rows or more, their sums fit 8 bytes per point.
        split_rows = max(min(n // WANTED_SPLITS, MAX_SPLIT_ROWS), MIN_SPLIT_ROWS, d, 32 // lanes * UNROLL)
        split_bits = (split_rows - 1).bit_length()
        windows = (n - 1) >> split_bits
        self._warps = batch * (windows + k) * parts

        self._split_sums = stream.empty(batch * windows * d, torch.float64) if spare is None else spare
        self._split_totals = None if points.weights is None else stream.empty(batch * windows, torch.float64)
        self._arrivals = stream.empty(max(batch * windows * parts, 1), torch.int32)
        stream.zero(self._arrivals.data_ptr(), self._arrivals.nbytes)
        self._params = rows + _PARAMS.pack(
            *map(address, (sorter.labels, sorter.order, sorter.offsets, sums, totals, self._split_sums)),
            address(self._split_totals), self._arrivals.data_ptr(), k, windows, split_bits,
        )  # fmt: skip

    def run(self, unchanged: int = 0) -> None:
        """Skips the clusters marked by the bytes [B, K] at the address `unchanged`, if there is one."""
        params = self._params + struct.pack("q", unchanged)
        self._stream.launch_with_params(self._program, "sum_clusters", self._warps, 32, params)
