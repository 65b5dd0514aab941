"""A file's format, by its name. One whose contents say otherwise is refused, and never read as prose."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from kernelproof.readers import sniffing

FORMATS = "text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet"
TEXT, JSON_LINES, JSON, CSV, TSV, UNQUOTED_TSV, PARQUET = FORMATS
DEFAULT_FIELD = "text"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], TEXT),
    **dict.fromkeys([".jsonl", ".jsonlines", ".jl", ".ndjson"], JSON_LINES),
    **{".json": JSON, ".csv": CSV, ".tsv": TSV, ".tab": TSV, ".parquet": PARQUET},
}
_NOT_A_RECORD_PER_LINE = re.compile(r'\[|\{[ \t]*[\r\n]\s*"|\{[^\n]*\}\r\{')  # an array; indented; CR line ends


def by_name(name: str) -> str | None:
    path = PurePath(name.lower())
    return _FORMAT_OF_SUFFIX.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def choose(name: str, start: str, is_cut: bool, given: str | None, field: str) -> str:
    """For a file of text that begins with `start`, and goes on if that `is_cut`."""
    format, start = given or by_name(name) or TEXT, start.lstrip()
    if format == JSON or (format == JSON_LINES and not given):  # each often goes by the other's name
        return JSON if _NOT_A_RECORD_PER_LINE.match(start) else JSON_LINES
    if format == TEXT and not given and (likely := _records_in(start, is_cut, field)):
        kind = "JSON Lines" if likely == JSON_LINES else likely.upper()
        need = {JSON_LINES: ", if each is an object", JSON: ""}.get(likely, ", under a header")
        raise ValueError(
            f"{name} looks like {kind}, but is not named so: give --format {likely} for a document per record{need}, "
            "or --format text for one of the whole file"
        )
    return format


def columns_named(names: Sequence[str], field: str) -> list[int]:
    """Those named as the field is, or else in another case."""
    alike = [at for at, name in enumerate(names) if name.casefold() == field.casefold()]
    return [at for at in alike if names[at] == field] or alike


def _records_in(start: str, is_cut: bool, field: str) -> str | None:
    if sniffing.is_json_lines(start, is_cut):
        return JSON_LINES
    if sniffing.is_json(start):
        return JSON
    delimiter = sniffing.table_delimiter(start, is_cut, field)
    return delimiter and (TSV if delimiter == "\t" else CSV)
