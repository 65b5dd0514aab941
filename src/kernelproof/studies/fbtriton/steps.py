"""Whole training steps: forward, backward and the update."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, milliseconds, style
from kernelproof.lab.bench.stats import geometric_mean
from kernelproof.lab.bench.tidy import has, join, of_case
from kernelproof.lab.plotting import canvas
from kernelproof.lab.plotting.bar_charts import bar_panels, published_claim
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies.fbtriton import catalogue, figures, trial, verdicts
from kernelproof.studies.fbtriton.lineup import DESIGN, EVERYONE, OURS_DEFAULTS, PEERS, Lineup
from kernelproof.studies.fbtriton.trial import STEP, WITH_HOST, Trial
from kernelproof.studies.fbtriton.workloads import Workload

CONTENDERS = (OURS, OURS_DEFAULTS, DESIGN, *PEERS)
TARGETS = {
    "tbe.step_uniform": catalogue.UNIFORM,
    "tbe.step_zipf": catalogue.ZIPF,
    "tbe.step_single": catalogue.SINGLE,
    "tbe.step_hot": catalogue.HOT,
}
_FAMILY_TARGETS = {STEP: "tbe.family", WITH_HOST: "tbe.family_with_host"}
_TITLES = {STEP: "A step, GPU time", WITH_HOST: "A step, host included"}
_ALWAYS_WAIT = (OURS_DEFAULTS, EMBEDDING_BAG)  # so they have no time without the host's


def sweep_baselines(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: _on_both_clocks(one, samples=15))


def sweep_family(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: _on_both_clocks(one, samples=5), EVERYONE)


def references(lineup: Lineup) -> pd.DataFrame:
    rows = [(workload.name, lineup.run.targets[target].reference_ms) for target, workload in TARGETS.items()]
    return pd.DataFrame(rows, columns=["case", "reference_ms"])


def judge_baselines(lineup: Lineup, samples: pd.DataFrame) -> None:
    on_gpu = verdicts.of_work(samples, STEP)
    for target, workload in TARGETS.items():
        verdicts.target_of_time(lineup, target, on_gpu, workload)
    verdicts.target_of_time(lineup, "tbe.step_with_host", verdicts.of_work(samples, WITH_HOST), catalogue.SINGLE)

    stated = references(lineup).set_index("case")["reference_ms"]

    def mean_gain(name: str) -> Estimate | None:
        times = {case: verdicts.seconds(of_case(on_gpu, case), name) * 1e3 for case in stated.index}
        complete = all(len(ms) for ms in times.values())
        return geometric_mean([stated[case] / ms for case, ms in times.items()]) if complete else None

    if ours := mean_gain(OURS):
        beside = f"{FBGEMM}: {peer.value:.3g} times" if (peer := mean_gain(FBGEMM)) else ""
        lineup.run.target("tbe.step_mean", ours, departures=lineup.caveats(OURS, FBGEMM), best_peer=beside)
    else:
        missing = [workload for workload in TARGETS.values() if not has(of_case(on_gpu, workload), OURS)]
        lineup.run.not_tested("tbe.step_mean", verdicts.why_not(lineup, missing, OURS))


def judge_family(lineup: Lineup, family: list[Workload], samples: pd.DataFrame) -> None:
    ours = {work: verdicts.gains(verdicts.of_work(samples, work), OURS) for work in _FAMILY_TARGETS}
    for work, gains in ours.items():
        if gains.empty:
            lineup.run.not_tested(_FAMILY_TARGETS[work], verdicts.why_not(lineup, family, OURS, FBGEMM))
            continue
        worst = gains["speedup"].idxmin()
        case = gains.loc[worst, "case"]
        lineup.run.target(
            _FAMILY_TARGETS[work],
            verdicts.gain_at(gains, worst),
            departures=[*verdicts.family_departures(family, len(gains)), *lineup.caveats(OURS, FBGEMM)],
            best_peer=f"{verdicts.beside(of_case(verdicts.of_work(samples, work), case))} at {case}",
        )
    design = verdicts.gains(verdicts.of_work(samples, STEP), DESIGN)
    departures = [*verdicts.OWN_FAMILY, *verdicts.family_departures(family, len(design))]
    verdicts.judge(lineup, "fbtriton.cuda_wins", _lost(design), _lost(ours[STEP]), family, departures)


def draw_baselines(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if samples.empty:
        return None
    stated = results.tables["references"].set_index("case")["reference_ms"]
    panels = {f"{case}: {_TITLES[work]}": (case, work) for case in samples["case"].unique() for work in _TITLES}

    def mark(ax: Axes, panel: str) -> None:
        case, work = panels[panel]
        if work == STEP and case in stated:
            ax.axvline(stated[case], color=style.INK, linestyle="--", linewidth=1.2, zorder=0.9)

    named = samples.assign(case=samples["case"] + ": " + samples["work"].map(_TITLES))
    figure = bar_panels(milliseconds(named, "case"), "ms", log=True, mark=mark)
    dashed = "Dashed: the targets' reference, torchrec's Triton kernels on an H100, which this run did not time."
    style.caption(figure, f"{results.hardware}. {dashed}")
    return figure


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
