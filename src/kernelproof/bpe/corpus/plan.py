"""Divides the files into tasks, by their contents and the settings alone: so any number of ranks writes the same."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelproof.bpe.pretokenize.cut_points import Cuts
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.readers.documents import record_reader
from kernelproof.readers.formats import TEXT
from kernelproof.readers.lines import TextReader
from kernelproof.readers.records import Part, Reader
from kernelproof.readers.sources import Source

BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class Settings:
    """All that decides the output besides the files."""

    vocabulary_sha256: str
    dtype: str
    field: str
    allow_special: bool
    end_token: int | None
    shard_bytes: int

    @property
    def block_bytes(self) -> int:
        return min(BLOCK_BYTES, self.shard_bytes // 4)


class Task(NamedTuple):
    """What one thread turns into consecutive shards: a part of a large file, or several small files."""

    number: int
    parts: list[tuple[int, Part]]  # each with the index of its file
    fingerprint: str  # work done under another one is out of date

    @property
    def size(self) -> int:
        return sum(part.size for _, part in self.parts)


class Plan:
    def __init__(self, files: Sequence[Source], settings: Settings, vocabulary: Vocabulary, skip_broken: bool) -> None:
        self.files, self.settings = files, settings
        self.readers = {
            format: _reader(format, settings, vocabulary, skip_broken) for format in {file.format for file in files}
        }
        parts = (
            (index, part)
            for index, source in enumerate(files)
            for part in self.readers[source.format].parts(source, settings.shard_bytes)
        )
        groups = _grouped(parts, settings.shard_bytes)
        if all(self.readers[source.format].is_empty(source) for source in files):
            which = files[0].name if len(files) == 1 else f"each of the {len(files):,} files"
            raise ValueError(f"there is nothing to read: {which} is empty, blank or without records")
        self.tasks = [Task(number, group, self._fingerprint(group)) for number, group in enumerate(groups)]

    @property
    def fingerprint(self) -> str:
        return _digest([self.settings, *(task.fingerprint for task in self.tasks)])

    def _fingerprint(self, parts: list[tuple[int, Part]]) -> str:
        unnamed = [(index, replace(part.source, name=""), part.start, part.end) for index, part in parts]
        return _digest([self.settings, self.settings.block_bytes, unnamed])


def _reader(format: str, settings: Settings, vocabulary: Vocabulary, skip_broken: bool) -> Reader:
    if format == TEXT:
        return TextReader(Cuts(vocabulary).last)
    return record_reader(format, settings.field, skip_broken)


def _grouped(parts: Iterable[tuple[int, Part]], size: int) -> list[list[tuple[int, Part]]]:
    groups: list[list[tuple[int, Part]]] = []
    filled = 0
    for index, part in parts:
        if not groups or filled + part.size > size or groups[-1][-1][0] == index:
            groups.append([])
            filled = 0
        groups[-1].append((index, part))
        filled += part.size
    return groups


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
