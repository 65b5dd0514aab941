"""One run from a file to shards. It runs in a fresh interpreter, so this module imports as little as it can."""

import os
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

_IDS_TO_A_SHARD = 1 << 23
_BLOCKS_TO_A_PART = 64


def timed(program: Callable[..., Callable[[], object]], **arguments: Any) -> dict[str, float]:
    """`program` does its imports, and returns the work to time."""
    work = program(**arguments)
    began = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - began, "peak_bytes": _peak_bytes()}


def ours(file: str, out: Path, model: str, device: str, **_: Any) -> Callable[[], object]:
    from kernelproof.bpe import Tokenizer, corpus

    if not file.endswith(".txt"):  # the first block would, and be timed for it
        for module in ("compute", "json", "parquet"):
            import_module(f"pyarrow.{module}")

    return lambda: corpus.tokenize_files(file, out, Tokenizer.from_pretrained(model, device))


def gigatoken_whole(file: str, out: Path, model: str, **_: Any) -> Callable[[], object]:
    gigatoken = _import_gigatoken()
    kinds = {".txt": "TextFileSource", ".jsonl": "JsonlFileSource", ".parquet": "ParquetFileSource"}
    source = getattr(gigatoken, kinds[Path(file).suffix])

    def work() -> None:
        with ThreadPoolExecutor() as pool:
            _write(pool, out, 0, gigatoken.Tokenizer(model).encode_files(source([file])))

    return work


def gigatoken_in_parts(file: str, out: Path, model: str, edges: list[int], **_: Any) -> Callable[[], object]:
    """It encodes one part while the next is read and the last is written. The cuts are found for it beforehand."""
    gigatoken = _import_gigatoken()

    def work() -> None:
        tokenizer = gigatoken.Tokenizer(model)
        spans, step = [(end - start, start) for start, end in pairwise(edges)], _BLOCKS_TO_A_PART
        with Path(file).open("rb") as opened, ThreadPoolExecutor() as pool:

            def read(size: int, start: int) -> Future[bytes]:
                return pool.submit(os.pread, opened.fileno(), size, start)

            parts = ([read(*span) for span in spans[first : first + step]] for first in range(0, len(spans), step))
            number, part = 0, next(parts, None)
            while part:
                blocks, part = [block.result() for block in part], next(parts, None)
                _write(pool, out, number, tokenizer.encode_batch(blocks))
                number += 1

    return work


def _import_gigatoken() -> Any:
    import_module("awkward")  # its first call would, and be timed for it
    return import_module("gigatoken")


def _write(pool: ThreadPoolExecutor, out: Path, part: int, rows: Any) -> None:
    ids = np.asarray(rows.layout.content.data)  # not a copy
    out.mkdir(exist_ok=True)
    for start in range(0, len(ids), _IDS_TO_A_SHARD):
        path = out / f"{part:06d}-{start:012d}.bin"
        pool.submit(lambda ids, path: ids.astype(np.uint16).tofile(path), ids[start : start + _IDS_TO_A_SHARD], path)


def _peak_bytes() -> int:
    """Linux's `ru_maxrss` starts from the parent's, so its own record is preferred."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
