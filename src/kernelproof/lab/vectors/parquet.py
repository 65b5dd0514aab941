"""Vectors from Parquet, a row each. An error's message follows the file's name."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.lab.vectors.arrays import expecting
from kernelproof.lab.vectors.columns import SAMPLE_ROWS, Column, data_columns, stacked
from kernelproof.readers.parquet_reader import JOINED, is_joined


def read_parquet(file: Path, choice: str | None, rows: int | None) -> NDArray[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def first(count: int | None, names: list[str] | None = None) -> pa.Table:
        with expecting("Parquet file"), file.open("rb") as opened, pq.ParquetFile(opened) as source:
            joined = is_joined(opened, source.metadata)
            batches = list(islice(source.iter_batches(SAMPLE_ROWS, columns=names), count and -(-count // SAMPLE_ROWS)))
        if joined:
            raise ValueError(JOINED)
        if not batches:
            raise ValueError("holds no vectors")
        return pa.Table.from_batches(batches)[:count]

    def is_number(kind: pa.DataType) -> bool:
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))

    def numbers(values: pa.ChunkedArray) -> NDArray[Any]:
        """NaN where one is missing."""
        if pa.types.is_boolean(values.type):
            values = values.cast(pa.uint8())
        return (values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values).to_numpy()

    def described(name: str, values: pa.ChunkedArray) -> Column:
        if (is_number(values.type) or pa.types.is_boolean(values.type)) and name not in index:
            return Column(name, "numbers", numbers(values))
        is_list = isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        return Column(name, "vectors" if is_list and is_number(values.type.value_type) else "other")

    sample = first(SAMPLE_ROWS)
    index = (sample.schema.pandas_metadata or {}).get("index_columns", [])
    columns = [described(*column) for column in zip(sample.column_names, sample.columns, strict=True)]
    chosen = [columns[place] for place in data_columns(file, columns, choice)]
    if wrong := [column.name for column in chosen if column.kind == "other"]:
        raise ValueError(f"has no numbers in the column {wrong[0]!r}, or has it as its index")
    table = first(rows, [column.name for column in chosen])
    if chosen[0].kind == "vectors":
        return stacked(table.column(0).to_numpy(), map("row {}".format, range(len(table))))
    return np.column_stack([numbers(values) for values in table.columns])
