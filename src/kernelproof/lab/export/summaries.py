"""Stored tables as a reader wants them: timings summarised with their intervals, and nothing said twice."""

import pandas as pd

from kernelproof.lab.bench.stats import is_timings, milliseconds

_PARTS_OF_A_CASE = ["n", "k", "d", "batch", "dtype", "data"]  # its name spells them out
_ALSO_SET = ("case", "work", "sweep", "size", "slots", "bytes", "clock")  # may follow the contender
_ALSO_MEASURED = ("gb_per_second", "peak_bytes", "process_seconds", "allocation", "copies", "kernels")


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    if "case" in table and set(_PARTS_OF_A_CASE) <= set(table):
        table = table.drop(columns=_PARTS_OF_A_CASE)
    return without_empty_columns(timings(table) if is_timings(table) else table)


def workload_columns(samples: pd.DataFrame) -> list[str]:
    """Those that say what was timed, and how."""
    before = list(samples.columns[: samples.columns.get_loc("contender")])
    return list(dict.fromkeys([*before, *(name for name in _ALSO_SET if name in samples)]))


def timings(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each workload and contender: the median, its 95% interval, and medians of the other measures."""
    keys = workload_columns(samples)
    table = milliseconds(samples, keys).rename(columns={"median": "median ms", "low": "95% low", "high": "95% high"})
    groups = samples.groupby([*keys, "contender"], sort=False, dropna=False)
    table = table.assign(**{name: groups[name].median().to_numpy() for name in _ALSO_MEASURED if name in samples})
    return table[sorted(table, key=lambda name: name == "clock")]


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, (table.notna() & (table.astype(str) != "")).any()]
