"""The costs of k-means++ for rows held whole on a GPU, where torch's many small launches would take most of a round."""

import struct
from pathlib import Path

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.init.costs import Costs, Drawn
from kernelproof.kmeans.inputs.dataset import Dataset

THREADS = 512  # and the most parts that a problem's rows are cut into
KERNELS = Program(Path(__file__).parents[2] / "kernels" / "init" / "costs.cu", {"MAX_PARTS": THREADS})


class FusedCosts(Costs):
    def __init__(self, data: Dataset, nearest: torch.Tensor, units: torch.Tensor | None = None) -> None:
        super().__init__(data, nearest, units)
        self._stream = stream = streams.current_stream(nearest.device)
        batch, n = nearest.shape
        part_rows = THREADS * ceil_div(n, THREADS * THREADS)
        parts = ceil_div(n, part_rows)
        self._blocks, self._parts = batch * parts, stream.empty(batch * 4 * THREADS, torch.float64)
        self.totals = stream.empty((batch, 1), torch.float64)
        self._costs = _words(
            nearest, units, data.weights, self._parts, self.totals, n, part_rows, parts, self.full_mass
        )

    def _draw(self, count: int, offsets: torch.Tensor) -> Drawn:
        stream, (batch, n) = self._stream, self.nearest.shape
        drawn = Drawn(*(stream.empty((batch, count), dtype) for dtype in (torch.int64, torch.float64, torch.float64)))
        ends = stream.empty(batch * n, torch.float64)
        params = self._costs + _words(ends, offsets, *drawn, count, offsets.shape[1])
        with stream.selected():
            if self.units is None:
                stream.launch_with_params(KERNELS, "largest_squares", self._blocks, THREADS, params)
            stream.launch_with_params(KERNELS, "sum_costs", self._blocks, THREADS, params)
            stream.launch_with_params(KERNELS, "scan_masses", self._blocks, THREADS, params)
            stream.launch_with_params(KERNELS, "draw_rows", batch * ceil_div(count, THREADS), THREADS, params)
        return drawn

    def _add_savings(self, labels: torch.Tensor, squares: torch.Tensor, savings: torch.Tensor) -> None:
        params = self._costs + _words(labels, squares, savings, savings.shape[1])
        with self._stream.selected():
            self._stream.launch_with_params(KERNELS, "add_savings", self._blocks, THREADS, params)


def _words(*fields: torch.Tensor | int | None) -> bytes:
    """Part of a params struct. The tensors are contiguous."""
    words = [field.data_ptr() if isinstance(field, torch.Tensor) else field or 0 for field in fields]
    return struct.pack(f"{len(words)}q", *words)
