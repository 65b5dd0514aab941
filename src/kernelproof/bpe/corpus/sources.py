"""Finds out what a file is, and reads it as UTF-8 whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

TEXT, JSON_LINES, PARQUET = FORMATS = "text", "jsonl", "parquet"

_FORMAT_OF_SUFFIX = {".jsonl": JSON_LINES, ".ndjson": JSON_LINES, ".json": JSON_LINES, ".parquet": PARQUET}
_PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to be skipped
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}
_UNPACK: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "zstd": lambda file: import_arrow("pyarrow").CompressedInputStream(file, "zstd"),
    "bzip2": bz2.open,
    "xz": lzma.open,
}
_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_HEAD_BYTES = 4096
_DECODED_AT_ONCE = 1 << 20

# What cannot be decoded becomes the byte 0xFF, so it is found, by its line, as any other that is not UTF-8.
_AS_BAD_UTF8 = "kernelproof.as-bad-utf8"
codecs.register_error(_AS_BAD_UTF8, lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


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
            stream = _UNPACK[self.compression](file) if self.compression else file
            yield stream if self.encoding == "utf-8" else io.BufferedReader(_Recoded(stream, self.encoding)), file

    @contextmanager
    def damage_named(self, *others: type[Exception]) -> Iterator[None]:
        damage = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, *others)
        try:
            yield
        except damage as error:
            if isinstance(error, OSError) and error.errno:
                raise ValueError(f"{self.name} cannot be read: {os.strerror(error.errno)}") from error
            kind = self.compression or (PARQUET if self.format == PARQUET else self.encoding)
            raise ValueError(f"{self.name} is damaged, cut short or not {kind}: {error}") from error


def inspect(name: str | os.PathLike[str], format: str | None, encoding: str | None) -> Source:
    path, name = Path(name).expanduser().resolve(), os.fspath(name)
    if not path.exists():
        raise ValueError(f"there is no file {name}")
    facts = path.stat()
    if not stat.S_ISREG(facts.st_mode):
        raise ValueError(f"{name} is a folder: name its files" if path.is_dir() else f"{name} is not a regular file")
    source = Source(name, str(path), facts.st_size, facts.st_mtime_ns)
    head = _head(source)
    if compression := next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None):
        head = _head(source := replace(source, compression=compression))
    format = format or (PARQUET if head.startswith(b"PAR1\x15") else _format_by_name(name))
    if format != PARQUET:
        return replace(source, format=format, encoding=_encoding(name, head, format, encoding))
    if compression:
        raise ValueError(f"{name} is Parquet inside {compression}, which cannot be read in parts: unpack it first")
    return replace(source, format=format)


def check_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding must be one that Python has, such as cp1252, not {encoding!r}") from None


def import_arrow(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise ValueError("Parquet and zstd need pyarrow: run `pip install pyarrow`") from None


def _head(source: Source) -> bytes:
    with source.opened() as (stream, _):
        return stream.read(_HEAD_BYTES)


def _format_by_name(name: str) -> str:
    path = Path(name.lower())
    return _FORMAT_OF_SUFFIX.get((path.with_suffix("") if path.suffix in _PACKED_SUFFIXES else path).suffix, TEXT)


def _encoding(name: str, head: bytes, format: str, given: str | None) -> str:
    if found := next((encoding for encoding, marks in _MARKS.items() if head.startswith(marks)), given):
        return found
    if format == JSON_LINES:
        return json.detect_encoding(head)
    if b"\0" in head:
        raise ValueError(
            f"{name} holds NUL bytes, so it is binary, or UTF-16 without a byte-order mark. "
            "If it is text, name its encoding, such as utf-16-le or utf-8"
        )
    return "utf-8"


class _Recoded(io.RawIOBase):
    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)(_AS_BAD_UTF8)
        self._ready = memoryview(b"")
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready and not self._ended:
            data = self._stream.read(_DECODED_AT_ONCE)
            self._ended = not data
            self._ready = memoryview(self._decoder.decode(data, self._ended).encode(errors="surrogateescape"))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size
