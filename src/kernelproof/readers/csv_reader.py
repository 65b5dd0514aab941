"""One column of CSV or TSV, where a row is a document.

The UTF-8 is parsed as Latin-1, so that lengths are in bytes, and each row is decoded on its own.
"""

import codecs
import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, Self

from kernelproof.readers import formats, records, streams
from kernelproof.readers.delimited import DELIMITERS, Row, may_be_several_rows, rows_of, unlimited_csv
from kernelproof.readers.records import BadRecord, BrokenRecordError, Part
from kernelproof.readers.sequential import Record, SequentialReader
from kernelproof.readers.sources import Source

_HEADER_ROWS, _HEADER_BYTES = 100, 1 << 20  # within which the header must lie
_NO_DELIMITER = "\u0100"  # never in Latin-1
_BOM = codecs.BOM_UTF8.decode("latin-1")
_SINGLE_LINES, _STRETCH_BYTES = 64, 1 << 16  # past so many lines, a cell is taken in stretches
_REREADS = 4  # of the bytes so far, in all, after open quotes. More could take quadratic time


class _Header(NamedTuple):
    cells: list[str]
    column: int
    lines: int  # up to its end
    dialect: dict[str, Any]


class CsvReader(SequentialReader):
    def __init__(self, field: str) -> None:
        self._field = field

    def parts(self, source: Source, size: int) -> list[Part]:
        self._header(source)  # so that a wrong column is refused before anything is written
        return super().parts(source, size)

    def records(self, source: Source, stream: BinaryIO) -> Iterator[Record]:
        if not (header := self._header(source)):
            return
        lines, width = _Lines(stream, source.format != formats.UNQUOTED_TSV), len(header.cells)
        for _ in range(header.lines):
            lines.start_row()
            heading = next(lines).removeprefix(_BOM).rstrip()
        blank = f" \t\r\n{header.dialect['delimiter']}"
        has_tabs = header.dialect["delimiter"] == "\t" or (width == 1 and source.format == formats.TSV)
        may_be_unquoted = has_tabs and not source.is_format_given
        rows = unlimited_csv.reader(lines, strict=True, **header.dialect)
        while True:
            line = lines.start_row()
            try:
                row = next(rows)
            except StopIteration:
                return
            except OverflowError:
                yield (
                    BadRecord(line, records.too_long() + ", or a quote that is never closed" * lines.is_quoted),
                    lines.size,
                )
                if (last := lines.pass_over_row()) is None:
                    raise ValueError(str(BrokenRecordError(source, line + 1, "a quote is never closed"))) from None
                if last > line:
                    yield BadRecord(last, f"it ends the record that is too long, from line {line + 1} on"), 1
                continue
            except unlimited_csv.Error:
                problem = _quote_problem(source)
                if lost := lines.retry_after_first():
                    problem += f"; it takes the next {lost:,} lines with it"
                yield BadRecord(line, problem), lines.size
                continue
            spelled = "".join(lines.row)
            if may_be_unquoted and len(lines.row) > 1 and may_be_several_rows(spelled, "\t", width):
                raise ValueError(
                    f"{source.name}, line {line + 1}: a quoted cell spans lines that could each be a row. Give "
                    "--format tsv if it is one cell, or --format tsv-unquoted if quotes are just text here"
                )
            if not spelled.strip(blank):
                continue
            if width > 1 and (not any(row) or spelled.removeprefix(_BOM).rstrip() == heading):  # `cat` repeats it
                continue
            if len(row) != width:
                yield BadRecord(line, f"it has {len(row):,} cell(s), and the header has {width:,}"), lines.size
            elif not records.is_utf8(spelled.encode("latin-1")):
                yield BadRecord(line, records.NOT_IN_ENCODING), lines.size
            else:
                yield row[header.column].encode("latin-1").decode(), lines.size

    def _header(self, source: Source) -> _Header | None:
        """None if the file is blank. The delimiter is the one that makes the field a column."""
        if source.is_blank():
            return None
        with source.opened() as (stream, _):
            start = stream.read(_HEADER_BYTES).decode("utf-8-sig", "replace")
        lines = list(islice(io.StringIO(start, newline=""), 10 * _HEADER_ROWS))
        delimiters = "\t" if source.format == formats.UNQUOTED_TSV else DELIMITERS
        quoting = csv.QUOTE_NONE if source.format == formats.UNQUOTED_TSV else csv.QUOTE_MINIMAL
        tables = {each: list(islice(rows_of(lines, each, quoting), _HEADER_ROWS)) for each in delimiters}
        found = [(row, delimiter) for delimiter, rows in tables.items() if (row := self._header_among(rows))]
        if not found:
            names = max((rows[0].cells for rows in tables.values() if rows), key=len, default=[])
            raise ValueError(
                f"{source.name} needs a header with the column {self._field!r}, and starts with "
                f"{[name[:40] for name in names[:20]]}: choose the column with --field NAME"
                + ", or the file's --encoding NAME"
                * any("\ufffd" in name for name in names)
            )
        (end, cells, _), delimiter = min(found, key=lambda each: (each[0].line, -len(each[0].cells)))
        column, *others = formats.columns_named(cells, self._field)
        if others:
            raise ValueError(f"{source.name}, line {end}: the header has the column {self._field!r} more than once")
        dialect = {
            "delimiter": delimiter if len(cells) > 1 else _NO_DELIMITER,  # nothing shows which, or needs one
            "quoting": quoting,
            "skipinitialspace": 0 < lines[end - 1].count(f"{delimiter} ") == len(cells) - 1,
        }
        return _Header(cells, column, end, dialect)

    def _header_among(self, rows: list[Row]) -> Row | None:
        """Only narrower rows are taken for titles: else a cell that spells the field would pass for the header."""
        widest = 0
        for at, (_, cells, _) in enumerate(rows):
            width = max(number for number, cell in enumerate(cells, 1) if cell)
            if formats.columns_named(cells, self._field):
                fits_body = not at or all(len(below.cells) == len(cells) for below in rows[at + 1 : at + 2])
                return rows[at] if width > widest and fits_body else None
            widest = max(widest, width)
        return None


def _quote_problem(source: Source) -> str:
    problem = "a quote is never closed, or is closed before the end of its cell"
    return (
        f"{problem}. If quotes are just text here, give --format tsv-unquoted"
        if source.format == formats.TSV
        else problem
    )


class _Lines:
    """Feeds csv's reader, and keeps the lines of the row that it is in. Raises OverflowError past the limit."""

    def __init__(self, stream: BinaryIO, has_quotes: bool) -> None:
        self._stream, self._has_quotes = streams.as_text(stream, "latin-1"), has_quotes
        self._again: list[io.StringIO] = []  # a stack of what comes before the rest of the stream
        self._first = self._read = self._reread = 0
        self.row: list[str] = []
        self.size = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        in_long_cell = len(self.row) >= _SINGLE_LINES and not self._again
        if not (line := self._next_stretch() if in_long_cell else self._next_line()):
            raise StopIteration
        self.row.append(line)
        self.size += len(line)
        if self.size > records.MAX_RECORD_BYTES and self.size - _end_of(line) > records.MAX_RECORD_BYTES:
            raise OverflowError
        return line

    def start_row(self) -> int:
        """Returns its line, from 0."""
        self._first += self._lines_in_row()
        self.row, self.size = [], 0
        return self._first

    def retry_after_first(self) -> int:
        """An open quote has swallowed the rows after it, so they are read again. Returns how many lines are not."""
        later = self.size - len(self.row[0])
        if self._reread + later > _REREADS * self._read:
            return self._lines_in_row() - 1
        self._reread += later
        self._again.append(io.StringIO("".join(self.row[1:]), newline=""))
        del self.row[1:]
        return 0

    @property
    def is_quoted(self) -> bool:
        """Whether the row so far ends inside quotes."""
        return self._has_quotes and sum(line.count('"') for line in self.row) % 2 == 1

    def pass_over_row(self) -> int | None:
        """The rest of one that is too long. Returns its last line, or None if its quote is never closed."""
        is_quoted, piece = self.is_quoted, self.row[-1]
        self._first += self._lines_in_row() - 1
        self.row = [""]
        while is_quoted or not _end_of(piece):
            if not (following := self._next_line()):
                return None if is_quoted else self._first
            self._first += bool(_end_of(piece))
            is_quoted ^= self._has_quotes and following.count('"') % 2 == 1
            piece = following
        return self._first

    def _lines_in_row(self) -> int:
        if len(self.row) <= _SINGLE_LINES:
            return len(self.row)
        text = "".join(self.row)
        return text.count("\n") + text.count("\r") - text.count("\r\n") + (not _end_of(text))

    def _next_stretch(self) -> str:
        """Many lines at once, unless one of them could end the cell."""
        self._read += len(stretch := self._stream.read(_STRETCH_BYTES))
        stretch += self._next_line()
        if '"' not in stretch.replace('""', ""):
            return stretch
        self._again.append(io.StringIO(stretch, newline=""))
        return self._next_line()

    def _next_line(self) -> str:
        """Or as much of it as shows that it is too long."""
        while self._again:
            if line := self._again[-1].readline():
                return line
            self._again.pop()
        line = self._stream.readline(records.MAX_RECORD_BYTES + 2)
        self._read += len(line)
        return line


def _end_of(line: str) -> int:
    """The length of its line end."""
    return line.endswith(("\r", "\n")) + line.endswith("\r\n")
