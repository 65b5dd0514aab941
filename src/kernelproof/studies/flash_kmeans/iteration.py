"""The time of one whole iteration of Lloyd's algorithm."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch

from kernelproof import kmeans
from kernelproof.lab import measure, style
from kernelproof.lab.bench.timing import FEW_SAMPLES, MIN_SAMPLES
from kernelproof.studies.flash_kmeans import oracle, workloads
from kernelproof.studies.flash_kmeans.faiss_calls import iteration_times
from kernelproof.studies.flash_kmeans.libraries import Fit, Lloyd
from kernelproof.studies.flash_kmeans.lineup import CUTE, DESIGN, Lineup, join
from kernelproof.studies.flash_kmeans.workloads import KI, MI, Case, Shape

FAST = (style.OURS, style.OURS_INEXACT, DESIGN, style.FLASHLIB)
BASELINES = (style.FAST_PYTORCH, style.FAISS_GPU, style.CUML)
CPU_PEERS = (style.FAISS_CPU, style.SCIKIT_LEARN)
CONTENDERS = (*FAST, *BASELINES, *CPU_PEERS)
LOADED = (*CONTENDERS, CUTE)  # which runs only inside flashlib's fit
SHAPES = (workloads.SMALL, workloads.ASSIGN, workloads.END_TO_END, workloads.BATCHED, workloads.WIDE, workloads.UPDATE)
LARGEST_FOR_A_CPU, LARGEST_FOR_LONG_RUNS = 4e10, 1e13  # operations in one assignment
Plan = dict[Case, tuple[str, ...]]  # who runs on what


def map_cases(lineup: Lineup, points: object = None, clusters: object = None) -> list[Case]:
    """The grid over N and K, at d = 128."""
    ns, ks = lineup.choose(
        cpu=([2 * KI, 8 * KI], [128]), quick=([MI], [8192]), full=([16 * KI, 128 * KI, MI, 8 * MI], [1024, 8192])
    )
    ns, ks = workloads.counts("map_points", points) or ns, workloads.counts("map_clusters", clusters) or ks
    if min(ks) < 2:
        raise ValueError(f"map_clusters: expected at least 2 in each, got {ks}")
    shapes = [Shape(n, k, 128) for k in ks for n in ns if k < n]
    if not shapes:
        raise ValueError(f"map_points: expected some N above a K of {ks}, got {ns}")
    return [Case(shape, "fp16" if lineup.run.on_gpu else "fp32") for shape in shapes]


def judged_case(grid: Sequence[Case]) -> Case:
    """The paper's headline shape, or else the largest on the map."""
    return Case(workloads.END_TO_END) if Case(workloads.END_TO_END) in grid else max(grid)


def plan(lineup: Lineup, grid: Sequence[Case]) -> Plan:
    judged = judged_case(grid)
    if not lineup.run.on_gpu:
        return dict.fromkeys([*grid, judged._replace(data=workloads.CLUSTERED)], CONTENDERS)
    shapes = lineup.run.pick(quick=[workloads.SMALL, workloads.ASSIGN], full=list(SHAPES))
    chosen: Plan = {Case(shape): (style.OURS, DESIGN, style.FLASHLIB) for shape in shapes}
    chosen.setdefault(Case(workloads.BATCHED), (style.OURS,))  # without peers in the quick profile: they compile
    chosen[judged] = chosen[judged._replace(data=workloads.CLUSTERED)] = FAST
    for case in grid:
        chosen[case] = (*chosen.get(case, (style.OURS, DESIGN)), *BASELINES)
    for case in [case for case in chosen if case.shape.operations <= LARGEST_FOR_A_CPU and case.shape.batch == 1]:
        chosen[case] += (style.FAISS_CPU,)
    return chosen


def sweep(lineup: Lineup, chosen: Plan, judged: Case) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The samples, in seconds an iteration, and the checks that came before them."""
    parts = [_one_case(lineup, case, names, case == judged) for case, names in chosen.items()]
    return join(part[0] for part in parts), join(part[1] for part in parts)


def slopes(fits: Mapping[str, Lloyd], lengths: tuple[int, int], device: torch.device, **options: Any) -> pd.DataFrame:
    """A sample is the slope between a short and a long fit of the same round, so work that is done once cancels."""

    def fit_exactly(name: str, iterations: int) -> Fit:
        fit = fits[name](iterations)
        if fit.iterations < iterations:
            raise RuntimeError(f"{name} stopped after {fit.iterations} of {iterations} iterations")
        return fit

    short, long = lengths
    calls = {f"{count} {name}": partial(fit_exactly, name, count) for name in fits for count in lengths}
    runs = measure(calls, device=device, **options)
    runs[["iterations", "contender"]] = runs["contender"].str.split(" ", n=1, expand=True)
    first, second = (runs[runs["iterations"] == str(count)].drop(columns="iterations") for count in lengths)
    paired = first.merge(second, on=["contender", "clock", "sample"], suffixes=("_short", "_long"))
    slope = (paired["seconds_long"] - paired["seconds_short"]) / (long - short)
    return paired.assign(seconds=slope, short=short, long=long)


def run_lengths(case: Case, on_gpu: bool) -> tuple[int, int]:
    """Far enough apart for the slope to stand clear of the noise in a fit's fixed cost, and no further."""
    if not on_gpu or case.shape.operations > LARGEST_FOR_LONG_RUNS:
        return 1, 4
    return (2, 42) if case.shape.operations <= LARGEST_FOR_A_CPU else (2, 12)


class FitCheck:
    """Our first iteration is held to the oracle. Every library's first iteration is then held to that."""

    def __init__(self, x: torch.Tensor, start: torch.Tensor) -> None:
        self._x, self._start_labels = x, oracle.LabelCheck(x, start)
        labels = kmeans.assign(x, start, device=x.device)
        self._centres = kmeans.update(x, labels, start, device=x.device)
        wrong = self._start_labels.wrong(labels)
        error = oracle.MeanCheck(x, labels).error(self._centres, oracle.OUR_CENTRES)
        if wrong or error > 1:
            raise AssertionError(f"our first iteration has {wrong} wrong labels, and means {error:.3g} roundings off")

    def first_iteration(self, fit: Fit) -> dict[str, Any]:
        check = oracle.LabelCheck(self._x, fit.centres.to(self._x.device)) if fit.final_labels else self._start_labels
        wrong = None if fit.labels is None else check.wrong(fit.labels)
        return {"checked": check.checked, "wrong": wrong, "drift": oracle.drift(fit.centres, self._centres)}


def require_exact(x: torch.Tensor, centres: torch.Tensor, labels: Any, case: Case) -> None:
    if wrong := oracle.LabelCheck(x, centres).wrong(labels):
        raise AssertionError(f"our fit ends with {wrong} wrong labels at {case}")


def _one_case(lineup: Lineup, case: Case, names: tuple[str, ...], judged: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    data = lineup.data(case)
    if not data or not (check := lineup.attempt(style.OURS, case, FitCheck, *data)):
        return join([]), join([])
    (x, start), run, rows = data, lineup.run, []
    lengths = run_lengths(case, run.on_gpu)

    def checked(name: str) -> Lloyd:
        library = lineup.libraries[name]
        fit = library.lloyd(x, start)
        first, peak = lineup.with_peak(partial(fit, 1))
        row = check.first_iteration(first)
        row["peak_bytes"] = peak if library.torch_memory else None
        if name == style.OURS:
            if row["wrong"] or not row["drift"] <= torch.finfo(oracle.OUR_CENTRES).eps:
                raise AssertionError(f"our fit differs from our assignment and update at {case}: {row}")
            require_exact(x, *fit(lengths[1])[:2], case)
        rows.append({**case.columns(), "contender": name, **row})
        return fit

    def time_alone(name: str) -> pd.DataFrame:
        if name not in lineup.faiss:
            options: dict[str, Any] = {"warmup": 0, "budget": 0.1, "at_least": MIN_SAMPLES if judged else FEW_SAMPLES}
            return slopes({name: checked(name)}, (1, 2) if run.on_gpu else lengths, run.device, **options)
        count = MIN_SAMPLES if judged or case.shape.n <= 16 * KI else FEW_SAMPLES
        steps = iteration_times(checked(name)(count + 1))
        return steps.assign(contender=name, clock="own", sample=range(len(steps)))

    fits = {
        name: fit
        for name in lineup.present(names)
        if name in FAST and (fit := lineup.attempt(name, case, checked, name))
    }
    budget = run.pick(quick=0.3, full=0.6 if style.FLASHLIB in fits else 0.2)  # a close race needs more samples
    options: dict[str, Any] = {"samples": 15, "warmup": 1, "budget": budget}
    if case.shape.operations > LARGEST_FOR_LONG_RUNS:
        options |= {"warmup": 0, "at_least": FEW_SAMPLES}  # the check has already run each once
    parts = [slopes(fits, lengths, run.device, **options) if fits else None]
    # The baselines take turns of their own: they fill the card or the host's cores, which would slow their neighbours.
    for name in [name for name in lineup.present(names) if name not in FAST]:
        lineup.release()
        parts.append(lineup.attempt(name, case, time_alone, name))
    samples = join(parts).assign(**case.columns())
    return samples[list(dict.fromkeys([*case.columns(), *samples.columns]))], pd.DataFrame(rows)
