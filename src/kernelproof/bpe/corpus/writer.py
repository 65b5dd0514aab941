"""Turns one task's blocks into shards."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.corpus.folder import CommitMarker, Folder
from kernelproof.bpe.corpus.plan import Task
from kernelproof.bpe.corpus.worker import Worker
from kernelproof.bpe.texts import TextError
from kernelproof.bpe.tokenizer import Tokenizer
from kernelproof.readers.records import Batch, Block, BrokenRecordError, Part

_SLACK = 1.25  # a part is a little over `shard_bytes`, and its last block is not worth a shard

_Encoded: TypeAlias = tuple[Batch, NDArray[Any], NDArray[np.int64]]


class _Shard:
    """Its files appear together with its commit marker, or not at all. One that would be empty is never made."""

    def __init__(self, folder: Folder, task: Task, number: int) -> None:
        self._folder, self._task, self._name = folder, task, folder.shard_name(task, number)
        self.open_files = ExitStack()
        self._files: dict[Path, BinaryIO] = {}
        self._documents, self._lines = Counter[str](), Counter[str]()
        self._blocks = self._tokens = self._skipped = self.text_bytes = 0

    def add(self, index: int, block: Block, batch: Batch, ids: NDArray[Any], ends: NDArray[np.int64]) -> None:
        bad_records = "".join(f"{json.dumps([index, *bad_record])}\n" for bad_record in batch.bad_records)
        self._append(self._folder.tokens_file(self._name), ids.data)
        self._append(self._folder.ends_file(self._name), (ends + self._tokens).astype("<i8").data)
        self._append(self._folder.bad_records_file(self._name), bad_records.encode())
        self._documents[str(index)] += len(ends)
        self._lines[str(index)] += block.lines
        self._blocks += 1
        self._tokens += len(ids)
        self._skipped += len(batch.bad_records)
        self.text_bytes += block.size

    def commit(self, is_last: bool) -> None:
        self.open_files.close()
        counts = self._blocks, self._tokens, self._documents, self._lines, self._skipped
        self._folder.commit(CommitMarker(self._name, self._task.fingerprint, *counts, is_last))

    def _append(self, path: Path, data: bytes | memoryview) -> None:
        if len(data):
            if path not in self._files:
                self._files[path] = self.open_files.enter_context(self._folder.atomic_write(path))
            self._files[path].write(data)


class Writer:
    def __init__(self, folder: Folder, tokenizer: Tokenizer, skip_broken: bool) -> None:
        self._folder, self._tokenizer, self._skip_broken = folder, tokenizer, skip_broken
        self._readers, self._settings = folder.plan.readers, folder.plan.settings

    def write(self, task: Task, done: Sequence[CommitMarker], on_block: Callable[[int], None]) -> None:
        """Goes on after the shards that are `done`. `on_block` gets the bytes read so far, and may raise to stop."""
        worker = Worker(self._tokenizer, self._settings)
        with closing(self._blocks(worker, task, on_block)) as blocks:
            for _ in zip(range(sum(marker.blocks for marker in done)), blocks, strict=False):
                pass
            number, following = len(done), next(blocks, None)
            while True:
                shard = _Shard(self._folder, task, number)
                with shard.open_files:
                    while following and shard.text_bytes < _SLACK * self._settings.shard_bytes:
                        index, part, block = following
                        shard.add(index, block, *self._encoded(worker, part, block))
                        following = next(blocks, None)
                    shard.commit(is_last=not following)
                if not following:
                    return
                number += 1

    def _blocks(
        self, worker: Worker, task: Task, on_block: Callable[[int], None]
    ) -> Generator[tuple[int, Part, Block], None, None]:
        before = 0
        for index, part in task.parts:
            for block in self._readers[part.source.format].blocks(part, self._settings.block_bytes, worker.allocate):
                on_block(before + min(block.bytes_read, part.size))
                yield index, part, block
            part.source.check_unchanged()
            before += part.size

    def _encoded(self, worker: Worker, part: Part, block: Block) -> _Encoded:
        try:
            return self._with_ids(worker, part, block, check_utf8=False)
        except TextError:
            pass
        return self._with_ids(worker, part, block, check_utf8=True)

    def _with_ids(self, worker: Worker, part: Part, block: Block, check_utf8: bool) -> _Encoded:
        reader = self._readers[part.source.format]
        batch = reader.batch(block, check_utf8)
        if batch.bad_records and not self._skip_broken:
            line, problem = batch.bad_records[0]
            raise BrokenRecordError(part.source, reader.lines_before(part) + line + 1, problem)
        return batch, *worker.encode(batch)
