"""What CSV and JSON arrays share: only parsing from the file's start shows where a record ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

from kernelproof.readers.records import Batch, Block, Fault, Part, Room
from kernelproof.readers.sources import Source

Record: TypeAlias = tuple[str | Fault, int]  # with the bytes that it takes in the file


class SequentialReader(ABC):
    @abstractmethod
    def records(self, source: Source, stream: BinaryIO) -> Iterator[Record]: ...

    def is_empty(self, source: Source) -> bool:
        with source.opened() as (stream, _):
            return next(self.records(source, stream), None) is None

    def parts(self, source: Source, size: int) -> list[Part]:
        return [Part(source, 0, source.size, source.size)]

    def blocks(self, part: Part, size: int, room: Room) -> Iterator[Block]:
        texts: list[str] = []
        faults: list[Fault] = []
        filled = 0
        with part.source.opened() as (stream, file):
            for record, length in self.records(part.source, stream):
                if isinstance(record, str):
                    texts.append(record)
                else:
                    faults.append(record)
                filled += length
                if filled >= size:
                    yield Block(Batch(texts, faults), filled, 0, 0, file.tell())
                    texts, faults, filled = [], [], 0
        if filled:
            yield Block(Batch(texts, faults), filled, 0, 0, part.size)

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        return block.data

    def lines_before(self, part: Part) -> int:
        return 0
