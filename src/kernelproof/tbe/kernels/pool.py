"""The pooled forward pass, with the bounds check fused in. A program is one warp, which pools several bags."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.bags import in_range, load_bags, report
from kernelproof.tbe.kernels.rows import load_address, load_width, locate
from kernelproof.tbe.kernels.structs import COLUMN, DIMS, FEATURE, FIELDS, FIRST_DIM, ROWS, SHARE, WEIGHTS


@triton.jit
def _count_bad(index_ptrs: tl.tensor, lengths: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Reading the indices many at a time also brings them into L1, where pooling then finds them one by one."""
    SPAN: tl.constexpr = 128 // BLOCK.rows
    bad = tl.full([BLOCK.rows, SPAN], 0, tl.int32)
    for first in tl.range(0, tl.max(lengths), SPAN, num_stages=1):
        places = first + tl.arange(0, SPAN)[None, :]
        found = tl.load(index_ptrs[:, None] + places, mask=places < lengths[:, None], other=0)
        bad += (~in_range(found, rows)).to(tl.int32)
    return tl.sum(bad)


@triton.jit
def _pool(
    indices_ptr: tl.tensor, offsets_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor, slot_ptr: tl.tensor,
    n: tl.tensor, batch: tl.tensor, bag_count: tl.tensor, groups: tl.tensor, out_row_stride: tl.tensor,
    BLOCKS: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pools several bags side by side, and returns their errors."""
    BLOCK: tl.constexpr = BLOCKS[KIND]
    AT_ONCE: tl.constexpr = BLOCK.at_once
    table_ptr, rows, width = (
        load_address(slot_ptr + WEIGHTS, DTYPE),
        tl.load(slot_ptr + ROWS),
        load_width(slot_ptr, BLOCK),
    )
    first_dim = tl.load(slot_ptr + FIRST_DIM).to(tl.int32) // BLOCK.dims * BLOCK.dims
    dims = first_dim + tl.arange(0, BLOCK.dims)
    inside = (dims < width)[None, :]
    group = tl.load(slot_ptr + SHARE).to(tl.int32) * groups + tl.program_id(0) % groups
    samples = group * BLOCK.rows + tl.arange(0, BLOCK.rows)
    bags = tl.load(slot_ptr + FEATURE).to(tl.int32) * batch + samples
    starts, lengths, bag_errors = load_bags(offsets_ptr, bags, samples < batch, bag_count, n)
    errors = tl.sum(bag_errors) + _count_bad(indices_ptr + starts, lengths, rows, BLOCK)

    sums = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
    for first in tl.range(0, tl.max(lengths), AT_ONCE, num_stages=1):
        chosen: tl.tuple = ()
        scales: tl.tuple = ()
        found: tl.tuple = ()
        for step in tl.static_range(AT_ONCE):
            chosen += (tl.load(indices_ptr + starts + first + step, mask=first + step < lengths, other=-1),)
            if weights_ptr is not None:
                scales += (tl.load(weights_ptr + starts + first + step, mask=first + step < lengths, other=0.0),)
        for step in tl.static_range(AT_ONCE):
            mask = in_range(chosen[step], rows)[:, None] & inside
            found += (tl.load(locate(table_ptr, chosen[step].to(tl.int32), width, dims), mask=mask, other=0.0),)
        for step in tl.static_range(AT_ONCE):
            if weights_ptr is not None:
                scale = tl.where(in_range(chosen[step], rows), scales[step], 0.0)
                sums += found[step].to(tl.float32) * scale[:, None]
            else:
                sums += found[step].to(tl.float32)
    if MEAN:
        sums /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    out_ptr += tl.load(slot_ptr + COLUMN) // OUT_VECTOR * OUT_VECTOR
    tl.store(
        locate(out_ptr, samples, out_row_stride * OUT_VECTOR, dims), sums, mask=(samples < batch)[:, None] & inside
    )
    return tl.where(first_dim == 0, errors, 0)


@triton.jit(
    do_not_specialize=["n", "batch", "bag_count", "groups", "out_row_stride"],
    do_not_specialize_on_alignment=["indices_ptr", "offsets_ptr", "weights_ptr"],
)
def pool_bags(
    indices_ptr: tl.tensor, offsets_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor, slots_ptr: tl.tensor,
    error_count_ptr: tl.tensor, error_flag_ptr: tl.tensor, n: tl.tensor, batch: tl.tensor, bag_count: tl.tensor,
    groups: tl.tensor, out_row_stride: tl.tensor,
    BLOCKS: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """out[b, a feature's columns] = Σ weights[i] × table[indices[i]] over its bag b. MEAN divides by the bag's length.

    indices and weights (or None) are [n], offsets [bag_count + 1] and out [batch, out_row_stride × OUT_VECTOR].
    Each Slot struct in slots has `groups` consecutive programs, so that one table's popular rows stay in cache.
    """
    slot_ptr = slots_ptr + (tl.program_id(0) // groups).to(tl.int64) * FIELDS
    dims = tl.load(slot_ptr + DIMS)
    for kind in tl.static_range(len(BLOCKS)):
        if len(BLOCKS) == 1 or dims == BLOCKS[kind].dims:
            errors = _pool(
                indices_ptr, offsets_ptr, weights_ptr, out_ptr, slot_ptr, n, batch, bag_count, groups, out_row_stride,
                BLOCKS, kind, DTYPE, OUT_VECTOR, MEAN,
            )  # fmt: skip
            report(errors, error_count_ptr, error_flag_ptr)
