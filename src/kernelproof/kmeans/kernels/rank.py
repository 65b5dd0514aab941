"""Ranks every centroid for every point in fp16, on any card. rank_hopper.cu does the same, faster, where it can.

Grid: one program per BLOCK_N rows of a problem. It loops over the tiles of centroids with `tl.dot` (fp16 operands, fp32
accumulators) and keeps a running argmin in registers, so no score reaches global memory.
docs/kmeans-kernels.md derives the margin.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import AFFINE_TAIL, CHUNK, GROUP, GROUP_BITS, INFINITY, TILE, row_pointers

SEVERAL_GROUPS = tl.constexpr(1 << GROUP_BITS.value)


@triton.jit
def _load_mapped(
    row_ptrs: tl.tensor, factors: tl.tensor, affine_ptr: tl.tensor, dims: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    x = tl.load(row_ptrs[:, None] + dims[None, :], mask=dims[None, :] < D, other=0.0)
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return (x.to(factors.dtype) * factors[:, None] - tl.load(affine_ptr + dims)[None, :]).to(tl.float32)


@triton.jit
def _subtract_products(
    scores: tl.tensor, points: tl.tensor, packed_ptr: tl.tensor, members: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    negated = tl.load(packed_ptr + members[None, :] * CHUNK + (dims // CHUNK * TILE * CHUNK + dims % CHUNK)[:, None])
    return tl.dot(points, negated, scores)


@triton.jit
def _margins(
    squares: tl.tensor, roundings: tl.tensor, bounds_ptr: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, COSINE: tl.constexpr, EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tiny: tl.constexpr = 2.0**-24 * D**0.5
    unmeasured = 2.0**-22 * scale.to(tl.float32) + tiny if COSINE else tiny  # lost before the lengths were measured
    length = 1.001 * tl.sqrt(squares) + unmeasured
    rounding = 1.001 * tl.sqrt(roundings) + 2.0**-23 * length + unmeasured
    radius = tl.minimum(tl.load(bounds_ptr), 1.05 * (2 * length + tl.load(bounds_ptr + 1)) + 256 * tiny)
    error = rounding * radius + length * (tl.load(bounds_ptr + 2) * radius + tiny)
    error += (PADDED_D + 8) * 2.0**-22 * (radius * radius / 2 + length * radius)
    error += (D + 4) * 2.0**-53 * (length + radius) * (length + radius)
    return tl.where((radius < 6e4) & (error < 1e30), 2.02 * error if EXACT else 0.0, INFINITY)


@triton.jit
def _update_argmin(
    scores: tl.tensor, group: tl.tensor, margin: tl.tensor, best: tl.tensor, best_group: tl.tensor, close: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    least = tl.min(scores, 1)
    bit = 1 << tl.cast(group, tl.int32) % GROUP_BITS
    leads = least - best < -margin
    close = tl.where(leads, bit, tl.where(least - best <= margin, close | bit | SEVERAL_GROUPS, close))
    return tl.minimum(best, least), tl.where(leads, group, best_group), close


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "tiles"])
def rank(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    affine_ptr: tl.tensor, bounds_ptr: tl.tensor, packed_ptr: tl.tensor, half_norms_ptr: tl.tensor,
    labels_ptr: tl.tensor, pending_counts_ptr: tl.tensor, pending_rows_ptr: tl.tensor, pending_classes_ptr: tl.tensor,
    n: tl.int32, tiles: tl.int32,
    D: tl.constexpr, PADDED_D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    COSINE: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """score[i, j] = ‖w_j‖²/2 - u_i · w_j, where u = x · scale - shift. Candidates are within a margin of the least.

    affine, bounds, packed and half_norms come from pack.py. labels (int32 [B, N]) gets a row's only candidate. A row
    with several is appended to pending_rows (int32 [B, N], pending_counts [B] long), with the bits of its classes in
    pending_classes (int64 [B, N]) and those of its groups in its label.

    Points that fit in BLOCK_D stay on the SM. Longer ones are read again for each tile of centroids.
    """
    problem = (tl.program_id(0) // tl.cdiv(n, BLOCK_N)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(n, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_ptrs = row_pointers(x_ptr, x_batch_stride, x_row_stride, problem, tl.minimum(rows, n - 1), VECTOR)
    affine_ptr += problem * (PADDED_D + AFFINE_TAIL)
    scale = tl.load(affine_ptr + PADDED_D)
    factors = scale + tl.zeros([BLOCK_N], scale.dtype)
    if COSINE:
        factors = (tl.load(inverse_norms_ptr + problem * n + tl.minimum(rows, n - 1)) * scale).to(scale.dtype)
        if scale.dtype == tl.float32:  # out here float loses digits; infinity sends the row to float64
            factors = tl.where((factors > 2.0**-100) & (factors < 2.0**100), factors, INFINITY)

    dims = tl.arange(0, BLOCK_D)
    squares = tl.zeros([BLOCK_N], tl.float32)
    roundings = tl.zeros([BLOCK_N], tl.float32)
    for first in range(0, D, BLOCK_D):
        mapped = _load_mapped(row_ptrs, factors, affine_ptr, first + dims, D)
        rounding = mapped - mapped.to(tl.float16).to(tl.float32)
        squares += tl.sum(mapped * mapped, 1)
        roundings += tl.sum(rounding * rounding, 1)
    margin = _margins(squares, roundings, bounds_ptr + 4 * problem, scale, D, PADDED_D, COSINE, EXACT)
    if D <= BLOCK_D:
        resident = _load_mapped(row_ptrs, factors, affine_ptr, dims, D).to(tl.float16)

    classes = tl.arange(0, GROUP)
    least = tl.full([BLOCK_N, GROUP], INFINITY, tl.float32)
    best = tl.full([BLOCK_N], INFINITY, tl.float32)
    best_group = tl.zeros([BLOCK_N], tl.int32)
    close = tl.zeros([BLOCK_N], tl.int32)
    for tile in range(tiles):
        first_member = (problem * tiles + tile) * TILE
        tile_ptr = packed_ptr + first_member * PADDED_D
        low = tl.zeros([BLOCK_N, GROUP], tl.float32)
        high = tl.zeros([BLOCK_N, GROUP], tl.float32)
        if D <= BLOCK_D:
            low = _subtract_products(low, resident, tile_ptr, classes, dims)
            high = _subtract_products(high, resident, tile_ptr, classes + GROUP, dims)
        else:
            for first in range(0, D, BLOCK_D):
                points = _load_mapped(row_ptrs, factors, affine_ptr, first + dims, D).to(tl.float16)
                chunk_ptr = tile_ptr + first + first // CHUNK * CHUNK * (TILE - 1)  # BLOCK_D may be half a chunk
                low = _subtract_products(low, points, chunk_ptr, classes, dims)
                high = _subtract_products(high, points, chunk_ptr, classes + GROUP, dims)
        low += tl.load(half_norms_ptr + first_member + classes)[None, :]
        high += tl.load(half_norms_ptr + first_member + GROUP + classes)[None, :]
        least = tl.minimum(least, tl.minimum(low, high))
        best, best_group, close = _update_argmin(low, 2 * tile, margin, best, best_group, close)
        best, best_group, close = _update_argmin(high, 2 * tile + 1, margin, best, best_group, close)

    unbounded = margin == INFINITY
    near = (least - best[:, None] <= margin[:, None]) | unbounded[:, None]
    close = tl.where(unbounded, SEVERAL_GROUPS - 1, close)
    pending = ((tl.sum(near.to(tl.int32), 1) > 1) | (close >= SEVERAL_GROUPS)) & (rows < n)
    winner = best_group * GROUP + tl.sum(tl.where(near, classes[None, :], 0), 1)
    tl.store(labels_ptr + problem * n + rows, tl.where(pending, close % SEVERAL_GROUPS, winner), mask=rows < n)
    if tl.sum(pending.to(tl.int32)) > 0:
        entries = tl.atomic_add(pending_counts_ptr + problem, tl.sum(pending.to(tl.int32)), sem="relaxed")
        entries = problem * n + entries + tl.cumsum(pending.to(tl.int32), 0) - 1
        tl.store(pending_rows_ptr + entries, rows, mask=pending)
        tl.store(
            pending_classes_ptr + entries, tl.sum(near.to(tl.int64) << classes[None, :].to(tl.int64), 1), mask=pending
        )
