"""Where the time of the paper's design goes: kernels, allocation, copies, and the host's own work."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from kernelproof.bpe import reference
from kernelproof.lab import Contender, Estimate, Results, Run, measure, median, milliseconds, ratio, style
from kernelproof.lab.plotting.bar_charts import published_claim
from kernelproof.studies.gputok.contenders import Lineup, require
from kernelproof.studies.gputok.design import SEQUENCE_BYTES, Allocation, Kernel
from kernelproof.studies.gputok.latency import Windows

VARIANTS: dict[str, tuple[Kernel, Allocation]] = {
    style.DESIGN_BASELINE: ("baseline", "driver"),
    style.DESIGN: ("optimised", "driver"),
    style.DESIGN_POOLED: ("optimised", "pool"),
}
API_PARTS = ["kernels", "allocation", "copies"]
_WARMUP = 3
_FIRST_ALLOCATION = """
import sys, time
from cupy.cuda import runtime
start = time.perf_counter()
runtime.setDevice(int(sys.argv[1]))
runtime.malloc(1 << 20)
print((time.perf_counter() - start) * 1e3)
"""


def work(lineup: Lineup, text: str) -> pd.DataFrame:
    """Merges that wait for each other, and table look-ups, estimated on the CPU for an average stretch of the text."""
    pieces = [piece.encode() for piece in reference.split(text)]
    size, tokens = sum(map(len, pieces)), len(lineup.tiktoken.encode_ordinary(text))
    merges_in = {piece: len(piece) - len(reference.merge(piece, lineup.ours.vocabulary.ranks)) for piece in set(pieces)}
    misses = [piece for piece in pieces if piece not in lineup.ours.vocabulary.ranks]
    rounds = (size - tokens) / size * min(size, SEQUENCE_BYTES)
    # Each round looks up every pair inside a piece; their number falls evenly from the first round to the last.
    paper_lookups = rounds * ((size + tokens) / 2 - len(pieces)) / size
    our_lookups = (len(pieces) + sum(len(piece) - 1 + 2 * merges_in[piece] for piece in misses)) / size
    our_rounds = max((merges_in[piece] for piece in misses), default=0)
    rows = [(style.DESIGN, rounds, paper_lookups), (style.OURS, our_rounds, our_lookups)]
    return pd.DataFrame(rows, columns=["contender", "rounds in sequence", "look-ups per byte"])


def paper_samples(run: Run, lineup: Lineup, windows: Windows) -> pd.DataFrame:
    """A row for each call: its wall time in `seconds`, and its milliseconds inside CUDA calls by kind."""
    paper = lineup.paper
    assert paper is not None
    parts = []
    for tokens, window in windows.items():
        ledgers: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}

        def recorded(name: str, ledger: list[dict[str, float]]) -> Callable[[str], list[int]]:
            def call(text: str) -> list[int]:
                ids = paper.encode(text, *VARIANTS[name])
                ledger.append(dict(paper.api_ms))
                return ids

            return call

        for name, variant in VARIANTS.items():
            require(paper.encode(window(0), *variant) == lineup.tiktoken.encode_ordinary(window(0)), name)
        contenders = {name: recorded(name, ledger) for name, ledger in ledgers.items()}
        timed = measure(contenders, device=run.device, inputs=window, samples=64, warmup=_WARMUP, tokens=tokens)
        for name, rows in timed.groupby("contender", sort=False):
            parts.append(rows.reset_index(drop=True).join(pd.DataFrame(ledgers[name][-len(rows) :])))
    return pd.concat(parts, ignore_index=True)


def first_allocation_ms(run: Run) -> float:
    """In a new process the first CUDA calls also start the driver and make the context. A profile counts that."""
    command = [sys.executable, "-c", _FIRST_ALLOCATION, str(run.device.index)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def gain(samples: pd.DataFrame, slower: str, faster: str, of: str) -> Estimate:
    return ratio(*(samples.loc[samples["contender"] == name, of] for name in (slower, faster)))


def allocation_share(samples: pd.DataFrame) -> Estimate:
    calls = samples[samples["contender"] == style.DESIGN]
    return median(calls["allocation"] / calls[API_PARTS].sum(axis=1))


def our_samples(run: Run, lineup: Lineup, window: Callable[[int], str]) -> pd.DataFrame:
    """The same text from further and further along its way, so that the differences are the cost of each step."""
    text, encode = window(0), lineup.ours.encode_to_tensor
    data = text.encode()
    expected = lineup.tiktoken.encode_ordinary(window(0))  # on a copy: tiktoken leaves the UTF-8 cached in a string
    forms: dict[str, str | bytes | torch.Tensor] = {"from a str": text, "from bytes": data}
    if run.on_gpu:
        forms["already on the GPU"] = torch.tensor(np.frombuffer(data, np.uint8), device=run.device)
    for name, form in forms.items():
        require(encode(form).tolist() == expected, name)
    contenders = {f"{style.OURS}, {name}": Contender(partial(encode, form)) for name, form in forms.items()}
    contenders["str.encode alone, on the CPU"] = Contender(text.encode, "host")
    return measure(contenders, device=run.device, samples=64, burst=8, budget=0.5)


def draw_work(results: Results) -> Figure:
    table = results.tables["work"]
    figure, _ = plt.subplots(1, 2, figsize=(9, 2.3), sharey=True)
    for ax, column in zip(figure.axes, table.columns[1:], strict=True):
        style.bars(
            ax,
            table.assign(low=table[column], high=table[column]),
            column,
            text="{:,.0f}" if column == "rounds in sequence" else "{:.3g}",
        )
        ax.set(title=f"{column.capitalize()}, estimated", xlabel=column)
    return figure


def draw_paper(results: Results) -> Figure | None:
    if "paper" not in results.tables:
        return None
    samples = results.tables["paper"]
    samples = samples[samples["tokens"] == samples["tokens"].max()]
    samples = samples.assign(host=samples["seconds"] * 1e3 - samples[API_PARTS].sum(axis=1))
    medians = samples.groupby("contender", sort=False)[[*API_PARTS, "host"]].median()
    figure, (parts_ax, share_ax) = plt.subplots(1, 2, figsize=(11, 4.2), width_ratios=[1.2, 1])
    medians.plot.barh(
        stacked=True, ax=parts_ax, legend=False, color=["#444444", "#F0E442", "#999999", "#DDDDDD"], width=0.6
    )
    totals = milliseconds(samples)
    spread = [totals["median"] - totals["low"], totals["high"] - totals["median"]]
    parts_ax.errorbar(totals["median"], range(len(totals)), xerr=spread, fmt="|", color=style.INK)
    gain = published_claim("gputok.kernel_gain")
    at = gain.published * medians.loc[style.DESIGN, "kernels"], medians.index.get_loc(style.DESIGN_BASELINE) - 0.38
    parts_ax.plot(*at, "v", color=style.INK, label=f"published kernel gain: {gain.published_as}")
    parts_ax.set(title=f"One call, {samples['tokens'].max():,} tokens", xlabel="milliseconds", ylabel="")
    parts_ax.invert_yaxis()
    parts_ax.grid(visible=False, axis="y")

    setup = results.tables["setup"].iloc[0]
    calls = np.geomspace(1, 100_000, 60)
    for name in (style.DESIGN, style.DESIGN_POOLED):
        warm = medians.loc[name]
        share = (setup["ms"] + calls * warm["allocation"]) / (setup["ms"] + calls * warm[API_PARTS].sum())
        share_ax.plot(calls, 100 * share, color=style.colour(name), marker=style.marker(name), markevery=10, label=name)
    style.log_axis(share_ax, "x")
    label = f"published: from {setup['published share']:.0%}"
    share_ax.axhline(100 * setup["published share"], color=style.INK, linestyle="--", linewidth=1.2, label=label)
    share_ax.set(title="Allocation's share, set-up included", ylim=(0, 100), ylabel="% of CUDA API time")
    share_ax.set_xlabel("calls in the profile (computed from the medians)")
    style.legend(figure)
    return figure


def draw_ours(results: Results) -> Figure:
    samples = results.tables["ours"]
    figure, ax = plt.subplots(figsize=(8, 2.7))
    style.bars(ax, milliseconds(samples))
    ax.set(title="Our tokenizer, by where the text starts", xlabel="milliseconds")
    return figure
