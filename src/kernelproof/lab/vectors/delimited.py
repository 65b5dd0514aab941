"""Vectors from CSV and TSV, a line each. An error's message follows the file's name."""

import json
import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof._utils.io import encoding_of
from kernelproof.lab.vectors.arrays import some_of
from kernelproof.lab.vectors.columns import SAMPLE_ROWS, Column, data_columns, stacked
from kernelproof.readers.delimited import Row, below_titles, delimiters_in, may_be_several_rows, rows_of

SURELY_A_HEADER = 32  # columns: no vector of that many counts up from 0 or 1
_WHOLE = re.compile(r"[+-]?\d+")
_NUMERIC = re.compile(r"[^\w\[]*\d")  # at its start
_TOTAL = re.compile(r"(grand )?total|sum", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_FLAGS = {"True": 1.0, "TRUE": 1.0, "true": 1.0, "False": 0.0, "FALSE": 0.0, "false": 0.0}


def read_csv(file: Path, choice: str | None, rows: int | None) -> NDArray[Any]:
    with file.open("rb") as raw:
        encoding = encoding_of(raw.read(4))
    # Numbers are ASCII, so text in an old code page can garble only names, and columns that are left out.
    with file.open(encoding=encoding, errors="replace", newline="") as text:
        head = list(islice(text, SAMPLE_ROWS))
        delimiter = next(iter(delimiters_in("".join(head))), " ")  # np.savetxt uses spaces
        lines = rows_of(chain(head, text), delimiter)
        sample = list(islice(lines, SAMPLE_ROWS))
        comma = delimiter != "," and _has_decimal_commas(sample)
        names, sample = _names_and_data(sample, comma)
        by_column = zip(*(_of_width(row, len(names), delimiter) for row in sample), strict=True)
        columns = [_described(name, column, comma) for name, column in zip(names, by_column, strict=True)]
        places = data_columns(file, columns, choice)

        def vector(row: Row) -> NDArray[np.float64]:
            cells = _of_width(row, len(names), delimiter)
            read = _vector if columns[places[0]].kind == "vectors" else _number
            values = [read(cells[place], comma) for place in places]
            if None in values:
                place = places[values.index(None)]
                raise ValueError(
                    f"has {cells[place][:40]!r} on line {row.line}, in the column {names[place]!r}, where a number "
                    f"should be. To read only some columns, write {file.name}:FIRST..LAST"
                )
            return np.array(values, np.float64).ravel()

        found, last = {}, sample[0]
        for last in islice(chain(sample, lines), rows):
            found[f"line {last.line}"] = vector(last)
    vectors = stacked(list(found.values()), found)
    if any(map(_TOTAL.match, last.cells)) and np.allclose(vectors[:-1].sum(0), vectors[-1:], rtol=1e-3):
        raise ValueError(f"has the columns' totals on line {last.line}: delete that line")
    return vectors


def _has_decimal_commas(sample: Sequence[Row]) -> bool:
    found = [(row.line, cell) for row in sample for cell in row.cells if "," in cell and _number(cell, True)]
    if found and all(_THOUSANDS.fullmatch(cell) for _, cell in found):
        raise ValueError(f"has {found[0][1]!r} on line {found[0][0]}, where the comma may mark decimals or thousands")
    return bool(found)


def _names_and_data(sample: list[Row], comma: bool) -> tuple[list[str], list[Row]]:
    """Without a header, the columns are numbered from 1."""
    sample = below_titles(sample, lambda cell: _is_value(cell, comma))
    if not sample:
        raise ValueError("holds no vectors")
    first, rest = sample[0].cells, sample[1:]
    if not _is_header(sample[0], rest, comma):
        return [str(place + 1) for place in range(len(first))], sample
    if not rest:
        raise ValueError("holds no vectors")
    names = first[1:] if first[0] == "#" else [first[0].removeprefix("# "), *first[1:]]  # np.savetxt's mark
    if len(names) + 1 == len(rest[0].cells):  # R leaves out the name of the index column
        names = ["", *names]
    # An index comes first, and may lack a name. Any other column without one is known by its number.
    return names[:1] + [name or str(place) for place, name in enumerate(names[1:], 2)], rest


def _is_header(row: Row, rest: Sequence[Row], comma: bool) -> bool:
    values = [cell for cell in row.cells if _is_value(cell, comma)]
    if not values:
        return True
    if len(values) < 2 or not all(map(_WHOLE.fullmatch, values)):
        return False
    # pandas numbers the columns that have no names.
    steps = np.diff([float(value) for value in values])
    counts = int(values[0]) in (0, 1) and (steps == 1).all()
    below = [(name, cell) for other in rest for name, cell in zip(row.cells, other.cells, strict=False)]
    named = any(not _is_value(name, comma) and _is_value(cell, comma) for name, cell in below[: len(row.cells)])
    only_whole_line = bool(rest) and not any(_WHOLE.fullmatch(cell) for name, cell in below if _is_value(name, comma))
    if counts and (named or only_whole_line or len(values) >= SURELY_A_HEADER):
        return True
    if counts or (only_whole_line and (steps > 0).all()):
        raise ValueError(
            f"has {some_of(values)} on line {row.line}, which may be a header or a vector. "
            "Put names on the first line, such as x0, x1"
        )
    return False


def _of_width(row: Row, width: int, delimiter: str) -> list[str]:
    if '"' in row.spelling and may_be_several_rows(row.spelling, delimiter, width) and width > 1:
        raise ValueError(
            f"has a quoted cell, up to line {row.line}, that spans lines which could each be a row. "
            "Remove the quotes if they are just text, or else the line ends inside them"
        )
    if len(row.cells) < width or any(row.cells[width:]):
        raise ValueError(f"has {len(row.cells)} cells on line {row.line}, but {width} on its first line")
    return row.cells[:width]


def _described(name: str, cells: Sequence[str], comma: bool) -> Column:
    """Bad cells among numbers must be errors, and not drop the column. A few numbers among words are words."""
    if any(_vector(cell, comma) for cell in cells):
        return Column(name, "vectors")
    numbers = [_number(cell, comma) for cell in cells]
    words = [cell for cell, found in zip(cells, numbers, strict=True) if found is None and not _NUMERIC.match(cell)]
    if len(set(words)) > len(cells) - len(words):
        return Column(name, "other")
    return Column(name, "numbers", np.array(numbers, np.float64))


def _is_value(cell: str, comma: bool) -> bool:
    return _number(cell, comma) is not None or _vector(cell, comma) is not None


def _number(cell: str, comma: bool) -> float | None:
    if "_" in cell or (comma and "." in cell):  # Python would read 1_2 as 12, and the point may mark thousands
        return None
    try:
        return float(cell.replace(",", ".") if comma else cell)
    except ValueError:
        return _FLAGS.get(cell)


def _vector(cell: str, comma: bool) -> list[float] | None:
    """As pandas writes a column of lists."""
    try:
        return [float(item) for item in json.loads(cell)] if cell.startswith("[") else None
    except (TypeError, ValueError):
        return None
