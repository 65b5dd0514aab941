"""Launches the kernels that read the tables: forward, and the gradient of the per-sample weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.tbe.batch import Batch, offsets_are_monotonic
from kernelproof.tbe.cuda.descriptors import (
    TRITON_TYPES,
    Shape,
    block_for,
    blocks_for,
    out_vector,
    slot_struct,
    upload,
    width_class,
)
from kernelproof.tbe.kernels.lookups import copy_rows, weigh_lookups
from kernelproof.tbe.kernels.pool import pool_bags
from kernelproof.tbe.kernels.structs import Block
from kernelproof.tbe.layout import Layout

WIDEST = 256  # a wider row is shared among programs
# By the least mean bag length. With few lookups in a bag, the loads in flight must come from more bags.
POOLING = {
    28: Shape(per_thread=8, at_once=8, registers=96),
    6: Shape(per_thread=8, at_once=4, registers=64, spill_free_registers=80),
    0: Shape(per_thread=16, at_once=2, registers=80, spill_free_registers=96),
}
COPYING = Shape(per_thread=32, at_once=1, warps=4)
WEIGHING = Shape(per_thread=16, at_once=1)


class _Pooling(NamedTuple):
    least_length: int
    launch: Launcher
    slots: torch.Tensor
    group: int  # bags


class ForwardLauncher:
    def __init__(self, layout: Layout, weights: Sequence[torch.Tensor], stream: Stream) -> None:
        self._layout, self._dtype, self._vector = layout, weights[0].dtype, out_vector(layout)
        features, device = range(len(layout.feature_tables)), weights[0].device
        self._features = upload([slot_struct(layout, weights, feature) for feature in features], device)
        dtype, mean = TRITON_TYPES[self._dtype], layout.pooling == "mean"
        self._poolings = []
        if layout.pooled:
            for least_length, shape in POOLING.items():
                blocks = blocks_for(layout.widths, self._dtype, shape, WIDEST)
                launch = Launcher(pool_bags, blocks, dtype, self._vector, mean, **shape.options(stream))
                slots = upload(list(_slots(layout, weights, blocks)), device)
                self._poolings.append(_Pooling(least_length, launch, slots, blocks[0].rows))
        else:
            (self._block,) = blocks_for(layout.widths, self._dtype, COPYING)
            self._copy = Launcher(copy_rows, self._block, dtype, **COPYING.options(stream))

    def forward(
        self, stream: Stream, batch: Batch, out: torch.Tensor, errors: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        indices, offsets, weights, size = batch
        layout, n, features = self._layout, indices.numel(), len(self._layout.feature_tables)
        variant = indices.dtype, offsets.dtype, weights is None, out.dtype
        if layout.pooled:
            _, launch, slots, group = next(way for way in self._poolings if n >= way.least_length * features * size)
            groups = ceil_div(size, group)
            launch(
                variant, slots.shape[0] * groups, stream, indices, offsets, weights, out, slots, *errors,
                n, size, features * size, groups, layout.out_width // self._vector,
            )  # fmt: skip
        else:
            programs = max(ceil_div(n, self._block.rows), 1)
            self._copy(variant, programs, stream, indices, offsets, out, self._features, *errors, n, size, features)

    def weight_gradient(self, stream: Stream, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        layout, n, bags = self._layout, batch.indices.numel(), batch.offsets.numel() - 1
        result, vector = torch.zeros_like(batch.indices, dtype=torch.float32), self._vector
        block = block_for(min(width_class(max(layout.widths)), 128), layout.widths, self._dtype, WEIGHING)
        weigh_lookups[(bags,)](
            batch.indices, batch.offsets, grad, self._features, result, n, batch.size, bags, layout.out_width // vector,
            block, TRITON_TYPES[self._dtype], vector, layout.pooling == "mean", **WEIGHING.options(stream),
            enable_fp_fusion=True,
        )  # fmt: skip
        return result.masked_fill_(~offsets_are_monotonic(batch), 0)


def _slots(layout: Layout, weights: Sequence[torch.Tensor], blocks: Sequence[Block]) -> Iterator[tuple[int, ...]]:
    """One program from each of a feature's slots together cover as many bags as the narrowest block holds."""
    by_dims = {block.dims: block for block in blocks}
    for feature, table in enumerate(layout.feature_tables):
        block = by_dims[min(width_class(layout.widths[table]), WIDEST)]
        for first_dim in range(0, layout.widths[table], block.dims):
            for share in range(blocks[0].rows // block.rows):
                yield slot_struct(layout, weights, feature, block.dims, first_dim, share)
