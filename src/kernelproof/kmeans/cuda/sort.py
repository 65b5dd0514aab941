"""Sorts row numbers by label, with one counting pass for thousands of clusters and two for millions."""

from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div

THREADS = 15 * 32
ROUND = 8 * THREADS  # rows that a block ranks at a time
MAX_BINS = 2**13 + 1  # with a chunk as long, this fills 99 KiB
MAX_CHUNK = 4 * ROUND  # two blocks then share an SM, and one works while the other waits
KERNELS = Program(Path(__file__).parents[1] / "kernels/update/sort.cu", {"SORT_THREADS": THREADS, "ROUND": ROUND})


class Digit(NamedTuple):
    shift: int
    mask: int
    bins: int


class Sorter:
    """After `run`, cluster c of a problem is `order[offsets[c]:offsets[c + 1]]`, in rising order of rows.

    `order` (int32) and `spare` (twice its bytes) may be lent by the caller; they have an element for each label.
    """

    def __init__(
        self, labels: torch.Tensor, k: int, order: torch.Tensor | None = None, spare: torch.Tensor | None = None
    ) -> None:
        stream = streams.current_stream(labels.device)
        batch, n = labels.shape
        words = (stream.shared_limit - 1024) // 4 - 32  # two for each bin, and one for each row of a chunk
        self.labels, self._k, self._digits = labels, k, _digits(k, min(MAX_BINS, (words - ROUND) // 2))
        bins = max(digit.bins for digit in self._digits)
        # A chunk about as long as its row of counts keeps those to 4 bytes per point.
        wanted = max(min(batch * n // (2 * stream.multiprocessors), MAX_CHUNK), bins - 1)
        self._chunk = ROUND * min(ceil_div(wanted, ROUND), (words - 2 * bins) // ROUND)
        self._chunks = ceil_div(n, self._chunk)

        self.order = stream.empty(batch * n, torch.int32) if order is None else order
        self.offsets = stream.empty(batch * (k + 1), torch.int32)
        self._counts = stream.empty(batch * (self._chunks + 1) * bins, torch.int32)
        self._orders = [self.order]
        if len(self._digits) > 1:
            self._orders.insert(0, stream.empty(batch * n, torch.int32) if spare is None else spare)

    def run(self, bad_label_flag: int = 0) -> None:
        """An int32 at the address `bad_label_flag`, if there is one, becomes 1 for a label outside -1 to K - 1."""
        stream = streams.current_stream(self.labels.device)
        (batch, n), k = self.labels.shape, self._k
        labels, counts, offsets = self.labels.data_ptr(), self._counts.data_ptr(), self.offsets.data_ptr()
        blocks, earlier, one_pass = batch * self._chunks, 0, len(self._digits) == 1
        for digit, order in zip(self._digits, self._orders, strict=True):
            shape = labels, earlier, counts, n, k, self._chunk, self._chunks, *digit
            stream.launch(KERNELS, "count_digits", blocks, THREADS, *shape, bad_label_flag, shared_bytes=4 * digit.bins)
            stream.launch(
                KERNELS, "sum_counts", batch * ceil_div(digit.bins, 32), 1024, counts, self._chunks, digit.bins
            )
            earlier = order.data_ptr()
            stream.launch(
                KERNELS, "scatter_rows", blocks, THREADS, *shape, earlier, offsets if one_pass else 0,
                shared_bytes=4 * (2 * digit.bins + 32 + self._chunk),
            )  # fmt: skip
        if not one_pass:
            count = batch * (k + 1)
            stream.launch(
                KERNELS, "find_offsets", ceil_div(count, THREADS), THREADS, labels, earlier, n, k, count, offsets
            )


def _digits(k: int, max_bins: int) -> list[Digit]:
    """Keys run from 0 to k, which stands for no cluster."""
    if k < max_bins:
        return [Digit(0, -1, k + 1)]
    low_bits = k.bit_length() // 2
    return [Digit(0, 2**low_bits - 1, 2**low_bits), Digit(low_bits, -1, (k >> low_bits) + 1)]
