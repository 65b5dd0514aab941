"""Kernels with one result for each lookup: unpooled forward, and the gradient of the per-sample weights."""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.bags import feature_of, in_range, load_bags, report
from kernelproof.tbe.kernels.rows import load_address, load_width, locate
from kernelproof.tbe.kernels.structs import COLUMN, RECORD, ROWS, WEIGHTS

BAGS_CHECKED = tl.constexpr(128)  # by a program at a time


@triton.jit(do_not_specialize=["n", "batch", "feature_count"], do_not_specialize_on_alignment=["indices", "offsets"])
def copy_rows(
    indices: tl.tensor, offsets: tl.tensor, out: tl.tensor, features: tl.tensor, fault_total: tl.tensor,
    fault_flag: tl.tensor, n: tl.tensor, batch: tl.tensor, feature_count: tl.tensor,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    """out[i] = the row of lookup i, or zeros if it is skipped. A program takes consecutive lookups of any bags."""
    program, bag_count = tl.program_id(0).to(tl.int64), feature_count * batch
    faults = 0
    for first in range(program * BAGS_CHECKED, bag_count, tl.num_programs(0).to(tl.int64) * BAGS_CHECKED):
        bags = first + tl.arange(0, BAGS_CHECKED)
        faults += tl.sum(load_bags(offsets, bags, bags < bag_count, bag_count, n)[2])

    lookups = program * BLOCK.rows + tl.arange(0, BLOCK.rows)
    found = tl.load(indices + lookups, mask=lookups < n, other=-1)
    feature, owned = feature_of(lookups, offsets, n, batch, feature_count)
    valid = owned & in_range(found, tl.load(features + feature * RECORD + ROWS))
    faults += tl.sum((owned & ~valid).to(tl.int32))

    width, dims = load_width(features, BLOCK), tl.arange(0, BLOCK.dims)
    inside = (dims < width)[None, :]
    tables = load_address(features + feature * RECORD + WEIGHTS, DTYPE)[:, None]
    rows = tl.load(locate(tables, found.to(tl.int32), width, dims), mask=valid[:, None] & inside, other=0.0)
    tl.store(locate(out, lookups, width, dims), rows.to(tl.float32), mask=(lookups < n)[:, None] & inside)
    report(faults, fault_total, fault_flag)


@triton.jit(
    do_not_specialize=["n", "batch", "bag_count", "grad_stride"], do_not_specialize_on_alignment=["indices", "offsets"]
)
def weigh_lookups(
    indices: tl.tensor, offsets: tl.tensor, grad: tl.tensor, features: tl.tensor, result: tl.tensor, n: tl.tensor,
    batch: tl.tensor, bag_count: tl.tensor, grad_stride: tl.tensor,
    BLOCK: tl.constexpr, DTYPE: tl.constexpr, OUT_VECTOR: tl.constexpr, MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """result[i] = the row of lookup i · its bag's gradient. A program takes a bag, and leaves skipped lookups alone."""
    bag = tl.program_id(0)
    feature = features + bag // batch * RECORD
    table, rows, width = load_address(feature + WEIGHTS, DTYPE), tl.load(feature + ROWS), load_width(feature, BLOCK)
    start, length, _ = load_bags(offsets, bag, bag < bag_count, bag_count, n)
    grad += ((bag % batch).to(tl.int64) * grad_stride + tl.load(feature + COLUMN) // OUT_VECTOR) * OUT_VECTOR
    for first in range(0, length, BLOCK.rows):
        places = first + tl.arange(0, BLOCK.rows)
        found = tl.load(indices + start + places, mask=places < length, other=-1)
        valid = in_range(found, rows)
        products = tl.full([BLOCK.rows, BLOCK.dims], 0, tl.float32)
        for first_dim in range(0, width, BLOCK.dims):
            dims = first_dim + tl.arange(0, BLOCK.dims)
            inside = (dims < width)[None, :]
            values = tl.load(locate(table, found.to(tl.int32), width, dims), mask=valid[:, None] & inside, other=0.0)
            products += values.to(tl.float32) * tl.load(grad + dims[None, :], mask=inside, other=0.0).to(tl.float32)
        tl.store(result + start + places, tl.sum(products, 1) / (length if MEAN else 1), mask=valid)
