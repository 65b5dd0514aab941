"""Launches the kernels that sum each row's gradients and step it."""

from itertools import pairwise

import torch

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.tbe.cuda.descriptors import TRITON_TYPES, Shape, blocks_for, out_vector, width_class
from kernelproof.tbe.cuda.sort import Plan, Segments
from kernelproof.tbe.kernels.structs import Rule
from kernelproof.tbe.kernels.update import update_long_segments, update_short_segments
from kernelproof.tbe.update_rule import Optimizer

# By the widest class that they serve. A program must hold whole rows, so wide ones have a launch of their own.
SHORT_SEGMENTS = {512: Shape(per_thread=16, at_once=2), 2048: Shape(per_thread=8, at_once=2, warps=4)}
# By the widest class among the tables. Chunks grow with it, and a kernel lasts as long as its slowest chunk.
LONG_SEGMENTS = {
    256: Shape(per_thread=8, at_once=8, registers=96),
    512: Shape(per_thread=8, at_once=8, warps=4, registers=96),
    2048: Shape(per_thread=8, at_once=8, warps=8, registers=96, spill_free_registers=128),
}
# Short-lived programs keep few tables' gradients in use at a time, which then fit in L2. But even an idle one takes
# time to start, so there are only as many as the segments could need, or as fill the GPU.
ROUNDS = 6  # blocks of segments that a program streams
FEWEST_PROGRAMS = 2**13
FEWEST_SHARES = 32  # programs to a tile


class Updater:
    def __init__(
        self, plan: Plan, stream: Stream, dtype: torch.dtype, optimizer: Optimizer, order: float = 2.0
    ) -> None:
        layout, self._tile = plan.layout, plan.tiling.tile
        vector, self._stride = out_vector(layout), width_class(max(layout.widths))
        self._unit, self._rows, self._table_count = layout.unit // vector, sum(layout.rows), len(layout.rows)
        stochastic = optimizer.stochastic_rounding and dtype != torch.float32
        rule = Rule(str(optimizer.name), optimizer.decay, stochastic, TRITON_TYPES[dtype], order, stream.slow_float64)
        common = rule, vector

        self._short = []  # each with the fewest segments that it streams side by side
        for narrower, widest in pairwise([0, *SHORT_SEGMENTS]):
            shape = SHORT_SEGMENTS[widest]
            if blocks := blocks_for((width for width in layout.widths if narrower < width <= widest), dtype, shape):
                launch = Launcher(update_short_segments, blocks, *common, **shape.options(stream))
                self._short.append((launch, blocks[-1].rows))
        shape = next(shape for widest, shape in LONG_SEGMENTS.items() if self._stride <= widest)
        sizes = self._tile, plan.chunk, self._stride
        self._long = Launcher(
            update_long_segments, blocks_for(layout.widths, dtype, shape), *common, *sizes, **shape.options(stream)
        )

    def update(
        self, stream: Stream, tables: torch.Tensor, segments: Segments, grad: torch.Tensor,
        scalars: tuple[torch.Tensor, ...], optimizer: Optimizer, norms: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        """`scalars` are the gradient's factor, the rate, the count of steps and the seed.

        No row has both a short segment and a long one, so the two kinds are stepped side by side.
        """
        settings = *scalars, optimizer.eps, optimizer.weight_decay, 1 - optimizer.betas[0], 1 - optimizer.betas[1]
        variant, n = (grad.dtype, segments.scales is None), segments.sources.numel()
        shared = tables, segments.tiles, grad, self._unit, segments.sources, segments.scales, settings, norms
        partials = stream.empty(2 * (n // segments.chunk + self._table_count) * self._stride, torch.float32)
        beside = stream.fork()
        try:
            for launch, side_by_side in self._short:
                shares = self._shares(n, side_by_side)
                launch(variant, segments.tile_count * shares, stream, *shared, segments.short_segments, shares)
            self._long(
                variant, segments.tile_count * self._tile // segments.chunk, beside, *shared, segments.chunks,
                segments.long_segments, segments.pieces_per_chunk, partials,
            )  # fmt: skip
        finally:
            stream.join()

    def _shares(self, n: int, side_by_side: int) -> int:
        programs = max(min(n, self._rows) // (ROUNDS * side_by_side), FEWEST_PROGRAMS)
        tiles = max(ceil_div(n, self._tile), self._table_count)
        return min(max(programs // tiles, FEWEST_SHARES), ceil_div(min(n, self._tile), side_by_side))
