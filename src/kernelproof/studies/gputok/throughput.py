"""Bulk speed against the machine's ceilings, working memory, and the texts that are hardest to merge."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.figure import Figure

from kernelproof.lab import Contender, Results, Run, measure, milliseconds, style, summarize
from kernelproof.lab.bench.timing import FEW_SAMPLES
from kernelproof.studies import hardware
from kernelproof.studies.gputok import workloads
from kernelproof.studies.gputok.contenders import HUGGING_FACE_BACKEND, Lineup, require

ENGLISH, MULTILINGUAL, DNA = "English", "multilingual", "DNA lines"
RESIDENT, HOST_BYTES = f"{style.OURS}, on the GPU", f"{style.OURS}, from host bytes"
HOST_STR = f"{style.OURS}, from a str"
BYTES_LIST, STR_LIST = "from a list of bytes", "from a list of str"
DOCUMENT_CHARACTERS = 65_536
# The whole size would take these seconds or minutes a call. There is still a document or more for each core.
_SLOW_PEER_BYTES = {style.FASTOKENS: 64e6, style.TIKTOKEN: 16e6, HUGGING_FACE_BACKEND: 4e6}


class Bulk:
    """A text repeated to about `size` bytes. It ends in a line end and starts with none, so its ids repeat too."""

    def __init__(self, lineup: Lineup, text: str, size: float) -> None:
        self.unit = text[: int(size)].strip() + "\n"
        self.unit_bytes = len(self.unit.encode())
        self.copies = max(1, round(size / self.unit_bytes))
        self.size = self.copies * self.unit_bytes
        self.ids = lineup.tiktoken.encode_ordinary(self.unit)
        starts = range(0, len(self.unit), DOCUMENT_CHARACTERS)
        documents = [self.unit[start : start + DOCUMENT_CHARACTERS] for start in starts]
        self._documents = [document.encode() for document in documents]
        rows = lineup.tiktoken.encode_ordinary_batch(documents)
        self.document_ids, self.document_lengths = np.concatenate(rows), list(map(len, rows))

    def documents(self, form: str, copies: int) -> list[Any]:
        """New objects every time: Python keeps a string's UTF-8 once a library has asked for it."""
        convert: Callable[[bytes], Any] = bytes.decode if form == STR_LIST else lambda data: bytes(memoryview(data))
        return [convert(document) for document in self._documents * copies]


def ours(run: Run, lineup: Lineup, kind: str, bulk: Bulk) -> pd.DataFrame:
    """Each form of input, checked and timed, with the GPU memory that one call takes beyond its output."""

    def encode(text: Any) -> torch.Tensor:
        if isinstance(text, list):
            return lineup.ours.encode_batch_to_tensor(text)[0]
        return lineup.ours.encode_to_tensor(text)

    data, string = bulk.unit.encode() * bulk.copies, bulk.unit * bulk.copies
    inputs: dict[str, Callable[[], Any]] = {
        HOST_BYTES: lambda: data,
        HOST_STR: lambda: string,
        **{f"{style.OURS}, {form}": partial(bulk.documents, form, bulk.copies) for form in (BYTES_LIST, STR_LIST)},
    }
    if run.on_gpu:
        resident = torch.tensor(np.frombuffer(data, np.uint8), device=run.device)
        inputs = {RESIDENT: lambda: resident, **inputs}
    memory = {}
    for name, make in inputs.items():
        ids, memory[name] = _with_working_memory(run, partial(encode, text := make()))
        expected = torch.tensor(bulk.document_ids if isinstance(text, list) else bulk.ids, dtype=torch.int32)
        require(torch.equal(ids, expected.to(run.device).repeat(bulk.copies)), name)
    calls = {name: Contender(encode, setup=make) for name, make in inputs.items()}
    options: dict[str, Any] = {"samples": 20, "burst": 4, "warmup": 0, "budget": 0.4, "at_least": FEW_SAMPLES}
    samples = measure(calls, device=run.device, flush_l2=True, text=kind, **options)
    return samples.assign(bytes=bulk.size, working_memory=samples["contender"].map(memory) / bulk.size)


def peers(run: Run, lineup: Lineup, kind: str, bulk: Bulk) -> pd.DataFrame:
    """The CPU libraries' batch calls on all cores. Repeated text flatters their word caches."""
    calls, sizes = {}, {}
    for name, entry in lineup.entries.items():
        if not entry.encode_batch:
            continue
        encode = partial(entry.encode_batch, entry.instance)
        copies = min(bulk.copies, max(1, round(_SLOW_PEER_BYTES.get(name, bulk.size) / bulk.unit_bytes)))
        for form in (BYTES_LIST, STR_LIST) if entry.takes_bytes else (STR_LIST,):
            require(np.array_equal(entry.batch_to_array(encode(bulk.documents(form, 1))), bulk.document_ids), name)
            calls[f"{name}, {form}"] = Contender(encode, "host", partial(bulk.documents, form, copies))
            sizes[f"{name}, {form}"] = copies * bulk.unit_bytes
    samples = measure(calls, device=run.device, samples=10, warmup=1, budget=0.6, at_least=FEW_SAMPLES, text=kind)
    return samples.assign(bytes=samples["contender"].map(sizes))


def rates(samples: pd.DataFrame) -> pd.DataFrame:
    return summarize(samples.assign(rate=samples["bytes"] / samples["seconds"] / 1e9), by="text", of="rate")


def traffic(bulks: Mapping[str, Bulk]) -> pd.DataFrame:
    """The least memory traffic for each byte of text: read it, and write its share of a 32-bit id."""
    rows = [(kind, bulk.size, 1 + 4 * len(bulk.ids) / bulk.unit_bytes) for kind, bulk in bulks.items()]
    return pd.DataFrame(rows, columns=["text", "bytes", "traffic per byte"])


def long_pieces(run: Run, lineup: Lineup, sizes: list[int]) -> pd.DataFrame:
    parts = []
    for size in sizes:
        pieces = workloads.long_pieces(size, run.seed)
        expected = lineup.tiktoken.encode_ordinary_batch(list(pieces.values()))
        for (kind, piece), ids in zip(pieces.items(), expected, strict=True):
            require(lineup.entries[style.OURS].ids(piece) == ids, style.OURS)
            call = {style.OURS: partial(lineup.ours.encode_to_tensor, piece)}
            options: dict[str, Any] = {"samples": 5, "warmup": 1, "budget": 0.2, "at_least": FEW_SAMPLES}
            parts.append(measure(call, device=run.device, piece=kind, bytes=size, **options))
    return pd.concat(parts, ignore_index=True)


def piece_times(samples: pd.DataFrame) -> pd.DataFrame:
    return milliseconds(samples, ["piece", "bytes"])


def draw_rates(results: Results) -> Figure:
    table, ceilings = rates(results.tables["samples"]), hardware.stored_ceilings(results)
    traffic_of = results.tables["traffic"].set_index("text")["traffic per byte"]
    figure, _ = plt.subplots(1, table["text"].nunique(), figsize=(12, 4.8), sharey=True, sharex=True)
    for ax, (kind, rows) in zip(figure.axes, table.groupby("text", sort=False), strict=True):
        style.bars(ax, rows)
        style.log_axis(ax, "x")
        memory = ceilings[hardware.MEMORY_COPY] / traffic_of[kind]
        ax.axvline(memory, color=style.INK, linestyle=":", linewidth=1.2, label="the limit of memory")
        if hardware.PCIE_PINNED in ceilings:
            pcie = ceilings[hardware.PCIE_PINNED]
            ax.axvline(pcie, color=style.MUTED, linestyle="-.", linewidth=1.2, label="the limit of PCIe")
        ax.set(title=kind, xlabel="GB/s of text, log scale")
    figure.axes[0].set_xlim(table["low"].min() / 3, 3 * max(ax.dataLim.x1 for ax in figure.axes))
    style.legend(figure)
    return figure


def draw_long_pieces(results: Results) -> Figure:
    table = piece_times(results.tables["long_pieces"])
    figure, ax = plt.subplots(figsize=(8, 4.2))
    ax.set_prop_cycle(color=sns.color_palette("Blues_r", 8))  # all of them are ours
    for marker, (kind, rows) in zip("os^vDP", table.groupby("piece", sort=False), strict=False):
        ax.plot(rows["bytes"], rows["median"], marker=marker, label=kind)
        ax.fill_between(rows["bytes"], rows["low"], rows["high"], alpha=0.2, linewidth=0)
    style.log_axis(ax, "x")
    style.log_axis(ax, "y")
    ax.set(title="Our tokenizer on one unbroken piece", xlabel="bytes", ylabel="milliseconds")
    ax.legend(fontsize="small")
    return figure


def _with_working_memory(run: Run, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    """The lower of two upper bounds: the peak with the output in it, and all that was allocated but the output."""
    if not run.on_gpu:
        return call(), float("nan")
    torch.cuda.reset_peak_memory_stats(run.device)
    before = torch.cuda.memory_stats(run.device)
    ids = call()
    after = torch.cuda.memory_stats(run.device)
    peak = after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"]
    return ids, min(peak, after["allocated_bytes.all.allocated"] - before["allocated_bytes.all.allocated"] - ids.nbytes)
