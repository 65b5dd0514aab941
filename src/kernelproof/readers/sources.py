"""Finds out what a file is: its compression, format and encoding."""

import codecs
import dataclasses
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from kernelproof._utils.io import absolute, encoding_of
from kernelproof._utils.validation import check_choice
from kernelproof.readers import formats, sniffing, streams
from kernelproof.readers.formats import DEFAULT_FIELD, JSON, JSON_LINES, PARQUET, TEXT

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to be skipped
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}
_UNSUPPORTED = {
    "a zip archive or an Office file": rb"PK\x03\x04",
    "a tar archive": rb"(?s).{257}ustar(\x0000|  \x00)",
    "compressed with lz4": rb"\x04\x22\x4d\x18",
    "compressed with lzip": rb"LZIP\x01",
    "compressed with legacy lzma": rb"\x5d\0\0..\xff{8}",
    "compressed with Unix compress": rb"\x1f\x9d",
    "a 7z archive": rb"7z\xbc\xaf",
    "encrypted Parquet": rb"(?s)PARE.{0,3}\0",
    "an Arrow file": rb"ARROW1\x00|\xff\xff\xff\xff",
}
_INTACT = {  # what the decoders say of a file that may be whole, and the true cause
    "requires too much memory": "has a zstd window above 128 MiB, as from `zstd --long`, which pyarrow cannot read: "
    "unpack it with `zstd -d --long=31`, or pack it again without `--long`",
    "Dictionary mismatch": "needs the zstd dictionary that it was packed with: unpack it with `zstd -d -D`",
    "Invalid or unsupported options": "uses an xz filter that this Python lacks: unpack it with `xz -d`",
    "not start with BOM": "has no byte-order mark, so its encoding needs a byte order, as in --encoding utf-16-le",
}
_UNSUPPORTED_FEATURE = re.compile("not (yet )?(implemented|supported|built)|encrypt|size limit", re.IGNORECASE)
_HEAD_BYTES = 4096
_START_BYTES = (_HEAD_BYTES, 1 << 14, 1 << 16, 1 << 18, 1 << 20)


@dataclass(frozen=True)
class Source:
    """The fields in its repr are stored in manifests and fingerprints, so one more would make a run start over."""

    name: str  # as the user gave it
    path: str
    size: int
    modified_ns: int
    format: str = TEXT
    compression: str | None = None
    encoding: str = "utf-8"
    is_format_given: bool = dataclasses.field(default=False, repr=False)

    @property
    def is_seekable(self) -> bool:
        """Whether its text lies in the file byte for byte."""
        return self.compression is None and self.encoding == "utf-8"

    def is_blank(self) -> bool:
        with self.opened() as (stream, _):
            texts = codecs.iterdecode(iter(lambda: stream.read(_HEAD_BYTES), b""), "utf-8", "replace")
            return not any(text.replace("\ufeff", "").strip() for text in texts)

    def check_unchanged(self) -> None:
        with self.translating_errors():
            now = Path(self.path).stat()
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise ValueError(f"{self.name} changed while it was being read")

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Its UTF-8, and the file beneath."""
        with self.translating_errors(), Path(self.path).open("rb") as file:
            file.seek(start)
            yield streams.as_utf8(streams.decompressed(file, self.compression), self.encoding), file

    @contextmanager
    def translating_errors(self, *others: type[Exception]) -> Iterator[None]:
        damage: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, *others)
        try:
            yield
        except MemoryError:  # Arrow's is also one of `others`
            raise
        except damage as error:
            if isinstance(error, OSError) and error.errno:
                raise ValueError(f"{self.name} cannot be read: {os.strerror(error.errno)}") from error
            if cause := next((cause for words, cause in _INTACT.items() if words in str(error)), None):
                raise ValueError(f"{self.name} {cause}") from error
            if self.format == PARQUET and _UNSUPPORTED_FEATURE.search(str(error)):
                raise ValueError(f"{self.name} cannot be read by this pyarrow: {error}") from error
            kind = self.compression or (PARQUET if self.format == PARQUET else self.encoding)
            raise ValueError(f"{self.name} is damaged, cut short or not {kind}: {error}") from error


def inspect_all(
    names: Iterable[str | os.PathLike[str]],
    format: str | None = None,
    encoding: str | None = None,
    field: str | None = None,
) -> list[Source]:
    """A `field` shows that records are expected, so plain text is then refused unless named as such."""
    check_choice("format", format, (None, *formats.FORMATS))
    encoding = None if encoding is None else _checked_encoding(encoding)
    found = [_inspect(name, format, encoding, DEFAULT_FIELD if field is None else field) for name in names]
    _refuse_repeats(found)
    plain = [source for source in found if source.format == TEXT]
    doubtful = plain if len(plain) == len(found) else [each for each in plain if not formats.by_name(each.name)]
    if field is not None and doubtful:
        raise ValueError(
            f"the field {field!r} is given, but {doubtful[0].name} is read as plain text, which has no fields. "
            "If it holds records, name their format, such as --format csv or --format jsonl"
        )
    return found


def _refuse_repeats(found: list[Source]) -> None:
    seen: dict[object, Source] = {}
    for source in found:
        with source.translating_errors():
            facts = Path(source.path).stat()
        identity = facts.st_dev, facts.st_ino or source.path  # some file systems give no inode numbers
        if (first := seen.setdefault(identity, source)) is not source:
            raise ValueError(f"{first.name} and {source.name} are the same file, so every document would come twice")


def _inspect(name: str | os.PathLike[str], format: str | None, encoding: str | None, field: str) -> Source:
    path, name = absolute(name), os.fspath(name)
    try:
        facts = path.stat()
    except FileNotFoundError:
        raise ValueError(f"there is no file {name}") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}") from error
    if not path.is_file():
        raise ValueError(f"{name} is a folder: name its files" if path.is_dir() else f"{name} is not a regular file")
    source = Source(name, str(path), facts.st_size, facts.st_mtime_ns, is_format_given=format is not None)
    head = _head(source)
    if compression := _matching(_MAGIC, head):
        head = _head(source := replace(source, compression=compression))
    if kind := _matching(_UNSUPPORTED, head):
        raise ValueError(f"{name} is {kind}, which is not supported: unpack or convert it first")
    if head and not compression and name.lower().endswith(formats.COMPRESSED_SUFFIXES):
        raise ValueError(f"{name} is not compressed as its name says. If it is whole, rename it")
    if (format or (PARQUET if head.startswith(b"PAR1\x15") else formats.by_name(name))) == PARQUET:
        if compression:
            raise ValueError(f"{name} is Parquet inside {compression}, which cannot be read in parts: unpack it first")
        return replace(source, format=PARQUET)
    format = formats.choose(name, *_start(source, head, encoding_of(head, encoding)), format, field)
    found = encoding_of(head, encoding or (None if format in (JSON, JSON_LINES) else "utf-8"))
    if not encoding and found == "utf-8" and b"\0" in head and format not in (JSON, JSON_LINES):
        raise ValueError(
            f"{name} holds NUL bytes, so it is binary, or UTF-16 without a byte-order mark. "
            "If it is text, name its encoding, such as --encoding utf-16-le or --encoding utf-8"
        )
    return replace(source, format=format, encoding=found.removesuffix("-sig"))


def _checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding must be one that Python has, such as cp1252, not {encoding!r}") from None


def _head(source: Source, size: int = _HEAD_BYTES) -> bytes:
    with source.opened() as (stream, _):
        return stream.read(size)


def _start(source: Source, head: bytes, encoding: str) -> tuple[str, bool]:
    """Enough text to tell records from prose, and whether the file goes on."""
    for size in _START_BYTES:
        head = head if size == _HEAD_BYTES else _head(source, size)
        start, is_cut = head.decode(encoding, "replace"), len(head) == size
        if not is_cut or sniffing.has_enough_rows(start):
            break
    return start, is_cut


def _matching(magics: dict[str, bytes], head: bytes) -> str | None:
    return next((kind for kind, magic in magics.items() if re.match(magic, head)), None)
