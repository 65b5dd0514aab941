"""Amdahl's law: what speeding up one part does for the whole."""

import math
from numbers import Real
from typing import Any


def gain(share: float, speedup: float) -> float:
    """How many times faster the whole becomes when `share` of its time runs `speedup` times faster."""
    remaining = time_after(1, share, speedup)
    return 1 / remaining if remaining else math.inf


def time_after(request_ms: float, share: float, speedup: float) -> float:
    """request_ms · (1 − share + share / speedup). An infinite speed-up gives the limit."""
    if not (_is_number(request_ms) and 0 < request_ms < math.inf):
        raise ValueError(f"request_ms: expected a time above 0, got {request_ms!r}")
    if not (_is_number(share) and 0 <= share <= 1):
        raise ValueError(f"share: expected a fraction from 0 to 1, such as 0.4 for 40%, got {share!r}")
    if not (_is_number(speedup) and speedup > 0):
        raise ValueError(f"speedup: expected a ratio above 0, such as 4 for four times as fast, got {speedup!r}")
    return request_ms * (1 - share + share / speedup)


def describe(request_ms: float, share: float, speedup: float) -> str:
    after, limit = time_after(request_ms, share, speedup), time_after(request_ms, share, math.inf)
    return (
        f"{speedup:.4g}× on {share * request_ms:.4g} of {request_ms:.4g} ms leaves {after:.4g} ms: "
        f"the request runs at {gain(share, speedup):.3g}× its old speed. No kernel can take it below {limit:.4g} ms."
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
