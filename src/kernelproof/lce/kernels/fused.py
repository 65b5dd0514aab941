"""The portable forward pass: two tiled GEMMs, with the broadcast of the users' results in the second one's epilogue."""

import triton
import triton.language as tl

from kernelproof.lce.kernels.tiles import add_product, address, locate, look_up, own_tile, zeros

_USER_SIZES = ["w_user_row_stride", "ku", "user_item_stride", "user_row_stride", "user_col_stride", "users", "m", "n"]
_CAND_SIZES = ["w_cand_row_stride", "kc", "cand_item_stride", "cand_row_stride", "cand_col_stride", "candidates"]


@triton.jit(do_not_specialize=_USER_SIZES)
def compress_users(
    w_user_ptr: tl.tensor, w_user_row_stride: tl.int64, ku: tl.int64,
    user_ptr: tl.tensor, user_item_stride: tl.int64, user_row_stride: tl.int64, user_col_stride: tl.int64,
    per_user_ptr: tl.tensor, users: tl.int64, m: tl.int64, n: tl.int64,
    TILE: tl.constexpr, USER: tl.constexpr, OUT: tl.constexpr,
) -> None:  # fmt: skip
    """per_user[u] = w_user @ user[u], in fp32. w_user is [m, ku], user [users, ku, n] and per_user [users, m, n]."""
    first_row, first_column = own_tile(m, TILE)
    item, place = locate(first_column, n, TILE.columns)
    inside = item < users
    sums = add_product(
        zeros(TILE.rows, TILE.columns), w_user_ptr, w_user_row_stride, m, ku, first_row,
        user_ptr, user_item_stride, user_row_stride, user_col_stride, item, place, inside, TILE, USER,
    )  # fmt: skip
    ptrs, mask = address(per_user_ptr, m * n, n, 1, m, first_row, item, place, inside, TILE.rows, OUT)
    tl.store(ptrs, sums, mask=mask)


@triton.jit(do_not_specialize=[*_USER_SIZES, *_CAND_SIZES, "cand_to_user_ptr"])
def compress_candidates(
    w_user_ptr: tl.tensor, w_user_row_stride: tl.int64, ku: tl.int64,
    user_ptr: tl.tensor, user_item_stride: tl.int64, user_row_stride: tl.int64, user_col_stride: tl.int64,
    w_cand_ptr: tl.tensor, w_cand_row_stride: tl.int64, kc: tl.int64,
    cand_ptr: tl.tensor, cand_item_stride: tl.int64, cand_row_stride: tl.int64, cand_col_stride: tl.int64,
    cand_to_user_ptr: tl.tensor, per_user_ptr: tl.tensor, out_ptr: tl.tensor,
    users: tl.int64, candidates: tl.int64, m: tl.int64, n: tl.int64,
    TILE: tl.constexpr, USER: tl.constexpr, CAND: tl.constexpr, OUT: tl.constexpr,
) -> None:  # fmt: skip
    """out[b] = w_cand @ cand[b] + per_user[cand_to_user[b]], or NaN if that index is out of range.

    w_cand is [m, kc], cand [candidates, kc, n] and out [candidates, m, n]. If per_user is None, the user's product is
    made here too, from the arguments of `compress_users`.
    """
    first_row, first_column = own_tile(m, TILE)
    item, place = locate(first_column, n, TILE.columns)
    inside = item < candidates
    # In fp32's large tile every instruction counts, and with a single product there are registers for a second loop.
    END_APART: tl.constexpr = cand_ptr.dtype.element_ty == tl.float32 and TILE.columns > 64 and per_user_ptr is not None
    sums = add_product(
        zeros(TILE.rows, TILE.columns), w_cand_ptr, w_cand_row_stride, m, kc, first_row,
        cand_ptr, cand_item_stride, cand_row_stride, cand_col_stride, item, place, inside, TILE, CAND, END_APART,
    )  # fmt: skip
    if per_user_ptr is None:
        owner, known = look_up(cand_to_user_ptr, item, inside, users)
        sums = add_product(
            sums, w_user_ptr, w_user_row_stride, m, ku, first_row,
            user_ptr, user_item_stride, user_row_stride, user_col_stride, owner, place, known, TILE, USER,
        )  # fmt: skip
        ptrs, mask = address(out_ptr, m * n, n, 1, m, first_row, item, place, inside, TILE.rows, OUT)
        tl.store(ptrs, tl.where(known[None, :], sums, float("nan")).to(out_ptr.dtype.element_ty), mask=mask)
    else:
        # In halves, because the registers cannot hold the sums and a whole tile of the users' results.
        HALF: tl.constexpr = TILE.columns // 2
        halves = tl.split(tl.permute(tl.reshape(sums, TILE.rows, 2, HALF), 0, 2, 1))
        for half in tl.static_range(2):
            _broadcast_and_store(
                halves[half], cand_to_user_ptr, per_user_ptr, out_ptr, users, candidates, m, n, first_row,
                first_column + half * HALF, TILE.rows, HALF, OUT,
            )  # fmt: skip


@triton.jit
def _broadcast_and_store(
    sums: tl.tensor, cand_to_user_ptr: tl.tensor, per_user_ptr: tl.tensor, out_ptr: tl.tensor,
    users: tl.tensor, candidates: tl.tensor, m: tl.tensor, n: tl.tensor, first_row: tl.tensor, first_column: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUT: tl.constexpr,
) -> None:  # fmt: skip
    item, place = locate(first_column, n, COLUMNS)
    owner, known = look_up(cand_to_user_ptr, item, item < candidates, users)
    user_ptrs, mask = address(per_user_ptr, m * n, n, 1, m, first_row, owner, place, known, ROWS, OUT)
    sums += tl.load(user_ptrs, mask=mask, other=float("nan"))
    out_ptrs, inside = address(out_ptr, m * n, n, 1, m, first_row, item, place, item < candidates, ROWS, OUT)
    tl.store(out_ptrs, sums.to(out_ptr.dtype.element_ty), mask=inside)
