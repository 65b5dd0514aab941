"""One column of a Parquet file, where a row is a document."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kernelproof.readers import records
from kernelproof.readers.arrow import from_columns
from kernelproof.readers.formats import columns_named
from kernelproof.readers.records import Allocator, BadRecord, Batch, Block, Part
from kernelproof.readers.sources import Source
from kernelproof.readers.streams import import_arrow

_BATCH_ROWS = 64  # few, since a dictionary or one long text can make them far larger than the metadata says
_BATCH_INDICES = 1 << 22  # many, since Arrow builds a dictionary column's values anew for each batch
_BUFFER_BYTES = 1 << 20  # without a buffer, Arrow reads a row group's whole column
JOINED = "is several Parquet files joined end to end, which cannot be read as one: give them apart"


class ParquetReader:
    def __init__(self, field: str) -> None:
        self._field = field

    def is_empty(self, source: Source) -> bool:
        with self._opened(source) as file:
            return not file.metadata.num_rows

    def parts(self, source: Source, size: int) -> list[Part]:
        with self._opened(source) as file:
            sizes = [file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)]
        parts, start, filled, total = [], 0, 0, max(sum(sizes), 1)
        for end, group_size in enumerate(sizes, 1):
            filled += group_size
            if end == len(sizes) or filled + sizes[end] > size:
                parts.append(Part(source, start, end, source.size * filled // total))
                start, filled = end, 0
        return parts

    def blocks(self, part: Part, size: int, allocate: Allocator) -> Iterator[Block]:
        with self._opened(part.source) as file:
            total = _rows(file, range(part.start, part.end))
            columns, filled, first, rows = [], 0, 0, 0
            for column in self._columns(file, part, size):
                columns.append(column)
                filled, rows = filled + column.nbytes, rows + len(column)
                if filled >= size or first + rows == total:
                    yield Block(columns, filled, first, rows, part.size * (first + rows) // total)
                    columns, filled, first, rows = [], 0, first + rows, 0
            if first != total:
                raise EOFError(f"row groups {part.start} to {part.end - 1} do not hold the rows that they declare")

    def batch(self, block: Block, check_utf8: bool) -> Batch:
        if not check_utf8 and (column := from_columns(block.data)):
            return Batch(column, [])
        texts, bad_records = [], []
        for row, value in enumerate((value for chunk in block.data for value in chunk.to_pylist()), block.first_line):
            if value is None:
                bad_records.append(BadRecord(row, f"its field {self._field!r} is null, not a string"))
            elif len(value) > records.MAX_RECORD_BYTES:
                bad_records.append(BadRecord(row, records.too_long()))
            else:
                try:
                    texts.append(value.decode())
                except UnicodeDecodeError:
                    bad_records.append(BadRecord(row, "it has bytes that are not UTF-8"))
        return Batch(texts, bad_records)

    def lines_before(self, part: Part) -> int:
        with self._opened(part.source) as file:
            return _rows(file, range(part.start))

    def _columns(self, file: Any, part: Part, size: int) -> Iterator[Any]:
        """As bytes, so that a row that is not UTF-8 can be named."""
        arrow = import_arrow("pyarrow")
        field = file.schema_arrow.field(columns_named(file.schema_arrow.names, self._field)[0])
        is_indexed = arrow.types.is_dictionary(field.type)
        for group in range(part.start, part.end):
            facts = file.metadata.row_group(group)
            rows = min(max(size * facts.num_rows // max(facts.total_byte_size, 1), 1), _BATCH_ROWS)
            batches = file.iter_batches(_BATCH_INDICES if is_indexed else rows, [group], [field.name], False)
            for (column,) in (batch.columns for batch in batches) if facts.num_rows else ():
                if is_indexed:
                    values, indices = column.dictionary.cast(arrow.large_binary()), column.indices
                    yield from (values.take(indices[first : first + rows]) for first in range(0, len(column), rows))
                else:
                    yield column.cast(arrow.large_binary())

    @contextmanager
    def _opened(self, source: Source) -> Iterator[Any]:
        arrow, parquet = import_arrow("pyarrow"), import_arrow("pyarrow.parquet")
        with source.translating_errors(arrow.ArrowException), Path(source.path).open("rb") as opened:
            file = parquet.ParquetFile(
                opened, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            if is_joined(opened, file.metadata):
                raise ValueError(f"{source.name} {JOINED}")
            schema = file.schema_arrow
            if len(places := columns_named(schema.names, self._field)) != 1:
                raise ValueError(
                    f"{source.name} needs one column {self._field!r}, and has {schema.names[:20]}: "
                    "choose one with --field NAME"
                )
            kind = schema.field(places[0]).type
            values = kind.value_type if arrow.types.is_dictionary(kind) else kind
            if str(values).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
                raise ValueError(
                    f"{source.name}: the column {self._field!r} holds {kind}, not strings: "
                    "choose another with --field NAME"
                )
            yield file


def is_joined(opened: BinaryIO, metadata: Any) -> bool:
    """Arrow would read the first file's rows by the last one's footer. The seam then lies past those rows."""
    group = metadata.row_group(metadata.num_row_groups - 1) if metadata.num_row_groups else None
    chunks = map(group.column, range(group.num_columns)) if group else ()
    ends = ((chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size for chunk in chunks)
    seam, start = b"PAR1PAR1", max(ends, default=0)
    footer = opened.seek(0, os.SEEK_END) - metadata.serialized_size - 8
    for at in range(start, footer, _BUFFER_BYTES):
        opened.seek(at)
        # A footer's length comes before the seam. That it is short tells it from a text in the page index.
        if b"\0" + seam in opened.read(_BUFFER_BYTES + 2 * len(seam)):
            return True
    return False


def _rows(file: Any, groups: range) -> int:
    return sum(file.metadata.row_group(group).num_rows for group in groups)
