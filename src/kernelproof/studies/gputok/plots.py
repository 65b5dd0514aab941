"""The figures of notebooks 02 and 10 to 17, drawn from stored results."""

from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from kernelproof.lab import Results, milliseconds, speedups, style, summarize
from kernelproof.lab.bench.tidy import has, join, select
from kernelproof.lab.claims.register import number
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import mark_speedups, published_claim
from kernelproof.studies import hardware
from kernelproof.studies.gputok.experiments.acceleration import relative_times
from kernelproof.studies.gputok.experiments.breakdown import API_PARTS, PROGRAMS, WARM, WHOLE_PROCESS
from kernelproof.studies.gputok.experiments.generation import differences
from kernelproof.studies.gputok.experiments.parity import out_of
from kernelproof.studies.gputok.experiments.throughput import rates
from kernelproof.studies.gputok.experiments.tutorial import RESIDENT, WHOLE_CALL
from kernelproof.studies.gputok.providers import (
    AUTHORS_BASELINE,
    DESIGN_SHIFT,
    Accelerated,
    OursToList,
    TiktokenAsPublished,
    Tokenizers,
)
from kernelproof.studies.gputok.workloads import BATCH_CHARACTERS, PAPER_TOKENS, TENSORS

_REBUILD = f"“{style.DESIGN}” is our rebuild."


def _names_the_rebuild(draw: style.Draw) -> style.Draw:
    """The stored name does not say so, and among Flash-KMeans's providers it is the authors' release."""

    def captioned(results: Results) -> Figure | None:
        if (figure := draw(results)) and any(style.DESIGN in text.get_text() for text in figure.findobj(Text)):
            style.caption(figure, f"{style.provenance(results)} {_REBUILD}")
        return figure

    return captioned


def steps(results: Results) -> Figure:
    samples, ceilings = results.tables["samples"], hardware.stored_ceilings(results)
    rebuilds = [style.DESIGN, style.DESIGN_BASELINE] if has(samples, style.AUTHORS) else []
    table = milliseconds(samples[~samples["contender"].isin(rebuilds)], "case")
    table = table.sort_values("contender", key=lambda names: ~names.map(style.is_yours), kind="stable")
    size, tokens = samples[["text_bytes", "tokens"]].iloc[0]
    megabytes, on_gpu = (size + 4 * tokens) / 1e6, bool(results.manifest["gpu"])
    limits = {RESIDENT: {"memory's limit": megabytes / ceilings[hardware.MEMORY_COPY]}, WHOLE_CALL: {}}
    if on_gpu:
        limits[RESIDENT]["launch and wait"] = ceilings[hardware.LAUNCH] / 1e3
        limits[WHOLE_CALL]["PCIe's limit"] = megabytes / ceilings[hardware.PCIE_PINNED]
    figure, _ = plt.subplots(1, 2, figsize=(12, 2 + 0.35 * table["contender"].nunique()), sharey=True)
    titles = {RESIDENT: "Text already on the device", WHOLE_CALL: "From a Python string to a list"}
    for ax, (case, title) in zip(figure.axes, titles.items(), strict=True):
        rows = select(table, case=case)
        style.bars(ax, _for_all(rows, table), text=number)
        style.log_axis(ax, "x")
        for name, ms in limits[case].items():
            style.limit(ax, name, x=ms)
        least = min([rows["low"].min(), *limits[case].values()]) / 4
        ax.set(title=title, xlabel=f"ms for {tokens:,} tokens, log scale")
        ax.set_xlim(least, least * (rows["high"].max() / least) ** 1.2)
    notes = [style.provenance(results), "On the device, only kernelproof's time includes a split."]
    notes += [_REBUILD] * has(table, style.DESIGN)
    if not on_gpu:
        title = "No GPU: these are the host build's times, and say nothing of a GPU"
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
        notes.append("Here kernelproof is its plain Python reference.")
    style.caption(figure, " ".join(notes))
    return figure


@_names_the_rebuild
def parity(results: Results) -> Figure:
    table = results.tables["parity"]
    share = 100 * table["mismatches"] / out_of(table)
    figure = plt.figure(figsize=(11, 1.5 + 0.27 * table["contender"].nunique()))
    for ax, rows in _panels(figure, table.assign(median=share, low=share, high=share), "text"):
        style.bars(ax, _for_all(rows, table), text="{:.2g}")
        ax.set(xlabel="tokens that differ, %", xlim=(0, 1.3 * max(rows["median"].max(), 0.01)))
    title = "Disagreement with tiktoken (published: none with the authors' own reference)"
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    return figure


@_names_the_rebuild
def latency(results: Results) -> Figure:
    samples = results.tables["samples"]
    rebuilds = [style.DESIGN, style.DESIGN_BASELINE] if has(samples, style.AUTHORS) else []
    samples = samples[~samples["contender"].isin([TiktokenAsPublished.name, *rebuilds])]
    figure, (time_ax, ratio_ax) = plt.subplots(1, 2, figsize=(11, 5.2))
    _by_length(time_ax, milliseconds(samples, "tokens"), "median")
    _by_length(ratio_ax, speedups(samples, style.TIKTOKEN, "tokens"), "speedup")
    time_ax.set(title="One call, from a Python string", xlabel="tokens in the text", ylabel="milliseconds")
    ratio_ax.set(title="Speed-up over tiktoken", xlabel="tokens in the text", ylabel="times faster")
    ratio_ax.axhline(1, color=style.colour(style.TIKTOKEN))
    level, gain = (published_claim(f"gputok.{claim}").published for claim in ("break_even", "speedup_tiktoken"))
    label = f"published: level, then {gain:g}×"
    ratio_ax.plot([level, PAPER_TOKENS], [1, gain], "*", color=style.INK, markersize=12, label=label)
    style.legend(figure)
    return figure


@_names_the_rebuild
def one_length(results: Results) -> Figure | None:
    samples, cold_samples = results.tables["samples"], results.tables["cold"]
    if cold_samples.empty:
        return None
    tokens = cold_samples["tokens"].iloc[0]
    rows = milliseconds(pd.concat([samples[samples["tokens"] == tokens], cold_samples])).sort_values("median")
    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.3 * len(rows)))
    style.bars(ax, rows)
    style.log_axis(ax, "x")
    ax.set(title=f"{tokens:,} tokens from a Python string", xlabel="milliseconds, log scale")
    if tokens == PAPER_TOKENS:
        tiktoken = TiktokenAsPublished.name if has(rows, TiktokenAsPublished.name) else style.TIKTOKEN
        claims = {tiktoken: "gputok.speedup_tiktoken", style.HUGGING_FACE: "gputok.speedup_hf"}
        mark_speedups(ax, rows, style.AUTHORS if has(rows, style.AUTHORS) else style.DESIGN, claims)
    return figure


def toktier(results: Results) -> Figure | None:
    if "toktier" not in results.tables:
        return None
    samples = results.tables["toktier"]
    figure, ax = plt.subplots(figsize=(8, 4))
    _by_length(ax, milliseconds(samples, "tokens"), "median")
    title = f"From a Python string to ids on the GPU: {samples['vocabulary'].iloc[0]}"
    ax.set(title=title, xlabel="tokens in the text", ylabel="milliseconds")
    ax.legend(fontsize="small")
    return figure


@_names_the_rebuild
def work(results: Results) -> Figure:
    table = results.tables["work"]
    figure, _ = plt.subplots(1, 2, figsize=(9, 2.3), sharey=True)
    for ax, column in zip(figure.axes, table.columns[1:], strict=True):
        text = "{:,.0f}" if column == "rounds in sequence" else "{:.3g}"
        style.bars(ax, table.assign(low=table[column], high=table[column]), column, text)
        ax.set(title=f"{column.capitalize()}, estimated", xlabel=column)
    return figure


@_names_the_rebuild
def paper_time(results: Results) -> Figure | None:
    if "paper" not in results.tables:
        return None
    profile = results.tables.get("profile", pd.DataFrame())
    samples = join([select(profile, calls=WARM), results.tables["paper"]])
    samples = samples[samples["tokens"] == samples["tokens"].max()]
    samples = samples.assign(host=samples["seconds"] * 1e3 - samples[API_PARTS].sum(axis=1))
    medians = samples.groupby("contender", sort=False)[[*API_PARTS, "host"]].median()
    figure, (parts_ax, share_ax) = plt.subplots(1, 2, figsize=(11, 4.2), width_ratios=[1.2, 1])
    greys_and_yellow = ["#444444", "#F0E442", "#999999", "#DDDDDD"]
    medians.plot.barh(stacked=True, ax=parts_ax, legend=False, color=greys_and_yellow, width=0.6)
    totals = milliseconds(samples)
    spread = [totals["median"] - totals["low"], totals["high"] - totals["median"]]
    parts_ax.errorbar(totals["median"], range(len(totals)), xerr=spread, fmt="|", color=style.INK)
    parts_ax.set(title=f"One warm call, {samples['tokens'].max():,.0f} tokens", xlabel="milliseconds", ylabel="")
    parts_ax.invert_yaxis()
    parts_ax.grid(visible=False, axis="y")

    whole = select(profile, calls=WHOLE_PROCESS)
    setup = whole["allocation"].median() if len(whole) else results.tables["setup"]["ms"].iloc[0]
    calls = np.geomspace(1, 100_000, 60)
    for name in medians.index.intersection([style.AUTHORS, style.DESIGN, style.DESIGN_POOLED]):
        warm = medians.loc[name]
        share = (setup + calls * warm["allocation"]) / (setup + calls * warm[API_PARTS].sum())
        share_ax.plot(calls, 100 * share, color=style.colour(name), marker=style.marker(name), markevery=10, label=name)
    style.log_axis(share_ax, "x")
    published = published_claim("gputok.allocation_profile").published
    label = f"published: from {published:.0%}"
    share_ax.axhline(100 * published, color=style.INK, linestyle="--", linewidth=1.2, label=label)
    share_ax.set(title="Allocation's share, set-up included", ylim=(0, 100), ylabel="% of CUDA API time")
    share_ax.set_xlabel("calls in the profile (computed from the medians)")
    style.legend(figure)
    return figure


def kernel_gain(results: Results) -> Figure | None:
    if "kernels" not in results.tables:
        return None
    rows = milliseconds(results.tables["kernels"])
    figure, ax = plt.subplots(figsize=(8, 1.5 + 0.35 * len(rows)))
    style.bars(ax, rows)
    ax.set(title="The two greedy kernels", xlabel="milliseconds in the kernel")
    baseline, optimised = PROGRAMS.values() if has(rows, *PROGRAMS.values()) else (style.DESIGN_BASELINE, DESIGN_SHIFT)
    mark_speedups(ax, rows, optimised, {baseline: "gputok.kernel_gain"})
    on_corpus = results.manifest["parameters"].get("text_bytes")
    text = "the corpus" if on_corpus else "the authors' novel, or without it on the corpus"
    style.caption(figure, f"{results.hardware}. On {text}. {_REBUILD}")
    return figure


def our_time(results: Results) -> Figure:
    samples = results.tables["ours"]
    figure, ax = plt.subplots(figsize=(8, 2.7))
    style.bars(ax, milliseconds(samples))
    ax.set(title="Our tokenizer, by where the text starts", xlabel="milliseconds")
    return figure


@_names_the_rebuild
def generation(results: Results) -> Figure | None:
    if "scores" not in results.tables:
        return None
    table, limit = differences(results.tables["scores"]), 100 * published_claim("gputok.generation").published
    figure = plt.figure(figsize=(11, 3.4))
    for ax, rows in _panels(figure, table.assign(score=table["score"].str.capitalize()), "score", sharex=True):
        for y, (name, value, low, high) in enumerate(rows[["contender", "difference", "low", "high"]].to_numpy()):
            spread = [[100 * (value - low)], [100 * (high - value)]]
            ax.errorbar(100 * value, y, xerr=spread, fmt="o", color=style.colour(name))
        ax.set_yticks(range(len(rows)), rows["contender"])
        for x in -limit, limit:
            ax.axvline(x, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: within {limit:g}")
        ax.set(xlabel="% points from tiktoken", ylim=(len(rows) - 0.5, -0.5))
        ax.margins(x=0.15)
    style.legend(figure)
    return figure


def throughput(results: Results) -> Figure:
    table, ceilings = rates(results.tables["samples"]), hardware.stored_ceilings(results)
    traffic_of = results.tables["traffic"].set_index("text")["traffic per byte"]
    figure = plt.figure(figsize=(12, 4.8))
    for ax, rows in _panels(figure, table, "text", sharex=True):
        style.bars(ax, _for_all(rows, table))
        style.log_axis(ax, "x")
        memory = ceilings[hardware.MEMORY_COPY] / traffic_of[rows["text"].iloc[0]]
        ax.axvline(memory, color=style.INK, linestyle=":", linewidth=1.2, label="the limit of memory")
        if hardware.PCIE_PINNED in ceilings:
            pcie = ceilings[hardware.PCIE_PINNED]
            ax.axvline(pcie, color=style.MUTED, linestyle="-.", linewidth=1.2, label="the limit of PCIe")
        ax.set_xlabel("GB/s of text, log scale")
    figure.axes[0].set_xlim(table["low"].min() / 3, 3 * max(ax.dataLim.x1 for ax in figure.axes))
    style.legend(figure)
    return figure


def long_pieces(results: Results) -> Figure:
    table = milliseconds(results.tables["long_pieces"], ["piece", "bytes"])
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


def vocabulary_latency(results: Results) -> Figure:
    samples, figure = _vocabularies_of_this_page(results, "latency", width=13, margin=1.8)
    for ax, rows in _panels(figure, milliseconds(samples, ["text", "vocabulary"]), "text", sharex=True):
        _by_vocabulary(ax, rows)
        ax.set_xlabel(f"ms for {samples['tokens'].iloc[0]:,} tokens")
    style.legend(figure)
    return figure


def resident(results: Results) -> Figure | None:
    if "resident" not in results.tables:
        return None
    samples, figure = _vocabularies_of_this_page(results, "resident", width=9.5, margin=1.5)
    summary, ax = rates(samples, ["text", "vocabulary"]), figure.subplots()
    table, low, high = (summary.pivot_table(of, "vocabulary", "text", sort=False) for of in ("median", "low", "high"))
    cells = table.map("{:.3g}".format) + low.map("  [{:.3g}, ".format) + high.map("{:.3g}]".format)
    key = {"label": "GB of text per second"}
    sns.heatmap(table, annot=cells, fmt="", annot_kws={"size": "small"}, cmap="Blues", vmin=0, cbar_kws=key, ax=ax)
    ax.set(title="Our tokenizer on text that is already on the GPU", xlabel="", ylabel="")
    ax.tick_params(axis="y", rotation=0)
    return figure


def prompts(results: Results) -> Figure:
    samples = results.tables["prompts"]
    figure, ax = plt.subplots(figsize=(9, 4.8))
    _by_length(ax, milliseconds(samples, "tokens"), "median")
    title = f"From a prompt to the model's input: {samples['vocabulary'].iloc[0]}"
    ax.set(title=title, xlabel="tokens in the prompt", ylabel="milliseconds")
    ax.legend(fontsize="small")
    return figure


def batch(results: Results) -> Figure:
    samples, figure = _vocabularies_of_this_page(results, "batch", width=9, margin=2.2)
    _by_vocabulary(ax := figure.subplots(), milliseconds(samples, "vocabulary"))
    characters = results.manifest["parameters"].get("text_characters", BATCH_CHARACTERS)
    size = "1 KB" if characters == BATCH_CHARACTERS else f"{characters:,} characters"
    ax.set(title=f"{samples['texts'].iloc[0]:,} texts of {size} to padded tensors", xlabel="milliseconds")
    style.legend(figure)
    return figure


def accelerate(results: Results) -> Figure | None:
    if "accelerate" not in results.tables:
        return None
    samples = results.tables["accelerate"]
    figure, (time_ax, ratio_ax) = plt.subplots(1, 2, figsize=(11, 4.8))
    panels = {
        time_ax: milliseconds(samples, ["call", "tokens"]),
        ratio_ax: relative_times(samples).rename(columns={"ratio": "median"}).assign(contender=Accelerated.name),
    }
    for ax, table in panels.items():
        names = table["contender"] + ", " + table["call"]
        style.lines(ax, table.assign(contender=names), "tokens", dashed=set(names[table["call"] == TENSORS]))
        style.log_axis(ax, "x")
        style.log_axis(ax, "y")
        ax.set_xlabel("tokens in the text")
    ratio_ax.axhline(1, color=style.colour(style.HUGGING_FACE), linewidth=1.2)
    time_ax.set(title=f"The same call: {samples['vocabulary'].iloc[0]}", ylabel="milliseconds")
    ratio_ax.set(title="With accelerate", ylabel="time relative to transformers")
    style.legend(figure)
    return figure


def streaming(results: Results) -> Figure:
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


def _panels(figure: Figure, table: pd.DataFrame, by: str, sharex: bool = False) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """A titled panel for each value of a column, with its rows."""
    figure.subplots(1, table[by].nunique(), sharex=sharex, sharey=True)
    for ax, (title, rows) in zip(figure.axes, table.groupby(by, sort=False), strict=True):
        ax.set_title(str(title))
        yield ax, rows


def _for_all(rows: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Panels share their names, so a provider that was left out of this one still gets a row."""
    return table[["contender"]].drop_duplicates().merge(rows, how="left")


def _by_length(ax: Axes, summary: pd.DataFrame, y: str) -> None:
    second_calls = [OursToList.name, Tokenizers.name, AUTHORS_BASELINE, "TokTier, fused"]
    style.lines(ax, summary, "tokens", y, dashed=second_calls)
    style.log_axis(ax, "x")
    style.log_axis(ax, "y")


def _vocabularies_of_this_page(results: Results, name: str, width: float, margin: float) -> tuple[pd.DataFrame, Figure]:
    """Their rows of a table, and a figure with room for them and for the notes on stand-ins. Sizes are in inches."""
    table, row = results.tables[name], 0.27
    margin += 0.16 * len(" ".join(results.notes)) / (14 * canvas.room(width)[0])
    names = list(table["vocabulary"].unique())
    names = canvas.this_page(names, [row] * len(names), margin)
    return select(table, vocabulary=names), plt.figure(figsize=(width, margin + row * len(names)))


def _by_vocabulary(ax: Axes, summary: pd.DataFrame) -> None:
    """A line for each vocabulary, and on it a mark and an interval for each provider."""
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
