"""The backward pass, sort included, as the runs of equal indices grow; and its update kernels alone."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from kernelproof.lab import Estimate, Results, break_even, speedup, speedups, style, summarize
from kernelproof.lab.bench.tidy import has, join, of_case
from kernelproof.lab.plotting.bar_charts import published_claim
from kernelproof.lab.style import FBGEMM
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import figures, kernel_times, trial, verdicts
from kernelproof.studies.fbtriton.lineup import DESIGN, DESIGN_32, OURS_LATE_SORT, PEERS, Lineup
from kernelproof.studies.fbtriton.trial import BACKWARD, Trial
from kernelproof.studies.fbtriton.workloads import Workload

CONTENDERS = (OURS_LATE_SORT, DESIGN, DESIGN_32, *PEERS)
UPDATE = "update kernels"
PROFILED_CALLS = 7


def sweep(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    """Adds the column `run`. A run longer than a scaled table's lookups cannot occur, and is skipped."""
    runs = {w.name: w.runs[0] for w in workloads if w.runs and w.runs[0] <= w.batch * w.bags[0]}
    samples = trial.sweep(lineup, [w for w in workloads if w.name in runs], lambda one: one.time(BACKWARD, samples=7))
    return samples.assign(run=samples["case"].map(runs))


def whole_and_kernels(lineup: Lineup, workload: Workload) -> pd.DataFrame:
    """The profiler comes last, because it may slow the launches that follow it."""

    def action(one: Trial) -> pd.DataFrame:
        whole = one.time(BACKWARD)
        profiled = [name for name, entrant in one.entrants.items() if entrant.layer.update_kernels]
        return join([whole, *(_profile(one, name) for name in profiled if lineup.run.on_gpu)])

    return trial.sweep(lineup, [workload], action)


def bandwidths(lineup: Lineup, samples: pd.DataFrame, limit: float) -> pd.DataFrame:
    """For the samples of one workload. `limit` is the memory's speed, in GB/s."""
    table = summarize(samples, ["case", "work"]).sort_values("work", kind="stable")
    counted, needed = (
        table["case"].map({case: facts[column] for case, facts in lineup.workloads.items()}) / table["median"] / 1e9
        for column in ("counted_bytes", "backward_bytes")
    )
    columns = {
        "ms": table["median"] * 1e3,
        "GB/s as FBGEMM counts": 2 * counted,
        "GB/s that must reach memory": needed,
        "share of the limit": (needed / limit).map("{:.0%}".format),
    }
    return table[["work", "contender"]].assign(**columns)


def judge(lineup: Lineup, middle: Workload, of_middle: pd.DataFrame, runs: list[Workload], swept: pd.DataFrame) -> None:
    summed = "a contender's time is that in which any of its update kernels runs"
    for claim, work, notes in ("fbtriton.update_kernel", UPDATE, [summed]), ("fbtriton.backward", BACKWARD, []):
        rows = verdicts.of_work(of_case(of_middle, middle), work)
        design, ours = (speedup(rows, n, FBGEMM) if has(rows, n, FBGEMM) else None for n in (DESIGN, OURS_LATE_SORT))
        needs = (DESIGN, FBGEMM, *([_kernels_of(DESIGN), _kernels_of(FBGEMM)] if work == UPDATE else []))
        verdicts.judge(lineup, claim, design, ours, [middle], [verdicts.OWN_SHAPE, *notes], needs)

    def crossing(name: str) -> Estimate | None:
        return None if verdicts.gains(swept, name).empty else break_even(swept, name, FBGEMM, "run")

    shape = [verdicts.OWN_SHAPE]
    verdicts.judge(lineup, "fbtriton.short_runs", crossing(DESIGN), crossing(OURS_LATE_SORT), runs, shape)


def draw(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    samples = results.tables["samples"].merge(results.tables["workloads"], on="case")
    limit = hardware.stored_ceilings(results)[hardware.MEMORY_COPY]
    samples["counted"] = 2 * samples["counted_bytes"] / samples["seconds"] / 1e9
    samples["needed"] = 100 * samples["backward_bytes"] / samples["seconds"] / 1e9 / limit
    over = figures.baseline(samples)
    gains = speedups(samples, over, "run")

    figure, (counted, needed, relative) = plt.subplots(1, 3, figsize=(13, 4.8))
    for ax, table, column in (
        (counted, summarize(samples, "run", of="counted"), "median"),
        (needed, summarize(samples, "run", of="needed"), "median"),
        (relative, gains[gains["contender"] != style.EMBEDDING_BAG], "speedup"),
    ):
        style.lines(ax, table[table["contender"] != DESIGN_32], "run", column)
        style.lines(ax, table[table["contender"] == DESIGN_32], "run", column, linestyle="--", markerfacecolor="white")
        style.log_axis(ax, "x", base=4)
        ax.set_xlabel("lookups a run")
    counted.axhline(limit, color=style.MUTED, linestyle=":", linewidth=1.2, label="copying memory")
    counted.margins(y=0.1)
    counted.set(title="As FBGEMM counts bytes", ylabel="GB/s", ylim=(0, None))
    needed.set(title="Bytes that must reach memory", ylabel="% of the speed of copying memory", ylim=(0, None))
    figures.speedup_axis(relative, over)
    relative.set_title("Speed-up")
    if over == FBGEMM:
        gain, level = published_claim("fbtriton.backward").published, published_claim("fbtriton.short_runs").published
        relative.axhline(gain, color=style.INK, linestyle="--", linewidth=1.2, label=f"published: {gain:g}×")
        relative.plot(level, 1, "*", color=style.INK, markersize=12, label=f"published: level at {level:g}")
    style.legend(figure)
    style.caption(figure, f"{results.hardware}. The whole backward pass: sort, sum and update.")
    return figure


def _kernels_of(name: str) -> str:
    return f"profiling {name}"


def _profile(one: Trial, name: str) -> pd.DataFrame | None:
    entrant = one.entrants[name]
    arguments = entrant.contender(BACKWARD), entrant.layer.update_kernels, PROFILED_CALLS, one.run.device
    if not (seconds := one.lineup.attempt(_kernels_of(name), one.workload, kernel_times.measure, *arguments)):
        return None
    columns = {"case": one.workload.name, "work": UPDATE, "contender": name, "clock": "profiler"}
    return pd.DataFrame({**columns, "sample": range(len(seconds)), "seconds": seconds})
