"""The forward pass alone: pooling, with its bounds check."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Results, median, milliseconds, style
from kernelproof.lab.plotting.bar_charts import bar_panels
from kernelproof.lab.style import FBGEMM, OURS
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import figures, trial, verdicts
from kernelproof.studies.fbtriton.lineup import DESIGN, Lineup
from kernelproof.studies.fbtriton.trial import FORWARD
from kernelproof.studies.fbtriton.workloads import Workload

CLAIM = "fbtriton.forward"


def sweep(lineup: Lineup, workloads: list[Workload], samples: int) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: one.time(FORWARD, samples=samples))


def judge(lineup: Lineup, family: list[Workload], of_family: pd.DataFrame) -> None:
    design, ours = (verdicts.gains(of_family, name)["speedup"] for name in (DESIGN, OURS))
    departures = [*verdicts.OWN_FAMILY, *verdicts.family_departures(family, len(design))]
    of_design, of_ours = (None if gains.empty else median(gains) for gains in (design, ours))
    verdicts.judge(lineup, CLAIM, of_design, of_ours, family, departures)


def published(lineup: Lineup) -> pd.DataFrame:
    return pd.DataFrame({"speedup": [lineup.run.claims[CLAIM].published]})


def draw_baselines(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    needed = results.tables["workloads"].set_index("case")["forward_bytes"]
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_READ]

    def mark(ax: Axes, case: str) -> None:
        ax.axvline(needed[case] / limit / 1e6, color=style.INK, linestyle=":", linewidth=1.2)

    figure = bar_panels(milliseconds(results.tables["samples"], "case"), "forward, ms", log=True, mark=mark)
    style.caption(figure, f"{results.hardware}. Dotted: the bytes that must reach memory, at its measured speed.")
    return figure


def draw_family(results: Results) -> Figure | None:
    table, over = figures.family_speedups(results, FORWARD)
    if table.empty:
        return None
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, width_ratios=(3, 2))
    figures.distribution(left, table, over)
    if over == FBGEMM:
        claimed = results.tables["published"]["speedup"].iloc[0]
        left.axhline(claimed, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: median {claimed:g}×")
        left.legend(loc="upper left", fontsize="small")
    figures.against(right, table, over, "mean_bag", "mean bag length")
    left.set_title("Forward, over the family")
    right.set_ylabel("")
    return figure
