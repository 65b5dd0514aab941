"""Whole training steps: forward, backward and the update."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, milliseconds, style
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import bar_panels, published_claim
from kernelproof.lab.style import EMBEDDING_BAG, OURS
from kernelproof.studies.fbtriton import figures, trial, verdicts
from kernelproof.studies.fbtriton.lineup import DESIGN, EVERYONE, OURS_DEFAULTS, PEERS, Lineup
from kernelproof.studies.fbtriton.trial import STEP, WITH_HOST, Trial
from kernelproof.studies.fbtriton.workloads import Workload

CONTENDERS = (OURS, OURS_DEFAULTS, DESIGN, *PEERS)
_TITLES = {STEP: "A step, GPU time", WITH_HOST: "A step, host included"}
_ALWAYS_WAIT = (OURS_DEFAULTS, EMBEDDING_BAG)  # so they have no time without the host's


def sweep_baselines(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: _on_both_clocks(one, samples=15))


def sweep_family(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: _on_both_clocks(one, samples=5), EVERYONE)


def judge_family(lineup: Lineup, family: list[Workload], samples: pd.DataFrame) -> None:
    ours = verdicts.gains(verdicts.of_work(samples, STEP), OURS)
    design = verdicts.gains(verdicts.of_work(samples, STEP), DESIGN)
    departures = [*verdicts.OWN_FAMILY, *verdicts.family_departures(family, len(design))]
    verdicts.judge(lineup, "fbtriton.cuda_wins", _lost(design), _lost(ours), family, departures)


def draw_baselines(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if samples.empty:
        return None
    named = samples.assign(case=samples["case"] + ": " + samples["work"].map(_TITLES))
    return bar_panels(milliseconds(named, "case"), "ms", log=True)


def draw_family(results: Results) -> Figure | None:
    tables = {work: figures.family_speedups(results, work) for work in _TITLES}
    if not (tables := {work: found for work, found in tables.items() if not found[0].empty}):
        return None
    tables = dict(canvas.this_page(list(tables.items()), [3.2] * len(tables), margin=0.5))
    size = (11, 0.5 + 3.8 * len(tables))
    figure, axes = plt.subplots(len(tables), 2, figsize=size, sharey="row", width_ratios=(3, 2), squeeze=False)
    for (left, right), (work, (table, over)) in zip(axes, tables.items(), strict=True):
        figures.distribution(left, table, over)
        figures.against(right, table, over, "mean_run", "mean run length")
        right.axvline(4, color=style.MUTED, linestyle=":", linewidth=1.2)
        left.set_title(_TITLES[work])
        right.set_ylabel("")
    published = f"Published: slower in {published_claim('fbtriton.cuda_wins').published_as}."
    style.caption(figure, f"{results.hardware}. Dotted: runs of 4, below which the post has CUDA win. {published}")
    return figure


def _on_both_clocks(one: Trial, samples: int) -> pd.DataFrame:
    """The host's time varies far more than the GPU's, so it gets more samples."""
    never_wait = [name for name in one.entrants if name not in _ALWAYS_WAIT]
    return join([one.time(STEP, never_wait, samples), one.time(WITH_HOST, samples=4 * samples)])


def _lost(gains: pd.DataFrame) -> Estimate | None:
    """In 100 configurations. The interval runs from the sure losses to the possible ones."""
    if gains.empty:
        return None
    return Estimate(*(100 * float((gains[column] < 1).mean()) for column in ("speedup", "high", "low")))
