"""Kernels with one result for each lookup: unpooled forward, and the gradient of the per-sample weights."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.bags import feature_of, in_range, load_bags, report
from kernelproof.tbe.kernels.rows import load_address, load_width, locate
from kernelproof.tbe.kernels.structs import COLUMN, FIELDS, ROWS, WEIGHTS

BAGS_CHECKED = tl.constexpr(128)  # by a program at a time


@triton.jit(
    do_not_specialize=["n", "batch", "feature_count"], do_not_specialize_on_alignment=["indices_ptr", "offsets_ptr"]
)
def copy_rows(
    indices_ptr: tl.tensor, offsets_ptr: tl.tensor, out_ptr: tl.tensor, features_ptr: tl.tensor,
    error_count_ptr: tl.tensor, error_flag_ptr: tl.tensor, n: tl.tensor, batch: tl.tensor, feature_count: tl.tensor,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    """out[i] = table[indices[i]], or zeros if the lookup is skipped.

    indices is [n], offsets [feature_count × batch + 1] and out [n, width]. features has a Slot struct per feature.
    A program takes BLOCK.rows consecutive lookups, of any bags.
    """
    program, bag_count = tl.program_id(0).to(tl.int64), feature_count * batch
    errors = 0
    for first in range(program * BAGS_CHECKED, bag_count, tl.num_programs(0).to(tl.int64) * BAGS_CHECKED):
        bags = first + tl.arange(0, BAGS_CHECKED)
        errors += tl.sum(load_bags(offsets_ptr, bags, bags < bag_count, bag_count, n)[2])

    lookups = program * BLOCK.rows + tl.arange(0, BLOCK.rows)
    found = tl.load(indices_ptr + lookups, mask=lookups < n, other=-1)
    feature, owned = feature_of(lookups, offsets_ptr, n, batch, feature_count)
    valid = owned & in_range(found, tl.load(features_ptr + feature * FIELDS + ROWS))
    errors += tl.sum((owned & ~valid).to(tl.int32))

    width, dims = load_width(features_ptr, BLOCK), tl.arange(0, BLOCK.dims)
    inside = (dims < width)[None, :]
    table_ptrs = load_address(features_ptr + feature * FIELDS + WEIGHTS, DTYPE)[:, None]
    rows = tl.load(locate(table_ptrs, found.to(tl.int32), width, dims), mask=valid[:, None] & inside, other=0.0)
    tl.store(locate(out_ptr, lookups, width, dims), rows.to(tl.float32), mask=(lookups < n)[:, None] & inside)
    report(errors, error_count_ptr, error_flag_ptr)


@triton.jit(
    do_not_specialize=["n", "batch", "bag_count", "grad_row_stride"],
    do_not_specialize_on_alignment=["indices_ptr", "offsets_ptr"],
)
def weigh_lookups(
    indices_ptr: tl.tensor, offsets_ptr: tl.tensor, grad_ptr: tl.tensor, features_ptr: tl.tensor, out_ptr: tl.tensor,
    n: tl.tensor, batch: tl.tensor, bag_count: tl.tensor, grad_row_stride: tl.tensor,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """out[i] = table[indices[i]] · grad[its sample, its feature's columns]. MEAN divides by the bag's length.

    indices and out are [n], offsets [bag_count + 1] and grad [batch, grad_row_stride × OUT_VECTOR]. features has a
    Slot struct per feature. A program takes a bag, and leaves skipped lookups alone.
    """
    bag = tl.program_id(0)
    feature_ptr = features_ptr + bag // batch * FIELDS
    table_ptr, rows, width = (
        load_address(feature_ptr + WEIGHTS, DTYPE),
        tl.load(feature_ptr + ROWS),
        load_width(feature_ptr, BLOCK),
    )
    start, length, _ = load_bags(offsets_ptr, bag, bag < bag_count, bag_count, n)
    grad_ptr += (
        (bag % batch).to(tl.int64) * grad_row_stride + tl.load(feature_ptr + COLUMN) // OUT_VECTOR
    ) * OUT_VECTOR
    for first in range(0, length, BLOCK.rows):
        places = first + tl.arange(0, BLOCK.rows)
        found = tl.load(indices_ptr + start + places, mask=places < length, other=-1)
        valid = in_range(found, rows)
        products = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        for first_dim in range(0, width, BLOCK.dims):
            dims = first_dim + tl.arange(0, BLOCK.dims)
            inside = (dims < width)[None, :]
            values = tl.load(
                locate(table_ptr, found.to(tl.int32), width, dims), mask=valid[:, None] & inside, other=0.0
            )
            products += values.to(tl.float32) * tl.load(grad_ptr + dims[None, :], mask=inside, other=0.0).to(tl.float32)
        tl.store(out_ptr + start + places, tl.sum(products, 1) / (length if MEAN else 1), mask=valid)
