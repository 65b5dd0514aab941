"""Decides in float64 the rows whose fp16 ranking left several candidates.

Grid: `programs` one-warp programs per problem, in a grid-stride loop over its pending list, BLOCK_N rows at a time.
The list's length is read on the device, so the host does not synchronise.
With SCREEN, for cards with slow float64, it first tries float32 differences, which decide all but near ties.
"""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import (
    GROUP,
    GROUP_BITS,
    INFINITY,
    is_finite,
    load_float32,
    load_float64,
    load_per_row,
    lowest_bit,
    row_pointers,
    to_float64,
)

UNROLL = tl.constexpr(4)  # candidates whose loads are in flight together


@triton.jit
def _power_of_two(exponent: tl.constexpr) -> tl.tensor:
    return tl.full([], (exponent + 1023) << 52, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _distances(
    row_ptrs: tl.tensor, norms: tl.tensor, leading: tl.tensor, c_ptrs: tl.tensor, active: tl.tensor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr, ANY_SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A squared distance as (band, value), to be compared in that order.

    Squares of float64 data can leave float64's range, so with ANY_SCALE those in bands 0 and 2 are scaled.
    """
    plain = tl.zeros(leading.shape, tl.float64)
    magnified = plain
    shrunk = plain
    for first in range(0, D, BLOCK_D):
        dims = first + tl.arange(0, BLOCK_D)[None, :]
        mask = active[:, None] & (dims < D)
        x = leading if D <= BLOCK_D else load_float64(row_ptrs[:, None] + dims, mask, norms, COSINE)
        c = to_float64(tl.load(c_ptrs[:, None] + dims, mask=mask, other=0.0))
        plain += (x - c) * (x - c)
        if ANY_SCALE:
            large = (x - c) * _power_of_two(600)
            small = x * _power_of_two(-600) - c * _power_of_two(-600)
            magnified += large * large
            shrunk += small * small
    value = tl.sum(plain, 1)
    band = tl.full(value.shape, 1, tl.int32)
    if ANY_SCALE:
        band = tl.where(value < _power_of_two(-900), 0, tl.where(value < INFINITY, 1, 2))
        if tl.max((active & (band != 1)).to(tl.int32)) > 0:
            value = tl.where(band == 0, tl.sum(magnified, 1), tl.where(band == 1, value, tl.sum(shrunk, 1)))
    return band, value


@triton.jit
def _first_candidate(groups: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """With the state of the walk over every pairing of a row's groups and classes, in rising order."""
    return lowest_bit(groups) * GROUP + lowest_bit(classes), tl.zeros_like(groups), groups, classes


@triton.jit
def _next_candidate(
    groups: tl.tensor, classes: tl.tensor, first_group: tl.tensor, groups_left: tl.tensor, classes_left: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    classes_left &= classes_left - 1
    groups_left = tl.where(classes_left == 0, groups_left & groups_left - 1, groups_left)
    first_group += tl.where(groups_left == 0, GROUP_BITS, 0)
    classes_left = tl.where(classes_left == 0, classes, classes_left)
    groups_left = tl.where(groups_left == 0, groups, groups_left)
    candidate = (first_group + lowest_bit(groups_left)) * GROUP + lowest_bit(classes_left)
    return candidate, first_group, groups_left, classes_left


@triton.jit
def _screen(
    row_ptrs: tl.tensor, norms: tl.tensor, listed: tl.tensor, groups: tl.tensor, classes: tl.tensor,
    centroids_ptr: tl.tensor, k: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The nearest candidate, if it leads by more than float32 can lose; else -1."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    factors = norms.to(tl.float32)[:, None] if COSINE else 1.0
    leading = load_float32(row_ptrs[:, None] + dims, listed[:, None] & (dims < D)) * factors
    squares = leading * leading
    for first in range(BLOCK_D, D, BLOCK_D):
        x = load_float32(row_ptrs[:, None] + first + dims, listed[:, None] & (first + dims < D)) * factors
        squares += x * x
    length = tl.sqrt(tl.sum(squares, 1))
    active = listed & (length < INFINITY)
    if COSINE:
        active &= norms.to(tl.float32) > 2.0**-100

    nearest = tl.full(listed.shape, -1, tl.int32)
    best = tl.full(listed.shape, INFINITY, tl.float32)
    second = best
    candidate, first_group, groups_left, classes_left = _first_candidate(groups, classes)
    while tl.max((active & (candidate < k)).to(tl.int32)) > 0:
        for _ in tl.static_range(UNROLL):
            active &= candidate < k
            squares = tl.zeros_like(leading)
            for first in range(0, D, BLOCK_D):
                mask = active[:, None] & (first + dims < D)
                x = leading if D <= BLOCK_D else load_float32(row_ptrs[:, None] + first + dims, mask) * factors
                difference = x - load_float32(centroids_ptr + candidate[:, None].to(tl.int64) * D + first + dims, mask)
                squares += difference * difference
            value = tl.sum(squares, 1)
            value = tl.where(active & (value < 1e30), value, 1e30)
            nearest = tl.where(value < best, candidate, nearest)
            best, second = tl.minimum(best, value), tl.minimum(second, tl.maximum(best, value))
            candidate, first_group, groups_left, classes_left = _next_candidate(
                groups, classes, first_group, groups_left, classes_left
            )

    relative: tl.constexpr = (BLOCK_D + D // BLOCK_D + 16) * 2.0**-24
    absolute = tl.full(listed.shape, 2.0**-55, tl.float32)  # squares that underflow
    if COSINE or centroids_ptr.dtype.element_ty == tl.float64 or row_ptrs.dtype.element_ty == tl.int32:
        absolute += 2.0**-22 * length  # an operand was rounded to float32
    leads = tl.sqrt(second) * (1 - relative) - tl.sqrt(best) * (1 + relative) > 2 * absolute
    return tl.where(leads & (best < 1e30), nearest, -1)


@triton.jit
def _decide(
    row_ptrs: tl.tensor, norms: tl.tensor, listed: tl.tensor, groups: tl.tensor, classes: tl.tensor,
    centroids_ptr: tl.tensor, k: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    ANY_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    dims = tl.arange(0, BLOCK_D)[None, :]
    leading = load_float64(row_ptrs[:, None] + dims, listed[:, None] & (dims < D), norms, COSINE)
    finite = is_finite(leading)
    for first in range(BLOCK_D, D, BLOCK_D):
        mask = listed[:, None] & (first + dims < D)
        finite &= is_finite(load_float64(row_ptrs[:, None] + first + dims, mask, norms, COSINE))
    active = listed & (tl.min(finite.to(tl.int32), 1) > 0)

    nearest = tl.full(listed.shape, -1, tl.int32)
    nearest_band = tl.full(listed.shape, 3, tl.int32)
    nearest_value = tl.zeros(listed.shape, tl.float64)
    candidate, first_group, groups_left, classes_left = _first_candidate(groups, classes)
    while tl.max((active & (candidate < k)).to(tl.int32)) > 0:
        for _ in tl.static_range(UNROLL):
            active &= candidate < k
            c_ptrs = centroids_ptr + candidate.to(tl.int64) * D
            band, value = _distances(row_ptrs, norms, leading, c_ptrs, active, D, BLOCK_D, COSINE, ANY_SCALE)
            nearer = (band < nearest_band) | (band == nearest_band) & (value < nearest_value)
            nearer &= active & (value < INFINITY)
            nearest = tl.where(nearer, candidate, nearest)
            nearest_band = tl.where(nearer, band, nearest_band)
            nearest_value = tl.where(nearer, value, nearest_value)
            candidate, first_group, groups_left, classes_left = _next_candidate(
                groups, classes, first_group, groups_left, classes_left
            )
    return nearest


@triton.jit(do_not_specialize=["x_batch_stride", "x_row_stride", "n", "k", "programs"])
def refine(
    x_ptr: tl.tensor, x_batch_stride: tl.int64, x_row_stride: tl.int64, inverse_norms_ptr: tl.tensor,
    centroids_ptr: tl.tensor, labels_ptr: tl.tensor, pending_counts_ptr: tl.tensor, pending_rows_ptr: tl.tensor,
    pending_classes_ptr: tl.tensor, n: tl.int32, k: tl.int32, programs: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, COSINE: tl.constexpr,
    ANY_SCALE: tl.constexpr, SCREEN: tl.constexpr,
) -> None:  # fmt: skip
    """labels[b, i] = argmin of ‖x[b, i] - centroids[b, j]‖² over a pending row's candidates j; -1 if none is finite.

    centroids is [B, K, D]. labels and the pending arrays are as `rank` left them. Each row walks its own candidates in
    rising order, so a tie goes to the lowest.
    """
    problem = (tl.program_id(0) // programs).to(tl.int64)
    centroids_ptr += problem * k * D
    count = tl.load(pending_counts_ptr + problem)
    for batch in range(tl.program_id(0) % programs, tl.cdiv(count, BLOCK_N), programs):
        entries = batch * BLOCK_N + tl.arange(0, BLOCK_N)
        listed = entries < count
        rows = tl.load(pending_rows_ptr + problem * n + entries, mask=listed, other=0)
        classes = tl.load(pending_classes_ptr + problem * n + entries, mask=listed, other=1)
        groups = tl.load(labels_ptr + problem * n + rows, mask=listed, other=1)
        norms = load_per_row(inverse_norms_ptr, problem * n + rows, listed, COSINE)
        row_ptrs = row_pointers(x_ptr, x_batch_stride, x_row_stride, problem, rows, VECTOR)
        if SCREEN:
            nearest = _screen(row_ptrs, norms, listed, groups, classes, centroids_ptr, k, D, BLOCK_D, COSINE)
            left = listed & (nearest < 0)
            if tl.max(left.to(tl.int32)) > 0:
                found = _decide(row_ptrs, norms, left, groups, classes, centroids_ptr, k, D, BLOCK_D, COSINE, ANY_SCALE)
                nearest = tl.where(left, found, nearest)
        else:
            nearest = _decide(row_ptrs, norms, listed, groups, classes, centroids_ptr, k, D, BLOCK_D, COSINE, ANY_SCALE)
        tl.store(labels_ptr + problem * n + rows, nearest, mask=listed)
