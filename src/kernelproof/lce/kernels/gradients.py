"""The three sums of the backward pass. None uses atomics, so each repeats bit for bit.

An item is a candidate, or the group of one user's candidates. `owners` gives each item's user, and an item whose user
is out of range is never read.
"""

import triton
import triton.language as tl

from kernelproof.lce.kernels.tiles import add_product, address, locate, look_up, multiply, own_tile, zeros

_SIZES = ["grad_item_stride", "grad_row_stride", "grad_col_stride", "owners_ptr", "users", "m", "n"]


@triton.jit(do_not_specialize=[*_SIZES, "members_ptr", "starts_ptr"])
def sum_groups(
    grad_ptr: tl.tensor, grad_item_stride: tl.int64, grad_row_stride: tl.int64, grad_col_stride: tl.int64,
    owners_ptr: tl.tensor, members_ptr: tl.tensor, starts_ptr: tl.tensor, sums_ptr: tl.tensor,
    users: tl.int64, m: tl.int64, n: tl.int64, MEMBERS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """sums[g] = Σ grad[members[i]] for i from starts[g] to starts[g + 1], in fp32.

    grad is [B, m, n] and sums [groups, m, n]. WIDTH neighbours in a row can be loaded at once.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(m * n, BLOCK)
    group, first = program // blocks, program % blocks * BLOCK
    if tl.load(owners_ptr + group) < users:
        row, place = locate(first, n, BLOCK)
        end = tl.load(starts_ptr + group + 1)
        total = tl.zeros([MEMBERS, BLOCK], tl.float32)
        for start in range(tl.load(starts_ptr + group), end, MEMBERS):
            turn = start + tl.arange(0, MEMBERS)
            member = tl.load(members_ptr + turn, mask=turn < end, other=0)
            offsets = member[:, None] * grad_item_stride + (row * grad_row_stride + place * grad_col_stride)[None, :]
            offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, WIDTH]), [1, WIDTH])
            mask = tl.max_constancy((turn < end)[:, None] & (row < m)[None, :], [1, WIDTH])
            total += tl.load(grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(sums_ptr + group * m * n + first + tl.arange(0, BLOCK), tl.sum(total, 0), mask=row < m)


@triton.jit(do_not_specialize=[*_SIZES, "w_t_row_stride", "items", "k"])
def feature_gradients(
    w_t_ptr: tl.tensor, w_t_row_stride: tl.int64,
    grad_ptr: tl.tensor, grad_item_stride: tl.int64, grad_row_stride: tl.int64, grad_col_stride: tl.int64,
    owners_ptr: tl.tensor, out_ptr: tl.tensor, users: tl.int64, items: tl.int64, m: tl.int64, k: tl.int64, n: tl.int64,
    TILE: tl.constexpr, GRAD: tl.constexpr, OUT: tl.constexpr, OF_USERS: tl.constexpr,
) -> None:  # fmt: skip
    """out[item] = w_t @ grad[item]. With OF_USERS it goes to out[owners[item]] instead.

    w_t is the transposed weights [k, m], grad is [items, m, n] and out [items or users, k, n].
    """
    first_row, first_column = own_tile(k, TILE)
    item, place = locate(first_column, n, TILE.columns)
    owner, known = look_up(owners_ptr, item, item < items, users)
    sums = add_product(
        zeros(TILE.rows, TILE.columns), w_t_ptr, w_t_row_stride, k, m, first_row,
        grad_ptr, grad_item_stride, grad_row_stride, grad_col_stride, item, place, known, TILE, GRAD,
    )  # fmt: skip
    if OF_USERS:
        ptrs, mask = address(out_ptr, k * n, n, 1, k, first_row, owner, place, known, TILE.rows, OUT)
    else:
        ptrs, mask = address(out_ptr, k * n, n, 1, k, first_row, item, place, item < items, TILE.rows, OUT)
        sums = tl.where(known[None, :], sums, 0.0)  # an infinite weight times a masked zero is NaN
    tl.store(ptrs, sums.to(out_ptr.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=[*_SIZES, "x_item_stride", "x_row_stride", "x_col_stride", "items", "k", "steps"])
def weight_gradients(
    grad_ptr: tl.tensor, grad_item_stride: tl.int64, grad_row_stride: tl.int64, grad_col_stride: tl.int64,
    x_ptr: tl.tensor, x_item_stride: tl.int64, x_row_stride: tl.int64, x_col_stride: tl.int64,
    owners_ptr: tl.tensor, partials_ptr: tl.tensor,
    users: tl.int64, items: tl.int64, m: tl.int64, k: tl.int64, n: tl.int64, steps: tl.int64,
    TILE: tl.constexpr, GRAD: tl.constexpr, FEATURES: tl.constexpr, OF_USERS: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """Split-K: partials[s] = grad @ x.T over the s-th run of `steps` steps along all the items' columns.

    grad is [items, m, n], the features x are [items or users, k, n], and partials is [splits, m, k] in fp32, with k
    rounded up to a multiple of 4. WHOLE says that no step spans two items, which spares each column a 64-bit division.
    """
    program, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(m, TILE.rows), tl.cdiv(k, TILE.columns)
    split, first_m, first_k = program // (down * across), program % down * TILE.rows, program // down % across
    first_k *= TILE.columns
    sums = zeros(TILE.rows, TILE.columns)
    for step in range(split * steps, (split + 1) * steps):
        if WHOLE:
            item = tl.full([TILE.depth], tl.cast(step, tl.uint32) // tl.cast(n // TILE.depth, tl.uint32), tl.int64)
            place = step * TILE.depth - item * n + tl.arange(0, TILE.depth)
        else:
            item, place = locate(step * TILE.depth, n, TILE.depth)
        owner, known = look_up(owners_ptr, item, item < items, users)
        grad_ptrs, grad_mask = address(
            grad_ptr,
            grad_item_stride,
            grad_row_stride,
            grad_col_stride,
            m,
            first_m,
            item,
            place,
            known,
            TILE.rows,
            GRAD,
        )
        x_ptrs, x_mask = address(
            x_ptr, x_item_stride, x_row_stride, x_col_stride, k, first_k, owner if OF_USERS else item, place, known,
            TILE.columns, FEATURES,
        )  # fmt: skip
        sums = multiply(
            tl.load(grad_ptrs, mask=grad_mask, other=0.0), tl.trans(tl.load(x_ptrs, mask=x_mask, other=0.0)), sums
        )
    rows, columns = first_m + tl.arange(0, TILE.rows)[:, None], first_k + tl.arange(0, TILE.columns)[None, :]
    width = tl.cdiv(k, 4) * 4  # whole vectors, since the addresses of single values would not fit the registers
    tl.store(partials_ptr + (split * m + rows) * width + columns, sums, mask=(rows < m) & (columns < width))
