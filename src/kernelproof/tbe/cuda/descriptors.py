"""Describes the tables to the kernels. kernels/structs.py names the fields."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton.language as tl

from kernelproof.gpu.streams import Stream
from kernelproof.tbe.kernels.structs import Block
from kernelproof.tbe.layout import MAX_WIDTH, Layout

TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
NARROWEST = 4  # narrower rows share this class, since each class lengthens compilation


class Shape(NamedTuple):
    """The size of a program's block of rows, whatever their width."""

    per_thread: int  # fp32 sums
    at_once: int
    warps: int = 1
    registers: int | None = None  # without a figure, ptxas may save registers by making loads wait
    spill_free_registers: int | None = None  # where weights or Adam need more than that

    def options(self, stream: Stream) -> dict[str, int | None]:
        """Only SMs that are fed by HBM3 need resident warps enough to pay for them with spills."""
        has_hbm3 = stream.capability[0] in (9, 10)
        registers = self.registers if has_hbm3 else self.spill_free_registers or self.registers
        return {"num_warps": self.warps, "maxnreg": registers}


def width_class(width: int) -> int:
    return max(1 << (width - 1).bit_length(), NARROWEST)


def block_for(dims: int, widths: Iterable[int], dtype: torch.dtype, shape: Shape) -> Block:
    vector = math.gcd(16 // dtype.itemsize, *widths)
    rows = 32 * shape.warps * shape.per_thread // max(dims, 8)
    # With narrower loads a thread has a part of more rows, and eight addresses for each would spill its registers.
    at_once = shape.at_once if vector == 8 else min(shape.at_once, 4)
    return Block(dims, vector, max(rows, 1), at_once)


def blocks_for(widths: Iterable[int], dtype: torch.dtype, shape: Shape, widest: int = MAX_WIDTH) -> tuple[Block, ...]:
    """One for each class among the widths, from the narrowest."""
    classes = {width: min(width_class(width), widest) for width in widths}
    return tuple(
        block_for(dims, (width for width in classes if classes[width] == dims), dtype, shape)
        for dims in sorted(set(classes.values()))
    )


def out_vector(layout: Layout) -> int:
    """Elements that one aligned access to the output or its gradient may take."""
    return math.gcd(layout.unit, 8)


def upload(structs: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    return torch.tensor(structs, dtype=torch.int64, device=device)


def table_structs(
    layout: Layout, weights: Sequence[torch.Tensor], states: Sequence[Sequence[torch.Tensor]]
) -> torch.Tensor:
    feature_counts = [0] * len(weights)
    for table in layout.feature_tables:
        feature_counts[table] += 1
    bounds = list(accumulate(feature_counts, initial=0))
    structs = []
    for table, (rows, width) in enumerate(layout.shapes):
        addresses = [tensor.data_ptr() for tensor in (weights[table], *states[table])]
        addresses += [0] * (3 - len(addresses))
        structs.append([*addresses, rows, width, width_class(width), *bounds[table : table + 2]])
    return upload(structs, weights[0].device)


def features_by_table(layout: Layout, device: torch.device) -> torch.Tensor:
    order = sorted(range(len(layout.feature_tables)), key=layout.feature_tables.__getitem__)
    return upload([(feature, layout.columns[feature] // layout.unit) for feature in order], device)


def slot_struct(
    layout: Layout, weights: Sequence[torch.Tensor], feature: int, dims: int = 0, first_dim: int = 0, share: int = 0
) -> tuple[int, ...]:
    table = layout.feature_tables[feature]
    sizes = layout.rows[table], layout.widths[table]
    return weights[table].data_ptr(), feature, layout.columns[feature], *sizes, dims, first_dim, share
