"""The output folder while it is being written: whose it is, and which of its shards are done.

A shard is done once its commit marker exists. The markers and all temporary files are in one hidden folder.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, fields
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from kernelproof._utils.io import atomic_write
from kernelproof.bpe.corpus import shards
from kernelproof.bpe.corpus.plan import Plan, Task
from kernelproof.readers.sources import Source

UNFINISHED = ".unfinished"
_JOB, _LOCK = "job.json", "lock"
_MARKER = "receipt"  # a commit marker's suffix and key in version 1 of the format
_SHARD = re.compile(r"\d{6,}-\d{5,}\.bin")
_ANOTHER_FOLDER = "Choose another folder, or delete this one"


class CommitMarker(NamedTuple):
    name: str
    fingerprint: str  # its task's
    blocks: int
    tokens: int
    documents: dict[str, int]  # that end in it, by their file's index
    lines: dict[str, int]
    skipped: int
    is_last: bool  # of its task


class Folder:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan
        self.scratch = path / UNFINISHED
        self.dtype = np.dtype(plan.settings.dtype)

    def shard_name(self, task: Task, number: int) -> str:
        return f"{task.number:06d}-{number:05d}"

    def tokens_file(self, name: str) -> Path:
        return self.path / f"{name}.bin"

    def ends_file(self, name: str) -> Path:
        """Where each document ends in the shard, as int64."""
        return self.scratch / f"{name}.ends"

    def bad_records_file(self, name: str) -> Path:
        """A line of JSON for each: its file's index, its line in the part, and the problem."""
        return self.scratch / f"{name}.faults"

    def atomic_write(self, path: Path) -> AbstractContextManager[BinaryIO]:
        return atomic_write(path, self.scratch)

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        with self.atomic_write(path) as file:
            file.write(json.dumps({"format": shards.FORMAT, "version": shards.VERSION, **content}, indent=1).encode())

    def commit(self, marker: CommitMarker) -> None:
        self.write_json(self._marker_file(marker.name), {_MARKER: marker._asdict()})

    def markers(self, task: Task) -> list[CommitMarker]:
        """Of its first shards, as far as they are whole and up to date."""
        found: list[CommitMarker] = []
        for number in count():
            try:
                stored = shards.read_versioned(self._marker_file(self.shard_name(task, number)))
                marker = CommitMarker(**stored[_MARKER])
                if marker.fingerprint != task.fingerprint or not self._is_whole(marker):
                    break
            except (OSError, LookupError, TypeError, ValueError):
                break
            found.append(marker)
        return found

    def is_finished(self, skip_broken: bool) -> bool:
        """Refuses a folder that holds another job's result."""
        if not (self.path / shards.MANIFEST).exists():
            return False
        manifest = shards.Shards(self.path).manifest
        self._refuse_other_job(manifest, "the output")
        for source, then in zip(self.plan.files, manifest["inputs"], strict=True):
            if (source.size, source.modified_ns) != (then["size"], then["modified_ns"]):
                raise ValueError(f"{source.name} has changed since {self.path} was written. {_ANOTHER_FOLDER}")
            if (source.format, source.encoding) != (then["format"], then["encoding"]):
                raise ValueError(f"{self.path} holds {source.name} read in another way. {_ANOTHER_FOLDER}")
        if manifest["skipped"] and not skip_broken:
            raise ValueError(f"{self.path} was written without the broken records that its {shards.SKIPPED} lists")
        shutil.rmtree(self.scratch, ignore_errors=True)  # left by a kill at the very end
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file, and the output needs a folder")
        if self.has_job():
            self._refuse_other_job(shards.read_versioned(self.scratch / _JOB), "an unfinished run")
        elif taken := [*self.path.glob("*.bin"), *filter(Path.exists, self._summaries())]:
            raise ValueError(f"{self.path} already holds {taken[0].name}, of other work. Choose another folder")
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.scratch / _LOCK).acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}") from None
        with lock:
            self.write_json(self.scratch / _JOB, self.job())
            yield

    def clean_up(self, skip_broken: bool) -> list[list[CommitMarker]]:
        """Deletes all but the shards that can be kept, and returns each task's."""
        kept = [self.markers(task) for task in self.plan.tasks]
        for markers in kept if not skip_broken else ():
            del markers[next((at for at, marker in enumerate(markers) if marker.skipped), len(markers)) :]
        names = {marker.name for markers in kept for marker in markers}
        ours = [*self.scratch.iterdir(), *(file for file in self.path.iterdir() if _SHARD.fullmatch(file.name))]
        for file in [*ours, *self._summaries()]:
            if file.stem not in names and file.name not in (_JOB, _LOCK):
                file.unlink(missing_ok=True)
        return kept

    def has_job(self) -> bool:
        return (self.scratch / _JOB).exists()

    def release_if_unused(self) -> None:
        """So that a run which failed before its first shard does not bind the folder to its settings."""
        with suppress(OSError):
            if not any(self.path.glob("*.bin")):
                shutil.rmtree(self.scratch)

    def job(self) -> dict[str, Any]:
        stored = [each.name for each in fields(Source) if each.repr]
        inputs = [{name: getattr(source, name) for name in stored} for source in self.plan.files]
        return {"settings": asdict(self.plan.settings), "inputs": inputs}

    def _refuse_other_job(self, then: dict[str, Any], what: str) -> None:
        now = self.job()
        others = [name for name, value in now["settings"].items() if then["settings"].get(name) != value]
        if [file["path"] for file in then["inputs"]] != [file["path"] for file in now["inputs"]]:
            others.insert(0, "list of files")
        if others:
            other = others[0].removesuffix("_sha256")
            raise ValueError(f"{self.path} holds {what} with another {other}. {_ANOTHER_FOLDER}")

    def _summaries(self) -> list[Path]:
        return [self.path / shards.OFFSETS, self.path / shards.SKIPPED]

    def _marker_file(self, name: str) -> Path:
        return self.scratch / f"{name}.{_MARKER}"

    def _is_whole(self, marker: CommitMarker) -> bool:
        sizes = {
            self.tokens_file(marker.name): marker.tokens * self.dtype.itemsize,
            self.ends_file(marker.name): sum(marker.documents.values()) * 8,
        }
        has_bad_records = not marker.skipped or self.bad_records_file(marker.name).exists()
        return has_bad_records and all(file.stat().st_size == size for file, size in sizes.items() if size)
