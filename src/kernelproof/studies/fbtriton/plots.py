"""The embedding notebooks' figures, each drawn from stored tables alone."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from kernelproof.lab import Results, milliseconds, speedups, style, summarize
from kernelproof.lab.bench.tidy import select
from kernelproof.lab.claims.register import number
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import bar_panels, published_claim
from kernelproof.lab.style import FBGEMM, OURS
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import findings
from kernelproof.studies.fbtriton.experiments.overheads import CHECK, LOOP
from kernelproof.studies.fbtriton.experiments.passes import FORWARD, STEP, WITH_HOST
from kernelproof.studies.fbtriton.experiments.training import peer_of
from kernelproof.studies.fbtriton.providers import (
    DESIGN,
    DESIGN_32,
    DESIGN_EARLY_SORT,
    DESIGN_SYNC,
    OURS_DEFAULTS,
    OURS_EARLY_SORT,
    OURS_LATE_SORT,
    OURS_SYNC,
)

_STEP_TITLES = {STEP: "A step, GPU time", WITH_HOST: "A step, host included"}
_OVERHEADS = (  # each panel's work, title and claim, and who is compared with whom
    (CHECK, "Bounds check, against FBGEMM's", "fbtriton.bounds_check", {DESIGN: FBGEMM}),
    (
        STEP,
        "Sorting in forward",
        "fbtriton.sort_in_forward",
        {DESIGN_EARLY_SORT: DESIGN, OURS_EARLY_SORT: OURS_LATE_SORT},
    ),
    (LOOP, "Never waiting for the GPU", "", {DESIGN: DESIGN_SYNC, OURS: OURS_SYNC}),
)


def forward(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    needed = results.tables["workloads"].set_index("case")["forward_bytes"]
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_READ]

    def mark(ax: Axes, case: str) -> None:
        ax.axvline(needed[case] / limit / 1e6, color=style.INK, linestyle=":", linewidth=1.2)

    figure = bar_panels(milliseconds(results.tables["samples"], "case"), "forward, ms", log=True, mark=mark)
    style.caption(figure, f"{results.hardware}. Dotted: the bytes that must reach memory, at its measured speed.")
    return figure


def forward_family(results: Results) -> Figure | None:
    table, over = _family_speedups(results, FORWARD)
    if table.empty:
        return None
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, width_ratios=(3, 2))
    _distribution(left, table, over)
    if over == FBGEMM:
        claimed = published_claim("fbtriton.forward").published
        left.axhline(claimed, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: median {claimed:g}×")
        left.legend(loc="upper left", fontsize="small")
    _against(right, table, over, "mean_bag", "mean bag length")
    left.set_title("Forward, over the family")
    right.set_ylabel("")
    return figure


def backward(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    samples = results.tables["samples"].merge(results.tables["workloads"], on="case")
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_COPY]
    samples["counted"] = 2 * samples["counted_bytes"] / samples["seconds"] / 1e9
    samples["needed"] = 100 * samples["backward_bytes"] / samples["seconds"] / 1e9 / limit
    over = findings.baseline(samples)
    gains = speedups(samples, over, "run")

    figure, (counted, needed, relative) = plt.subplots(1, 3, figsize=(13, 4.8))
    for ax, table, column in (
        (counted, summarize(samples, "run", of="counted"), "median"),
        (needed, summarize(samples, "run", of="needed"), "median"),
        (relative, gains[gains["contender"] != style.EMBEDDING_BAG], "speedup"),
    ):
        style.lines(ax, table, "run", column, dashed=[DESIGN_32])
        style.log_axis(ax, "x", base=4)
        ax.set_xlabel("segment length, lookups per row")
    counted.axhline(limit, color=style.MUTED, linestyle=":", linewidth=1.2, label="copying memory")
    counted.margins(y=0.1)
    counted.set(title="As FBGEMM counts bytes", ylabel="GB/s", ylim=(0, None))
    needed.set(title="Bytes that must reach memory", ylabel="% of the speed of copying memory", ylim=(0, None))
    _speedup_axis(relative, over)
    relative.set_title("Speed-up")
    if over == FBGEMM:
        gain, level = published_claim("fbtriton.backward").published, published_claim("fbtriton.short_runs").published
        relative.axhline(gain, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: {gain:g}×")
        relative.plot(level, 1, "*", color=style.INK, markersize=12, label=f"published: level at {level:g}")
    style.legend(figure)
    style.caption(figure, f"{results.hardware}. The whole backward pass: sort, sum and update.")
    return figure


def overheads(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if samples.empty:
        return None
    cases = list(samples["case"].unique())
    figure, axes = plt.subplots(1, len(_OVERHEADS), figsize=(12, 4.2), sharey=True)
    legend = {}
    for ax, (work, title, claim, pairs) in zip(axes, _OVERHEADS, strict=True):
        for place, (name, over) in enumerate(pairs.items()):
            if (gains := findings.gains(select(samples, work=work), name, over)).empty:
                continue
            low, value, high = (100 * (gains[column].to_numpy(float) - 1) for column in ("low", "speedup", "high"))
            y = np.array([cases.index(case) for case in gains["case"]]) + 0.38 * (place - (len(pairs) - 1) / 2)
            bars = ax.barh(y, value, 0.36, xerr=[value - low, high - value], color=style.colour(name), ecolor=style.INK)
            ax.bar_label(bars, [f"{gain:+.0f}%" for gain in value], padding=3, fontsize="small", bbox=style.CLEARED)
            legend[OURS if name.startswith(OURS) else DESIGN] = bars
        if claim:
            ax.axvline(100 * (published_claim(claim).published - 1), color=style.INK, linestyle="--", linewidth=1.2)
        ax.axvline(0, color=style.MUTED, linewidth=1)
        ax.set(title=title, xlabel="gain in speed, %")
        ax.grid(visible=False, axis="y")
        ax.use_sticky_edges = False
        ax.margins(x=0.35)
    axes[0].set_yticks(range(len(cases)), cases)
    axes[0].set_ylim(len(cases) - 0.5, -0.5)
    style.legend(figure, legend)
    style.caption(figure, f"{results.hardware}. Dashed: the published gain.")
    return figure


def training(results: Results) -> Figure:
    curves = results.tables["losses"]
    losses, peer = curves.pivot(index="step", columns="contender", values="loss"), peer_of(curves)
    figure, (loss, gap, time) = plt.subplots(1, 3, figsize=(13, 4.4), width_ratios=(4, 4, 3))
    for place, name in enumerate(curves["contender"].unique()):
        look = {"color": style.colour(name), "linewidth": 1.2, "linestyle": "--" if name == OURS_DEFAULTS else "-"}
        staggered = slice(place * len(losses) // 30, None, max(1, len(losses) // 5))  # since the curves coincide
        marks = {"marker": style.marker(name), "markersize": 5, "markevery": staggered}
        loss.plot(losses[name], label=name, **look, **marks)
        gap.plot((losses[name] / losses[peer] - 1).abs().where(lambda distance: distance > 0), **look, **marks)
    loss.set(title="Loss", xlabel="step", ylabel="cross-entropy")
    style.legend(figure)
    gap.set(title=f"Distance from {peer}", xlabel="step", ylabel="share of its loss, where they differ", yscale="log")
    gap.yaxis.set_major_formatter("{x:.0e}")
    gap.minorticks_off()
    style.bars(time, milliseconds(results.tables["samples"]), text=number)
    time.margins(x=0.5)
    time.set(title="A whole step", xlabel="ms, host included")
    return figure


def step(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if samples.empty:
        return None
    named = samples.assign(case=samples["case"] + ": " + samples["work"].map(_STEP_TITLES))
    return bar_panels(milliseconds(named, "case"), "ms", log=True)


def step_family(results: Results) -> Figure | None:
    tables = {work: _family_speedups(results, work) for work in _STEP_TITLES}
    if not (tables := {work: found for work, found in tables.items() if not found[0].empty}):
        return None
    tables = dict(canvas.this_page(list(tables.items()), [3.2] * len(tables), margin=0.5))
    size = (11, 0.5 + 3.8 * len(tables))
    figure, axes = plt.subplots(len(tables), 2, figsize=size, sharey="row", width_ratios=(3, 2), squeeze=False)
    for (left, right), (work, (table, over)) in zip(axes, tables.items(), strict=True):
        _distribution(left, table, over)
        _against(right, table, over, "mean_run", "mean segment length")
        right.axvline(4, color=style.MUTED, linestyle=":", linewidth=1.2)
        left.set_title(_STEP_TITLES[work])
        right.set_ylabel("")
    published = f"Published: slower in {published_claim('fbtriton.cuda_wins').published_as}."
    style.caption(figure, f"{results.hardware}. Dotted: segments of 4, below which the post has CUDA win. {published}")
    return figure


def _family_speedups(results: Results, work: str) -> tuple[pd.DataFrame, str]:
    """A row for each member of the family and each Triton provider, with the member's shape; and the baseline."""
    samples = results.tables["family"]
    samples = samples[samples["work"] == work]
    over = findings.baseline(samples)
    times = samples.groupby(["case", "contender"], as_index=False)["seconds"].median()
    theirs = times[times["contender"] == over].set_index("case")["seconds"]
    table = times[times["contender"].isin([OURS, DESIGN])].join(theirs.rename("theirs"), on="case", how="inner")
    table["speedup"] = table["theirs"].astype(float) / table["seconds"].astype(float)
    return table.merge(results.tables["workloads"], on="case"), over


def _distribution(ax: Axes, table: pd.DataFrame, over: str) -> None:
    """Each provider's speed-ups, from its worst to its best."""
    for name, rows in table.groupby("contender"):
        gains = np.sort(rows["speedup"])
        label = f"{name}: median {np.median(gains):.2f}×, slower in {(gains < 1).sum()} of {len(gains)}"
        places = 100 * (np.arange(len(gains)) + 0.5) / len(gains)
        ax.plot(places, gains, color=style.colour(name), marker=style.marker(name), markersize=4, label=label)
    ax.set(xlabel="configurations, from each provider's worst to its best, %", xlim=(0, 100))
    _speedup_axis(ax, over)
    ax.margins(y=0.2)
    ax.legend(loc="upper left", fontsize="small")


def _against(ax: Axes, table: pd.DataFrame, over: str, column: str, label: str) -> None:
    """Speed-ups against one property of the configurations."""
    for name, rows in table.groupby("contender"):
        ax.scatter(rows[column], rows["speedup"], s=18, color=style.colour(name), marker=style.marker(name), alpha=0.8)
    style.log_axis(ax, "x")
    ax.set_xlabel(label)
    _speedup_axis(ax, over)


def _speedup_axis(ax: Axes, over: str) -> None:
    ax.axhline(1, color=style.colour(over), linewidth=1.5)
    style.log_axis(ax, "y")
    low, high = ax.dataLim.intervaly  # it needs ticks even if it spans less than a decade
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high < 30 * low else (1, 2, 5)))
    ax.set_ylabel(f"times faster than {over}")
