"""A file's format, by its name. One whose contents say otherwise is refused, and never read as prose."""

import csv
import io
import re
from pathlib import PurePath

FORMATS = "text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet"
TEXT, JSON_LINES, JSON, CSV, TSV, UNQUOTED_TSV, PARQUET = FORMATS
DEFAULT_FIELD = "text"
DELIMITERS = ",;\t|"
PACKED_SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], TEXT),
    **dict.fromkeys([".jsonl", ".jsonlines", ".jl", ".ndjson"], JSON_LINES),
    **{".json": JSON, ".csv": CSV, ".tsv": TSV, ".tab": TSV, ".parquet": PARQUET},
}
_OBJECT = r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:'
_STRINGS = r'\[\s*"(?:[^"\\\n]|\\.)*"\s*(?:,\s*"|\]\s*\Z)'
_NOT_A_RECORD_PER_LINE = re.compile(r'\[|\{[ \t]*[\r\n]\s*"|\{[^\n]*\}\r\{')  # an array; indented; CR line ends
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w.-]*)?")


def by_name(name: str) -> str | None:
    path = PurePath(name.lower())
    return _FORMAT_OF_SUFFIX.get((path.with_suffix("") if path.suffix in PACKED_SUFFIXES else path).suffix)


def choose(name: str, start: str, given: str | None, field: str) -> str:
    """For a file of text that begins with `start`."""
    format, start = given or by_name(name) or TEXT, start.lstrip()
    if format == JSON or (format == JSON_LINES and not given):  # each often goes by the other's name
        return JSON if _NOT_A_RECORD_PER_LINE.match(start) else JSON_LINES
    if format == TEXT and not given and (likely := _records_in(start, field)):
        raise ValueError(
            f"{name} looks like {'JSON Lines' if likely == JSON_LINES else likely.upper()}, but is not named so: "
            f"give --format {likely} for a document per record, or --format text for one of the whole file"
        )
    return format


def _records_in(start: str, field: str) -> str | None:
    if re.match(_OBJECT, start):
        return JSON if re.match(r"\{[ \t]*[\r\n]", start) else JSON_LINES
    if re.match(rf"\[\s*{_OBJECT}|{_STRINGS}", start):
        return JSON
    delimiter = next((each for each in DELIMITERS if _is_table(start, each, field)), None)
    return delimiter and (TSV if delimiter == "\t" else CSV)


def _is_table(start: str, delimiter: str, field: str) -> bool:
    """Whether a header comes first, or under a title: one with the field, or one of names above rows as wide."""
    if delimiter not in start:
        return False
    rows = [row for row in csv.reader(io.StringIO(start, newline=""), delimiter=delimiter) if row]
    at = next((at for at, row in enumerate(rows[:4]) if any(row[1:])), None)
    if at is None:
        return False
    header, *body = rows[at:]
    if field.casefold() in map(str.casefold, header):
        return not any(cell.startswith(" ") for cell in header)  # as after a comma in prose
    is_even = {len(row) for row in body[:-1] or body} == {len(header)}  # the last may be cut short
    return at == 0 and is_even and all(map(_COLUMN_NAME.fullmatch, header))
