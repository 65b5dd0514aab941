"""What the iteration times say: the map of speed-ups, where FAISS's time goes, and the verdicts."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Results, measure, milliseconds, speedups, style
from kernelproof.lab.claims.findings import CHIPS
from kernelproof.lab.claims.register import RULES, number
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import mark_speedups
from kernelproof.studies.flash_kmeans import figures, oracle, verdicts, workloads
from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup
from kernelproof.studies.flash_kmeans.workloads import END_TO_END, Case

CLAIMS = {
    style.FAST_PYTORCH: "flash_kmeans.speedup_baseline",
    style.FAISS_GPU: "flash_kmeans.speedup_faiss",
    style.CUML: "flash_kmeans.speedup_cuml",
}
TRANSFER = "transfer beyond the search"  # FAISS overlaps the two
FAISS_PARTS = {TRANSFER: "#EBC9DC", "search": style.colour(style.FAISS_GPU), "update": "#7A4964"}
_IN_FP32 = {
    style.FAISS_GPU: "FAISS works in fp32 from host memory, the others in fp16 on the GPU",
    style.CUML: "cuML works in fp32, the others in fp16",
}


def speedup_map(lineup: Lineup, samples: pd.DataFrame, grid: Sequence[Case]) -> pd.DataFrame:
    """The speed-up of the paper's design and of ours over each baseline, at each N and K."""
    rows = samples[samples["case"].isin(map(str, grid))]
    parts = []
    for baseline, claim in CLAIMS.items():
        if verdicts.has(rows, baseline):
            gains = speedups(rows[rows["contender"].isin([DESIGN, style.OURS, baseline])], baseline, ["n", "k"])
            parts.append(gains.assign(baseline=baseline, published=lineup.run.claims[claim].published))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["baseline", "contender"])


def faiss_parts(lineup: Lineup, samples: pd.DataFrame, case: Case) -> pd.DataFrame:
    """Median ms of an iteration's parts. On a GPU, transfer is what its search takes beyond one on resident points."""
    name = style.FAISS_GPU if lineup.run.on_gpu else style.FAISS_CPU
    rows = verdicts.of_case(samples, case)
    rows = rows[rows["contender"] == name]

    def resident_seconds(x: torch.Tensor, c: torch.Tensor) -> float:
        search, check = lineup.faiss[name].resident_search(x, c), oracle.LabelCheck(x, c)
        if (wrong := check.wrong(search())) > check.checked / 100:  # more than fp32's rounding explains
            raise RuntimeError(f"{wrong} of {check.checked} labels are wrong")
        return float(measure({name: search}, device=lineup.run.device, warmup=0, budget=0.3)["seconds"].median())

    parts: dict[str, float] = {}
    if not rows.empty:
        search = rows["search_seconds"].median()
        parts = {"search": search, "update": (rows["seconds"] - rows["search_seconds"]).median()}
        if lineup.run.on_gpu:
            data = lineup.data(case)
            resident = data and lineup.attempt(name, f"a search of resident points, {case}", resident_seconds, *data)
            parts = {TRANSFER: max(0.0, search - resident), **parts, "search": resident} if resident else {}
    table = [(str(case), name, part, seconds * 1e3) for part, seconds in parts.items()]
    return pd.DataFrame(table, columns=["case", "contender", "part", "ms"])


def judge(lineup: Lineup, samples: pd.DataFrame, gains: pd.DataFrame, case: Case, faiss_note: str) -> None:
    notes = {name: [_IN_FP32.get(name, ""), faiss_note if name == style.FAISS_GPU else ""] for name in CLAIMS}
    for baseline, claim in CLAIMS.items():
        departures = [*verdicts.other_shape(case, END_TO_END), *notes[baseline]]
        mapped = gains[(gains["baseline"] == baseline) & (gains["contender"] == DESIGN)]
        if len(mapped) > 1:
            least, most = (number(value) for value in (mapped["speedup"].min(), mapped["speedup"].max()))
            departures.append(f"over the map of N and K it runs from {least}× to {most}× {baseline}")
        verdicts.judge_speedup(lineup, claim, samples, case, baseline, departures)


def draw_times(results: Results) -> Figure | None:
    """Without a GPU, every case. With one, those on which the fastest peers ran too."""
    samples = results.tables["samples"]
    if samples.empty:
        return None
    compared = samples.loc[samples["contender"] == style.FLASHLIB, "case"]
    shown = samples if compared.empty else samples[samples["case"].isin(compared)]
    summary = milliseconds(shown, "case")

    def mark(ax: Axes, case: str) -> None:
        if case == str(Case(END_TO_END)):
            mark_speedups(ax, verdicts.of_case(summary, case), DESIGN, CLAIMS)

    return figures.bar_panels(summary, "ms an iteration", log=True, mark=mark)


def draw_map(results: Results) -> Figure | None:
    gains = results.tables["map"]
    if gains.empty:
        return None
    ns, ks = sorted(gains["n"].unique()), sorted(gains["k"].unique(), reverse=True)
    baselines, names = list(gains["baseline"].unique()), [n for n in (DESIGN, style.OURS) if verdicts.has(gains, n)]
    baselines = canvas.this_page(baselines, [1.1 + 0.6 * len(ks)] * len(baselines), margin=0.6)
    gains = gains[gains["baseline"].isin(baselines)]
    size = (max(8, len(names) * (1.6 + 0.95 * len(ns))), 0.6 + len(baselines) * (1.1 + 0.7 * len(ks)))
    figure, axes = plt.subplots(len(baselines), len(names), figsize=size, squeeze=False)
    for (baseline, name), rows in gains.groupby(["baseline", "contender"]):
        ax, cells = axes[baselines.index(baseline), names.index(str(name))], rows.set_index(["k", "n"])

        def tile(row: int, column: int, cells: pd.DataFrame = cells, name: object = name) -> figures.Tile:
            if (ks[row], ns[column]) not in cells.index:
                return figures.NO_TILE
            gain, low, high, published = cells.loc[(ks[row], ns[column]), ["speedup", "low", "high", "published"]]
            verdict, text = RULES["speed-up"].grade(gain, published), f"{number(gain)}×\n{number(low)}–{number(high)}"
            return (f"{text}\n{verdict}", CHIPS[verdict]) if name == DESIGN else (text, "#F6F6F6")

        figures.tiles(ax, [f"{k:,}" for k in ks], [workloads.short(n) for n in ns], tile)
        claimed = f" (published: {rows['published'].iloc[0]:g}×)" if name == DESIGN else ""
        ax.set_title(f"{name}\nover {baseline}{claimed}", fontsize="medium")
        ax.set(xlabel="N, points", ylabel="K, clusters")
    key = "Speed-up of an iteration and its 95% interval, fp16 Gaussian data, d = 128. A dash: not measured."
    style.caption(figure, f"{results.hardware}. {key}")
    return figure


def draw_faiss(results: Results) -> Figure | None:
    parts = results.tables["faiss_parts"]
    if parts.empty:
        return None
    case, faiss = parts.iloc[0][["case", "contender"]]
    others = milliseconds(verdicts.of_case(results.tables["samples"], case))
    others = others[others["contender"].isin([DESIGN, style.OURS])]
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
