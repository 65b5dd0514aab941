"""From a file to shards: speed and host memory, beside gigatoken doing the same."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from matplotlib.figure import Figure

from kernelproof.bpe.corpus import Shards, plan
from kernelproof.bpe.pretokenize.cut_points import Cuts
from kernelproof.bpe.vocab import loading
from kernelproof.lab import Results, Run, display, style, summarize
from kernelproof.lab.bench.processes import child_environment
from kernelproof.lab.bench.scratch import MEMORY_BACKED, has_room
from kernelproof.lab.claims.register import number
from kernelproof.readers.lines import TextReader
from kernelproof.readers.sources import inspect_all
from kernelproof.studies.gputok import streaming_process
from kernelproof.studies.gputok.contenders import Lineup, require
from kernelproof.studies.gputok.throughput import STR_LIST, Bulk

PLAIN, JSON_LINES, PARQUET = "plain text", "JSON Lines", "Parquet"
_WHOLE_FILE = {style.OURS: streaming_process.ours, f"{style.GIGATOKEN}, whole file": streaming_process.gigatoken_whole}
_IN_PARTS = {f"{style.GIGATOKEN}, in parts": streaming_process.gigatoken_in_parts}
_ROW_GROUP_BYTES = 32 << 20
_CHECKED_AT_ONCE = 8  # shards
_ROOM = 3  # times the file's size: itself, and at worst two bytes of ids for each of its own


def scratch_folder(folder: str | None, size: float) -> Path:
    """Where the file and its shards go: by default, memory-backed storage if that has room."""
    if not size >= 1000:
        raise ValueError(f"file_megabytes: expected at least 0.001, got {size / 1e6:g}")
    candidates = [MEMORY_BACKED, Path(tempfile.gettempdir())] if folder is None else [Path(folder).expanduser()]
    for path in candidates:
        if has_room(path, _ROOM * size):
            if not path.is_relative_to(MEMORY_BACKED):
                display.note("Note: the shards may be written to a disk.")
            return path
    raise ValueError(f"folder: needs one with {_ROOM * size / 1e9:.3g} GB free; name another, or lower file_megabytes")


def measure(
    run: Run, lineup: Lineup, model: str, bulk: Bulk, folder: Path, samples: int, kind: str = PLAIN
) -> pd.DataFrame:
    """A new process for each sample, with the contenders in turn. Each one's first shards are checked."""
    programs = _WHOLE_FILE | _IN_PARTS if kind == PLAIN else _WHOLE_FILE
    names = [name for name in programs if name.partition(",")[0] in lineup.entries]
    rows = []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        file, out = _saved(bulk, kind, Path(scratch)), Path(scratch, "shards")
        arguments = {"file": str(file), "out": str(out), "model": str(loading.locate(model)), "device": str(run.device)}
        given = json.dumps(arguments | {"edges": _safe_edges(lineup, file) if kind == PLAIN else None})
        for sample in range(samples):
            for name in names:
                measured = _in_a_process(programs[name].__name__, given)
                if not sample:
                    require(_is_right(out, bulk, kind, with_offsets=name == style.OURS), name)
                rows.append({"file": kind, "bytes": bulk.size, "contender": name, "sample": sample, **measured})
                shutil.rmtree(out)
    return pd.DataFrame(rows)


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


def draw(results: Results) -> Figure:
    samples = results.tables["samples"]
    samples = samples[samples["bytes"] == samples["bytes"].max()]
    panels = {
        "MB/s, after the imports": samples["bytes"] / samples["seconds"],
        "MB/s, whole process": samples["bytes"] / samples["process_seconds"],
        "peak host memory, MB": samples["peak_bytes"],
    }
    figure, _ = plt.subplots(1, len(panels), figsize=(12, 2.8), sharey=True)
    for ax, (unit, values) in zip(figure.axes, panels.items(), strict=True):
        style.bars(ax, summarize(samples.assign(value=values / 1e6), of="value"), text=number)
        ax.set_xlabel(unit)
    figure.axes[0].set_title(f"{number(samples['bytes'].max() / 1e6)} MB of text to shards")
    return figure


def _is_right(out: Path, bulk: Bulk, kind: str, with_offsets: bool) -> bool:
    if kind == PLAIN:
        ids, lengths = bulk.ids, [len(bulk.ids) * bulk.copies]
    else:
        ids, lengths = bulk.document_ids.tolist(), bulk.document_lengths * bulk.copies
    has_ids = repeats(sorted(out.glob("*.bin")), ids, bulk.copies)
    return has_ids and (not with_offsets or np.diff(Shards(out).offsets).tolist() == lengths)


def _saved(bulk: Bulk, kind: str, folder: Path) -> Path:
    documents = bulk.documents(STR_LIST, 1)
    if kind == PARQUET:
        table, step = pa.table({"text": documents}), max(1, _ROW_GROUP_BYTES // bulk.unit_bytes)
        # A dictionary would hold the repeats only once, which no real corpus allows.
        with pq.ParquetWriter(file := folder / "corpus.parquet", table.schema, use_dictionary=False) as writer:
            for first in range(0, bulk.copies, step):
                writer.write_table(pa.concat_tables([table] * min(step, bulk.copies - first)))
        return file
    lines = "".join(f"{json.dumps({'text': text}, ensure_ascii=False)}\n" for text in documents)
    file, unit = (folder / "corpus.txt", bulk.unit) if kind == PLAIN else (folder / "corpus.jsonl", lines)
    with file.open("wb") as opened:
        opened.writelines([unit.encode()] * bulk.copies)
    return file


def _safe_edges(lineup: Lineup, file: Path) -> list[int]:
    blocks = TextReader(Cuts(lineup.ours.vocabulary).last).parts(inspect_all([file], "text")[0], plan.BLOCK_BYTES)
    return [0, *(block.end for block in blocks)]


def _in_a_process(program: str, arguments: str) -> dict[str, float]:
    began = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-P", streaming_process.__file__, program, arguments], env=child_environment()
    )
    return {**json.loads(output), "process_seconds": time.perf_counter() - began}
