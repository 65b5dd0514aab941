"""Medians, means and ratios of medians, with 95% bootstrap intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, measured: "Estimate | float") -> "Estimate":
        """A plain number, such as a count, has no spread."""
        estimate = cls(*map(float, measured if isinstance(measured, tuple) else (measured,) * 3))
        if not estimate.low <= estimate.value <= estimate.high:  # also true of NaN
            raise ValueError(f"expected numbers with low <= value <= high, got {estimate}")
        return estimate


def median(values: ArrayLike) -> Estimate:
    return _estimate(*_bootstrap(values, seed=0))


def mean(values: ArrayLike) -> Estimate:
    """For scores, where most differences are zero and a median would hide the rest."""
    return _estimate(*_bootstrap(values, seed=0, statistic=np.mean))


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Estimate:
    """The ratio of two medians."""
    (top, tops), (bottom, bottoms) = _bootstrap(numerator, seed=0), _bootstrap(denominator, seed=1)
    return _estimate(top / bottom, tops / bottoms)


def is_timings(table: pd.DataFrame) -> bool:
    """Whether it holds samples as `measure` returns them."""
    return {"contender", "sample", "seconds"} <= set(table)


def summarize(samples: pd.DataFrame, by: str | Sequence[str] = (), of: str = "seconds") -> pd.DataFrame:
    """A row per provider and group: median, low, high and the number of samples."""
    keys = [*([by] if isinstance(by, str) else by), "contender"]
    rows = [(*key, *median(group), len(group)) for key, group in samples.groupby(keys, sort=False, dropna=False)[of]]
    return pd.DataFrame(rows, columns=[*keys, "median", "low", "high", "samples"])


def milliseconds(samples: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """`summarize` of the times, in milliseconds."""
    return summarize(samples.assign(ms=samples["seconds"] * 1e3), by, of="ms")


def speedup(samples: pd.DataFrame, contender: str, over: str) -> Estimate:
    """How many times faster `contender` is than `over`, on samples of a single workload."""
    return ratio(_seconds(samples, over), _seconds(samples, contender))


def speedups(samples: pd.DataFrame, over: str, by: str | Sequence[str]) -> pd.DataFrame:
    """A row per provider and group in which `over` was timed too: speedup, low, high."""
    keys = [by] if isinstance(by, str) else list(by)
    rows = [
        (*key, name, *speedup(group, name, over))
        for key, group in samples.groupby(keys, sort=False, dropna=False)
        for name in group["contender"].unique()
        if name != over and (group["contender"] == over).any()
    ]
    return pd.DataFrame(rows, columns=[*keys, "contender", "speedup", "low", "high"])


def break_even(samples: pd.DataFrame, contender: str, over: str, by: str) -> Estimate:
    """The size from which `contender` stays level with `over` or ahead, interpolated on log scales.

    Infinite if it is behind at the largest size. If it is never behind, the smallest size measured is only an upper
    bound, so the interval reaches down to zero.
    """
    curve = speedups(samples[samples["contender"].isin([contender, over])], over, by).sort_values(by)
    if curve.empty:
        raise ValueError(f"{contender!r} and {over!r} were never timed at the same {by}")
    sizes = curve[by].to_numpy(float)
    value, low, high = (_crossing(sizes, curve[column].to_numpy(float)) for column in ("speedup", "high", "low"))
    return Estimate(max(value, float(sizes[0])), low, max(high, float(sizes[0])))


def _crossing(sizes: NDArray[np.float64], ratios: NDArray[np.float64]) -> float:
    behind = np.flatnonzero(ratios < 1)
    if behind.size == 0:
        return 0.0
    if behind[-1] == len(sizes) - 1:
        return math.inf
    around = slice(behind[-1], behind[-1] + 2)
    return float(np.exp(np.interp(0, np.log(ratios[around]), np.log(sizes[around]))))


def _seconds(samples: pd.DataFrame, contender: str) -> pd.Series:
    seconds = samples.loc[samples["contender"] == contender, "seconds"]
    if seconds.empty:
        raise ValueError(f"no samples of {contender!r}; there are {list(samples['contender'].unique())}")
    return seconds


def _bootstrap(
    values: ArrayLike, seed: int, statistic: Callable[..., Any] = np.median
) -> tuple[float, NDArray[np.float64]]:
    """The statistic, and that of each resample. Seeded, so that stored samples always give the same interval."""
    array = np.asarray(values, dtype=float)
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError("values: expected at least one sample, all of them finite")
    resamples = np.random.default_rng(seed).choice(array, (RESAMPLES, array.size))
    return float(statistic(array)), statistic(resamples, axis=1)


def _estimate(value: float, resampled: NDArray[np.float64]) -> Estimate:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))
