"""Parity and speed for each vocabulary and kind of text."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tiktoken
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.bpe import Tokenizer, reference
from kernelproof.bpe.pretokenize.unicode import CODE_POINTS
from kernelproof.lab import Results, Run, display, measure, milliseconds, style, summarize
from kernelproof.lab.bench.host import usable_cores
from kernelproof.lab.bench.timing import FEW_SAMPLES
from kernelproof.studies.gputok import stress, workloads
from kernelproof.studies.gputok.contenders import Entry, optional_peers, require
from kernelproof.studies.gputok.vocabularies import Source

ENGLISH, CODE, CHINESE, MIXED = "English", "code", "Chinese", "mixed scripts"
STRESS = "stress strings"


class Field:
    """One vocabulary in every library that can load it."""

    def __init__(self, run: Run, source: Source) -> None:
        self.source, self.name = source, source.name
        self.ours = source.load(run.device)
        entries = {
            style.OURS: Entry(lambda: self.ours, Tokenizer.encode_to_tensor, None, torch.Tensor.tolist, clock="wall")
        }
        if source.encoding is not None:
            entries[style.TIKTOKEN] = Entry(
                lambda: source.encoding,
                partial(tiktoken.Encoding.encode_to_numpy, disallowed_special=()),
                to_list=np.ndarray.tolist,
            )
        entries[style.HUGGING_FACE] = Entry(
            lambda: source.backend, lambda tok, text: tok.encode_batch_fast([text], add_special_tokens=False)[0].ids
        )
        entries |= optional_peers(run, str(source.plain_file))
        self.entries = {name: entry for name, entry in entries.items() if self._loads(name, entry)}

    def usable(self, text: str) -> str:
        """Without special tokens, which the libraries treat each in its own way."""
        return "\n".join(reference.around(self.ours.special_tokens_set, text)[::2])

    def windows(self, text: str, lengths: Sequence[int]) -> workloads.Windows:
        return workloads.windows(self.usable(text), self.ours, lengths)

    def _loads(self, name: str, entry: Entry) -> bool:
        try:
            return entry.instance is not None
        except Exception as error:  # each library has its own
            display.note(f"Left out: {name} does not load {self.name} ({str(error).splitlines()[0][:100]}).")
            return False


def load_fields(run: Run, sources: Sequence[Source]) -> list[Field]:
    """Side by side, since the slowest loader releases the GIL."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(partial(Field, run), sources))


def stress_texts(run: Run) -> list[str]:
    step = run.pick(quick=997, full=37)
    strings = stress.random_strings(run.seed, run.pick(quick=300, full=3000))
    return [
        *strings,
        *stress.long_runs(run.seed, 10_000),
        *stress.code_points(range(run.seed % step, CODE_POINTS, step)),
    ]


def parity(field: Field, texts: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """How many of each kind's texts get other ids than the vocabulary's own library gives. Ours must get none."""
    rows = []
    for kind, given in texts.items():
        usable = list(map(field.usable, given))
        expected = field.source.ids(usable)
        for name, entry in field.entries.items():
            if name != field.source.library:
                wrong = sum(_ids_or_none(entry, text) != ids for text, ids in zip(usable, expected, strict=True))
                require(name != style.OURS or not wrong, f"{name} with {field.name}")
                rows.append((field.name, kind, name, len(usable), sum(map(len, expected)), wrong))
    return pd.DataFrame(rows, columns=["vocabulary", "text", "contender", "texts", "tokens", "wrong"])


def parity_of_all(fields: Sequence[Field], texts: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Side by side: nothing is timed, and the slow libraries release the GIL."""
    for field in fields:  # or threads that share a program would each load it, and drop a copy that is running
        field.ours.encode_ordinary("loads the kernels")
    with ThreadPoolExecutor(usable_cores()) as pool:
        return pd.concat(pool.map(partial(parity, texts=texts), fields))


def _ids_or_none(entry: Entry, text: str) -> list[int] | None:
    try:
        return entry.ids(text)
    except Exception:  # a refusal is not the right answer either
        return None


def latency(run: Run, field: Field, kind: str, text: str, tokens: int) -> pd.DataFrame:
    window = field.windows(text, [tokens])[tokens]
    columns: dict[str, Any] = {"vocabulary": field.name, "text": kind, "tokens": tokens}
    # Hugging Face is far behind everyone, and would take most of the notebook's time.
    names = [name for name in field.entries if name != style.HUGGING_FACE or kind == ENGLISH]
    options: dict[str, Any] = {"samples": 32, "warmup": 16, "burst": 8, "budget": 0.1, "at_least": FEW_SAMPLES}
    contenders = {name: field.entries[name].timed() for name in names}
    return measure(contenders, device=run.device, inputs=window, **options, **columns)


def resident(run: Run, field: Field, kind: str, text: str, size: float) -> pd.DataFrame:
    """The text repeated on the GPU. Its ids must be those of three copies, with the middle stretch repeated."""
    unit = field.usable(text)[: int(size)].strip() + "\n"
    copies = max(3, round(size / len(unit.encode())))
    data = torch.tensor(np.frombuffer(unit.encode(), np.uint8), device=run.device).repeat(copies)
    two, three = (field.ours.encode_to_tensor(count * unit) for count in (2, 3))
    period = len(three) - len(two)
    expected = torch.cat([three[:period], three[period : 2 * period].repeat(copies - 2), three[2 * period :]])
    require(torch.equal(field.ours.encode_to_tensor(data), expected), f"{style.OURS} with {field.name}")
    call = {style.OURS: partial(field.ours.encode_to_tensor, data)}
    columns: dict[str, Any] = {"vocabulary": field.name, "text": kind, "bytes": len(data)}
    return measure(call, device=run.device, samples=20, warmup=1, budget=0.05, flush_l2=True, **columns)


def wrong_texts(counts: pd.DataFrame) -> pd.DataFrame:
    """A row for each vocabulary, and a column for each library: its kinds of text with other ids, or "none"."""

    def described(rows: pd.DataFrame) -> str:
        wrong = rows[rows["wrong"] > 0]
        kinds = [
            row.text if row.texts == 1 else f"{row.wrong:,} of {row.texts:,} {row.text}" for row in wrong.itertuples()
        ]
        return "; ".join(kinds) or "none"

    table = []
    for vocabulary, group in counts.groupby("vocabulary", sort=False):
        by_name = {name: described(rows) for name, rows in group.groupby("contender", sort=False)}
        table.append({"vocabulary": vocabulary, "tokens": group.drop_duplicates("text")["tokens"].sum(), **by_name})
    return pd.DataFrame(table).fillna("")


def times(samples: pd.DataFrame) -> pd.DataFrame:
    return milliseconds(samples, ["text", "vocabulary"])


def rates(samples: pd.DataFrame) -> pd.DataFrame:
    return summarize(samples.assign(rate=samples["bytes"] / samples["seconds"] / 1e9), ["text", "vocabulary"], "rate")


def medians(summary: pd.DataFrame, index: list[str], columns: str) -> pd.DataFrame:
    return summary.pivot_table("median", index, columns, sort=False).rename_axis(columns=None).reset_index()


def dots(ax: Axes, summary: pd.DataFrame) -> None:
    """A line for each vocabulary, and on it a mark and an interval for each contender."""
    names = list(summary["vocabulary"].unique())
    for contender, rows in summary.groupby("contender", sort=False):
        spread = [rows["median"] - rows["low"], rows["high"] - rows["median"]]
        look: dict[str, Any] = {"color": style.colour(str(contender)), "marker": style.marker(str(contender))}
        if "(" in str(contender):  # a library's second call
            look["markerfacecolor"] = "white"
        ax.errorbar(
            rows["median"], rows["vocabulary"].map(names.index), xerr=spread, linestyle="", label=contender, **look
        )
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    style.log_axis(ax, "x")


def draw_latency(results: Results) -> Figure:
    samples = results.tables["latency"]
    table = times(samples)
    height = 1.8 + 0.3 * table["vocabulary"].nunique()
    figure, _ = plt.subplots(1, table["text"].nunique(), figsize=(13, height), sharex=True, sharey=True)
    for ax, (kind, rows) in zip(figure.axes, table.groupby("text", sort=False), strict=True):
        dots(ax, rows)
        ax.set(title=kind, xlabel=f"ms for {samples['tokens'].iloc[0]:,} tokens")
    style.legend(figure)
    return figure


def draw_resident(results: Results) -> Figure | None:
    if "resident" not in results.tables:
        return None
    summary = rates(results.tables["resident"])
    table, low, high = (summary.pivot_table(of, "vocabulary", "text", sort=False) for of in ("median", "low", "high"))
    cells = table.map("{:.3g}".format) + low.map("  [{:.3g}, ".format) + high.map("{:.3g}]".format)
    figure, ax = plt.subplots(figsize=(9.5, 1.5 + 0.35 * len(table)))
    key = {"label": "GB of text per second"}
    sns.heatmap(table, annot=cells, fmt="", annot_kws={"size": "small"}, cmap="Blues", vmin=0, cbar_kws=key, ax=ax)
    ax.set(title="Our tokenizer on text that is already on the GPU", xlabel="", ylabel="")
    ax.tick_params(axis="y", rotation=0)
    return figure
