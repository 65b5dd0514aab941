"""Launches the fused Triton kernel."""

import torch
from torch import Tensor

from kernelproof.gpu.streams import Stream
from kernelproof.lce.cuda.operands import VECTOR_BYTES, Tiling, is_aligned, launcher, padded, tiling_for, vector_of
from kernelproof.lce.kernels.fused import compress_candidates, compress_users
from kernelproof.lce.kernels.tiles import Tile, Vector

# With fewer candidates per user, writing and reading its fp32 result costs about as much as repeating its product.
LEAST_SHARING = 2
# Every tile reads the weights again. From this many columns on, rows that start on a cache line repay their copy.
MANY_COLUMNS, LINE_BYTES = 1 << 16, 128
LARGE = {  # by itemsize
    2: Tiling(Tile(128, 256, 64), warps=8, stages=4),
    4: Tiling(Tile(64, 128, 32), warps=4, stages=3, registers=168),  # so that an SM holds three programs
}
LEAST_ROUNDS = 4  # of large tiles over the card. With fewer, the last round leaves too much of it idle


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
        tiling = tiling_for(m, cand.itemsize, stream, of_user, of_out)
        launcher(compress_users, tiling, of_user, of_out)(
            variant, tiling.programs(m, users * n), stream, *user_side, per_user, users, m, n
        )
        of_user = of_cand  # no longer read, so its strides must not choose the tile

    vectors = of_user, of_cand, of_out
    tiling = _large(m, candidates * n, cand.itemsize, stream, vectors) or tiling_for(m, cand.itemsize, stream, *vectors)
    if per_user is None:  # two products need more registers than the cap leaves
        tiling = tiling._replace(registers=None)
    launcher(compress_candidates, tiling, *vectors)(
        (variant, is_aligned(cand), cand_to_user.dtype, per_user is None), tiling.programs(m, candidates * n), stream,
        *user_side, *cand_side, cand_to_user, per_user, out, users, candidates, m, n,
    )  # fmt: skip
    return out


def _large(m: int, columns: int, itemsize: int, stream: Stream, vectors: tuple[Vector, ...]) -> Tiling | None:
    """The tiling that loads the least, if it fits the card and the work."""
    tile, _, stages, _ = tiling = LARGE[itemsize]
    fits = itemsize * stages * tile.depth * (tile.rows + tile.columns) < stream.shared_limit
    fills = 2 * m > tile.rows and tiling.programs(m, columns) >= LEAST_ROUNDS * stream.multiprocessors
    return tiling if fits and fills and set(vectors) == {(1, VECTOR_BYTES // itemsize)} else None
