"""What CSV and JSON arrays share: only parsing from the file's start shows where a record ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

from kernelproof.readers.records import Allocator, BadRecord, Batch, Block, Part
from kernelproof.readers.sources import Source

Record: TypeAlias = tuple[str | BadRecord, int]  # with the bytes that it takes in the file


class SequentialReader(ABC):
    @abstractmethod
    def records(self, source: Source, stream: BinaryIO) -> Iterator[Record]: ...

    def is_empty(self, source: Source) -> bool:
        with source.opened() as (stream, _):
            return next(self.records(source, stream), None) is None

    def parts(self, source: Source, size: int) -> list[Part]:
        return [Part(source, 0, source.size, source.size)]

    def blocks(self, part: Part, size: int, allocate: Allocator) -> Iterator[Block]:
        texts: list[str] = []
        bad_records: list[BadRecord] = []
        filled = 0
        with part.source.opened() as (stream, file):
            for record, length in self.records(part.source, stream):
                if isinstance(record, str):
                    texts.append(record)
                else:
                    bad_records.append(record)
                filled += length
                if filled >= size:
                    yield Block(Batch(texts, bad_records), filled, 0, 0, file.tell())
                    texts, bad_records, filled = [], [], 0
        if filled:
            yield Block(Batch(texts, bad_records), filled, 0, 0, part.size)

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        return block.data

    def lines_before(self, part: Part) -> int:
        return 0
