"""How long one call takes, from a Python string, by the length of the text."""

import inspect
import time
from importlib import import_module
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from kernelproof.lab import Contender, Results, Run, measure, milliseconds, speedups, style
from kernelproof.lab.bench.timing import FEW_SAMPLES, MIN_SAMPLES
from kernelproof.lab.plotting.bar_charts import mark_speedups
from kernelproof.studies.gputok.contenders import HUGGING_FACE_BACKEND, OURS_LIST, Entry, Lineup
from kernelproof.studies.gputok.workloads import Windows

PAPER_TOKENS = 131_072
PAUSE_SECONDS = 0.05


def default_lengths(run: Run) -> list[int]:
    few = [256, 2048, 16_384, PAPER_TOKENS] if run.on_gpu else [256, 2048, 16_384]
    return run.pick(quick=few, full=[*(2**n for n in range(6, 19)), 2**20])


def sweep(run: Run, lineup: Lineup, windows: Windows) -> pd.DataFrame:
    """Word caches have seen the text before, which is their best case."""
    parts = []
    for tokens, window in windows.items():
        # Past the paper's range one call to Hugging Face takes seconds.
        names = [name for name in lineup.entries if not name.startswith(style.HUGGING_FACE) or tokens <= PAPER_TOKENS]
        lineup.check(window(0), names)
        contenders = {name: lineup.entries[name].timed() for name in names}
        options: dict[str, Any] = {"samples": 64, "warmup": 16, "burst": 8, "budget": run.pick(quick=0.1, full=0.3)}
        options["at_least"] = MIN_SAMPLES if tokens == PAPER_TOKENS else FEW_SAMPLES
        parts.append(measure(contenders, device=run.device, inputs=window, tokens=tokens, **options))
    return pd.concat(parts, ignore_index=True)


def cold(run: Run, lineup: Lineup, windows: Windows, tokens: int) -> pd.DataFrame:
    """Each side's bad case: word caches that have not seen the text, and for ours, a host and GPU left idle."""

    sources = "".join(inspect.getsource(import_module(name)) for name in ("argparse", "difflib", "pydoc", "typing"))
    other_text = (sources * 2)[: len(windows[tokens](0))]

    def unseen(entry: Entry) -> Contender:
        def fresh() -> Any:
            tokenizer = entry.make()
            for _ in range(3):  # a text as long, so that threads and their tables are ready and only the words are new
                entry.encode(tokenizer, other_text)
            return tokenizer

        return Contender(entry.encode, entry.clock, fresh)

    contenders = {f"{name}, unseen text": unseen(e) for name, e in lineup.entries.items() if e.has_word_cache}
    if run.on_gpu:
        contenders[f"{style.OURS}, after a pause"] = Contender(
            lambda _, text: lineup.ours.encode_to_tensor(text), setup=lambda: time.sleep(PAUSE_SECONDS)
        )
    options: dict[str, Any] = {"samples": 15, "warmup": 0, "budget": 1.5, "at_least": FEW_SAMPLES}
    return measure(contenders, device=run.device, inputs=windows[tokens], tokens=tokens, **options)


def table(samples: pd.DataFrame) -> pd.DataFrame:
    """Median milliseconds: a row for each length, a column for each tokenizer."""
    wide = milliseconds(samples, "tokens").pivot(index="tokens", columns="contender", values="median")
    return wide[samples["contender"].unique()].rename_axis(columns=None).reset_index()


def draw_sweep(results: Results) -> Figure:
    samples = results.tables["samples"]
    figure, (time_ax, ratio_ax) = plt.subplots(1, 2, figsize=(11, 4.8))
    for ax, rows, y in (
        (time_ax, milliseconds(samples, "tokens"), "median"),
        (ratio_ax, speedups(samples, style.TIKTOKEN, "tokens"), "speedup"),
    ):
        second_call = rows["contender"].isin([OURS_LIST, HUGGING_FACE_BACKEND])
        style.lines(ax, rows[~second_call], "tokens", y)
        style.lines(ax, rows[second_call], "tokens", y, linestyle="--", markerfacecolor="white")
        style.log_axis(ax, "x")
        style.log_axis(ax, "y")
        ax.set_xlabel("tokens in the text")
    time_ax.set(title="One call, from a Python string", ylabel="milliseconds")
    ratio_ax.set(title="Speed-up over tiktoken", ylabel="times faster")
    ratio_ax.axhline(1, color=style.colour(style.TIKTOKEN))
    published = results.tables["published"].set_index("claim")["figure"]
    level, gain = published["break_even"], published["speedup_tiktoken"]
    label = f"published: level, then {gain:g}×"
    ratio_ax.plot([level, PAPER_TOKENS], [1, gain], "*", color=style.INK, markersize=12, label=label)
    style.legend(figure)
    return figure


def published(run: Run) -> pd.DataFrame:
    names = ["speedup_tiktoken", "break_even"]
    return pd.DataFrame({"claim": names, "figure": [run.claims[f"gputok.{name}"].published for name in names]})


def draw_one_length(results: Results) -> Figure:
    samples, cold_samples = results.tables["samples"], results.tables["cold"]
    tokens = cold_samples["tokens"].iloc[0]
    rows = milliseconds(pd.concat([samples[samples["tokens"] == tokens], cold_samples])).sort_values("median")
    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.3 * len(rows)))
    style.bars(ax, rows)
    style.log_axis(ax, "x")
    ax.set(title=f"{tokens:,} tokens from a Python string", xlabel="milliseconds, log scale")
    if tokens == PAPER_TOKENS:
        claims = {style.TIKTOKEN: "gputok.speedup_tiktoken", style.HUGGING_FACE: "gputok.speedup_hf"}
        mark_speedups(ax, rows, style.DESIGN, claims)
    return figure
