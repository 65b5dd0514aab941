"""A JSON array, or objects that span lines, parsed one record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import BinaryIO

from kernelproof.readers import records, streams
from kernelproof.readers.formats import DEFAULT_FIELD
from kernelproof.readers.records import BadRecord, BrokenRecordError
from kernelproof.readers.sequential import Record, SequentialReader
from kernelproof.readers.sources import Source

DECODER = json.JSONDecoder(parse_int=float)  # numbers are never used, and `int` refuses very long ones

_CHUNK_BYTES = 1 << 18
_LONGEST_TOKEN = 12  # besides strings: a pair of \u escapes. An error nearer the window's end may be only the cut
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
_STRUCTURE, _IN_STRING = re.compile(r'["\[\]{}]'), re.compile(r'["\\]')
_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def kind_of(value: object) -> str:
    return _NAMES.get(type(value), "a number")


def text_of(record: dict[str, object], field: str) -> str:
    if field not in record:
        raise ValueError(f"{records.NO_FIELD} {field!r}, only {[name[:40] for name in record][:10]}")
    if not isinstance(text := record[field], str):
        raise ValueError(f"its field {field!r} is {kind_of(text)}, not a string")
    return text


class JsonReader(SequentialReader):
    def __init__(self, field: str) -> None:
        self._field = field

    def records(self, source: Source, stream: BinaryIO) -> Iterator[Record]:
        window = _Window(source, stream)
        if is_array := window.peek() == "[":
            window.advance(window.at + 1)
        of_strings = window.peek() == '"' and self._field == DEFAULT_FIELD
        for number in count(1):
            if window.peek() == ("]" if is_array else ""):
                break
            if is_array and number > 1:
                if window.peek() != ",":
                    raise window.fatal("a comma or ] must come next" if window.peek() else "the array is cut short")
                window.advance(window.at + 1)
                window.peek()
            line, parsed = window.line, window.value()
            if parsed is None:
                yield BadRecord(line, f"{records.too_long()} (record {number:,})"), records.MAX_RECORD_BYTES
                window.skip_value()
                continue
            value, spelled = parsed
            try:
                yield self._text(value, spelled, of_strings), len(spelled)
            except ValueError as error:
                yield BadRecord(line, f"{error} (record {number:,})"), len(spelled)  # many may share a line
        if is_array:
            window.advance(window.at + 1)
            if window.peek():
                raise window.fatal("more follows the end of the array")

    def _text(self, value: object, spelled: bytes, of_strings: bool) -> str:
        if len(spelled) > records.MAX_RECORD_BYTES:
            raise ValueError(records.too_long())
        if not records.is_utf8(spelled):
            raise ValueError(records.NOT_IN_ENCODING)
        if isinstance(value, str) and of_strings:
            return value
        if isinstance(value, dict) and not of_strings:
            return text_of(value, self._field)
        raise ValueError(f"it is {kind_of(value)}, not {'a string' if of_strings else 'an object'}")


class _Window:
    """The text that has been read and not yet parsed, from `at` on."""

    def __init__(self, source: Source, stream: BinaryIO) -> None:
        self._source, self._stream = source, streams.as_text(stream, "utf-8")
        self._text, self.at, self.line = "", 0, 0

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self.at, to)
        self.at = to

    def peek(self, pattern: re.Pattern[str] = _NOT_SPACE) -> str:
        """Goes to the next such character. At the file's end, it is empty."""
        while not (found := pattern.search(self._text, self.at)):
            self.advance(len(self._text))
            if not self._read():
                return ""
        self.advance(found.start())
        return found[0]

    def value(self) -> tuple[object, bytes] | None:
        """The next one and its spelling, or None if it outgrows the limit."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if may_be_cut and len(self._text) - self.at > records.MAX_RECORD_BYTES:
                    return None
                if may_be_cut and self._read():
                    continue
                self.advance(error.pos)
                raise self.fatal(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except RecursionError:
                raise self.fatal("it is nested too deeply") from None
            if isinstance(value, float) and end >= len(self._text) - _LONGEST_TOKEN:  # its digits may go on
                if end - self.at > records.MAX_RECORD_BYTES:
                    return None
                if self._read():
                    continue
            spelled = self._text[self.at : end].encode(errors="surrogateescape")
            self.advance(end)
            return value, spelled

    def skip_value(self) -> None:
        """One that is too long to parse, by its brackets and quotes."""
        depth, in_string = 0, False
        if self.peek() not in '"[{':
            raise self.fatal("a number is too long")
        while mark := self.peek(_IN_STRING if in_string else _STRUCTURE):
            if mark == "\\" and self.at + 1 == len(self._text):
                self._read()
            self.advance(self.at + 1 + (mark == "\\"))
            in_string ^= mark == '"'
            depth += (mark in "[{") - (mark in "]}")
            if not depth and not in_string:
                return
        raise self.fatal("the last record is cut short")

    def fatal(self, problem: str) -> ValueError:
        """Not a broken record that could be skipped, since nothing shows where the next one starts."""
        return ValueError(str(BrokenRecordError(self._source, self.line + 1, f"it is not valid JSON: {problem}")))

    def _read(self) -> bool:
        left = len(self._text) - self.at
        more = self._stream.read(max(_CHUNK_BYTES, min(left, records.MAX_RECORD_BYTES - left)))  # doubling is linear
        if more:
            self._text, self.at = self._text[self.at :] + more, 0
        return bool(more)
