"""Three things around the kernels: the bounds check, when the sort runs, and waiting for the GPU."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, style
from kernelproof.lab.bench.tidy import join, of_case
from kernelproof.lab.style import FBGEMM, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import trial, verdicts
from kernelproof.studies.fbtriton.lineup import (
    DESIGN,
    DESIGN_EARLY_SORT,
    DESIGN_SYNC,
    OURS_EARLY_SORT,
    OURS_LATE_SORT,
    OURS_SYNC,
    Lineup,
)
from kernelproof.studies.fbtriton.trial import STEP, Entrant, Trial
from kernelproof.studies.fbtriton.workloads import Workload

CHECK, LOOP = "bounds check", "step in a loop"
STEPS_IN_A_LOOP = 4
PAIRS = {  # who is held against whom
    CHECK: {DESIGN: FBGEMM},
    STEP: {DESIGN_EARLY_SORT: DESIGN, OURS_EARLY_SORT: OURS_LATE_SORT},
    LOOP: {DESIGN: DESIGN_SYNC, OURS: OURS_SYNC},
}
CONTENDERS = (
    *(OURS, OURS_EARLY_SORT, OURS_LATE_SORT, OURS_SYNC),
    *(DESIGN, DESIGN_EARLY_SORT, DESIGN_SYNC, FBGEMM, FBGEMM_CPU),
)
_TITLES = {CHECK: "Bounds check, against FBGEMM's", STEP: "Sorting in forward", LOOP: "Never waiting for the GPU"}
_CLAIMS = {CHECK: "fbtriton.bounds_check", STEP: "fbtriton.sort_in_forward"}


def sweep(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    return trial.sweep(lineup, workloads, lambda one: join([_checks(one), _sorts(one), _loops(one)]))


def judge(lineup: Lineup, workloads: list[Workload], shard: Workload, samples: pd.DataFrame) -> None:
    def best(rows: pd.DataFrame, work: str, name: str) -> Estimate | None:
        gains = verdicts.gains(verdicts.of_work(rows, work), name, PAIRS[work][name])
        return None if gains.empty else verdicts.gain_at(gains, gains["speedup"].idxmax())

    departures = [
        "the shapes are our choice",
        "the rebuild's check only counts bad lookups, and FBGEMM's also mends them",
    ]
    verdicts.judge(lineup, _CLAIMS[CHECK], best(samples, CHECK, DESIGN), None, workloads, departures)
    design, ours = (best(of_case(samples, shard), STEP, name) for name in PAIRS[STEP])
    departures = [verdicts.OWN_SHAPE, "no dense layers run between forward and backward to hide the sort"]
    verdicts.judge(lineup, _CLAIMS[STEP], design, ours, [shard], departures, needs=(DESIGN, DESIGN_EARLY_SORT))


def published(lineup: Lineup) -> pd.DataFrame:
    return pd.DataFrame(
        [(work, lineup.run.claims[claim].published) for work, claim in _CLAIMS.items()], columns=["work", "speedup"]
    )


def draw(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if samples.empty:
        return None
    cases = list(samples["case"].unique())
    claimed = results.tables["published"].set_index("work")["speedup"]
    figure, axes = plt.subplots(1, len(PAIRS), figsize=(12, 4.2), sharey=True)
    legend = {}
    for ax, (work, pairs) in zip(axes, PAIRS.items(), strict=True):
        for place, (name, over) in enumerate(pairs.items()):
            if (gains := verdicts.gains(verdicts.of_work(samples, work), name, over)).empty:
                continue
            low, value, high = (100 * (gains[column].to_numpy(float) - 1) for column in ("low", "speedup", "high"))
            y = np.array([cases.index(case) for case in gains["case"]]) + 0.38 * (place - (len(pairs) - 1) / 2)
            bars = ax.barh(y, value, 0.36, xerr=[value - low, high - value], color=style.colour(name), ecolor=style.INK)
            ax.bar_label(bars, [f"{gain:+.0f}%" for gain in value], padding=3, fontsize="small", bbox=style.CLEARED)
            legend[OURS if name.startswith(OURS) else DESIGN] = bars
        if work in claimed:
            ax.axvline(100 * (claimed[work] - 1), color=style.INK, linestyle="--", linewidth=1.2)
        ax.axvline(0, color=style.MUTED, linewidth=1)
        ax.set(title=_TITLES[work], xlabel="gain in speed, %")
        ax.grid(visible=False, axis="y")
        ax.use_sticky_edges = False
        ax.margins(x=0.35)
    axes[0].set_yticks(range(len(cases)), cases)
    axes[0].set_ylim(len(cases) - 0.5, -0.5)
    style.legend(figure, legend)
    style.caption(figure, f"{results.hardware}. Dashed: the published gain.")
    return figure


def _checks(one: Trial) -> pd.DataFrame:
    contenders = {}
    for name in (DESIGN, FBGEMM, FBGEMM_CPU):
        entrant = one.entrants.get(name)
        if entrant and entrant.layer.check_bounds and one.lineup.attempt(name, one.workload, _notices, one, entrant):
            contenders[name] = entrant.timed(partial(entrant.layer.check_bounds.call, *one.batch[:2]))
    return one.measure(CHECK, contenders)


def _notices(one: Trial, entrant: Entrant) -> bool:
    """A check that looked at nothing would be the fastest, so each must pass the batch and catch one bad index."""
    assert entrant.layer.check_bounds
    call, count = entrant.layer.check_bounds
    spoilt = one.batch.indices.clone()
    spoilt[-1] = max(one.workload.rows)
    for indices, is_bad in (one.batch.indices, False), (spoilt, True):
        count.zero_()
        call(given := indices.clone(), one.batch.offsets)
        # FBGEMM replaces a bad index with zero, and not every version also counts it.
        if (bool(count) or not given.equal(indices)) != is_bad:
            raise AssertionError(f"its bounds check {'missed a bad index' if is_bad else 'refused a good batch'}")
    return True


def _sorts(one: Trial) -> pd.DataFrame:
    return one.time(STEP, _compared(STEP), samples=11)


def _loops(one: Trial) -> pd.DataFrame:
    """Steps in a row, since waiting costs most when the host could have been queueing the next one."""

    def loop(entrant: Entrant) -> None:
        for _ in range(STEPS_IN_A_LOOP):
            entrant.step()

    entrants = {name: one.entrants[name] for name in _compared(LOOP) if name in one.entrants}
    samples = one.measure(LOOP, {name: e.timed(partial(loop, e), "wall") for name, e in entrants.items()}, samples=9)
    return samples.assign(seconds=samples["seconds"] / STEPS_IN_A_LOOP)


def _compared(work: str) -> list[str]:
    return [name for pair in PAIRS[work].items() for name in pair]
