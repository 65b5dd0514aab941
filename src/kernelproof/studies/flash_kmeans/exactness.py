"""Do the libraries find float64's labels, and follow its trajectory?"""

import math
import textwrap

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.figure import Figure

from kernelproof.lab import Results, style
from kernelproof.lab.claims.findings import CHIPS
from kernelproof.lab.claims.register import HOLDS, number
from kernelproof.lab.plotting.bar_charts import published_claim
from kernelproof.studies.flash_kmeans import figures, oracle
from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup
from kernelproof.studies.flash_kmeans.vector_sets import PAPERS_DATA, VectorSet

CONTENDERS = (
    *(style.OURS, style.OURS_INEXACT, DESIGN, style.FLASHLIB, style.FAST_PYTORCH),
    *(style.FAISS_GPU, style.FAISS_CPU, style.SCIKIT_LEARN),
)
FOLLOWED = (style.OURS, DESIGN, style.FAISS_GPU, style.FAISS_CPU, style.SCIKIT_LEARN)
CHECKPOINTS = (1, 2, 4, 8)
WIDEST_FOR_THE_DESIGN = 512  # its update holds 256 whole rows in registers, and beyond this compiles very slowly
ROUNDING_DRIFT = 1e-5  # sums in another order may round a few coordinates the other way
NO_DRIFT = 1e-9  # where a logarithmic axis draws zero

Paths = dict[str, list[torch.Tensor]]


def float64_paths(sets: list[VectorSet]) -> Paths:
    return {name: oracle.lloyd(x[0], start[0], max(CHECKPOINTS)) for name, x, start in sets}


def wrong_labels(lineup: Lineup, sets: list[VectorSet], paths: Paths) -> pd.DataFrame:
    """One assignment of every row, to the centres at the end of float64's path."""
    rows = []
    for case, x, start in sets:
        centres = paths[case][-1][None] if paths[case] else start
        check = oracle.LabelCheck(x, centres, every_row=True)
        shape = {"n": x.shape[1], "k": centres.shape[1], "d": x.shape[2]}
        for name in lineup.present(CONTENDERS):
            labels = lineup.attempt(name, case, _assign, lineup, name, x, centres)
            if labels is not None:
                rows.append({"case": case, **shape, "contender": name, "wrong": check.wrong(labels)})
                if name == style.OURS and rows[-1]["wrong"]:
                    raise AssertionError(f"{name} gives {rows[-1]['wrong']} wrong labels on {case}")
            lineup.release()
    return pd.DataFrame(rows)


def trajectories(lineup: Lineup, sets: list[VectorSet], paths: Paths) -> pd.DataFrame:
    """Each library's drift from float64's centres, after fits of several lengths from the same start."""
    rows = []
    for vectors in sets:
        if vectors.x.dtype != torch.float32:  # FAISS and scikit-learn would keep wider centres than the others
            continue
        for name in lineup.present(FOLLOWED):
            where = f"the trajectory on {vectors.name}"
            if name == DESIGN and vectors.x.shape[2] > WIDEST_FOR_THE_DESIGN:
                lineup.leave_out(name, where, "was not run, as its update takes long to compile at this width")
                continue
            drifts = lineup.attempt(name, where, _drifts, lineup, name, vectors, paths[vectors.name]) or {}
            if name == style.OURS and not all(drift <= ROUNDING_DRIFT for drift in drifts.values()):
                raise AssertionError(f"{name} leaves float64's path on {vectors.name}: {drifts}")
            rows += [(vectors.name, name, *checkpoint) for checkpoint in drifts.items()]
    return pd.DataFrame(rows, columns=["case", "contender", "iterations", "drift"])


def judge(lineup: Lineup, labels: pd.DataFrame) -> None:
    ours, design = (labels[labels["contender"] == name].set_index("case") for name in (style.OURS, DESIGN))
    if design.empty:
        lineup.run.not_tested("flash_kmeans.lloyd", lineup.reason(PAPERS_DATA, DESIGN), ours=ours["wrong"].sum())
        return
    departures = [f"counted on {design['n'].sum():,} points, and the claim may mean exact arithmetic only"]
    if PAPERS_DATA in design.index:
        wrong, n = design.loc[PAPERS_DATA, ["wrong", "n"]]
        departures.append(f"on the authors' kind of data, fp16 Gaussian, {wrong:,} of {n:,} labels are wrong")
    lineup.run.judge("flash_kmeans.lloyd", design["wrong"].sum(), ours=ours["wrong"].sum(), departures=departures)


def draw_labels(results: Results) -> Figure:
    table = results.tables["labels"]
    cases, names = list(table["case"].unique()), list(table["contender"].unique())
    cells = table.set_index(["case", "contender"])

    def tile(row: int, column: int) -> figures.Tile:
        if (cases[row], names[column]) not in cells.index:
            return figures.NO_TILE
        wrong, n = cells.loc[(cases[row], names[column]), ["wrong", "n"]]
        if not wrong:
            return "0", CHIPS[HOLDS]
        shade = plt.colormaps["Oranges"](0.15 + 0.75 * max(0, 1 + math.log10(wrong / n) / 5))
        return f"{wrong:,}\n{number(100 * wrong / n)}%", shade

    figure, ax = plt.subplots(figsize=(3.6 + 1.1 * len(names), 1.5 + 0.45 * len(cases)))
    headings = [textwrap.fill(name.replace("_", " "), 12) for name in names]
    figures.tiles(ax, [textwrap.fill(case, 25) for case in cases], headings, tile)
    ax.tick_params(labelsize="small")
    ax.set_title("Labels that are not float64's nearest centroid")
    published = f"Published for the paper's design: {published_claim('flash_kmeans.lloyd').published_as}."
    style.caption(figure, f"{results.hardware}. {published} A dash: not measured.")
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


def _assign(lineup: Lineup, name: str, x: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return lineup.libraries[name].assign(x, centres)()


def _drifts(lineup: Lineup, name: str, vectors: VectorSet, path: list[torch.Tensor]) -> dict[int, float]:
    fit = lineup.libraries[name].lloyd(vectors.x, vectors.start)
    return {done: oracle.drift(fit(done).centres[0], path[done - 1]) for done in CHECKPOINTS if done <= len(path)}
