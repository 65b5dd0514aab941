"""Finds out what a file is: its compression, format and encoding."""

import codecs
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from kernelproof.bpe.corpus import streams
from kernelproof.gpu.files import absolute, encoding_of

TEXT, JSON_LINES, PARQUET = FORMATS = "text", "jsonl", "parquet"

_FORMAT_OF_SUFFIX = dict.fromkeys([".jsonl", ".jsonlines", ".jl", ".ndjson", ".json"], JSON_LINES) | {
    ".parquet": PARQUET
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to be skipped
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}
_UNSUPPORTED = {
    "a zip archive": rb"PK\x03\x04",
    "a tar archive": rb"(?s).{257}ustar(\x0000|  \x00)",
    "compressed with lz4": rb"\x04\x22\x4d\x18",
    "an Arrow file": rb"ARROW1\x00|\xff\xff\xff\xff",
}
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    path: str
    size: int
    modified_ns: int
    format: str = TEXT
    compression: str | None = None
    encoding: str = "utf-8"

    @property
    def is_seekable(self) -> bool:
        """Whether its text lies in the file byte for byte."""
        return self.compression is None and self.encoding == "utf-8"

    def check_unchanged(self) -> None:
        with self.damage_named():
            now = Path(self.path).stat()
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise ValueError(f"{self.name} changed while it was being read")

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Its UTF-8, and the file beneath."""
        with self.damage_named(), Path(self.path).open("rb") as file:
            file.seek(start)
            yield streams.as_utf8(streams.unpacked(file, self.compression), self.encoding), file

    @contextmanager
    def damage_named(self, *others: type[Exception]) -> Iterator[None]:
        damage: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, *others)
        try:
            yield
        except damage as error:
            if isinstance(error, OSError) and error.errno:
                raise ValueError(f"{self.name} cannot be read: {os.strerror(error.errno)}") from error
            kind = self.compression or (PARQUET if self.format == PARQUET else self.encoding)
            raise ValueError(f"{self.name} is damaged, cut short or not {kind}: {error}") from error


def inspect(name: str | os.PathLike[str], format: str | None, encoding: str | None, field: str = "text") -> Source:
    path, name = absolute(name), os.fspath(name)
    try:
        facts = path.stat()
    except FileNotFoundError:
        raise ValueError(f"there is no file {name}") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}") from error
    if not path.is_file():
        raise ValueError(f"{name} is a folder: name its files" if path.is_dir() else f"{name} is not a regular file")
    source = Source(name, str(path), facts.st_size, facts.st_mtime_ns)
    head = _head(source)
    if compression := _matching(_MAGIC, head):
        head = _head(source := replace(source, compression=compression))
    if kind := _matching(_UNSUPPORTED, head):
        raise ValueError(f"{name} is {kind}, which is not supported: unpack or convert it first")
    if head and not compression and name.lower().endswith(_PACKED_SUFFIXES):
        raise ValueError(f"{name} is not compressed as its name says. If it is whole, rename it")
    format = format or _format(name, head, field)
    if format != PARQUET:
        found = encoding_of(head, encoding or (None if format == JSON_LINES else "utf-8"))
        if format == TEXT and not encoding and found == "utf-8" and b"\0" in head:
            raise ValueError(
                f"{name} holds NUL bytes, so it is binary, or UTF-16 without a byte-order mark. "
                "If it is text, name its encoding, such as utf-16-le or utf-8"
            )
        return replace(source, format=format, encoding=found.removesuffix("-sig"))
    if compression:
        raise ValueError(f"{name} is Parquet inside {compression}, which cannot be read in parts: unpack it first")
    return replace(source, format=format)


def check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding must be one that Python has, such as cp1252, not {encoding!r}") from None


def _head(source: Source) -> bytes:
    with source.opened() as (stream, _):
        return stream.read(_HEAD_BYTES)


def _matching(magics: dict[str, bytes], head: bytes) -> str | None:
    return next((kind for kind, magic in magics.items() if re.match(magic, head)), None)


def _format(name: str, head: bytes, field: str) -> str:
    if head.startswith(b"PAR1\x15"):
        return PARQUET
    path = Path(name.lower())
    format = _FORMAT_OF_SUFFIX.get((path.with_suffix("") if path.suffix in _PACKED_SUFFIXES else path).suffix, TEXT)
    start = head.decode(encoding_of(head, None), "replace").lstrip()
    if format == TEXT and re.match(rf'\{{.*"{re.escape(field)}"\s*:', start):
        raise ValueError(f"{name} looks like JSON Lines, but is not named so: give its format, jsonl or text")
    if format == JSON_LINES and start.startswith("["):
        raise ValueError(f"{name} is a JSON array, and JSON Lines has one object a line: `jq -c '.[]'` converts it")
    return format
