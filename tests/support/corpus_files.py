"""Files for `kernelproof tokenize`, and its output read without its reader."""

import bz2
import csv
import gzip
import io
import json
import lzma
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kernelproof.readers.documents import read_documents
from kernelproof.readers.sources import inspect_all

PACK = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def saved(path, data):
    path.write_bytes(PACK.get(path.suffix, bytes)(data.encode() if isinstance(data, str) else data))
    return path


def json_lines(texts, field="text", end="\n"):
    return "".join(json.dumps({"id": at, field: text}, ensure_ascii=at % 2 == 1) + end for at, text in enumerate(texts))


def json_array(texts, field="text"):
    return json.dumps([{"id": at, field: text} for at, text in enumerate(texts)], ensure_ascii=False)


def table(texts, delimiter=",", field="text", end="\r\n"):
    def line(cells):
        csv.writer(file := io.StringIO(), delimiter=delimiter).writerow(cells)
        return file.getvalue().removesuffix("\r\n") + end

    return "".join(map(line, [("id", field), *enumerate(texts)]))


def read(file, **options):
    return list(read_documents(inspect_all([file], **options)[0], options.get("field", "text")))


def parquet(path, column, field="text", **options):
    pq.write_table(pa.table({"id": range(len(column)), field: column}), path, **{"row_group_size": 7, **options})
    return path


def ids_in(folder):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    maps = [np.memmap(file, manifest["dtype"], "r") for file in sorted(folder.glob("*.bin"))]
    assert list(map(len, maps)) == [shard["tokens"] for shard in manifest["shards"]]
    flat, offsets = [id_ for ids in maps for id_ in ids.tolist()], np.load(folder / "offsets.npy").tolist()
    assert (offsets[0], offsets[-1], len(offsets)) == (0, manifest["tokens"], manifest["documents"] + 1)
    return [flat[start:end] for start, end in pairwise(offsets)]


def skipped_in(folder):
    return list(map(json.loads, (folder / "skipped.jsonl").read_bytes().splitlines()))


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}
