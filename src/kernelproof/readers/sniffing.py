"""Whether text under a name that says nothing of records holds them after all."""

import csv
import io
import json
import re
from collections import Counter

from kernelproof.readers.delimited import DELIMITERS, Row, below_titles, delimiters_in, rows_of

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_OBJECT = rf"\{{\s*{_STRING}\s*:"
_ARRAY = re.compile(rf'\[\s*{_OBJECT}|\[\s*{_STRING}\s*(?:,\s*"|\]\s*\Z)|\[\s*\[\s*{_STRING}\s*[,\]]')
_WORD = re.compile(r"(?:[^\W\d][\w.-]*)?")
_NAME = re.compile(r"(?:[^\W\d][\w.-]*(?: [\w.-]+){0,3})?")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_QUOTED_CELL = re.compile(r'"(?!"")(?:[^"]|"")*"\s*')  # and not a docstring
_TITLES = 3
_FEWEST_ROWS = 3  # that tell a table from prose with as many commas in each line
_EVEN = 0.9  # the share of a table's rows that have its width; the rest may be broken


def has_enough_rows(start: str) -> bool:
    """Whether a table would show in `start`, even below titles. A line break within quotes may be a cell's."""
    unquoted = re.sub(r'"[^"]*"?', "x", start)
    return sum(bool(line.strip()) for line in unquoted.splitlines()) > _TITLES + _FEWEST_ROWS


def is_json_lines(start: str, is_cut: bool) -> bool:
    """`is_cut` says that the file goes on after `start`."""
    if re.match(_OBJECT, start):
        return not re.match(r"\{[ \t]*[\r\n]", start)
    lines = [line for line in start.split("\n") if line.strip()]
    whole = lines[:-1] if is_cut else lines
    return len(lines) > 1 and all(line[0] in '"[{' for line in lines) and all(map(_is_json, whole))


def is_json(start: str) -> bool:
    return bool(re.match(_OBJECT, start) or _ARRAY.match(start))


def table_delimiter(start: str, is_cut: bool, field: str) -> str | None:
    def rows(delimiter: str, quoting: int = csv.QUOTE_MINIMAL) -> list[Row]:
        return list(rows_of(io.StringIO(start, newline=""), delimiter, quoting))

    for delimiter in DELIMITERS:
        if delimiter in start and _has_header(rows(delimiter), delimiter, is_cut, field):
            return delimiter
    for delimiter in delimiters_in(start):
        whole = rows(delimiter)[: -1 if is_cut else None]
        unquoted = rows(delimiter, csv.QUOTE_NONE)[: -1 if is_cut else None] if delimiter == "\t" else []
        if _has_columns(whole, delimiter) or _has_columns(unquoted, delimiter):
            return delimiter
    return "," if _is_one_column(rows(","), field) else None


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _has_header(rows: list[Row], delimiter: str, is_cut: bool, field: str) -> bool:
    """One with the field, or one of names above rows as wide."""
    table = below_titles(rows)
    if not table or not any(table[0].cells[1:]) or len(rows) - len(table) > _TITLES:
        return False
    header, *body = table
    has_field = field.casefold() in map(str.casefold, header.cells)
    is_even = bool(body) and all(len(row.cells) == len(header.cells) for row in body[: -1 if is_cut else None])
    if _is_spaced(header, delimiter):
        return has_field and is_even and all(map(_WORD.fullmatch, header.cells))
    is_named = all(map(_NAME.fullmatch, header.cells)) and all(header.cells[1:])
    return has_field or (is_even and is_named and header is rows[0])


def _has_columns(rows: list[Row], delimiter: str) -> bool:
    """Rows of one width, with or without a header. Where they are spaced as prose is, one column must be numbers."""
    if len(rows) < 2:
        return False
    ((width, count),) = Counter(len(row.cells) for row in rows).most_common(1)
    even = [row for row in rows if len(row.cells) == width]
    columns = list(zip(*(row.cells for row in even), strict=True))
    filled = sum(sum(map(bool, cells)) > count / 2 for cells in columns)
    if count < _EVEN * len(rows) or filled < 2 or len(below_titles(rows[: _TITLES + 1])[0].cells) != width:
        return False
    if not any(_is_spaced(row, delimiter) for row in even):
        return True
    return count >= _FEWEST_ROWS and any(all(map(_NUMBER.fullmatch, cells[1:])) for cells in columns)


def _is_one_column(rows: list[Row], field: str) -> bool:
    """The field above its cells, or another name above cells that are quoted wherever they have a comma."""
    if len(rows) < 2 or len(rows[0].cells) > 1:
        return False
    if rows[0].cells[0] == field:
        return True
    has_quotes = any(_QUOTED_CELL.fullmatch(row.spelling) for row in rows[1:])
    return has_quotes and bool(_NAME.fullmatch(rows[0].cells[0])) and all(len(row.cells) == 1 for row in rows)


def _is_spaced(row: Row, delimiter: str) -> bool:
    """As after a comma in prose."""
    return delimiter != "\t" and f"{delimiter} " in re.sub(r'"[^"]*"', "", row.spelling)
