"""Prepares centroids for the tensor cores.

A frame maps a vector v to v · scale - shift, which keeps the order of distances and brings the data to where fp16 is
precise. Any frame gives exact labels; a poor one only sends more rows to float64.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import CHUNK, FRAME_TAIL, GROUP, INFINITY, TILE, is_finite, to_float64

SAMPLES = tl.constexpr(16)
LARGEST_HALF = tl.constexpr(65504.0)


@triton.jit
def _load_finite(addresses: tl.tensor, mask: tl.tensor) -> tl.tensor:
    c = to_float64(tl.load(addresses, mask=mask, other=0.0))
    return tl.where(is_finite(c), c, 0.0)


@triton.jit
def _median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _median_of_ninths(
    centroids: tl.tensor, k: tl.tensor, first: tl.constexpr, dims: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    return _median(
        _load_finite(centroids + k * first // 9 * D + dims, dims < D),
        _load_finite(centroids + k * (first + 1) // 9 * D + dims, dims < D),
        _load_finite(centroids + k * (first + 2) // 9 * D + dims, dims < D),
    )


@triton.jit
def _middle(centroids: tl.tensor, k: tl.tensor, dims: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """A median of medians of nine centroids: unlike a mean, an outlier cannot drag it away."""
    return _median(
        _median_of_ninths(centroids, k, 0, dims, D),
        _median_of_ninths(centroids, k, 3, dims, D),
        _median_of_ninths(centroids, k, 6, dims, D),
    )


@triton.jit
def _typical(sizes: tl.tensor) -> tl.tensor:
    """The upper median, or the largest if that is zero."""
    below = tl.sum((sizes[None, :] < sizes[:, None]).to(tl.int32), 1)
    median = tl.max(tl.where(below <= SAMPLES // 2, sizes, 0.0))
    return tl.where(median > 0, median, tl.max(sizes))


@triton.jit(do_not_specialize=["k"])
def choose_frame(
    centroids: tl.tensor, k: tl.int64, frames: tl.tensor, extents: tl.tensor, pending_counts: tl.tensor,
    D: tl.constexpr, PADDED: tl.constexpr, DIMS: tl.constexpr, CENTRE_ABOVE: tl.constexpr,
) -> None:  # fmt: skip
    """One program per problem. It centres the data if that shrinks it more than CENTRE_ABOVE times."""
    problem = tl.program_id(0).to(tl.int64)
    centroids += problem * k * D
    samples = centroids + tl.arange(0, SAMPLES).to(tl.int64) * k // SAMPLES * D
    sizes = tl.zeros([SAMPLES], tl.float64)
    spreads = tl.zeros([SAMPLES], tl.float64)
    for first in range(0, D, DIMS):
        dims = first + tl.arange(0, DIMS)
        sampled = _load_finite(samples[:, None] + dims[None, :], dims[None, :] < D)
        sizes = tl.maximum(sizes, tl.max(tl.abs(sampled), 1))
        spreads = tl.maximum(spreads, tl.max(tl.abs(sampled - _middle(centroids, k, dims, D)[None, :]), 1))
    size, spread = _typical(sizes), _typical(spreads)
    centred = (spread > 0) & (size > CENTRE_ABOVE * spread)
    size = tl.where(centred, spread, size)

    work: tl.constexpr = frames.dtype.element_ty
    exponent = tl.where(size > 0, (size.to(tl.int64, bitcast=True) >> 52) - 1023, 0)
    # The scale stays a normal number, and in float32 small enough that a flushed subnormal is lost in `tiny`.
    exponent = tl.minimum(exponent, 1022 if work == tl.float64 else 126)
    exponent = tl.maximum(exponent, -1022 if work == tl.float64 else -100)
    identity = (tl.abs(exponent) <= 5) & (centred == 0)  # fp16 points then go to the tensor cores as they are
    exponent = tl.where(identity, 0, exponent)
    scale = ((1023 - exponent) << 52).to(tl.float64, bitcast=True)
    frames += problem * (PADDED + FRAME_TAIL)
    for first in range(0, PADDED, DIMS):
        dims = first + tl.arange(0, DIMS)
        shift = (_middle(centroids, k, dims, D) * tl.where(centred, scale, 0.0)).to(work)
        tl.store(frames + dims, tl.where(is_finite(shift), shift, 0.0), mask=dims < PADDED)
    tl.store(frames + PADDED, scale.to(work))
    tl.store(frames + PADDED + 1, identity.to(work))

    fields = tl.arange(0, 4)
    tl.store(extents + 4 * problem + fields, tl.where(fields == 1, INFINITY, 0.0))
    tl.store(pending_counts + problem, 0)


@triton.jit
def _raise_to(field: tl.tensor, lengths: tl.tensor) -> None:
    """Floats that are not negative order as their bits do."""
    bits = (1.001 * lengths).to(tl.float32).to(tl.int32, bitcast=True)
    tl.atomic_max(field.to(tl.pointer_type(tl.int32)), tl.max(bits), sem="relaxed")


@triton.jit(do_not_specialize=["k"])
def pack_centroids(
    centroids: tl.tensor, k: tl.int64, frames: tl.tensor, extents: tl.tensor, packed: tl.tensor, half_norms: tl.tensor,
    D: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, FOR_HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each framed centroid w as -w in fp16, as [tile][chunk][TILE][CHUNK], and |w|²/2 in float32.

    Padding, and a centroid that is not finite in fp16, gets an infinite norm. `extents` gathers what the error bound
    needs: the longest and shortest w, and the largest rounding relative to its length.
    """
    padded_k = tl.cdiv(k, TILE) * TILE
    first_place = tl.program_id(0).to(tl.int64) * ROWS
    problem = first_place // padded_k
    places = (first_place % padded_k).to(tl.int32) + tl.arange(0, ROWS)
    members = places
    columns = tl.arange(0, CHUNK)[None, :] + tl.zeros([ROWS, 1], tl.int32)
    sources = columns
    if FOR_HOPPER:  # undo, in turn: the order of a thread's scores, the swizzle, and the order of its dimensions
        members = places // GROUP * GROUP + places % GROUP // 16 * 16 + places % 8 // 2 * 4 + places // 8 % 2 * 2
        members += places % 2
        sources = columns ^ (places[:, None] % 8 * 8)
        sources = sources // 32 * 32 + sources % 8 // 2 * 8 + sources % 32 // 8 * 2 + sources % 2

    frames += problem * (PADDED + FRAME_TAIL)
    scale = tl.load(frames + PADDED).to(tl.float64)
    centroids += (problem * k + members[:, None]) * D
    packed += (problem * padded_k + places[:, None] // TILE * TILE) * PADDED + places[:, None] % TILE * CHUNK + columns
    squares = tl.zeros([ROWS, CHUNK], tl.float64)
    roundings = tl.zeros([ROWS, CHUNK], tl.float64)
    for first in range(0, PADDED, CHUNK):
        dims = first + sources
        c = to_float64(tl.load(centroids + dims, mask=(members[:, None] < k) & (dims < D), other=0.0))
        w = c * scale - tl.load(frames + dims).to(tl.float64)
        fits = tl.abs(w) <= LARGEST_HALF
        w = tl.where(fits, w, 0.0)
        negated = (-w).to(tl.float32).to(tl.float16)
        tl.store(packed + first * TILE, negated)
        rounding = w + negated.to(tl.float64)
        squares += tl.where(fits, w * w, INFINITY)
        roundings += rounding * rounding

    real = members < k
    square = tl.where(real, tl.sum(squares, 1), INFINITY)
    tl.store(half_norms + problem * padded_k + members, (square / 2).to(tl.float32))
    length = tl.sqrt(square)
    tiny: tl.constexpr = 2.0**-25 * D**0.5
    beyond_tiny = tl.sqrt(tl.sum(roundings, 1)) - tiny
    extents += 4 * problem
    _raise_to(extents, tl.where(real, length, 0.0))
    shortest = (1.001 * tl.min(length)).to(tl.float32).to(tl.int32, bitcast=True)
    tl.atomic_min((extents + 1).to(tl.pointer_type(tl.int32)), shortest, sem="relaxed")
    _raise_to(extents + 2, tl.where(beyond_tiny > 0, beyond_tiny / tl.maximum(length, tiny), 0.0))
