"""The types that all readers share: parts of a file, the blocks read from them, and the texts in those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.readers.formats import PARQUET
from kernelproof.readers.sources import Source

MAX_RECORD_BYTES = 64 << 20  # and of a stretch of plain text without a cut; this bounds the memory
NO_FIELD = "it has no field"
NOT_IN_ENCODING = "it has bytes that are not text in the file's encoding, which is UTF-8 unless another is named"
_REMEDIES = {NO_FIELD: "; --field NAME chooses another", NOT_IN_ENCODING: ", as with --encoding cp1252"}

Bytes: TypeAlias = NDArray[np.uint8]
Allocator: TypeAlias = Callable[[int], Bytes]  # memory of that size, which may be that of the call before


class Part(NamedTuple):
    """A stretch of a file that can be read without the rest: from `start` to `end`, in bytes or in row groups."""

    source: Source
    start: int
    end: int
    size: int  # on disk


class Block(NamedTuple):
    data: Any  # if possible not yet parsed, since a resumed run only counts what it has done before
    size: int  # of that, in bytes
    first_line: int  # or row; from 0 in its part
    lines: int
    bytes_read: int  # of its part on disk, so far
    ends_file: bool = False
    starts_file: bool = False
    line_ends: NDArray[np.intp] | None = None  # if counting the lines has found them


class BadRecord(NamedTuple):
    line: int  # from 0 in its part
    problem: str


class Column(NamedTuple):
    """Texts that lie end to end in one array. Their UTF-8 has not been checked."""

    data: Bytes
    starts: NDArray[np.int64]  # from 0, and ending with the data's length


class Batch(NamedTuple):
    texts: list[str] | Column | Bytes  # records, or a stretch of one plain text
    bad_records: list[BadRecord]
    ends_documents: bool = True  # if not, the plain text goes on in the next batch
    continues: bool = False  # the plain text of the batch before


class Reader(Protocol):
    def is_empty(self, source: Source) -> bool:
        """Whether it has no record, or as plain text nothing but white space."""

    def parts(self, source: Source, size: int) -> list[Part]:
        """Each of about `size` bytes, where the file allows."""

    def blocks(self, part: Part, size: int, allocate: Allocator) -> Iterator[Block]:
        """Each lasts until the next is asked for, and may be overwritten before that."""

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        """Without `check_utf8`, that may be left to the tokenizer, which does it for nothing."""

    def lines_before(self, part: Part) -> int: ...


class BrokenRecordError(ValueError):
    """`line` counts from 1. In a Parquet file it is the row."""

    def __init__(self, source: Source, line: int, problem: str) -> None:
        super().__init__(source, line, problem)
        self.file, self.line, self.problem = source.name, line, problem

    def __str__(self) -> str:
        unit = "row" if self.args[0].format == PARQUET else "line"
        remedy = next((remedy for problem, remedy in _REMEDIES.items() if self.problem.startswith(problem)), "")
        return f"{self.file}, {unit} {self.line}: {self.problem}{remedy}"


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def too_long() -> str:
    return f"the record has more than {MAX_RECORD_BYTES:,} bytes"
