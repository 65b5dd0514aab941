"""Reads the caller's offsets and indices, and trusts neither."""

import triton
import triton.language as tl


@triton.jit
def load_bags(
    offsets_ptr: tl.tensor, bags: tl.tensor, live: tl.tensor, bag_count: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each bag's start and length, and its errors: one if it is invalid, and one for each lookup left outside."""
    starts = tl.load(offsets_ptr + bags, mask=live, other=0)
    ends = tl.load(offsets_ptr + bags + 1, mask=live, other=0)
    broken = (starts < 0) | (ends < starts) | (ends > n)
    starts, ends = tl.where(broken, 0, starts).to(tl.int32), tl.where(broken, 0, ends).to(tl.int32)
    outside = tl.where(live & (bags == 0), starts, 0) + tl.where(live & (bags == bag_count - 1), n - ends, 0)
    return starts, ends - starts, tl.where(broken, 1, outside)


@triton.jit
def feature_of(
    lookups: tl.tensor, offsets_ptr: tl.tensor, n: tl.tensor, batch: tl.tensor, feature_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The last feature that starts at or before each lookup, and whether the lookup is in any."""
    feature, span = tl.zeros(lookups.shape, tl.int32), feature_count
    while span > 1:
        half = span // 2
        feature += tl.where(tl.load(offsets_ptr + (feature + half) * batch) <= lookups, half, 0)
        span -= half
    return feature, (tl.load(offsets_ptr) <= lookups) & (lookups < tl.load(offsets_ptr + feature_count * batch)) & (
        lookups < n
    )


@triton.jit
def in_range(indices: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return indices.to(tl.int64).to(tl.uint64) < rows.to(tl.uint64)


@triton.jit
def report(errors: tl.tensor, error_count_ptr: tl.tensor, error_flag_ptr: tl.tensor) -> None:
    """The flag is in pinned memory, where the host can read it without waiting."""
    if errors > 0:
        tl.atomic_add(error_count_ptr, errors.to(tl.int64), sem="relaxed")
        tl.store(error_flag_ptr, 1)
