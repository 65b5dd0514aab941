"""Gathers the commit markers into the offsets, the list of skipped records and, last of all, the manifest."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from kernelproof.bpe.corpus import shards
from kernelproof.bpe.corpus.folder import CommitMarker, Folder
from kernelproof.readers.records import BrokenRecordError

_COPY_BYTES = 8 << 20


def finalize(folder: Folder, tokenizer: dict[str, Any]) -> None:
    by_task = [folder.markers(task) for task in folder.plan.tasks]
    if not all(markers and markers[-1].is_last for markers in by_task):
        raise ValueError(f"shards have gone missing from {folder.path} during the run. Run it again to make them")
    markers = [marker for markers in by_task for marker in markers]
    documents = Counter[str]()
    for marker in markers:
        documents.update(marker.documents)
    if not documents.total() and (first := next(_bad_records(folder, by_task), None)):
        index, line, problem = first
        raise ValueError(f"every record is broken, first {BrokenRecordError(folder.plan.files[index], line, problem)}")
    _write_offsets(folder, markers, documents.total())

    job = folder.job()
    manifest = {
        "dtype": folder.dtype.str,
        "tokens": sum(marker.tokens for marker in markers),
        "documents": documents.total(),
        "skipped": _write_skipped(folder, by_task) if any(marker.skipped for marker in markers) else 0,
        "tokenizer": tokenizer,
        "settings": job["settings"],
        "shards": [
            {"file": folder.tokens_file(marker.name).name, "tokens": marker.tokens}
            for marker in markers
            if marker.tokens
        ],
        "inputs": [file | {"documents": documents[str(index)]} for index, file in enumerate(job["inputs"])],
    }
    folder.write_json(folder.path / shards.MANIFEST, manifest)
    shutil.rmtree(folder.scratch, ignore_errors=True)


def _write_offsets(folder: Folder, markers: list[CommitMarker], documents: int) -> None:
    with folder.atomic_write(folder.path / shards.OFFSETS) as offsets:
        header = {"descr": "<i8", "fortran_order": False, "shape": (documents + 1,)}
        np.lib.format.write_array_header_1_0(offsets, header)
        offsets.write(bytes(8))
        before = 0
        for marker in markers:
            if any(marker.documents.values()):
                with folder.ends_file(marker.name).open("rb") as ends:
                    while data := ends.read(_COPY_BYTES):
                        offsets.write((np.frombuffer(data, "<i8") + before).data)
            before += marker.tokens


def _write_skipped(folder: Folder, by_task: list[list[CommitMarker]]) -> int:
    written = 0
    with folder.atomic_write(folder.path / shards.SKIPPED) as file:
        # A long line can fail in several blocks.
        for (index, line, problem), _ in groupby(_bad_records(folder, by_task)):
            record = {"file": folder.plan.files[index].name, "line": line, "problem": problem}
            file.write(f"{json.dumps(record)}\n".encode())
            written += 1
    return written


def _bad_records(folder: Folder, by_task: list[list[CommitMarker]]) -> Iterator[tuple[int, int, str]]:
    lines_before = Counter[str]()
    for markers in by_task:
        for marker in markers:
            if marker.skipped:
                with folder.bad_records_file(marker.name).open("rb") as bad_records:
                    for index, line, problem in map(json.loads, bad_records):
                        yield index, lines_before[str(index)] + line + 1, problem
        for marker in markers:
            lines_before.update(marker.lines)
