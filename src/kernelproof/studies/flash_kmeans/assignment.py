"""The assignment alone: its time, its wrong labels and its memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.kmeans.inputs.points import Points
from kernelproof.lab import Contender, Estimate, Results, measure, milliseconds, ratio, speedup, style
from kernelproof.lab.plotting.bar_charts import mark_speedups, published_claim
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans import figures, oracle, verdicts, workloads
from kernelproof.studies.flash_kmeans.libraries import Call
from kernelproof.studies.flash_kmeans.lineup import CUTE, DESIGN, MATERIALISED_ONCE, Lineup, join
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, BATCHED, MI, ON_A_CPU, Case, Shape

FUSED = (style.OURS, style.OURS_INEXACT, DESIGN, style.FLASHLIB)
CONTENDERS = (*FUSED, CUTE, style.MATERIALISED, MATERIALISED_ONCE)
PRODUCT = "the product alone"
Plan = Mapping[Case, tuple[str, ...]]  # who runs on what


class Measured(NamedTuple):
    samples: pd.DataFrame
    checks: pd.DataFrame  # wrong labels, peak memory and, for ours, the share of points redone in float64


def main_plan(lineup: Lineup, shape: Shape | None) -> Plan:
    """The first case is the one that is judged."""
    shape = shape or (ASSIGN if lineup.run.on_gpu else ON_A_CPU)
    hard = [Case(shape, "fp32", workloads.OFFSET), Case(shape, "fp16", workloads.CLUSTERED)]
    if not lineup.run.on_gpu:  # most CPUs only emulate fp16
        return dict.fromkeys([Case(shape, "fp32"), hard[0], hard[1]._replace(dtype="fp32")], CONTENDERS)
    cute_applies = shape.d % 16 == 0 and 16 < shape.d <= 512
    everyone = tuple(name for name in CONTENDERS if name != CUTE or cute_applies)
    return {Case(shape): everyone} | dict.fromkeys([Case(shape, "fp32"), *hard], FUSED)


def between_plan(lineup: Lineup) -> Plan:
    """Shapes that no tile size was chosen for."""
    usual = 1024 if lineup.run.on_gpu else 64
    sizes = [(usual, 3), (usual, 96), (usual, 768), (10, 128), (2500, 128)]
    return lineup.choose(
        cpu={Case(Shape(2560, k, d), "fp32"): (*FUSED, MATERIALISED_ONCE) for k, d in sizes},
        quick={Case(Shape(MI, 10, 3)): FUSED},
        full={Case(Shape(MI, k, d)): FUSED for k, d in sizes},
    )


def sweep(lineup: Lineup, plan: Plan) -> Measured:
    parts = [_one_case(lineup, case, names, timed=True) for case, names in plan.items()]
    return Measured(join(part.samples for part in parts), join(part.checks for part in parts))


def memory(lineup: Lineup) -> pd.DataFrame:
    """Peak memory as K grows, with the size of the N×K matrix beside it. Empty without a GPU."""
    names = (style.OURS, DESIGN, style.MATERIALISED)
    clusters = lineup.choose(cpu=[], quick=[ASSIGN.k], full=[10, 2500, ASSIGN.k, 65_536])
    checks = join(_one_case(lineup, Case(ASSIGN._replace(k=k)), names, timed=False).checks for k in clusters)
    return checks if checks.empty else checks.assign(matrix_bytes=2 * checks["n"] * checks["k"])


def traffic_case(lineup: Lineup) -> Case:
    return Case(BATCHED) if lineup.run.on_gpu else Case(Shape(1024, 256, 128, batch=4), "fp32")


def traffic(lineup: Lineup) -> pd.DataFrame:
    """The standard assignment against its matrix product alone."""
    case = traffic_case(lineup)

    def time_both(x: torch.Tensor, c: torch.Tensor) -> pd.DataFrame:
        standard = lineup.libraries[style.MATERIALISED].assign(x, c)
        return _time(lineup, case, {PRODUCT: lambda: torch.bmm(x, c.mT), style.MATERIALISED: standard})

    data = lineup.data(case)
    return join([lineup.attempt(style.MATERIALISED, case, time_both, *data) if data else None])


def traffic_share(samples: pd.DataFrame) -> Estimate:
    product, whole = (samples.loc[samples["contender"] == name, "seconds"] for name in (PRODUCT, style.MATERIALISED))
    part = ratio(product, whole)
    return Estimate(1 - part.value, 1 - part.high, 1 - part.low)


def floor_ms(shape: Shape, dtype: str, ceilings: Mapping[str, float]) -> float:
    """The longer of the product at this machine's best rate, and one read of the points."""
    rate = ceilings.get(hardware.MATMUL_FP16, ceilings[hardware.MATMUL_FP32])
    return max(shape.operations / rate / 1e9, Case(shape, dtype).input_bytes / ceilings[hardware.MEMORY_READ] / 1e6)


def judge(lineup: Lineup, case: Case, samples: pd.DataFrame, moved: pd.DataFrame, peaks: pd.DataFrame) -> None:
    run = lineup.run
    if moved.empty:
        run.not_tested("flash_kmeans.matrix_traffic", lineup.reason(traffic_case(lineup), style.MATERIALISED))
    else:
        note = "the first write of the matrix is part of the product, so it counts as computing"
        run.judge("flash_kmeans.matrix_traffic", traffic_share(moved), departures=[note])
    departures = [*verdicts.other_shape(case, ASSIGN), "the baseline is our reconstruction in torch"]
    if verdicts.has(rows := verdicts.of_case(samples, case), DESIGN, MATERIALISED_ONCE):
        tighter = speedup(rows, DESIGN, MATERIALISED_ONCE).value
        departures.append(f"against a baseline that writes and reads the matrix only once, it is {tighter:.3g}×")
    verdicts.judge_speedup(lineup, "flash_kmeans.assign_speedup", samples, case, style.MATERIALISED, departures)

    if verdicts.has(peaks, DESIGN):
        largest = peaks[peaks["k"] == peaks.loc[peaks["contender"] == DESIGN, "k"].max()].set_index("contender")
        shares = largest["peak_bytes"] / largest["matrix_bytes"]
        note = f"peak memory at {largest['case'].iloc[0]} is measured, not memory traffic"
        run.judge("flash_kmeans.no_matrix", shares[DESIGN], ours=shares.get(style.OURS), departures=[note])
    else:
        run.not_tested("flash_kmeans.no_matrix", lineup.reason(Case(ASSIGN), DESIGN))


def draw_main(results: Results) -> Figure | None:
    return _draw_times(results, results.tables["samples"])


def draw_between(results: Results) -> Figure | None:
    return _draw_times(results, results.tables["between"])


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
    title = f"Peak memory of one assignment: N = {workloads.short(table['n'].iloc[0])}, d = {table['d'].iloc[0]}, fp16"
    ax.set(title=title, xlabel="K, clusters", ylabel="MB beyond the inputs")
    ax.legend()
    published = published_claim("flash_kmeans.no_matrix").published_as
    style.caption(figure, f"{style.provenance(results)} Published for the paper's design: {published}.")
    return figure


def _draw_times(results: Results, samples: pd.DataFrame) -> Figure | None:
    if samples.empty:
        return None
    ceilings, summary = hardware.stored_ceilings(results), milliseconds(samples, "case")

    def mark(ax: Axes, case: str) -> None:
        row = verdicts.of_case(samples, case).iloc[0]
        floor = floor_ms(Shape(row["n"], row["k"], row["d"], row["batch"]), row["dtype"], ceilings)
        ax.axvline(floor, color=style.INK, linestyle=":", linewidth=1.2)
        mark_speedups(ax, verdicts.of_case(summary, case), DESIGN, {style.MATERIALISED: "flash_kmeans.assign_speedup"})

    figure = figures.bar_panels(summary, "ms", mark=mark)
    style.caption(figure, f"{style.provenance(results)} Dotted: this machine's limit.")
    return figure


def _one_case(lineup: Lineup, case: Case, names: tuple[str, ...], *, timed: bool) -> Measured:
    if not (data := lineup.data(case)):
        return Measured(join([]), join([]))
    x, c = data
    check = oracle.LabelCheck(x, c)
    calls, rows = {}, []

    def prepare(name: str) -> None:
        call = lineup.libraries[name].assign(x, c)
        labels, peak = lineup.with_peak(call)
        row: dict[str, Any] = {"checked": check.checked, "wrong": check.wrong(labels), "peak_bytes": peak}
        if name == style.OURS and row["wrong"]:
            raise AssertionError(f"{name} gives {row['wrong']} wrong labels of {check.checked} at {case}")
        if name == style.OURS and lineup.run.on_gpu:
            from kernelproof.kmeans.cuda.assignment import rechecked_share

            row["rechecked"] = rechecked_share(Points(x), c)
        calls[name] = call
        rows.append({**case.columns(), "contender": name, **row})

    for name in lineup.present(names):
        lineup.attempt(name, case, prepare, name)
        lineup.release()
    if not timed:
        return Measured(join([]), pd.DataFrame(rows))
    # The baselines take turns of their own: they may fill the card, and must not take the others down with them.
    fused = {name: call for name, call in calls.items() if not name.startswith(style.MATERIALISED)}
    parts = [_time(lineup, case, fused) if fused else None]
    parts += [
        lineup.attempt(name, case, _time, lineup, case, {name: calls[name]}) for name in calls if name not in fused
    ]
    return Measured(join(parts), pd.DataFrame(rows))


def _time(lineup: Lineup, case: Case, calls: Mapping[str, Call]) -> pd.DataFrame:
    contenders = {name: Contender(call, "events") for name, call in calls.items()}
    budget = lineup.run.pick(quick=0.1, full=0.4)
    return measure(contenders, device=lineup.run.device, budget=budget, flush_l2=True, **case.columns())
