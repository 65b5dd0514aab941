"""Copies weights of any strides into contiguous rows that end in zeros."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["w_ptr", "w_row_stride", "w_col_stride", "m", "k", "width"])
def pad_rows(
    w_ptr: tl.tensor, w_row_stride: tl.int64, w_col_stride: tl.int64, out_ptr: tl.tensor,
    m: tl.int64, k: tl.int64, width: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[:, :k] = w and out[:, k:] = 0, for w [m, k] and a contiguous out [m, width]."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = places // width, places % width
    values = tl.load(w_ptr + row * w_row_stride + column * w_col_stride, mask=(row < m) & (column < k), other=0.0)
    tl.store(out_ptr + places, values, mask=row < m)
