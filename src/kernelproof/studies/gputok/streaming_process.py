"""One run from a text file to shards. A script, so that each library has a process's memory and imports to itself."""

import json
import mmap
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

_IDS_TO_A_SHARD = 1 << 24


def ours(file: str, out: Path, model: str, device: str, **_: Any) -> Callable[[], object]:
    from kernelproof.bpe import Tokenizer, corpus

    return lambda: corpus.tokenize_files(file, out, Tokenizer.from_pretrained(model, device))


def gigatoken_whole(file: str, out: Path, model: str, **_: Any) -> Callable[[], object]:
    gigatoken = _import_gigatoken()

    def work() -> None:
        with ThreadPoolExecutor() as pool:
            _write(pool, out, 0, gigatoken.Tokenizer(model).encode_files(gigatoken.TextFileSource([file]))[0])

    return work


def gigatoken_in_parts(file: str, out: Path, model: str, edges: list[int], **_: Any) -> Callable[[], object]:
    """It writes one part while it encodes the next. The cuts are found for it beforehand."""
    gigatoken = _import_gigatoken()

    def work() -> None:
        tokenizer = gigatoken.Tokenizer(model)
        with ThreadPoolExecutor() as pool, Path(file).open("rb") as opened:
            text = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
            parts = (pool.submit(text.__getitem__, slice(*span)) for span in pairwise(edges))
            number, part = 0, next(parts, None)
            while part:
                data, part = part.result(), next(parts, None)
                _write(pool, out, number, tokenizer.encode_batch([data])[0])
                number += 1

    return work


def _import_gigatoken() -> Any:
    import_module("awkward")  # its first call would, and be timed for it
    return import_module("gigatoken")


def _write(pool: ThreadPoolExecutor, out: Path, part: int, row: Any) -> None:
    ids = np.asarray(row)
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


if __name__ == "__main__":
    arguments = json.loads(sys.argv[2])
    imported = globals()[sys.argv[1]](**arguments | {"out": Path(arguments["out"])})
    began = time.perf_counter()
    imported()
    print(json.dumps({"seconds": time.perf_counter() - began, "peak_bytes": _peak_bytes()}))
