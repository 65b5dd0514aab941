"""The batch size and the candidates a user, varied against torch's best at each point."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, milliseconds, speedups, style
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.style import BASELINE, OURS, TORCH
from kernelproof.studies.tlx import ladder
from kernelproof.studies.tlx.contenders import AUTOTUNED, BASELINE_PADDED, OURS_CHECKING, PERSISTENT, TORCH_FORMS
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.workloads import Shape

TARGET = "lce.sweep"
BEST_TORCH = f"{TORCH}, best form"
BATCH, PER_USER, WITH_HOST = "batch", "per_user", "batch, host included"
BATCHES = tuple(2**power for power in range(13))
PER_USERS = (1, 2, 3, 5, 10, 20, 70, 200, 1000)
LARGEST_WITH_HOST = 1024  # above this the host's share is small

_NAMES = (BASELINE, BASELINE_PADDED, PERSISTENT, *(name for name in TORCH_FORMS if name != AUTOTUNED), OURS)
_PANELS = {
    BATCH: ("Batch size", "candidates"),
    PER_USER: ("Candidates a user", "candidates a user"),
    WITH_HOST: ("Batch size, host included", "candidates"),
}
_DASHED = (BASELINE_PADDED, OURS_CHECKING)


def points(lineup: Lineup) -> list[tuple[str, Shape]]:
    """Each sweep changes one size of the main shape."""
    batches = lineup.choose(cpu=BATCHES[:9:2], quick=BATCHES[:11:2], full=BATCHES)
    per_users = lineup.run.pick(quick=PER_USERS[::2], full=PER_USERS)
    return [
        *((BATCH, replace(lineup.shape, batch=batch)) for batch in batches),
        *((PER_USER, replace(lineup.shape, per_user=count)) for count in per_users if count <= lineup.shape.batch),
    ]


def measure(lineup: Lineup) -> pd.DataFrame:
    """Samples, with the `sweep` that each belongs to and the `size` that it varies."""
    parts = [lineup.attempt(THE_DATA, shape, _at, lineup, sweep, shape) for sweep, shape in points(lineup)]
    lineup.release()
    samples = join(parts)
    return samples.assign(sweep="", size=0) if samples.empty else samples


def with_best_torch(samples: pd.DataFrame) -> pd.DataFrame:
    """The torch forms give way to the fastest of them at each point, whose name is kept in `form`."""
    is_torch = samples["contender"].isin(TORCH_FORMS)
    best = []
    for _, rows in samples[is_torch].groupby(["sweep", "case"], sort=False):
        form = tidy.fastest(rows)
        best.append(rows[rows["contender"] == form].assign(contender=BEST_TORCH, form=form))
    return pd.concat([samples[~is_torch].assign(form=""), *best], ignore_index=True)


def times(samples: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """Median milliseconds at each size of one sweep."""
    rows = with_best_torch(samples[samples["sweep"] == sweep])
    table = tidy.wide(milliseconds(rows, "size"), "median", index="size")
    forms = rows[rows["form"] != ""].groupby("size")["form"].first()
    return table.assign(**{"that form": table["size"].map(forms)}).rename(columns={"size": _PANELS[sweep][1]})


def over_baseline(samples: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """How many times faster than Meta's baseline everyone is, at each size of one sweep."""
    gains = speedups(with_best_torch(samples[samples["sweep"] == sweep]), BASELINE, "size")
    return tidy.wide(gains, "speedup", index="size").rename(columns={"size": _PANELS[sweep][1]})


def show_losses(samples: pd.DataFrame) -> None:
    """Every point at which anyone was faster than ours, the baselines with their free copy included."""
    names = [f"{_PANELS[sweep][0]}: {size}" for sweep, size in zip(samples["sweep"], samples["size"], strict=True)]
    tidy.show_losses(samples.assign(case=names))


def judge(lineup: Lineup, samples: pd.DataFrame, main: pd.DataFrame) -> None:
    """On the GPU's time. The main shape's samples count too, since only there is torch autotuned."""
    rows = with_best_torch(pd.concat([samples[samples["sweep"] != WITH_HOST], main.assign(sweep="main")]))
    gains = speedups(rows[rows["contender"].isin([OURS, BEST_TORCH])], BEST_TORCH, ["sweep", "case"])
    if gains.empty or not lineup.at_metas_shape:
        lineup.run.not_tested(TARGET, ladder.why_not(lineup, OURS, *TORCH_FORMS))
        return
    worst = gains.loc[gains["speedup"].idxmin()]
    rival = rows[(rows["sweep"] == worst["sweep"]) & (rows["case"] == worst["case"]) & (rows["form"] != "")]
    compared, whole = (gains["sweep"] != "main").sum(), len(BATCHES) + len(PER_USERS)
    lineup.run.target(
        TARGET,
        Estimate(*map(float, worst[["speedup", "low", "high"]])),
        departures=[f"only {compared} of the {whole} points were compared" if compared < whole else ""],
        best_peer=f"{rival['form'].iloc[0]}: {rival['seconds'].median() * 1e3:.3g} ms at {worst['case']}",
    )


def draw(results: Results) -> Figure | None:
    samples = with_best_torch(results.tables["sweeps"])
    if samples.empty:
        return None
    sweeps = [sweep for sweep in _PANELS if (samples["sweep"] == sweep).any()]
    figure, axes = plt.subplots(2, len(sweeps), figsize=(13, 7.6), sharex="col", squeeze=False)
    for (top, bottom), sweep in zip(axes.T, sweeps, strict=True):
        rows, (title, label) = samples[samples["sweep"] == sweep], _PANELS[sweep]
        _lines(top, milliseconds(rows, "size"), "median")
        _lines(bottom, speedups(rows, BEST_TORCH, "size"), "speedup")
        bottom.axhline(1, color=style.colour(BEST_TORCH), linewidth=1.5)
        top.set(title=title, ylabel="ms")
        bottom.set(xlabel=label, ylabel="times faster than\ntorch's best form", ylim=(0, None))
        style.log_axis(top, "x")
        style.log_axis(top, "y")
        top.sharey(axes[0, 0])
    style.legend(figure)
    style.caption(figure, f"{results.hardware}. Both baselines get their broadcast copy for free.")
    return figure


def _at(lineup: Lineup, sweep: str, shape: Shape) -> pd.DataFrame:
    with_host = sweep == BATCH and shape.batch <= LARGEST_WITH_HOST and lineup.run.on_gpu
    calls = lineup.enter(shape, lineup.generate(shape), (*_NAMES, OURS_CHECKING) if with_host else _NAMES)
    never_wait = {name: call for name, call in calls.items() if name != OURS_CHECKING}
    parts = [lineup.time(shape, never_wait, lineup.run.pick(quick=7, full=15)).assign(sweep=sweep)]
    if with_host:
        parts.append(lineup.time(shape, calls, 30, "wall").assign(sweep=WITH_HOST))
    return join(parts).assign(size=getattr(shape, sweep))


def _lines(ax: Axes, summary: pd.DataFrame, y: str) -> None:
    dashed = summary["contender"].isin(_DASHED)
    style.lines(ax, summary[~dashed], "size", y)
    style.lines(ax, summary[dashed], "size", y, linestyle="--", markerfacecolor="white")
