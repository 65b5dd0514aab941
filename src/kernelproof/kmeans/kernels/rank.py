"""Ranks every centroid for every point in fp16, on any card. rank_hopper.cu does the same, faster, where it can.

docs/kmeans-kernels.md derives the margin.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import CHUNK, FRAME_TAIL, GROUP, GROUP_BITS, INFINITY, TILE, row_addresses

SEVERAL_GROUPS = tl.constexpr(1 << GROUP_BITS.value)


@triton.jit
def _framed(addresses: tl.tensor, factors: tl.tensor, frames: tl.tensor, dims: tl.tensor, D: tl.constexpr) -> tl.tensor:
    x = tl.load(addresses[:, None] + dims[None, :], mask=dims[None, :] < D, other=0.0)
    if x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return (x.to(factors.dtype) * factors[:, None] - tl.load(frames + dims)[None, :]).to(tl.float32)


@triton.jit
def _subtract_products(
    scores: tl.tensor, points: tl.tensor, packed: tl.tensor, members: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    negated = tl.load(packed + members[None, :] * CHUNK + (dims // CHUNK * TILE * CHUNK + dims % CHUNK)[:, None])
    return tl.dot(points, negated, scores)


@triton.jit
def _margins(
    squares: tl.tensor, roundings: tl.tensor, extents: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, PADDED: tl.constexpr, COSINE: tl.constexpr, EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tiny: tl.constexpr = 2.0**-24 * D**0.5
    unseen = 2.0**-22 * scale.to(tl.float32) + tiny if COSINE else tiny  # lost before the lengths were measured
    length = 1.001 * tl.sqrt(squares) + unseen
    rounding = 1.001 * tl.sqrt(roundings) + 2.0**-23 * length + unseen
    reach = tl.minimum(tl.load(extents), 1.05 * (2 * length + tl.load(extents + 1)) + 256 * tiny)
    error = rounding * reach + length * (tl.load(extents + 2) * reach + tiny)
    error += (PADDED + 8) * 2.0**-22 * (reach * reach / 2 + length * reach)
    error += (D + 4) * 2.0**-53 * (length + reach) * (length + reach)
    return tl.where((reach < 6e4) & (error < 1e30), 2.02 * error if EXACT else 0.0, INFINITY)


@triton.jit
def _take(
    scores: tl.tensor, group: tl.tensor, margin: tl.tensor, best: tl.tensor, best_group: tl.tensor, close: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    least = tl.min(scores, 1)
    bit = 1 << tl.cast(group, tl.int32) % GROUP_BITS
    leads = least - best < -margin
    close = tl.where(leads, bit, tl.where(least - best <= margin, close | bit | SEVERAL_GROUPS, close))
    return tl.minimum(best, least), tl.where(leads, group, best_group), close


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "tiles"])
def rank(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor,
    frames: tl.tensor, extents: tl.tensor, packed: tl.tensor, half_norms: tl.tensor, labels: tl.tensor,
    pending_counts: tl.tensor, pending_rows: tl.tensor, pending_classes: tl.tensor, n: tl.int32, tiles: tl.int32,
    D: tl.constexpr, PADDED: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr,
    COSINE: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """Points that fit in DIMS stay on the chip. Longer ones are read again for each tile of centroids."""
    problem = (tl.program_id(0) // tl.cdiv(n, ROWS)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(n, ROWS) * ROWS + tl.arange(0, ROWS)
    addresses = row_addresses(values, batch_stride, row_stride, problem, tl.minimum(rows, n - 1), VECTOR)
    frames += problem * (PADDED + FRAME_TAIL)
    scale = tl.load(frames + PADDED)
    factors = scale + tl.zeros([ROWS], scale.dtype)
    if COSINE:
        factors = (tl.load(inverse_norms + problem * n + tl.minimum(rows, n - 1)) * scale).to(scale.dtype)
        if scale.dtype == tl.float32:  # out here float loses digits; infinity sends the row to float64
            factors = tl.where((factors > 2.0**-100) & (factors < 2.0**100), factors, INFINITY)

    dims = tl.arange(0, DIMS)
    squares = tl.zeros([ROWS], tl.float32)
    roundings = tl.zeros([ROWS], tl.float32)
    for first in range(0, D, DIMS):
        framed = _framed(addresses, factors, frames, first + dims, D)
        rounding = framed - framed.to(tl.float16).to(tl.float32)
        squares += tl.sum(framed * framed, 1)
        roundings += tl.sum(rounding * rounding, 1)
    margin = _margins(squares, roundings, extents + 4 * problem, scale, D, PADDED, COSINE, EXACT)
    if D <= DIMS:
        held = _framed(addresses, factors, frames, dims, D).to(tl.float16)

    classes = tl.arange(0, GROUP)
    least = tl.full([ROWS, GROUP], INFINITY, tl.float32)
    best = tl.full([ROWS], INFINITY, tl.float32)
    best_group = tl.zeros([ROWS], tl.int32)
    close = tl.zeros([ROWS], tl.int32)
    for tile in range(tiles):
        first_member = (problem * tiles + tile) * TILE
        tile_packed = packed + first_member * PADDED
        low = tl.zeros([ROWS, GROUP], tl.float32)
        high = tl.zeros([ROWS, GROUP], tl.float32)
        if D <= DIMS:
            low = _subtract_products(low, held, tile_packed, classes, dims)
            high = _subtract_products(high, held, tile_packed, classes + GROUP, dims)
        else:
            for first in range(0, D, DIMS):
                points = _framed(addresses, factors, frames, first + dims, D).to(tl.float16)
                columns = tile_packed + first + first // CHUNK * CHUNK * (TILE - 1)  # DIMS may be half a chunk
                low = _subtract_products(low, points, columns, classes, dims)
                high = _subtract_products(high, points, columns, classes + GROUP, dims)
        low += tl.load(half_norms + first_member + classes)[None, :]
        high += tl.load(half_norms + first_member + GROUP + classes)[None, :]
        least = tl.minimum(least, tl.minimum(low, high))
        best, best_group, close = _take(low, 2 * tile, margin, best, best_group, close)
        best, best_group, close = _take(high, 2 * tile + 1, margin, best, best_group, close)

    unbounded = margin == INFINITY
    near = (least - best[:, None] <= margin[:, None]) | unbounded[:, None]
    close = tl.where(unbounded, SEVERAL_GROUPS - 1, close)
    pending = ((tl.sum(near.to(tl.int32), 1) > 1) | (close >= SEVERAL_GROUPS)) & (rows < n)
    winner = best_group * GROUP + tl.sum(tl.where(near, classes[None, :], 0), 1)
    tl.store(labels + problem * n + rows, tl.where(pending, close % SEVERAL_GROUPS, winner), mask=rows < n)
    if tl.sum(pending.to(tl.int32)) > 0:
        entries = tl.atomic_add(pending_counts + problem, tl.sum(pending.to(tl.int32)), sem="relaxed")
        entries = problem * n + entries + tl.cumsum(pending.to(tl.int32), 0) - 1
        tl.store(pending_rows + entries, rows, mask=pending)
        tl.store(pending_classes + entries, tl.sum(near.to(tl.int64) << classes[None, :].to(tl.int64), 1), mask=pending)
