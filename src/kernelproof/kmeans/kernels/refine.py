"""Settles in float64 the rows whose fp16 ranking was too close to call."""

import triton
import triton.language as tl

from kernelproof.kmeans.kernels.common import (
    GROUP,
    GROUP_BITS,
    INFINITY,
    is_finite,
    load_float64,
    load_per_row,
    row_addresses,
    to_float64,
)

AT_ONCE = tl.constexpr(4)  # candidates whose loads are in flight together


@triton.jit
def _lowest_bit(bits: tl.tensor) -> tl.tensor:
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def _power_of_two(exponent: tl.constexpr) -> tl.tensor:
    return tl.full([], (exponent + 1023) << 52, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _distances(
    addresses: tl.tensor, inverse_norms: tl.tensor, leading: tl.tensor, centroids: tl.tensor, live: tl.tensor,
    D: tl.constexpr, DIMS: tl.constexpr, COSINE: tl.constexpr, ANY_SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A squared distance as (band, value), to be compared in that order.

    Squares of float64 data can leave float64's range, so with ANY_SCALE those in bands 0 and 2 are scaled.
    """
    plain = tl.zeros(leading.shape, tl.float64)
    magnified = plain
    shrunk = plain
    for first in range(0, D, DIMS):
        dims = first + tl.arange(0, DIMS)[None, :]
        mask = live[:, None] & (dims < D)
        x = leading if D <= DIMS else load_float64(addresses[:, None] + dims, mask, inverse_norms, COSINE)
        c = to_float64(tl.load(centroids[:, None] + dims, mask=mask, other=0.0))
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
        if tl.max((live & (band != 1)).to(tl.int32)) > 0:
            value = tl.where(band == 0, tl.sum(magnified, 1), tl.where(band == 1, value, tl.sum(shrunk, 1)))
    return band, value


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "n", "k", "programs"])
def refine(
    values: tl.tensor, batch_stride: tl.int64, row_stride: tl.int64, inverse_norms: tl.tensor, centroids: tl.tensor,
    labels: tl.tensor, pending_counts: tl.tensor, pending_rows: tl.tensor, pending_classes: tl.tensor,
    n: tl.int32, k: tl.int32, programs: tl.int32,
    D: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, COSINE: tl.constexpr,
    ANY_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Each row walks its own candidates in rising order, so a tie goes to the lowest. `programs` serve a problem."""
    problem = (tl.program_id(0) // programs).to(tl.int64)
    count = tl.load(pending_counts + problem)
    for batch in range(tl.program_id(0) % programs, tl.cdiv(count, ROWS), programs):
        entries = batch * ROWS + tl.arange(0, ROWS)
        listed = entries < count
        rows = tl.load(pending_rows + problem * n + entries, mask=listed, other=0)
        classes = tl.load(pending_classes + problem * n + entries, mask=listed, other=1)
        groups = tl.load(labels + problem * n + rows, mask=listed, other=1)
        norms = load_per_row(inverse_norms, problem * n + rows, listed, COSINE)
        addresses = row_addresses(values, batch_stride, row_stride, problem, rows, VECTOR)

        dims = tl.arange(0, DIMS)[None, :]
        leading = load_float64(addresses[:, None] + dims, listed[:, None] & (dims < D), norms, COSINE)
        finite = is_finite(leading)
        for first in range(DIMS, D, DIMS):
            mask = listed[:, None] & (first + dims < D)
            finite &= is_finite(load_float64(addresses[:, None] + first + dims, mask, norms, COSINE))
        live = listed & (tl.min(finite.to(tl.int32), 1) > 0)

        nearest = tl.full([ROWS], -1, tl.int32)
        nearest_band = tl.full([ROWS], 3, tl.int32)
        nearest_value = tl.zeros([ROWS], tl.float64)
        first_group, groups_left, classes_left = tl.zeros([ROWS], tl.int32), groups, classes
        candidate = _lowest_bit(groups) * GROUP + _lowest_bit(classes)
        while tl.max((live & (candidate < k)).to(tl.int32)) > 0:
            for _ in tl.static_range(AT_ONCE):
                live &= candidate < k
                centres = centroids + (problem * k + candidate) * D
                band, value = _distances(addresses, norms, leading, centres, live, D, DIMS, COSINE, ANY_SCALE)
                nearer = (band < nearest_band) | (band == nearest_band) & (value < nearest_value)
                nearer &= live & (value < INFINITY)
                nearest = tl.where(nearer, candidate, nearest)
                nearest_band = tl.where(nearer, band, nearest_band)
                nearest_value = tl.where(nearer, value, nearest_value)

                classes_left &= classes_left - 1
                groups_left = tl.where(classes_left == 0, groups_left & groups_left - 1, groups_left)
                first_group += tl.where(groups_left == 0, GROUP_BITS, 0)
                classes_left = tl.where(classes_left == 0, classes, classes_left)
                groups_left = tl.where(groups_left == 0, groups, groups_left)
                candidate = (first_group + _lowest_bit(groups_left)) * GROUP + _lowest_bit(classes_left)
        tl.store(labels + problem * n + rows, nearest, mask=listed)
