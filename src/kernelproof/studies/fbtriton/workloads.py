"""What a workload is, and how one is scaled to fit."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

SCALED = " (scaled)"


class Limits(NamedTuple):
    table_bytes: int
    elements: int  # the looked-up and pooled numbers of one batch, which bound its time and everyone's scratch memory
    tables: int | None = None  # on a CPU, each costs several calls to torch


@dataclass(frozen=True)
class Workload:
    """Tables of fp16, and the recipe for a batch of bags. Indices are uniform unless a field says otherwise."""

    name: str
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    bags: tuple[int, ...]  # each table's mean bag length
    batch: int
    skew: float = 0.0  # Zipf's exponent
    runs: tuple[int, int] | None = None  # the fewest and the most lookups of each row that is used at all
    text: bool = False  # bags are windows of the corpus: tokens for even tables, bigrams for odd ones
    ragged: bool = False  # bag lengths are uniform from zero to twice the mean
    weighted: bool = False

    def __str__(self) -> str:
        return self.name

    @classmethod
    def alike(cls, name: str, *, tables: int, rows: int, width: int, bag: int, **others: Any) -> "Workload":
        return cls(name, (rows,) * tables, (width,) * tables, (bag,) * tables, **others)

    @property
    def tables(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.widths, strict=True))

    @property
    def table_bytes(self) -> int:
        return 2 * sum(rows * width for rows, width in self.tables)

    @property
    def output_bytes(self) -> int:
        return 4 * self.batch * sum(self.widths)

    @property
    def elements(self) -> int:
        """A narrow row counts as 128 wide, since its lookup must still be sorted; an output is held several times."""
        return self.batch * sum(
            bag * max(width, 128) + 8 * width for bag, width in zip(self.bags, self.widths, strict=True)
        )

    def within(self, limits: Limits) -> "Workload":
        """Halves the batch and the largest tables until they fit. Small tables keep their size."""
        kept = slice(limits.tables)
        fitted = replace(self, rows=self.rows[kept], widths=self.widths[kept], bags=self.bags[kept])
        while fitted.table_bytes > limits.table_bytes and (most := max(fitted.rows) // 2):
            fitted = replace(fitted, rows=tuple(min(rows, most) for rows in fitted.rows))
        while fitted.batch > 1 and (fitted.elements > limits.elements or fitted._lacks_rows()):
            fitted = replace(fitted, batch=fitted.batch // 2)
        return fitted

    def scaled(self, limits: Limits) -> "Workload":
        """`within`, under another name if anything changed, so that it is never taken for the full-size workload."""
        fitted = self.within(limits)
        return self if fitted == self else replace(fitted, name=self.name + SCALED)

    def _lacks_rows(self) -> bool:
        return self.runs is not None and self.batch * max(self.bags) > self.runs[0] * min(self.rows)
