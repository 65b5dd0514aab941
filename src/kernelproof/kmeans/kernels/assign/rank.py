"""Ranks every centroid for every point in fp16, where Triton has quicker tensor core instructions than mma.sync.

Grid: one program per BLOCK_N rows of a problem. It loads BLOCK_K centroids at a time by TMA, multiplies them with
`tl.dot` (fp16 operands, fp32 accumulators) and keeps a running argmin in registers, so no score reaches global memory.
docs/kmeans-kernels.md derives the margin.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.assign import layout

GROUP, GROUP_BITS, TILE = tl.constexpr(layout.GROUP), tl.constexpr(layout.GROUP_BITS), tl.constexpr(layout.TILE)
AFFINE_TAIL, COUNTERS = tl.constexpr(layout.AFFINE_TAIL), tl.constexpr(layout.COUNTERS_BYTES // 4)
SEVERAL_GROUPS, CROWDED_BITS = tl.constexpr(1 << layout.GROUP_BITS), tl.constexpr(layout.CROWDED_BITS)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.int64)
    bits = (bits & 0x5555555555555555) + (bits >> 1 & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return (bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


@triton.jit
def _load_points(
    row_ptrs: tl.tensor, factors: tl.tensor, affine_ptr: tl.tensor, dims: tl.tensor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, AS_STORED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Mapped, in float32. AS_STORED points stay fp16, so that Triton can copy them straight to shared memory."""
    x_ptrs = row_ptrs[:, None] + dims[None, :]
    x = tl.load(x_ptrs) if D % BLOCK_D == 0 else tl.load(x_ptrs, mask=dims[None, :] < D, other=0.0)
    if not AS_STORED:
        if x.dtype == tl.bfloat16:
            x = x.to(tl.float32)
        x = (x.to(factors.dtype) * factors[:, None] - tl.load(affine_ptr + dims)[None, :]).to(tl.float32)
    return x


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
    error += (PADDED_D + 8) * 2.0**-23 * (radius * radius / 2 + length * radius)
    error += (D + 4) * 2.0**-53 * (length + radius) * (length + radius)
    return tl.where((radius < 6e4) & (error < 1e30), 2.02 * error if EXACT else 0.0, INFINITY)


@triton.jit
def _update_groups(
    least: tl.tensor, groups: tl.tensor, margin: tl.tensor, best: tl.tensor, best_group: tl.tensor, close: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`least` is [rows, groups]."""
    block_least = tl.min(least, 1)
    leads = block_least - best < -margin
    comes_close = block_least - best <= margin
    improves = block_least < best
    best = tl.minimum(best, block_least)
    if groups.shape[0] == 1:
        group = tl.max(groups)
        bits = 1 << group % GROUP_BITS
    else:
        near = least - best[:, None] <= margin[:, None]
        group = tl.max(tl.where(least == block_least[:, None], groups[None, :], 0), 1)
        bits = tl.sum(tl.where(near, (1 << groups % GROUP_BITS)[None, :], 0), 1)
        bits |= tl.where(bits & bits - 1 != 0, SEVERAL_GROUPS, 0)
    close = tl.where(leads, bits, tl.where(comes_close, close | (bits | SEVERAL_GROUPS), close))
    return best, tl.where(improves, group, best_group), close


@triton.jit
def _find_candidates(
    row_ptrs: tl.tensor, factors: tl.tensor, affine_ptr: tl.tensor, bounds_ptr: tl.tensor, packed: tl.tensor_descriptor,
    half_norms_ptr: tl.tensor, first_member: tl.tensor, tiles: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
    COSINE: tl.constexpr, EXACT: tl.constexpr, AS_STORED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's close classes and close groups, as bits, and the centroid that scored best."""
    dims = tl.arange(0, BLOCK_D)
    squares = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    roundings = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    for first in tl.range(0, D, BLOCK_D, num_stages=8 if AS_STORED else 4):  # the tensor cores wait for this pass
        mapped = _load_points(row_ptrs, factors, affine_ptr, first + dims, D, BLOCK_D, AS_STORED).to(tl.float32)
        squares += mapped * mapped
        if not AS_STORED:
            rounding = mapped - mapped.to(tl.float16).to(tl.float32)
            roundings += rounding * rounding
    scale = tl.load(affine_ptr + PADDED_D)
    margin = _margins(tl.sum(squares, 1), tl.sum(roundings, 1), bounds_ptr, scale, D, PADDED_D, COSINE, EXACT)
    if D <= BLOCK_D:
        resident = _load_points(row_ptrs, factors, affine_ptr, dims, D, BLOCK_D, AS_STORED).to(tl.float16)

    least = tl.full([BLOCK_N, GROUP], INFINITY, tl.float32)
    best = tl.full([BLOCK_N], INFINITY, tl.float32)
    best_group = tl.zeros([BLOCK_N], tl.int32)
    close = tl.zeros([BLOCK_N], tl.int32)
    for block in range(0, tiles * TILE, BLOCK_K):
        members = block + tl.arange(0, BLOCK_K)  # loaded in two dimensions, the norms would dictate the layout
        if D <= BLOCK_D:
            norms = tl.broadcast_to(tl.load(half_norms_ptr + members)[None, :], BLOCK_N, BLOCK_K)
            scores = tl.dot(resident, packed.load([first_member + block, 0]).T, norms)
        else:
            scores = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
            for first in range(0, D, BLOCK_D):
                points = _load_points(row_ptrs, factors, affine_ptr, first + dims, D, BLOCK_D, AS_STORED)
                scores = tl.dot(points.to(tl.float16), packed.load([first_member + block, first]).T, scores)
            scores += tl.load(half_norms_ptr + members, mask=members < tiles * TILE, other=INFINITY)[None, :]
        by_group = tl.reshape(scores, [BLOCK_N, BLOCK_K // GROUP, GROUP])
        least = tl.minimum(least, tl.min(by_group, 1))
        groups = block // GROUP + tl.arange(0, BLOCK_K // GROUP)
        best, best_group, close = _update_groups(tl.min(by_group, 2), groups, margin, best, best_group, close)

    near = least - best[:, None] <= margin[:, None]
    classes = tl.sum(near.to(tl.int64) << tl.arange(0, GROUP).to(tl.int64)[None, :], 1)
    best_class = tl.max(tl.where(least == best[:, None], tl.arange(0, GROUP)[None, :], 0), 1)
    winner = best_group * GROUP + best_class
    unbounded = margin == INFINITY
    return tl.where(unbounded, -1, classes), tl.where(unbounded, SEVERAL_GROUPS - 1, close), winner


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "k"])
def rank(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    affine_ptr: tl.tensor, bounds_ptr: tl.tensor, packed: tl.tensor_descriptor, half_norms_ptr: tl.tensor,
    labels_ptr: tl.tensor, counters_ptr: tl.tensor, pending_ptr: tl.tensor, crowds_ptr: tl.tensor,
    n: tl.int32, k: tl.int32,
    D: tl.constexpr, PADDED_D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr, COSINE: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """score[i, j] = ‖w_j‖²/2 - u_i · w_j, where u = x · scale - shift. Candidates are within a margin of the least.

    The arrays are those of params.cuh, and a row with several candidates is stored as `store_pending` does there.
    x's strides come in units of VECTOR, which tells the compiler the alignment without tying it to their values.

    Points that fit in BLOCK_D stay on the SM, and BLOCK_K then divides TILE. Wider ones are read again for each block.
    """
    problem = (tl.program_id(0) // tl.cdiv(n, BLOCK_N)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(n, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_ptrs = x_ptr + (problem * x_batch_stride + tl.minimum(rows, n - 1).to(tl.int64) * x_row_stride) * VECTOR
    tiles = tl.cdiv(k, TILE)
    affine_ptr += problem * (PADDED_D + AFFINE_TAIL)
    scale = tl.load(affine_ptr + PADDED_D)
    factors = scale + tl.zeros([BLOCK_N], scale.dtype)
    if COSINE:
        factors = (tl.load(inverse_norms_ptr + problem * n + tl.minimum(rows, n - 1)) * scale).to(scale.dtype)
        if scale.dtype == tl.float32:  # out here float loses digits; infinity sends the row to float64
            factors = tl.where((factors > 2.0**-100) & (factors < 2.0**100), factors, INFINITY)

    first_member = problem.to(tl.int32) * tiles * TILE
    bounds_ptr += 4 * problem
    half_norms_ptr += first_member
    may_be_as_stored: tl.constexpr = x_ptr.dtype.element_ty == tl.float16 and not COSINE and D > BLOCK_D
    if may_be_as_stored and tl.load(affine_ptr + PADDED_D + 1) != 0:
        classes, groups, winner = _find_candidates(
            row_ptrs, factors, affine_ptr, bounds_ptr, packed, half_norms_ptr, first_member, tiles,
            D, PADDED_D, BLOCK_N, BLOCK_K, BLOCK_D, COSINE, EXACT, True,
        )  # fmt: skip
    else:
        classes, groups, winner = _find_candidates(
            row_ptrs, factors, affine_ptr, bounds_ptr, packed, half_norms_ptr, first_member, tiles,
            D, PADDED_D, BLOCK_N, BLOCK_K, BLOCK_D, COSINE, EXACT, False,
        )  # fmt: skip

    pending = ((classes & classes - 1 != 0) | (groups >= SEVERAL_GROUPS)) & (rows < n)
    winner = tl.minimum(winner, k - 1)
    tl.store(labels_ptr + problem * n + rows, winner, mask=rows < n)
    if tl.sum(pending.to(tl.int32)) > 0:
        entries = tl.atomic_add(counters_ptr + problem * COUNTERS, tl.sum(pending.to(tl.int32)), sem="relaxed")
        entry_ptrs = pending_ptr + 2 * (problem * n + entries + tl.cumsum(pending.to(tl.int32), 0) - 1)
        groups %= SEVERAL_GROUPS
        group_count, class_count = _count_bits(groups), _count_bits(classes)
        crowded = pending & (group_count + class_count >= CROWDED_BITS) & EXACT
        tl.store(entry_ptrs, rows | groups.to(tl.int64) << 32 | crowded.to(tl.int64) << 63, mask=pending)
        tl.store(entry_ptrs + 1, classes, mask=pending)
        tl.atomic_add(
            crowds_ptr + problem * k + winner, group_count * class_count << 32 | 1, mask=crowded, sem="relaxed"
        )
