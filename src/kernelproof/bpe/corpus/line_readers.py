"""Plain text, where a file is one document, and JSON Lines. Both are bytes that can be cut only at certain places."""

import codecs
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from kernelproof.bpe.corpus import records
from kernelproof.bpe.corpus.columns import find_line_ends, from_json_lines, load_json_reader
from kernelproof.bpe.corpus.records import Batch, Block, BrokenRecordError, Fault, Part, Room
from kernelproof.bpe.corpus.sources import Source
from kernelproof.bpe.cuts import Cuts
from kernelproof.bpe.texts import Bytes

_SEARCHED_BYTES = (4 << 10, 256 << 10, 16 << 20)  # for the end of a part; with none found, it runs on into the next
_COUNTED_AT_ONCE = 16 << 20
_COPIED_AT_ONCE = 16 << 10  # for `rfind`, which a view lacks. Other threads wait during the copy
_MARK_BYTES = len(codecs.BOM_UTF8)
_NOT_IN_ENCODING = "it has bytes that are not text in the file's encoding, which is UTF-8 unless another is named"
_JSON_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class _LineReader(ABC):
    @abstractmethod
    def last_cut(self, data: bytes | memoryview) -> int:
        """Or 0 if there is none."""

    @abstractmethod
    def shorten(self, uncut: bytearray, part: Part, line: int) -> None:
        """Deals with bytes that have outgrown the limit without a cut."""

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

    def blocks(self, part: Part, size: int, room: Room) -> Iterator[Block]:
        left = part.size if part.source.is_seekable else sys.maxsize
        rest, line, at_start = bytearray(), 0, part.start == 0
        with part.source.opened(part.start) as (stream, file):
            while True:
                wanted = min(max(size, len(rest)), left)  # doubling keeps a long record's copies linear
                data = room(len(rest) + wanted)
                data[: len(rest)] = np.frombuffer(rest, np.uint8)
                got = stream.readinto(data[len(rest) :].data)  # type: ignore[attr-defined]
                has_mark = at_start and data[: min(got, _MARK_BYTES)].tobytes() == codecs.BOM_UTF8
                data = data[_MARK_BYTES * has_mark : len(rest) + got]
                left, at_start = left - got, False
                if got < wanted or not left:
                    yield self._block(data, line, part.size, part.end == part.source.size)
                    return
                cut = self.last_cut(data.data)
                rest, data = bytearray(data[cut:].data), data[:cut]
                if cut:
                    yield (block := self._block(data, line, file.tell() - part.start, False))
                    line += block.lines
                if len(rest) > records.MAX_RECORD_BYTES:
                    self.shorten(rest, part, line)

    def lines_before(self, part: Part) -> int:
        with part.source.opened() as (file, _):
            steps = pairwise([*range(0, part.start, _COUNTED_AT_ONCE), part.start])
            return sum(_count_lines(file.read(end - start)) for start, end in steps)

    def _block(self, data: Bytes, first_line: int, bytes_read: int, ends_file: bool) -> Block:
        return Block(data, len(data), first_line, _count_lines(data), bytes_read, ends_file)


class TextReader(_LineReader):
    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts

    def last_cut(self, data: bytes | memoryview) -> int:
        return self._cuts.last(data)

    def shorten(self, uncut: bytearray, part: Part, line: int) -> None:
        problem = f"no place in the next {records.MAX_RECORD_BYTES:,} bytes can be cut without changing the ids"
        raise ValueError(str(BrokenRecordError(part.source, self.lines_before(part) + line + 1, problem)))

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        if not check_utf8:
            return Batch(block.data, [], block.ends_file)
        data = block.data.tobytes()
        numbered = enumerate(data.split(b"\n"), block.first_line)
        faults = [Fault(number, _NOT_IN_ENCODING) for number, line in numbered if not _is_utf8(line)]
        mended = bytearray(data.decode(errors="replace").encode())
        return Batch(np.frombuffer(mended, np.uint8), faults, block.ends_file)


class JsonLinesReader(_LineReader):
    def __init__(self, field: str) -> None:
        self._field, self._has_arrow = field, load_json_reader()
        # Numbers are never used, and `int` refuses very long ones.
        self._decode = json.JSONDecoder(parse_int=float).decode

    def last_cut(self, data: bytes | memoryview) -> int:
        for start in reversed(range(0, len(data), _COPIED_AT_ONCE)):
            if cut := bytes(data[start : start + _COPIED_AT_ONCE]).rfind(b"\n") + 1:
                return start + cut
        return 0

    def shorten(self, uncut: bytearray, part: Part, line: int) -> None:
        del uncut[records.MAX_RECORD_BYTES + 1 :]  # still too long, so `batch` reports it

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        if self._has_arrow and not check_utf8 and (packed := from_json_lines(block.data, self._field, block.line_ends)):
            return Batch(packed, [])
        texts, faults = [], []
        for number, line in enumerate(block.data.tobytes().split(b"\n"), block.first_line):
            try:
                if (text := self._text(line)) is not None:
                    texts.append(text)
            except ValueError as error:
                faults.append(Fault(number, str(error)))
        return Batch(texts, faults)

    def _block(self, data: Bytes, first_line: int, bytes_read: int, ends_file: bool) -> Block:
        line_ends = find_line_ends(data)
        return Block(data, len(data), first_line, len(line_ends), bytes_read, ends_file, line_ends)

    def _text(self, line: bytes) -> str | None:
        if len(line) > records.MAX_RECORD_BYTES:
            raise ValueError(records.too_long())
        try:
            spelled = line.decode().removeprefix("\ufeff")  # files joined by `cat` have a mark at each seam
            if not spelled or spelled.isspace():
                return None
            record = self._decode(spelled)
        except UnicodeDecodeError:
            raise ValueError(_NOT_IN_ENCODING) from None
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not one JSON object ({error.msg}: column {error.pos + 1})") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(record, dict):
            raise ValueError(f"it is {_json_name(record)}, where JSON Lines has one object a line")
        if self._field not in record:
            raise ValueError(f"it has no field {self._field!r}, only {[name[:40] for name in record][:10]}")
        if not isinstance(text := record[self._field], str):
            raise ValueError(f"its field {self._field!r} is {_json_name(text)}, not a string")
        return text


def _count_lines(data: bytes | Bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # unlike `count`, lets other threads run


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _json_name(value: object) -> str:
    return _JSON_NAMES.get(type(value), "a number")
