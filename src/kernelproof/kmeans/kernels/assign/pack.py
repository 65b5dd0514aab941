"""Prepares centroids as the fp16 B operand of the tensor cores.

An affine map v · scale - shift keeps the order of distances, and brings the data to where fp16 is precise. Any such map
gives exact labels; a poor one only sends more rows to float64.

Grids: `choose_affine` has one program per problem, and `pack_centroids` one per BLOCK_K padded centroids. The packed
copy is laid out as its ranking kernel reads shared memory, swizzle included, so a plain bulk copy can load it.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import AFFINE_TAIL, CHUNK, GROUP, INFINITY, TILE, is_finite, to_float64

SAMPLES = tl.constexpr(16)
LARGEST_HALF = tl.constexpr(65504.0)


@triton.jit
def _load_finite(c_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    c = to_float64(tl.load(c_ptrs, mask=mask, other=0.0))
    return tl.where(is_finite(c), c, 0.0)


@triton.jit
def _median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _median_of_ninths(
    centroids_ptr: tl.tensor, k: tl.tensor, first: tl.constexpr, dims: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    return _median(
        _load_finite(centroids_ptr + k * first // 9 * D + dims, dims < D),
        _load_finite(centroids_ptr + k * (first + 1) // 9 * D + dims, dims < D),
        _load_finite(centroids_ptr + k * (first + 2) // 9 * D + dims, dims < D),
    )


@triton.jit
def _ninther(centroids_ptr: tl.tensor, k: tl.tensor, dims: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """A median of medians of nine centroids: unlike a mean, an outlier cannot drag it away."""
    return _median(
        _median_of_ninths(centroids_ptr, k, 0, dims, D),
        _median_of_ninths(centroids_ptr, k, 3, dims, D),
        _median_of_ninths(centroids_ptr, k, 6, dims, D),
    )


@triton.jit
def _typical(sizes: tl.tensor) -> tl.tensor:
    """The upper median, or the largest if that is zero."""
    below = tl.sum((sizes[None, :] < sizes[:, None]).to(tl.int32), 1)
    median = tl.max(tl.where(below <= SAMPLES // 2, sizes, 0.0))
    return tl.where(median > 0, median, tl.max(sizes))


@triton.jit(do_not_specialize=["k"])
def choose_affine(
    centroids_ptr: tl.tensor, k: tl.int64, affine_ptr: tl.tensor, bounds_ptr: tl.tensor, pending_counts_ptr: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, BLOCK_D: tl.constexpr, CENTRE_ABOVE: tl.constexpr,
) -> None:  # fmt: skip
    """Chooses each problem's map from centroids [B, K, D], and resets its bounds [B, 4] and pending_counts [B].

    affine [B, PADDED_D + AFFINE_TAIL] gets a power of two for the scale. The shift is zero unless centring on a median
    of the centroids shrinks them more than CENTRE_ABOVE×.
    """
    problem = tl.program_id(0).to(tl.int64)
    centroids_ptr += problem * k * D
    sample_ptrs = centroids_ptr + tl.arange(0, SAMPLES).to(tl.int64) * k // SAMPLES * D
    sizes = tl.zeros([SAMPLES], tl.float64)
    spreads = tl.zeros([SAMPLES], tl.float64)
    for first in range(0, D, BLOCK_D):
        dims = first + tl.arange(0, BLOCK_D)
        sampled = _load_finite(sample_ptrs[:, None] + dims[None, :], dims[None, :] < D)
        sizes = tl.maximum(sizes, tl.max(tl.abs(sampled), 1))
        spreads = tl.maximum(spreads, tl.max(tl.abs(sampled - _ninther(centroids_ptr, k, dims, D)[None, :]), 1))
    size, spread = _typical(sizes), _typical(spreads)
    centred = (spread > 0) & (size > CENTRE_ABOVE * spread)
    size = tl.where(centred, spread, size)

    work: tl.constexpr = affine_ptr.dtype.element_ty
    exponent = tl.where(size > 0, (size.to(tl.int64, bitcast=True) >> 52) - 1023, 0)
    # The scale stays a normal number, and in float32 small enough that a flushed subnormal is lost in `tiny`.
    exponent = tl.minimum(exponent, 1022 if work == tl.float64 else 126)
    exponent = tl.maximum(exponent, -1022 if work == tl.float64 else -100)
    identity = (tl.abs(exponent) <= 5) & (centred == 0)  # fp16 points then go to the tensor cores as they are
    exponent = tl.where(identity, 0, exponent)
    scale = ((1023 - exponent) << 52).to(tl.float64, bitcast=True)
    affine_ptr += problem * (PADDED_D + AFFINE_TAIL)
    for first in range(0, PADDED_D, BLOCK_D):
        dims = first + tl.arange(0, BLOCK_D)
        shift = (_ninther(centroids_ptr, k, dims, D) * tl.where(centred, scale, 0.0)).to(work)
        tl.store(affine_ptr + dims, tl.where(is_finite(shift), shift, 0.0), mask=dims < PADDED_D)
    tl.store(affine_ptr + PADDED_D, scale.to(work))
    tl.store(affine_ptr + PADDED_D + 1, identity.to(work))

    fields = tl.arange(0, 4)
    tl.store(bounds_ptr + 4 * problem + fields, tl.where(fields == 1, INFINITY, 0.0))
    tl.store(pending_counts_ptr + problem, 0)


@triton.jit
def _atomic_max(bound_ptr: tl.tensor, lengths: tl.tensor) -> None:
    """Floats that are not negative order as their bits do."""
    bits = (1.001 * lengths).to(tl.float32).to(tl.int32, bitcast=True)
    tl.atomic_max(bound_ptr.to(tl.pointer_type(tl.int32)), tl.max(bits), sem="relaxed")


@triton.jit(do_not_specialize=["k"])
def pack_centroids(
    centroids_ptr: tl.tensor, k: tl.int64, affine_ptr: tl.tensor, bounds_ptr: tl.tensor, packed_ptr: tl.tensor,
    half_norms_ptr: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    """For w = centroids[b, j] · scale - shift: packed gets -w in fp16, and half_norms gets ‖w‖²/2 in float32.

    centroids is [B, K, D], and half_norms [B, tiles · TILE]. packed is [B, tiles, chunks, TILE, CHUNK], or for Triton
    [B, tiles · TILE, PADDED_D]. Padding, and a centroid that is not finite in fp16, gets an infinite norm.
    bounds [B, 4] gathers what the error bound needs: the longest and shortest w, and the largest relative rounding.
    """
    padded_k = tl.cdiv(k, TILE) * TILE
    first_slot = tl.program_id(0).to(tl.int64) * BLOCK_K
    problem = first_slot // padded_k
    slots = (first_slot % padded_k).to(tl.int32) + tl.arange(0, BLOCK_K)
    members = slots
    columns = tl.arange(0, CHUNK)[None, :] + tl.zeros([BLOCK_K, 1], tl.int32)
    sources = columns
    if LAYOUT != "triton":  # undo the accumulators' layout
        members = slots // GROUP * GROUP + slots % GROUP // 16 * 16 + slots % 8 // 2 * 4 + slots // 8 % 2 * 2
        members += slots % 2
    if LAYOUT == "mma":  # undo the swizzle
        sources = columns ^ (slots[:, None] // 2 % 4 * 8)
    if LAYOUT == "wgmma":  # undo the 128-byte swizzle, then the A fragment's layout
        sources = columns ^ (slots[:, None] % 8 * 8)
        sources = sources // 32 * 32 + sources % 8 // 2 * 8 + sources % 32 // 8 * 2 + sources % 2

    affine_ptr += problem * (PADDED_D + AFFINE_TAIL)
    scale = tl.load(affine_ptr + PADDED_D).to(tl.float64)
    centroids_ptr += (problem * k + members[:, None]) * D
    together: tl.constexpr = 1 if LAYOUT == "triton" else TILE  # centroids whose parts lie side by side
    part: tl.constexpr = CHUNK // 2 if LAYOUT == "mma" else CHUNK
    packed_ptr += (problem * padded_k + slots[:, None] // together * together) * PADDED_D
    packed_ptr += (columns // part * together + slots[:, None] % together) * part + columns % part
    squares = tl.zeros([BLOCK_K, CHUNK], tl.float64)
    roundings = tl.zeros([BLOCK_K, CHUNK], tl.float64)
    for first in range(0, PADDED_D, CHUNK):
        dims = first + sources
        c = to_float64(tl.load(centroids_ptr + dims, mask=(members[:, None] < k) & (dims < D), other=0.0))
        w = c * scale - tl.load(affine_ptr + dims).to(tl.float64)
        fits = tl.abs(w) <= LARGEST_HALF
        w = tl.where(fits, w, 0.0)
        negated = (-w).to(tl.float32).to(tl.float16)
        tl.store(packed_ptr + first * together, negated)
        rounding = w + negated.to(tl.float64)
        squares += tl.where(fits, w * w, INFINITY)
        roundings += rounding * rounding

    real = members < k
    square = tl.where(real, tl.sum(squares, 1), INFINITY)
    tl.store(half_norms_ptr + problem * padded_k + members, (square / 2).to(tl.float32))
    length = tl.sqrt(square)
    tiny: tl.constexpr = 2.0**-25 * D**0.5
    beyond_tiny = tl.sqrt(tl.sum(roundings, 1)) - tiny
    bounds_ptr += 4 * problem
    _atomic_max(bounds_ptr, tl.where(real, length, 0.0))
    shortest = (1.001 * tl.min(length)).to(tl.float32).to(tl.int32, bitcast=True)
    tl.atomic_min((bounds_ptr + 1).to(tl.pointer_type(tl.int32)), shortest, sem="relaxed")
    _atomic_max(bounds_ptr + 2, tl.where(beyond_tiny > 0, beyond_tiny / tl.maximum(length, tiny), 0.0))
