"""The k-means notebooks' figures, and the tables that they show but do not store."""

import math
import textwrap
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from kernelproof.lab import Results, milliseconds, style, summarize
from kernelproof.lab.bench.tidy import has, select, wide, yours
from kernelproof.lab.claims.findings import CHIPS
from kernelproof.lab.claims.register import HOLDS, NOT_TESTED, number
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import bar_panels, mark_speedups, published_claim
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans.cold_start import FIRST
from kernelproof.studies.flash_kmeans.experiments import assignment, first_result, iteration, out_of_core, update
from kernelproof.studies.flash_kmeans.providers import Autotuned, FastKMeansWhole, FlashKMeans, MaterialisedInRelease
from kernelproof.studies.flash_kmeans.workloads import END_TO_END, Case, Shape, short

Tile = tuple[str, str | tuple[float, ...]]  # text and colour

DESIGN = FlashKMeans.name
NO_TILE: Tile = ("–", CHIPS[NOT_TESTED])
NO_DRIFT = 1e-9  # where a logarithmic axis draws zero
FAISS_PARTS = {iteration.TRANSFER: "#EBC9DC", "search": style.colour(style.FAISS_GPU), "update": "#7A4964"}
CREDIT = "Photo: danielbuechele, CC BY 2.0, through scikit-learn. Digits: E. Alpaydin, UCI, through scikit-learn."


def accuracy(checks: pd.DataFrame) -> pd.DataFrame:
    """Wrong labels by case and provider, after the number of rows checked and our share redone in higher precision."""
    table = wide(checks, "wrong")
    if not checks.empty:
        cases = checks.groupby("case", sort=False)
        table.insert(1, "rows checked", cases["checked"].first().to_numpy())
        if "rechecked" in checks:
            table.insert(2, "ours rechecked", cases["rechecked"].max().map("{:.2%}".format, "ignore").to_numpy())
    return table


def rounding_table(labels: pd.DataFrame) -> pd.DataFrame:
    """The release's labels on each data set, by both readings of "exact"."""
    columns = {"case": "case", "n": "points", "wrong": "not float64's", "in_range": "norm in range"}
    columns |= {"decided": "one label allowed", "beyond_rounding": "beyond rounding"}
    return select(labels, contender=DESIGN).reindex(columns=list(columns)).rename(columns=columns)


def update_errors(checks: pd.DataFrame) -> pd.DataFrame:
    table = wide(checks, "error")
    if not checks.empty:
        largest = checks.groupby("case", sort=False)["largest_share"].first()
        table.insert(1, "largest cluster", [f"{share:.2%}" for share in largest])
    return table


def seeding_table(samples: pd.DataFrame) -> pd.DataFrame:
    if samples.empty:
        return samples
    table = milliseconds(samples, ["case", "inertia_a_point"])[["case", "contender", "median", "inertia_a_point"]]
    return table.set_axis(["case", "start", "ms, with one iteration", "inertia a point"], axis=1)


def draw_picture(results: Results) -> Figure:
    colours, labels = (_bytes(results.tables["photo"][column]) for column in ("colours", "labels"))
    palette, digits = (
        results.tables[name].pivot(index="cluster", columns="coordinate", values="value").to_numpy()
        for name in ("palette", "digits")
    )
    figure, axes = plt.subplot_mosaic("ab;cc", figsize=(9, 5), height_ratios=[3.1, 1])
    axes["a"].imshow(colours.reshape(*labels.shape, 3))
    axes["b"].imshow(palette.round().astype(np.uint8)[labels])
    axes["c"].imshow(np.hstack([np.pad(digit.reshape(8, 8), 1) for digit in digits]), cmap="gray_r")
    titles = ["A photo", f"Each pixel as the nearest of {len(palette)} centres"]
    titles.append(f"The {len(digits)} centres of handwritten digits, found without their labels")
    for ax, title in zip(axes.values(), titles, strict=True):
        ax.set_title(title)
        ax.set_axis_off()
    style.caption(figure, f"{results.hardware}. {CREDIT}")
    return figure


def draw_labels(results: Results) -> Figure:
    table = results.tables["labels"]
    cases, names = list(table["case"].unique()), list(table["contender"].unique())
    cells = table.set_index(["case", "contender"])

    def tile(row: int, column: int) -> Tile:
        if (cases[row], names[column]) not in cells.index:
            return NO_TILE
        wrong, n = cells.loc[(cases[row], names[column]), ["wrong", "n"]]
        if not wrong:
            return "0", CHIPS[HOLDS]
        shade = plt.colormaps["Oranges"](0.15 + 0.75 * max(0, 1 + math.log10(wrong / n) / 5))
        return f"{wrong:,}\n{number(100 * wrong / n)}%", shade

    figure, ax = plt.subplots(figsize=(3.6 + 1.1 * len(names), 1.5 + 0.45 * len(cases)))
    headings = [textwrap.fill(name.replace("_", " "), 12) for name in names]
    points = table.groupby("case")["n"].first()
    _tiles(ax, [f"{textwrap.fill(case, 28)}\n{points[case]:,} points" for case in cases], headings, tile)
    ax.tick_params(labelsize="small")
    ax.set_title("Labels that are not float64's nearest centroid")
    key = "This is stricter than the published claim, which allows for rounding. A dash: not measured."
    style.caption(figure, f"{results.hardware}. {key}")
    return figure


def draw_trajectories(results: Results) -> Figure | None:
    table = results.tables["trajectories"]
    if table.empty:
        return None
    drift = table["drift"].clip(lower=NO_DRIFT)
    cases = list(table.assign(median=drift, low=drift, high=drift).groupby("case", sort=False))
    lines = math.ceil(len(cases) / 3)
    figure, _ = plt.subplots(lines, 3, figsize=(11, 1 + 2.6 * lines), sharey=True)
    for ax, (case, rows) in zip(figure.axes, cases, strict=False):
        ours = rows["contender"] == style.OURS
        style.lines(ax, rows[ours], "iterations", markersize=4, zorder=3)  # inside the others' where they agree
        style.lines(ax, rows[~ours], "iterations", markerfacecolor="none", markersize=9)
        style.log_axis(ax, "x", base=2)
        style.log_axis(ax, "y")
        ax.set(ylim=(NO_DRIFT / 3, 3), xlabel="iterations")
        ax.set_yticks([NO_DRIFT, 1e-6, 1e-3, 1], ["0", "10⁻⁶", "10⁻³", "1"])
        ax.set_title(str(case), fontsize="small")
    for ax in figure.axes[len(cases) :]:
        ax.set_axis_off()
    figure.supylabel("drift from float64's centres", fontsize="medium")
    style.legend(figure)
    return figure


def draw_assignment(table: str, results: Results) -> Figure | None:
    samples = results.tables[table]
    if samples.empty:
        return None
    ceilings, summary = hardware.stored_ceilings(results), milliseconds(samples, "case")

    def mark(ax: Axes, case: str) -> None:
        floor = assignment.floor_ms(_case(samples, case), ceilings)
        style.limit(ax, x=floor)
        claims = dict.fromkeys([MaterialisedInRelease.name, style.MATERIALISED], "flash_kmeans.assign_speedup")
        bars = select(summary, case=case)
        slowest = select(bars, contender=list(claims)).nlargest(1, "median")["contender"]
        mark_speedups(ax, bars, DESIGN, {name: claims[name] for name in slowest})

    figure = bar_panels(summary, "ms", mark=mark)
    style.caption(figure, f"{style.provenance(results)} Dotted: this machine's limit.")
    return figure


def draw_built(table: str, results: Results) -> Figure | None:
    """The assignments of 03_build_kmeans, or its "updates"."""
    samples = results.tables[table]
    if samples.empty:
        return None
    ceilings = hardware.stored_ceilings(results)

    def mark(ax: Axes, name: str) -> None:
        case = _case(samples, name)
        read = case.input_bytes / ceilings[hardware.MEMORY_READ] / 1e6
        floor = read if table == "updates" else assignment.floor_ms(case, ceilings)
        style.limit(ax, x=floor)

    figure = bar_panels(milliseconds(samples, "case"), "ms", log=True, mark=mark)
    interpreted = "Without a GPU the kernels ran in Triton's interpreter, so these times say nothing of a GPU."
    limit = "one read of the points" if table == "updates" else "the longer of the product and one read of the points"
    theirs = f"The paper's design{' and atomic scatter are' if table == 'updates' else ' is'} the authors' code."
    key = f"Dotted: this machine's limit, which is {limit}. {theirs if has(samples, DESIGN) else ''}"
    style.caption(figure, f"{style.provenance(results)} {key}{'' if results.manifest['gpu'] else interpreted}")
    return figure


def draw_memory(results: Results) -> Figure | None:
    table = results.tables["memory"]
    if table.empty:
        return None
    peak = table["peak_bytes"] / 1e6
    figure, ax = plt.subplots()
    matrix = table.drop_duplicates("k").sort_values("k")
    ax.plot(matrix["k"], matrix["matrix_bytes"] / 1e6, ":", color=style.MUTED, label="one N×K matrix")
    style.lines(ax, table.assign(median=peak, low=peak, high=peak), "k")
    style.log_axis(ax, "x")
    style.log_axis(ax, "y")
    dtype = table["dtype"].iloc[0]
    title = f"Peak memory of one assignment: N = {short(table['n'].iloc[0])}, d = {table['d'].iloc[0]}, {dtype}"
    ax.set(title=title, xlabel="K, clusters", ylabel="MB beyond the inputs")
    ax.legend()
    published = published_claim("flash_kmeans.no_matrix").published_as
    style.caption(figure, f"{style.provenance(results)} Published for the paper's design: {published}.")
    return figure


def draw_update(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    published = published_claim("flash_kmeans.atomic_skewed").published
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_READ]

    def mark(ax: Axes, case: str) -> None:
        style.limit(ax, x=limit)
        ax.axvline(published, color=style.INK, linestyle="--", linewidth=1.2)
        if case.endswith(update.NEAREST):
            claims = {style.ATOMIC: "flash_kmeans.update_speedup"}
            mark_speedups(ax, select(summary, case=case), DESIGN, claims, rates=True)

    summary = summarize(results.tables["samples"], "case", of="gb_per_second")
    figure = bar_panels(summary, "GB/s of points", mark=mark)
    lines = f"Dashed: the {published:g} GB/s published for atomic scatter. Dotted: reading memory on this machine."
    style.caption(figure, f"{style.provenance(results)} {lines}")
    return figure


def draw_iteration(results: Results) -> Figure | None:
    """Without a GPU, every case. With one, those on which the fastest peers ran too."""
    samples = results.tables["samples"]
    if samples.empty:
        return None
    compared = samples.loc[samples["contender"] == style.FLASHLIB, "case"]
    shown = samples if compared.empty else samples[samples["case"].isin(compared)]
    summary = milliseconds(shown, "case")

    def mark(ax: Axes, case: str) -> None:
        if case == str(Case(END_TO_END)):
            mark_speedups(ax, select(summary, case=case), DESIGN, iteration.CLAIMS)

    return bar_panels(summary, "ms an iteration", log=True, mark=mark)


def draw_fits(table: str, results: Results) -> Figure | None:
    samples = results.tables[table]
    return None if samples.empty else bar_panels(milliseconds(samples, "case"), "ms a fit", log=True)


def draw_map(results: Results) -> Figure | None:
    gains = results.tables["map"]
    if gains.empty:
        return None
    ns, ks = sorted(gains["n"].unique()), sorted(gains["k"].unique(), reverse=True)
    baselines, names = list(gains["baseline"].unique()), _shown(gains)
    baselines = canvas.this_page(baselines, [1.1 + 0.6 * len(ks)] * len(baselines), margin=0.6)
    gains = gains[gains["baseline"].isin(baselines)]
    size = (max(8, len(names) * (1.6 + 0.95 * len(ns))), 0.6 + len(baselines) * (1.1 + 0.7 * len(ks)))
    figure, axes = plt.subplots(len(baselines), len(names), figsize=size, squeeze=False)
    for (baseline, name), rows in gains.groupby(["baseline", "contender"]):
        ax, cells = axes[baselines.index(baseline), names.index(str(name))], rows.set_index(["k", "n"])

        def tile(row: int, column: int, cells: pd.DataFrame = cells) -> Tile:
            if (ks[row], ns[column]) not in cells.index:
                return NO_TILE
            gain, low, high = cells.loc[(ks[row], ns[column]), ["speedup", "low", "high"]]
            return f"{number(gain)}×\n{number(low)}–{number(high)}", "#F6F6F6"  # no verdict: the claims are best cases

        _tiles(ax, [f"{k:,}" for k in ks], [short(n) for n in ns], tile)
        claimed = f" (published: up to {rows['published'].iloc[0]:g}×)" if name == DESIGN else ""
        ax.set_title(f"{name}\nover {baseline}{claimed}", fontsize="medium")
        ax.set(xlabel="N, points", ylabel="K, clusters")
    dtype, data, d = select(results.tables["samples"], contender=baselines).iloc[0][["dtype", "data", "d"]]
    key = f"Speed-up of an iteration and its 95% interval, {dtype} {data} data, d = {d}. A dash: not measured."
    style.caption(figure, f"{results.hardware}. {key}")
    return figure


def draw_faiss(results: Results) -> Figure | None:
    parts = results.tables["faiss_parts"]
    if parts.empty:
        return None
    case, faiss = parts.iloc[0][["case", "contender"]]
    others = milliseconds(select(results.tables["samples"], case=case))
    others = others[others["contender"].isin(_shown(others))]
    figure, ax = plt.subplots(figsize=(9, 2.9))
    ends = parts["ms"].cumsum()
    for part, ms, end in zip(parts["part"], parts["ms"], ends, strict=True):
        label = f"{part}: {number(ms)} ms"
        last = ax.barh(faiss, ms, left=end - ms, height=0.6, color=FAISS_PARTS[part], label=label)
    ax.bar_label(last, [number(ends.iloc[-1])], padding=4)
    spread = [others["median"] - others["low"], others["high"] - others["median"]]
    shades = list(map(style.colour, others["contender"]))
    bars = ax.barh(others["contender"], others["median"], 0.6, xerr=spread, color=shades, ecolor=style.INK)
    ax.bar_label(bars, list(map(number, others["median"])), padding=4)
    ax.yaxis.set_inverted(True)
    ax.grid(visible=False, axis="y")
    ax.set(title=f"Where FAISS's iteration goes: {case}", xlabel="ms")
    ax.set_xlim(0, 1.12 * max([ends.iloc[-1], *others["median"]]))
    style.legend(figure)
    return figure


def draw_first_result(results: Results) -> Figure | None:
    steps = results.tables["steps"]
    if steps.empty:
        return None
    seconds = steps["seconds"]
    summary = steps.assign(case=steps["step"].str.capitalize().replace(" n$", " N", regex=True))
    summary = summary.assign(median=seconds, low=seconds, high=seconds)

    def mark(ax: Axes, case: str) -> None:
        if case == FIRST.capitalize():
            mark_speedups(ax, select(summary, case=case), DESIGN, {Autotuned.name: "flash_kmeans.first_result"})

    figure = bar_panels(summary, "seconds", log=True, mark=mark)
    notes = f"The steps follow each other in a process, and are timed once. The paper's shape is {first_result.PAPER}."
    style.caption(figure, f"{results.hardware}. {steps['case'].iloc[0]}. {notes}")
    return figure


def draw_streamed(table: str, results: Results) -> Figure | None:
    samples = results.tables.get(table)
    if samples is None or samples.empty:
        return None
    summary = milliseconds(samples, "case")

    def mark(ax: Axes, case: str) -> None:
        k = select(samples, case=case)["k"].iloc[0]
        for claim, paper in out_of_core.CLAIMS.items():
            if paper.k == k:
                claims = dict.fromkeys([style.FASTKMEANS, FastKMeansWhole.name], claim)
                mark_speedups(ax, select(summary, case=case), DESIGN, claims)

    return bar_panels(summary, "ms an iteration" if "long" in samples else "ms a call", mark=mark)


def _case(samples: pd.DataFrame, name: str) -> Case:
    row = select(samples, case=name).iloc[0]
    return Case(Shape(*row[list(Shape._fields)]), row["dtype"])


def _shown(rows: pd.DataFrame) -> list[str]:
    """The paper's design, ours and a reader's own, of those that have rows."""
    return [name for name in (DESIGN, style.OURS) if has(rows, name)] + yours(rows)


def _tiles(ax: Axes, rows: list[str], columns: list[str], tile: Callable[[int, int], Tile]) -> None:
    """A table of coloured cells. `tile(row, column)` gives each its text and colour."""
    for y in range(len(rows)):
        for x in range(len(columns)):
            text, shade = tile(y, x)
            ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=shade, edgecolor="white", linewidth=2))
            ink = "white" if sum(to_rgb(shade)) < 1.1 else style.INK  # type: ignore[arg-type]
            ax.text(x, y, text, ha="center", va="center", color=ink, fontsize="small")
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.grid(visible=False)
    ax.spines[:].set_visible(False)


def _bytes(rows: pd.Series) -> NDArray[np.uint8]:
    return np.stack([np.frombuffer(bytes.fromhex(row), np.uint8) for row in rows])
