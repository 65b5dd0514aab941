"""Which rank holds which rows. Every rank works this out alike, from the tables' sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelproof._utils.validation import check_choice, check_integer
from kernelproof.gpu.jit import ceil_div
from kernelproof.tbe.layout import Layout, listed

SHARDINGS = ("auto", "table", "row")
IMBALANCE = 1.25  # "auto" cuts tables until no rank holds more than this many times the mean


@dataclass(frozen=True)
class Placement:
    """Row i of table t is on rank `first_ranks[t] + i // blocks[t]`. A whole table is one block."""

    layout: Layout
    size: int  # ranks
    first_ranks: tuple[int, ...]
    blocks: tuple[int, ...]

    def rows(self, table: int, rank: int) -> range:
        block, part = self.blocks[table], rank - self.first_ranks[table]
        return range(self.layout.rows[table])[part * block : (part + 1) * block] if part >= 0 else range(0)

    def is_cut(self, table: int) -> bool:
        return self.blocks[table] < self.layout.rows[table]

    @cached_property
    def cuts_a_feature(self) -> bool:
        return any(map(self.is_cut, self.layout.feature_tables))

    @cached_property
    def tables(self) -> list[list[int]]:
        """By rank, those that it has rows of."""
        return [[table for table in range(len(self.blocks)) if self.rows(table, rank)] for rank in range(self.size)]

    @cached_property
    def features(self) -> list[list[int]]:
        """By rank, those that look its tables up."""
        numbered = list(enumerate(self.layout.feature_tables))
        return [[feature for feature, table in numbered if table in held] for held in map(set, self.tables)]

    @cached_property
    def local_layouts(self) -> list[Layout]:
        """By rank. Only a sample's own rank knows its bags' lengths, so means are pooled as sums."""
        layout, layouts = self.layout, []
        for rank, (tables, features) in enumerate(zip(self.tables, self.features, strict=True)):
            shapes = [(len(self.rows(table, rank)), layout.widths[table]) for table in tables]
            numbers = {table: number for number, table in enumerate(tables)}
            feature_tables = tuple(numbers[layout.feature_tables[feature]] for feature in features)
            if not features:  # a spare row that is never looked up lets an idle rank take the same steps as the rest
                shapes, feature_tables = [*shapes, (1, min(layout.widths))], (len(shapes),)
            rows, widths = zip(*shapes, strict=True)
            layouts.append(Layout(rows, widths, feature_tables, "sum" if layout.pooled else "none"))
        return layouts


def validate_placement(layout: Layout, sharding: Any, size: int) -> Placement:
    count = len(layout.rows)
    wishes = [sharding] * count if isinstance(sharding, str) else listed("sharding", sharding)
    if len(wishes) != count:
        raise ValueError(f"sharding must have an entry for each of the {count} tables, not {len(wishes)}")
    for table, wish in enumerate(wishes):
        name = "sharding" if isinstance(sharding, str) else f"sharding[{table}]"
        if isinstance(wish, str):
            check_choice(name, wish, SHARDINGS)
        else:
            check_integer(f"{name}, as a rank,", wish, 0, size - 1)

    elements = [rows * width for rows, width in layout.shapes]
    largest_first = sorted(range(count), key=lambda table: -elements[table])
    while True:
        placement, loads = _deal(layout, wishes, largest_first, size)
        fullest = loads.index(max(loads))
        whole = [table for table in largest_first if (wishes[table], placement.first_ranks[table]) == ("auto", fullest)]
        if not whole or loads[fullest] * size <= IMBALANCE * sum(elements):
            return placement
        wishes[whole[0]] = "row"


def _deal(layout: Layout, wishes: Sequence[Any], order: Sequence[int], size: int) -> tuple[Placement, list[int]]:
    """Tables whose place is given go first, then each other one to the emptiest rank. Also gives the ranks' loads."""
    first_ranks, blocks, loads = [0] * len(wishes), list(layout.rows), [0] * size
    for table in sorted(order, key=lambda table: wishes[table] in ("auto", "table")):
        rows, wish = layout.rows[table], wishes[table]
        if wish == "row":
            blocks[table] = ceil_div(rows, size)  # as `DTensor` cuts
        else:
            first_ranks[table] = loads.index(min(loads)) if isinstance(wish, str) else int(wish)
        for rank, first_row in enumerate(range(0, rows, blocks[table]), first_ranks[table]):
            loads[rank] += min(blocks[table], rows - first_row) * layout.widths[table]
    return Placement(layout, size, tuple(first_ranks), tuple(blocks)), loads
