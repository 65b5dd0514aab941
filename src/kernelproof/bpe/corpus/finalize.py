"""Gathers the receipts into the offsets, the list of skipped records and, last of all, the manifest."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from kernelproof.bpe.corpus import shards
from kernelproof.bpe.corpus.folder import Folder, Receipt
from kernelproof.readers.records import BrokenRecordError

_COPIED_AT_ONCE = 8 << 20


def finish(folder: Folder, tokenizer: dict[str, Any]) -> None:
    by_task = [folder.receipts(task) for task in folder.plan.tasks]
    if not all(receipts and receipts[-1].is_last for receipts in by_task):
        raise ValueError(f"shards have gone missing from {folder.path} during the run. Run it again to make them")
    receipts = [receipt for receipts in by_task for receipt in receipts]
    documents = Counter[str]()
    for receipt in receipts:
        documents.update(receipt.documents)
    if not documents.total() and (first := next(_faults(folder, by_task), None)):
        index, line, problem = first
        raise ValueError(f"every record is broken, first {BrokenRecordError(folder.plan.files[index], line, problem)}")
    _write_offsets(folder, receipts, documents.total())

    job = folder.job()
    manifest = {
        "dtype": folder.dtype.str,
        "tokens": sum(receipt.tokens for receipt in receipts),
        "documents": documents.total(),
        "skipped": _write_skipped(folder, by_task) if any(receipt.skipped for receipt in receipts) else 0,
        "tokenizer": tokenizer,
        "settings": job["settings"],
        "shards": [
            {"file": folder.tokens_file(receipt.name).name, "tokens": receipt.tokens}
            for receipt in receipts
            if receipt.tokens
        ],
        "inputs": [file | {"documents": documents[str(index)]} for index, file in enumerate(job["inputs"])],
    }
    folder.write_json(folder.path / shards.MANIFEST, manifest)
    shutil.rmtree(folder.scratch, ignore_errors=True)


def _write_offsets(folder: Folder, receipts: list[Receipt], documents: int) -> None:
    with folder.written(folder.path / shards.OFFSETS) as offsets:
        header = {"descr": "<i8", "fortran_order": False, "shape": (documents + 1,)}
        np.lib.format.write_array_header_1_0(offsets, header)
        offsets.write(bytes(8))
        before = 0
        for receipt in receipts:
            if any(receipt.documents.values()):
                with folder.ends_file(receipt.name).open("rb") as ends:
                    while data := ends.read(_COPIED_AT_ONCE):
                        offsets.write((np.frombuffer(data, "<i8") + before).data)
            before += receipt.tokens


def _write_skipped(folder: Folder, by_task: list[list[Receipt]]) -> int:
    written = 0
    with folder.written(folder.path / shards.SKIPPED) as file:
        for (index, line, problem), _ in groupby(_faults(folder, by_task)):  # a long line can fail in several blocks
            record = {"file": folder.plan.files[index].name, "line": line, "problem": problem}
            file.write(f"{json.dumps(record)}\n".encode())
            written += 1
    return written


def _faults(folder: Folder, by_task: list[list[Receipt]]) -> Iterator[tuple[int, int, str]]:
    lines_before = Counter[str]()
    for receipts in by_task:
        for receipt in receipts:
            if receipt.skipped:
                with folder.faults_file(receipt.name).open("rb") as faults:
                    for index, line, problem in map(json.loads, faults):
                        yield index, lines_before[str(index)] + line + 1, problem
        for receipt in receipts:
            lines_before.update(receipt.lines)
