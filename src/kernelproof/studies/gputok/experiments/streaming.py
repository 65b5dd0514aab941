"""From a file to shards: speed and host memory, beside gigatoken doing the same."""

import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from kernelproof.bpe.corpus import Shards, plan
from kernelproof.bpe.pretokenize.cut_points import Cuts
from kernelproof.lab import Benchmark, Entries, Row, Run, display, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.scratch import MEMORY_BACKED, has_room
from kernelproof.lab.bench.worker import Worker
from kernelproof.readers.lines import TextReader
from kernelproof.readers.sources import inspect_all
from kernelproof.studies.gputok.experiments import streaming_process
from kernelproof.studies.gputok.providers import GigatokenWholeFile, ShardWriter
from kernelproof.studies.gputok.reference import require
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import PARQUET, PLAIN, File

_ROW_GROUP_BYTES = 32 << 20
_CHECKED_AT_ONCE = 8  # shards
_ROOM = 3  # times the file's size: itself, and at worst two bytes of ids for each of its own
_PROCESS_BYTES = 1e9  # of host memory, for a provider that streams


class ToShards(Benchmark[File]):
    """A new process for each sample, with the providers in turn. The first sample's shards are the ones checked."""

    def __init__(self, workload: File, device: torch.device, seed: int, folder: str) -> None:
        super().__init__(workload, device, seed)
        self.file, self.out = _saved(workload, Path(folder)), Path(folder, "shards")
        self.edges = _safe_edges(workload.source, self.file) if workload.kind == PLAIN else None

    def prepare(self, provider: ShardWriter) -> list[Row]:
        sizing.require_host(provider.host_copies * self.workload.size)
        return []  # gets a row for each sample

    def sample(self, provider: ShardWriter, taken: list[Row], number: int) -> Row:
        if number < len(taken):
            return taken[number]
        if self.out.exists():
            shutil.rmtree(self.out)
        given = {"file": str(self.file), "model": str(self.workload.source.file), "device": str(self.device)}
        began = time.perf_counter()
        with Worker(provider.process) as worker:
            measured = worker.call(streaming_process.timed, provider.program, out=self.out, edges=self.edges, **given)
            worker.join()
        taken.append(measured | {"process_seconds": time.perf_counter() - began})
        return taken[number]

    def check(self, provider: ShardWriter, taken: list[Row]) -> None:
        self.sample(provider, taken, 0)
        bulk, copies = self.workload, self.workload.copies()
        if bulk.kind == PLAIN:
            ids, lengths = bulk.ids, [len(bulk.ids) * copies]
        else:
            ids, lengths = [*chain.from_iterable(bulk.document_ids)], list(map(len, bulk.document_ids)) * copies
        require(repeats(sorted(self.out.glob("*.bin")), ids, copies))
        if provider.name.startswith(style.OURS):  # the peers write no offsets
            require(np.diff(Shards(self.out).offsets).tolist() == lengths)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        return pd.DataFrame(
            {**self.workload.columns(), "contender": name, "sample": number, **entry.apply(ToShards.sample, number)}
            for number in range(options["samples"])
            for name, entry in entries.items()
        )


def file_size(run: Run, megabytes: float | None, folder: str | None) -> float:
    """The reader's, or the largest up to the profile's for which a folder and the hungriest peer have room."""
    if megabytes is not None:
        return 1e6 * megabytes
    sizes = [1e3 * size for size in sizing.ladder(run.pick(cpu=500, quick=256_000, full=4_000_000), least=500)]
    size = next((size for size in sizes if _with_room(folder, size) and _host_need(size) <= host_bytes()), sizes[-1])
    if size < sizes[0]:
        run.depart(f"the file has {size / 1e6:,.0f} MB, not {sizes[0] / 1e6:,.0f}, to fit the host's memory and disk")
    return size


def scratch_folder(folder: str | None, size: float) -> Path:
    """Where the file and its shards go: by default, memory-backed storage if that has room."""
    if not size >= 1000:
        raise ValueError(f"file_megabytes: expected at least 0.001, got {size / 1e6:g}")
    if path := _with_room(folder, size):
        if not path.is_relative_to(MEMORY_BACKED):
            display.note("Note: the shards may be written to a disk.")
        return path
    needed = f"needs {_ROOM * size / 1e9:.3g} GB free"
    if folder is None:
        raise ValueError(f"file_megabytes: {needed}; lower it, or name a folder with room")
    raise ValueError(f"folder: {needed}; name another, or lower file_megabytes")


def repeats(shards: list[Path], ids: list[int], copies: int) -> bool:
    """Whether the shards hold exactly `copies` of `ids`."""
    unit = np.array(ids, np.uint16)
    *starts, end = accumulate((shard.stat().st_size for shard in shards), initial=0)

    def goes_on_from(start: int, shard: Path) -> bool:
        found, period = np.fromfile(shard, np.uint16), np.roll(unit, -(start // unit.itemsize))
        stretches = (found[first : first + len(unit)] for first in range(0, len(found), len(unit)))
        return all(np.array_equal(stretch, period[: len(stretch)]) for stretch in stretches)

    with ThreadPoolExecutor(_CHECKED_AT_ONCE) as pool:
        return end == unit.nbytes * copies and all(pool.map(goes_on_from, starts, shards))


def table(samples: pd.DataFrame) -> pd.DataFrame:
    shown = {
        "file": samples["file"],
        "text, GB": samples["bytes"] / 1e9,
        "contender": samples["contender"],
        "GB/s": samples["bytes"] / samples["seconds"] / 1e9,
        "GB/s, whole process": samples["bytes"] / samples["process_seconds"] / 1e9,
        "peak memory, GB": samples["peak_bytes"] / 1e9,
    }
    return pd.DataFrame(shown).groupby(["file", "text, GB", "contender"], sort=False).median().reset_index()


def _host_need(size: float) -> float:
    return GigatokenWholeFile.host_copies * size + _PROCESS_BYTES


def _with_room(folder: str | None, size: float) -> Path | None:
    """Memory-backed storage reports a limit of its own, but draws on the memory that the providers need."""
    candidates = [MEMORY_BACKED, Path(tempfile.gettempdir())] if folder is None else [Path(folder).expanduser()]
    spare = host_bytes() - _host_need(size)
    usable = (path for path in candidates if _ROOM * size <= spare or not path.is_relative_to(MEMORY_BACKED))
    return next((path for path in usable if has_room(path, _ROOM * size)), None)


def _saved(bulk: File, folder: Path) -> Path:
    documents, kind, copies = bulk.documents, bulk.kind, bulk.copies()
    if kind == PARQUET:
        table, step = pa.table({"text": documents}), max(1, _ROW_GROUP_BYTES // bulk.unit_bytes)
        # A dictionary would hold the repeats only once, which no real corpus allows.
        with pq.ParquetWriter(file := folder / "corpus.parquet", table.schema, use_dictionary=False) as writer:
            for first in range(0, copies, step):
                writer.write_table(pa.concat_tables([table] * min(step, copies - first)))
        return file
    lines = "".join(f"{json.dumps({'text': text}, ensure_ascii=False)}\n" for text in documents)
    file, unit = (folder / "corpus.txt", bulk.unit) if kind == PLAIN else (folder / "corpus.jsonl", lines)
    with file.open("wb") as opened:
        opened.writelines([unit.encode()] * copies)
    return file


def _safe_edges(source: Source, file: Path) -> list[int]:
    blocks = TextReader(Cuts(source.ours.vocabulary).last).parts(inspect_all([file], "text")[0], plan.BLOCK_BYTES)
    return [0, *(block.end for block in blocks)]
