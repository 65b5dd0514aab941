"""Keeps a non-finite gradient from the tables without the host's help: it turns the gradient's factor into NaN.

Only values that reach a row count. Dividing by an empty bag's length leaves NaN in its gradient, and does no harm.
"""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.bags import feature_of, in_range, load_bags
from kernelproof.tbe.kernels.rows import locate
from kernelproof.tbe.training.gradient import OVERFLOW

LIMIT = tl.constexpr(OVERFLOW)
NAN_BITS = tl.constexpr(0x7FC00000)
WEIGHTS_AT_ONCE = tl.constexpr(512)


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values.to(tl.float32)) < LIMIT


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _any_lookup_is_used(lookups: tl.tensor, chosen: tl.tensor, batch: tl.tuple) -> tl.tensor:
    indices_ptr, offsets_ptr, feature_rows_ptr, n, size, feature_count = batch
    features, owned = feature_of(lookups, offsets_ptr, n, size, feature_count)
    found = tl.load(indices_ptr + lookups, mask=chosen & owned, other=-1)
    return _any(in_range(found, tl.load(feature_rows_ptr + features)))


@triton.jit
def _any_bag_is_used(features: tl.tensor, sample: tl.tensor, chosen: tl.tensor, batch: tl.tuple) -> tl.tensor:
    indices_ptr, offsets_ptr, feature_rows_ptr, n, size, feature_count = batch
    starts, lengths, _ = load_bags(offsets_ptr, features * size + sample, chosen, feature_count * size, n)
    rows, longest, place, used = tl.load(feature_rows_ptr + features), tl.max(lengths), 0, False
    while (place < longest) & (used == 0):
        used = _any(in_range(tl.load(indices_ptr + starts + place, mask=place < lengths, other=-1), rows))
        place += 1
    return used


@triton.jit(
    do_not_specialize=["height", "grad_row_stride", "n", "size", "feature_count"],
    do_not_specialize_on_alignment=["indices_ptr", "offsets_ptr", "weights_ptr", "factor_ptr"],
)
def check_gradient(
    grad_ptr: tl.tensor, indices_ptr: tl.tensor, offsets_ptr: tl.tensor, weights_ptr: tl.tensor,
    feature_rows_ptr: tl.tensor, column_features_ptr: tl.tensor, factor_ptr: tl.tensor, height: tl.tensor,
    grad_row_stride: tl.tensor, n: tl.tensor, size: tl.tensor, feature_count: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUT_VECTOR: tl.constexpr, POOLED: tl.constexpr,
) -> None:  # fmt: skip
    """factor = NaN if a value of grad, or a per-sample weight, that reaches a row is not finite.

    grad is [height, grad_row_stride × OUT_VECTOR]. indices and weights (or None) are [n], and offsets
    [feature_count × size + 1]. feature_rows has each feature's table's rows, and column_features each column's feature.
    A program reads a ROWS × COLUMNS tile of grad, and a share of the weights.
    """
    batch = indices_ptr, offsets_ptr, feature_rows_ptr, n, size, feature_count
    tile, width = tl.program_id(0), grad_row_stride * OUT_VECTOR
    col_tiles = tl.cdiv(width, COLUMNS)
    first_row, columns = tile // col_tiles * ROWS, tile % col_tiles * COLUMNS + tl.arange(0, COLUMNS)
    rows, inside = first_row + tl.arange(0, ROWS), columns < width
    values = tl.load(locate(grad_ptr, rows, width, columns), mask=(rows < height)[:, None] & inside[None, :], other=0.0)
    found_inf = False
    if _any(~is_finite(values)):  # a row at a time, so that this rare path does not cost the other its registers
        row, end = first_row, tl.minimum(first_row + ROWS, height)
        while (row < end) & (found_inf == 0):
            bad = ~is_finite(tl.load(grad_ptr + row.to(tl.int64) * width + columns, mask=inside, other=0.0))
            if POOLED:
                found_inf = _any_bag_is_used(
                    tl.load(column_features_ptr + columns, mask=inside, other=0), row, bad, batch
                )
            else:
                found_inf = _any_lookup_is_used(row + 0 * columns, bad, batch)
            row += 1
    if weights_ptr is not None:
        for first in range(tile.to(tl.int64) * WEIGHTS_AT_ONCE, n, tl.num_programs(0).to(tl.int64) * WEIGHTS_AT_ONCE):
            lookups = first + tl.arange(0, WEIGHTS_AT_ONCE)
            bad_weights = ~is_finite(tl.load(weights_ptr + lookups, mask=lookups < n, other=0.0))
            if _any(bad_weights):
                found_inf |= _any_lookup_is_used(lookups, bad_weights, batch)
    if found_inf:
        tl.store(factor_ptr, tl.full([], NAN_BITS, tl.int32).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize_on_alignment=["factor_ptr"])
def count_step(factor_ptr: tl.tensor, steps_ptr: tl.tensor, skipped_steps_ptr: tl.tensor) -> None:
    """Adds 1 to steps if factor is finite, and otherwise to skipped_steps. All are scalars."""
    taken = is_finite(tl.load(factor_ptr)).to(tl.int64)
    tl.atomic_add(steps_ptr, taken, sem="relaxed")
    tl.atomic_add(skipped_steps_ptr, 1 - taken, sem="relaxed")
