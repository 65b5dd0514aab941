"""What the readers of all formats hand on: parts of a file, the blocks read from them, and the texts in those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.corpus.sources import PARQUET, Source
from kernelproof.bpe.texts import Bytes, Packed

MAX_RECORD_BYTES = 64 << 20  # and of a stretch of plain text without a cut; this bounds the memory

Room: TypeAlias = Callable[[int], Bytes]  # memory of that size, which may be that of the call before


class Part(NamedTuple):
    """A stretch of a file that can be read without the rest: from `start` to `end`, in bytes or in row groups."""

    source: Source
    start: int
    end: int
    size: int  # on disk


class Block(NamedTuple):
    data: Any  # as read and not yet parsed, since a resumed run only counts what it has done before
    size: int  # of that, in bytes
    first_line: int  # or row; from 0 in its part
    lines: int
    bytes_read: int  # of its part on disk, so far
    ends_file: bool = False
    line_ends: NDArray[np.intp] | None = None  # if counting the lines has found them


class Fault(NamedTuple):
    line: int  # from 0 in its part
    problem: str


class Batch(NamedTuple):
    texts: list[str] | Packed | Bytes  # records, or a stretch of one plain text
    faults: list[Fault]
    ends_documents: bool = True  # if not, the plain text goes on in the next batch


class Reader(Protocol):
    def parts(self, source: Source, size: int) -> list[Part]:
        """Each of about `size` bytes, where the file allows."""

    def blocks(self, part: Part, size: int, room: Room) -> Iterator[Block]:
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
        return f"{self.file}, {'row' if self.args[0].format == PARQUET else 'line'} {self.line}: {self.problem}"


def too_long() -> str:
    return f"the record has more than {MAX_RECORD_BYTES:,} bytes"
