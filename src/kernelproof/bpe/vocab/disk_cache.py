"""The disk cache of checked vocabularies and compiled tables. Whatever is missing or damaged there is built again."""

import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]

MAX_BYTES = 1 << 30  # beyond this the entries used longest ago are deleted
_PREFIX = "bpe-"


def folder() -> Path:
    default = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "kernelproof")
    return Path(os.getenv("KERNELPROOF_CACHE") or default).expanduser()


def cached(key: Iterable[bytes], build: Callable[[], Arrays]) -> Arrays:
    """`build()`, which must depend on nothing but `key` and this package's code."""
    digest = hashlib.sha256(_code_digest())
    for part in key:
        digest.update(b"%d:" % len(part))
        digest.update(part)
    path = folder() / f"{_PREFIX}{digest.hexdigest()}.npz"
    # zipfile checks each array's CRC, and reports a damaged archive in many ways.
    with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
        arrays = {name: stored[name] for name in stored["names"].tolist()}
        with suppress(OSError):
            os.utime(path, (time.time(), path.stat().st_mtime))
        return arrays
    arrays = build()
    try:
        _write(path, arrays)
    except OSError as error:
        problem = f"the tokenizer's tables cannot be kept in {path.parent} ({error.strerror}): set KERNELPROOF_CACHE"
        warnings.warn(problem, stacklevel=1)
    return arrays


def _write(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        written = Path(scratch, path.name)
        np.savez(written, allow_pickle=False, names=list(arrays), **arrays)
        written.replace(path)
    with suppress(FileNotFoundError):  # another process is pruning too
        entries = {entry: entry.stat() for entry in path.parent.glob(f"{_PREFIX}*.npz")}
        total = 0
        for entry in sorted(entries, key=lambda entry: -entries[entry].st_atime):
            total += entries[entry].st_size
            if total > MAX_BYTES:
                entry.unlink()


@cache
def _code_digest() -> bytes:
    package = Path(__file__).parents[1]
    files = sorted(file for kind in ("*.py", "*.txt", "*.toml") for file in package.rglob(kind))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
