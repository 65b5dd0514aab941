"""Launches the fused Triton kernel."""

import torch
from torch import Tensor

from kernelproof.gpu.streams import Stream
from kernelproof.lce.cuda.operands import VECTOR_BYTES, is_aligned, launcher, padded, tiling_for, vector_of
from kernelproof.lce.kernels.fused import compress_candidates, compress_users

# With fewer candidates per user, writing and reading its fp32 result costs about as much as repeating its product.
LEAST_SHARING = 2
# Every tile reads the weights again. From this many columns on, rows that start on a cache line repay their copy.
MANY_COLUMNS, LINE_BYTES = 1 << 16, 128


def compress(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, stream: Stream
) -> Tensor:
    """Any sizes and strides, in fp16, bf16 or fp32. A candidate whose index is out of range gets NaN.

    `cand_to_user` is contiguous int32 or int64. Call it inside `stream.selected()`. It never synchronises.
    """
    (users, ku, n), (candidates, kc, _), m = user.shape, cand.shape, w_cand.shape[0]
    out = cand.new_empty((candidates, m, n))
    if not out.numel():
        return out
    alignment = LINE_BYTES if candidates * n >= MANY_COLUMNS else VECTOR_BYTES
    w_user, w_cand = padded(w_user, stream, alignment), padded(w_cand, stream, alignment)
    user_side = w_user, w_user.stride(0), ku, user, *user.stride()
    cand_side = w_cand, w_cand.stride(0), kc, cand, *cand.stride()
    of_user, of_cand, of_out = vector_of(user), vector_of(cand), vector_of(out)
    variant = stream.device, cand.dtype, is_aligned(user)

    per_user = None
    if ku and 0 < users * LEAST_SHARING <= candidates:
        per_user = cand.new_empty((users, m, n), dtype=torch.float32)
        tiling = tiling_for(m, cand.itemsize, of_user, of_out)
        launcher(compress_users, tiling, of_user, of_out)(
            variant, tiling.programs(m, users * n), stream, *user_side, per_user, users, m, n
        )
        of_user = of_cand  # no longer read, so its strides must not choose the tile

    tiling = tiling_for(m, cand.itemsize, of_user, of_cand, of_out)
    launcher(compress_candidates, tiling, of_user, of_cand, of_out)(
        (variant, is_aligned(cand), cand_to_user.dtype, per_user is None), tiling.programs(m, candidates * n), stream,
        *user_side, *cand_side, cand_to_user, per_user, out, users, candidates, m, n,
    )  # fmt: skip
    return out
