"""Chooses the reader of a format, and reads a whole file with it."""

from collections.abc import Iterator

import numpy as np

from kernelproof.readers import formats
from kernelproof.readers.csv_reader import CsvReader
from kernelproof.readers.json_reader import JsonReader
from kernelproof.readers.lines import JsonLinesReader, TextReader
from kernelproof.readers.parquet_reader import ParquetReader
from kernelproof.readers.records import BrokenRecordError, Reader
from kernelproof.readers.sources import Source

_BLOCK_BYTES = 4 << 20


def record_reader(format: str, field: str, skip_broken: bool = False) -> Reader:
    if format == formats.JSON_LINES:
        return JsonLinesReader(field, skip_broken)
    if format == formats.JSON:
        return JsonReader(field)
    return ParquetReader(field) if format == formats.PARQUET else CsvReader(field)


def read_documents(source: Source, field: str) -> Iterator[str]:
    """Stops at the first broken record."""
    reader = TextReader(_last_character) if source.format == formats.TEXT else record_reader(source.format, field)
    stretches = []
    for part in reader.parts(source, 1 << 62):
        for block in reader.blocks(part, _BLOCK_BYTES, lambda size: np.empty(size, np.uint8)):
            texts, bad_records, ends_documents, _ = reader.batch(block, check_utf8=True)
            if bad_records:
                raise BrokenRecordError(
                    source, reader.lines_before(part) + bad_records[0].line + 1, bad_records[0].problem
                )
            if isinstance(texts, np.ndarray):
                stretches.append(texts.tobytes().decode())
                texts = ["".join(stretches)] if ends_documents else []
            assert isinstance(texts, list)  # `check_utf8` goes record by record
            yield from texts
    source.check_unchanged()


def _last_character(data: bytes | memoryview) -> int:
    return next((at for at in reversed(range(len(data))) if data[at] & 0xC0 != 0x80), 0)
