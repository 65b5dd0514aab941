"""The tables' sizes, and where each feature's result goes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from kernelproof._utils.validation import check_choice, check_integer

MAX_ROWS = 2**31 - 1  # in one table
MAX_WIDTH = 2048
POOLINGS = ("sum", "mean", "none")


@dataclass(frozen=True)
class Layout:
    rows: tuple[int, ...]  # by table
    widths: tuple[int, ...]
    feature_tables: tuple[int, ...]
    pooling: str

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.widths, strict=True))

    @property
    def pooled(self) -> bool:
        return self.pooling != "none"

    @cached_property
    def columns(self) -> tuple[int, ...]:
        """Each feature's first column in the output."""
        widths = [self.widths[table] * self.pooled for table in self.feature_tables]
        return tuple(accumulate(widths[:-1], initial=0))

    @cached_property
    def out_width(self) -> int:
        return self.columns[-1] + self.widths[self.feature_tables[-1]]

    @cached_property
    def unit(self) -> int:
        """Every result starts at a multiple of this many elements."""
        return math.gcd(*self.widths)


def validate_layout(tables: Any, feature_table_map: Any, pooling: str | None) -> Layout:
    check_choice("pooling", pooling, (*POOLINGS, None))
    rows, widths = [], []
    for number, table in enumerate(listed("tables", tables)):
        sizes = listed(f"tables[{number}]", table)
        if len(sizes) != 2:
            raise ValueError(f"tables[{number}] must be a pair (rows, width), not {table!r}")
        check_integer(f"tables[{number}]: rows", sizes[0], 1, MAX_ROWS)
        check_integer(f"tables[{number}]: width", sizes[1], 1, MAX_WIDTH)
        rows.append(int(sizes[0]))
        widths.append(int(sizes[1]))
    features = range(len(rows)) if feature_table_map is None else listed("feature_table_map", feature_table_map)
    for feature, table in enumerate(features):
        check_integer(f"feature_table_map[{feature}]", table, 0, len(rows) - 1)
    layout = Layout(tuple(rows), tuple(widths), tuple(map(int, features)), pooling or "none")
    if not layout.pooled and len(set(widths)) > 1:
        raise ValueError(f"tables: without pooling they must all be equally wide, not {sorted(set(widths))}")
    return layout


def listed(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | dict | set):
        raise TypeError(f"{name} must be a list or tuple, not {value!r}")
    if not (items := list(value)):
        raise ValueError(f"{name} is empty")
    return items
