"""How CSV and TSV are laid out, for documents and vectors alike: the delimiter, the rows, and titles above them."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import module_from_spec
from itertools import dropwhile
from typing import Any, NamedTuple

DELIMITERS = "\t;|,"  # the comma is last, since it may be a decimal one

# csv's limit on a field, 128 KiB, is the module's own. So that the program's stays as it is, this is a second instance.
_spec: Any = sys.modules["_csv"].__spec__
unlimited_csv: Any = module_from_spec(_spec)
_spec.loader.exec_module(unlimited_csv)
unlimited_csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    line: int  # its last, from 1
    cells: list[str]
    spelling: str


def delimiters_in(text: str) -> list[str]:
    """Those that most lines have, outside quotes."""
    lines = [line for line in re.sub(r'"[^"]*"', "x", text).splitlines() if line.strip()]
    return [each for each in DELIMITERS if sum(each in line for line in lines) > len(lines) / 2]


def rows_of(lines: Iterable[str], delimiter: str, quoting: int = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    """Those that are not blank, without the white space around their cells."""
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line)
        return line.strip() if delimiter == " " else line

    reader = unlimited_csv.reader(map(take, lines), delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield Row(reader.line_num, cells, "".join(taken))
        taken.clear()


def below_titles(rows: Sequence[Row], is_data: Callable[[str], bool] = lambda cell: False) -> list[Row]:
    """A title is text in the first cell alone, above a wider table."""
    if not any(any(row.cells[1:]) for row in rows):
        return list(rows)
    return list(dropwhile(lambda row: not any(row.cells[1:]) and not is_data(row.cells[0]), rows))


def may_be_several_rows(spelling: str, delimiter: str, width: int) -> bool:
    """Whether a row spans lines that would each be a whole row, if quotes were just text."""
    counts = (line.count(delimiter) for line in io.StringIO(spelling, newline="") if line.strip())
    return next(counts, None) == next(counts, None) == width - 1 and all(count == width - 1 for count in counts)
