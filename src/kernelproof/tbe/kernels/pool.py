"""Forward: out[b, feature's columns] = sum or mean over the bag of weight × row, with the bounds check inside."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.bags import in_range, load_bags, report
from kernelproof.tbe.kernels.rows import load_address, load_width, locate
from kernelproof.tbe.kernels.structs import COLUMN, DIMS, FEATURE, FIRST_DIM, RECORD, ROWS, SHARE, WEIGHTS


@triton.jit
def _count_bad(indices: tl.tensor, lengths: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Reading the indices many at a time also brings them into L1, where pooling then finds them one by one."""
    SPAN: tl.constexpr = 128 // BLOCK.rows
    bad = tl.full([BLOCK.rows, SPAN], 0, tl.int32)
    for first in tl.range(0, tl.max(lengths), SPAN, num_stages=1):
        places = first + tl.arange(0, SPAN)[None, :]
        found = tl.load(indices[:, None] + places, mask=places < lengths[:, None], other=0)
        bad += (~in_range(found, rows)).to(tl.int32)
    return tl.sum(bad)


@triton.jit
def _pool(
    indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor, slot: tl.tensor, n: tl.tensor,
    batch: tl.tensor, bag_count: tl.tensor, groups: tl.tensor, out_stride: tl.tensor,
    BLOCKS: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pools several bags side by side, and returns their faults."""
    BLOCK: tl.constexpr = BLOCKS[KIND]
    AT_ONCE: tl.constexpr = BLOCK.at_once
    table, rows, width = load_address(slot + WEIGHTS, DTYPE), tl.load(slot + ROWS), load_width(slot, BLOCK)
    first_dim = tl.load(slot + FIRST_DIM).to(tl.int32) // BLOCK.dims * BLOCK.dims
    dims = first_dim + tl.arange(0, BLOCK.dims)
    inside = (dims < width)[None, :]
    group = tl.load(slot + SHARE).to(tl.int32) * groups + tl.program_id(0) % groups
    samples = group * BLOCK.rows + tl.arange(0, BLOCK.rows)
    bags = tl.load(slot + FEATURE).to(tl.int32) * batch + samples
    starts, lengths, bag_faults = load_bags(offsets, bags, samples < batch, bag_count, n)
    faults = tl.sum(bag_faults) + _count_bad(indices + starts, lengths, rows, BLOCK)

    sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
    for first in tl.range(0, tl.max(lengths), AT_ONCE, num_stages=1):
        chosen: tl.tuple = ()
        scales: tl.tuple = ()
        found: tl.tuple = ()
        for step in tl.static_range(AT_ONCE):
            chosen += (tl.load(indices + starts + first + step, mask=first + step < lengths, other=-1),)
            if weights is not None:
                scales += (tl.load(weights + starts + first + step, mask=first + step < lengths, other=0.0),)
        for step in tl.static_range(AT_ONCE):
            mask = in_range(chosen[step], rows)[:, None] & inside
            found += (tl.load(locate(table, chosen[step].to(tl.int32), width, dims), mask=mask, other=0.0),)
        for step in tl.static_range(AT_ONCE):
            if weights is not None:
                scale = tl.where(in_range(chosen[step], rows), scales[step], 0.0)
                sums += found[step].to(tl.float32) * scale[:, None]
            else:
                sums += found[step].to(tl.float32)
    if MEAN:
        sums /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    out += tl.load(slot + COLUMN) // OUT_VECTOR * OUT_VECTOR
    tl.store(locate(out, samples, out_stride * OUT_VECTOR, dims), sums, mask=(samples < batch)[:, None] & inside)
    return tl.where(first_dim == 0, faults, 0)


@triton.jit(
    do_not_specialize=["n", "batch", "bag_count", "groups", "out_stride"],
    do_not_specialize_on_alignment=["indices", "offsets", "weights"],
)
def pool_bags(
    indices: tl.tensor, offsets: tl.tensor, weights: tl.tensor, out: tl.tensor, slots: tl.tensor,
    fault_total: tl.tensor, fault_flag: tl.tensor, n: tl.tensor, batch: tl.tensor, bag_count: tl.tensor,
    groups: tl.tensor, out_stride: tl.tensor,
    BLOCKS: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """Each slot has `groups` programs in a row, so that one table's popular rows stay in cache."""
    slot = slots + (tl.program_id(0) // groups).to(tl.int64) * RECORD
    dims = tl.load(slot + DIMS)
    for kind in tl.static_range(len(BLOCKS)):
        if len(BLOCKS) == 1 or dims == BLOCKS[kind].dims:
            faults = _pool(
                indices, offsets, weights, out, slot, n, batch, bag_count, groups, out_stride,
                BLOCKS, kind, DTYPE, OUT_VECTOR, MEAN,
            )  # fmt: skip
            report(faults, fault_total, fault_flag)
