"""Streams that undo a file's compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, BinaryIO, TextIO

_CHUNK_BYTES = 1 << 18

# What cannot be decoded becomes the byte 0xFF, so it is found, by its line, as any other that is not UTF-8.
_AS_BAD_UTF8 = "kernelproof.as-bad-utf8"
codecs.register_error(_AS_BAD_UTF8, lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


def decompressed(file: BinaryIO, compression: str | None) -> Any:
    if compression is None:
        return file
    if compression == "gzip":
        return gzip.open(file)
    if compression == "zstd":
        return import_arrow("pyarrow").CompressedInputStream(file, "zstd")
    start = bz2.BZ2Decompressor if compression == "bzip2" else lzma.LZMADecompressor
    return io.BufferedReader(_Joined(_every_stream(file, start)))


def as_utf8(stream: BinaryIO, encoding: str) -> BinaryIO:
    return stream if encoding == "utf-8" else io.BufferedReader(_Joined(_recoded(stream, encoding)))


def as_text(stream: BinaryIO, encoding: str) -> TextIO:
    """With its line ends as they are, and bad bytes as surrogates. Dropping it leaves `stream` open."""
    chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
    return io.TextIOWrapper(io.BufferedReader(_Joined(chunks)), encoding, "surrogateescape", newline="")


def import_arrow(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise ValueError("Parquet and zstd need pyarrow: run `pip install pyarrow`") from None


def _every_stream(file: BinaryIO, start: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take a later stream that is damaged or padded for the file's end."""
    data = b""
    while data or (data := file.read(_CHUNK_BYTES)):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not data and not (data := file.read(_CHUNK_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            yield stream.decompress(data, _CHUNK_BYTES)
            data = b""
        data = stream.unused_data


def _recoded(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
    return (text.encode(errors="surrogateescape") for text in codecs.iterdecode(chunks, encoding, _AS_BAD_UTF8))


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(ready))
        buffer[:size], self._ready = ready[:size], ready[size:]
        return size
