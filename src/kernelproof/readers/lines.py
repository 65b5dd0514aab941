"""Plain text, where a file is one document, and JSON Lines. Both are bytes that can be cut only at certain places."""

import codecs
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from kernelproof.readers import records
from kernelproof.readers.arrow import find_line_ends, from_json_lines, load_json_reader
from kernelproof.readers.json_reader import DECODER, kind_of, text_of
from kernelproof.readers.records import (
    NOT_IN_ENCODING,
    Allocator,
    BadRecord,
    Batch,
    Block,
    BrokenRecordError,
    Bytes,
    Part,
    is_utf8,
)
from kernelproof.readers.sources import Source

_SEARCHED_BYTES = (4 << 10, 256 << 10, 16 << 20)  # for the end of a part; with none found, it runs on into the next
_COUNT_CHUNK_BYTES = 16 << 20
_COPY_CHUNK_BYTES = 16 << 10  # for `rfind`, which a view lacks. Other threads wait during the copy
_BOM_BYTES = len(codecs.BOM_UTF8)
_CONTEXT = 16  # bytes on either side of a place that decide whether it is a cut

LastCut: TypeAlias = Callable[[bytes | memoryview], int]  # its offset, or 0 if there is none


class _LineReader(ABC):
    last_cut: LastCut

    @abstractmethod
    def check_length(self, data: Bytes, uncut: int, part: Part, line: int) -> None:
        """May refuse `data`, which is longer than the limit. Its first `uncut` bytes are known to have no cut."""

    def is_empty(self, source: Source) -> bool:
        return source.is_blank()

    def parts(self, source: Source, size: int) -> list[Part]:
        edges = [0]
        if source.is_seekable and source.size > size:
            with source.opened() as (file, _):
                for start in range(size, source.size - size // 4, size):
                    for searched in _SEARCHED_BYTES:
                        file.seek(start)
                        if cut := self.last_cut(file.read(min(searched, size // 4))):
                            edges.append(start + cut)
                            break
        return [Part(source, start, end, end - start) for start, end in pairwise([*edges, source.size])]

    def blocks(self, part: Part, size: int, allocate: Allocator) -> Iterator[Block]:
        left = part.size if part.source.is_seekable else sys.maxsize
        rest, line = bytearray(), 0
        at_start = is_first = part.start == 0
        with part.source.opened(part.start) as (stream, file):
            while True:
                wanted = min(max(size, len(rest)), left)  # doubling keeps a long record's copies linear
                data = allocate(len(rest) + wanted)
                data[: len(rest)] = np.frombuffer(rest, np.uint8)
                got = stream.readinto(data[len(rest) :].data)  # type: ignore[attr-defined]
                has_bom = at_start and data[: min(got, _BOM_BYTES)].tobytes() == codecs.BOM_UTF8
                data = data[_BOM_BYTES * has_bom : len(rest) + got]
                left, at_start = left - got, False
                uncut = max(len(rest) - _CONTEXT, 0)
                if len(data) > records.MAX_RECORD_BYTES:
                    self.check_length(data, uncut, part, line)
                if got < wanted or not left:
                    block = self._block(data, line, part.size, part.end == part.source.size)
                    yield block._replace(starts_file=is_first)
                    return
                if cut := self.last_cut(data[uncut:].data):
                    cut += uncut
                rest, data = bytearray(data[cut:].data), data[:cut]
                if cut:
                    block = self._block(data, line, file.tell() - part.start, False)
                    yield block._replace(starts_file=is_first)
                    line, is_first = line + block.lines, False
                self.shorten(rest)

    def shorten(self, uncut: bytearray) -> None:  # noqa: B027
        """May drop what is past the limit."""

    def lines_before(self, part: Part) -> int:
        with part.source.opened() as (file, _):
            steps = pairwise([*range(0, part.start, _COUNT_CHUNK_BYTES), part.start])
            return sum(_count_lines(file.read(end - start)) for start, end in steps)

    def _block(self, data: Bytes, first_line: int, bytes_read: int, ends_file: bool) -> Block:
        return Block(data, len(data), first_line, _count_lines(data), bytes_read, ends_file)


class TextReader(_LineReader):
    def __init__(self, last_cut: LastCut) -> None:
        self.last_cut = last_cut

    def check_length(self, data: Bytes, uncut: int, part: Part, line: int) -> None:
        start = 0
        while len(data) - start > records.MAX_RECORD_BYTES:
            first = max(start, uncut)
            if not (cut := self.last_cut(data[first : start + records.MAX_RECORD_BYTES + _CONTEXT].data)):
                problem = f"no place in the next {records.MAX_RECORD_BYTES:,} bytes can be cut without changing the ids"
                line += self.lines_before(part) + _count_lines(data[:start])
                raise ValueError(str(BrokenRecordError(part.source, line + 1, problem)))
            start = first + cut

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        if not check_utf8 or is_utf8(data := block.data.tobytes()):
            return Batch(block.data, [], block.ends_file, not block.starts_file)
        numbered = enumerate(data.split(b"\n"), block.first_line)
        bad_records = [BadRecord(number, NOT_IN_ENCODING) for number, line in numbered if not is_utf8(line)]
        repaired = bytearray(data.decode(errors="replace").encode())
        return Batch(np.frombuffer(repaired, np.uint8), bad_records, block.ends_file, not block.starts_file)


class JsonLinesReader(_LineReader):
    def __init__(self, field: str, skip_broken: bool = False) -> None:
        self._field, self._skip_broken, self._has_arrow = field, skip_broken, load_json_reader()
        self.last_cut = _after_last_line

    def check_length(self, data: Bytes, uncut: int, part: Part, line: int) -> None:
        """`batch` would say the same, but only once the line has been read to its end."""
        if not self._skip_broken and not _after_last_line(data[uncut : records.MAX_RECORD_BYTES + 1].data):
            raise BrokenRecordError(part.source, self.lines_before(part) + line + 1, records.too_long())

    def shorten(self, uncut: bytearray) -> None:
        del uncut[records.MAX_RECORD_BYTES + 1 :]  # still too long, so `batch` reports it

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        if self._has_arrow and not check_utf8 and (column := from_json_lines(block.data, self._field, block.line_ends)):
            return Batch(column, [])
        texts, bad_records = [], []
        for number, line in enumerate(block.data.tobytes().split(b"\n"), block.first_line):
            try:
                if (text := self._text(line)) is not None:
                    texts.append(text)
            except ValueError as error:
                bad_records.append(BadRecord(number, str(error)))
        return Batch(texts, bad_records)

    def _block(self, data: Bytes, first_line: int, bytes_read: int, ends_file: bool) -> Block:
        line_ends = find_line_ends(data)
        return Block(data, len(data), first_line, len(line_ends), bytes_read, ends_file, line_ends=line_ends)

    def _text(self, line: bytes) -> str | None:
        if len(line) > records.MAX_RECORD_BYTES:
            raise ValueError(records.too_long())
        try:
            spelled = line.decode().removeprefix("\ufeff")  # files joined by `cat` have a BOM at each seam
            if not spelled or spelled.isspace():
                return None
            record = DECODER.decode(spelled)
        except UnicodeDecodeError:
            raise ValueError(NOT_IN_ENCODING) from None
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not one JSON object ({error.msg}: column {error.pos + 1})") from None
        except RecursionError:
            # Arrow may read deeper, and the result must not depend on whether the line's neighbours are clean.
            if self._has_arrow and (column := from_json_lines(np.frombuffer(line, np.uint8), self._field)):
                return column.data.tobytes().decode(errors="replace")
            raise ValueError("it is nested too deeply") from None
        if not isinstance(record, dict):
            raise ValueError(f"it is {kind_of(record)}, where JSON Lines has one object per line")
        return text_of(record, self._field)


def _after_last_line(data: bytes | memoryview) -> int:
    for start in reversed(range(0, len(data), _COPY_CHUNK_BYTES)):
        if cut := bytes(data[start : start + _COPY_CHUNK_BYTES]).rfind(b"\n") + 1:
            return start + cut
    return 0


def _count_lines(data: bytes | Bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # unlike `count`, lets other threads run
