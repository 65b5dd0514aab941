"""Launches the kernels that look for a non-finite gradient, and count the step as taken or skipped."""

import torch

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.cuda.descriptors import out_vector, upload, width_class
from kernelproof.tbe.kernels.finite import check_gradient, count_step
from kernelproof.tbe.layout import Layout
from kernelproof.tbe.update_rule import Schedule

TILE = 4096  # elements
COLUMNS = 256
WARPS = 4


class FiniteChecker:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        # The tile follows the tables' widths, not the output's, so that their number needs no other binary.
        columns, vector = min(8 * width_class(max(layout.widths)), COLUMNS), out_vector(layout)
        self._rows, self._col_tiles = TILE // columns, ceil_div(layout.out_width, columns)
        self._stride, self._feature_count = layout.out_width // vector, len(layout.feature_tables)
        widths = torch.tensor([layout.widths[table] for table in layout.feature_tables], device="cpu")
        self._column_features = torch.repeat_interleave(widths).to(device)
        self._feature_rows = upload([[layout.rows[table] for table in layout.feature_tables]], device)[0]
        # The sort needs shared memory, and can run beside this kernel only on SMs that are set up for it.
        self._check = Launcher(
            check_gradient, self._rows, columns, vector, layout.pooled, carveout=100, num_warps=WARPS
        )
        self._count = Launcher(count_step, num_warps=1)

    def check(self, stream: Stream, batch: Batch, grad: torch.Tensor, factor: torch.Tensor) -> None:
        (indices, offsets, weights, size), height = batch, grad.shape[0]
        variant = grad.dtype, indices.dtype, offsets.dtype, weights is None
        tiles = ceil_div(height, self._rows) * self._col_tiles
        self._check(
            variant, tiles if weights is None else max(tiles, len(weights) // TILE), stream, grad, indices, offsets,
            weights, self._feature_rows, self._column_features, factor, height, self._stride, indices.numel(), size,
            self._feature_count,
        )  # fmt: skip

    def count(self, stream: Stream, factor: torch.Tensor, schedule: Schedule) -> None:
        self._count(None, 1, stream, factor, schedule.steps, schedule.skipped_steps)
