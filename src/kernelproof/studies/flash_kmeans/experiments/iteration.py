"""One whole iteration of Lloyd's algorithm: its time, the map of speed-ups, and where FAISS's time goes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Contender, Entries, Mismatch, Row, Run, Suite, display, speedups, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.memory import with_peak_memory
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import has, join, select, speedup_if_timed, yours
from kernelproof.lab.bench.timing import FEW_SAMPLES, MIN_SAMPLES
from kernelproof.studies.flash_kmeans.experiments.assignment import Assign
from kernelproof.studies.flash_kmeans.experiments.common import (
    FitCheck,
    OnDevice,
    fit_of_length,
    judge_best_speedup,
    require_exact,
    slopes,
)
from kernelproof.studies.flash_kmeans.parameters import Setup
from kernelproof.studies.flash_kmeans.providers import Call, CuVS, FlashKMeans, KMeansProvider, Lloyd
from kernelproof.studies.flash_kmeans.workloads import END_TO_END, KI, Case, short

STALL = 1.5  # beyond the noise between two times that are both mostly launches
CLAIMS = {  # by the baseline that each is about
    style.FAST_PYTORCH: "flash_kmeans.speedup_baseline",
    style.FAISS_GPU: "flash_kmeans.speedup_faiss",
    CuVS.name: "flash_kmeans.speedup_cuml",
}
LARGEST_FOR_A_CPU, LARGEST_FOR_LONG_RUNS = 4e10, 1e13  # operations in one assignment
TRANSFER = "transfer beyond the search"  # FAISS overlaps the two


def fit_lengths(case: Case, on_gpu: bool, lean: bool = False) -> tuple[int, int]:
    """Far enough apart for the slope to stand clear of the noise in a fit's fixed cost, and no further."""
    if not on_gpu or case.shape.operations > (LARGEST_FOR_A_CPU if lean else LARGEST_FOR_LONG_RUNS):
        return 1, 4
    return (2, 42) if case.shape.operations <= LARGEST_FOR_A_CPU else (2, 12)


class Iteration(OnDevice):
    """Its samples are seconds per iteration."""

    operation = "fit"

    def __init__(self, workload: Case, device: torch.device, seed: int, lean: bool = False) -> None:
        super().__init__(workload, device, seed)
        self.expected, self.lengths = FitCheck(self.x, self.start), fit_lengths(workload, self.on_gpu, lean)

    def prepare(self, provider: KMeansProvider) -> Lloyd:
        return provider.lloyd(self.x, self.start)

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row:
        first, peak = with_peak_memory(partial(fit, 1), self.device)
        row = self.expected.of(fit, provider, first, self.lengths[1])
        if provider.exact:
            require_exact(self.x, *fit(self.lengths[1])[:2])
        return row | {"peak_bytes": peak if provider.torch_memory else None}

    def contender(self, provider: KMeansProvider, fit: Lloyd, clock: Any = None, iterations: int = 1) -> Contender:
        return fit_of_length(fit, iterations)

    def time(self, entries: Entries, judged: Case | None = None, **options: Any) -> pd.DataFrame:
        """The `judged` workload gets more samples of the baselines. A peer close to ours brings `close_budget`."""
        case, lengths, close_budget = self.workload, self.lengths, options.pop("close_budget", None)
        providers: list[Any] = [entry.provider for entry in entries.values()]
        least = MIN_SAMPLES if case == judged else FEW_SAMPLES
        if providers[0].own_clock:
            (entry,) = entries.values()
            return entry.apply(Iteration.logged_times, MIN_SAMPLES if case.shape.n <= 16 * KI else least)
        if providers[0].timed_alone:
            lengths, options = (1, 2) if self.on_gpu else lengths, {"warmup": 0, "budget": 0.1, "at_least": least}
            if isinstance(providers[0], CuVS) and case.shape.n >= 16 * case.shape.k:  # or it converges, and stops
                lengths, options["at_least"] = (1, 5), MIN_SAMPLES  # its set-up is noisy beside one iteration
        elif case.shape.operations > LARGEST_FOR_LONG_RUNS:
            options |= {"warmup": 0, "at_least": FEW_SAMPLES}  # the check has already run each once
        if close_budget and any(provider.close_to_ours for provider in providers):
            options["budget"] = close_budget
        fits = {name: entry.contender for name, entry in entries.items()}
        return slopes(fits, lengths, self.device, **case.columns(), **options)

    def logged_times(self, provider: KMeansProvider, fit: Lloyd, samples: int) -> pd.DataFrame:
        """From the library's own clock, for each iteration after the first."""
        steps = pd.DataFrame(fit(samples + 1).log)[["time", "time_search"]].diff().iloc[1:].reset_index(drop=True)
        row = {**self.workload.columns(), "contender": provider.name, "clock": "own", "sample": steps.index}
        return pd.DataFrame(row | {"seconds": steps["time"], "search_seconds": steps["time_search"]})


class ResidentSearch(Assign):
    """FAISS's search of points that are already on its device."""

    clock, operation = "wall", ""

    def prepare(self, provider: Any) -> Call:
        return provider.resident_search(self.x, self.start)

    def check(self, provider: KMeansProvider, call: Call) -> Row:
        if (wrong := self.labels.wrong(call())) > self.labels.checked / 100:  # more than fp32's rounding explains
            raise Mismatch(f"{wrong} of {self.labels.checked} labels are wrong")
        return {"wrong": wrong}


def least_bytes(baseline: str, case: Case) -> int:
    """On the card. fast_pytorch_kmeans makes an N×K mask of bools, and converts it while it still holds the last."""
    n, k, d, _ = case.shape
    own = {style.FAST_PYTORCH: n * k + 2 * case.matrix_bytes, CuVS.name: 4 * n * d * (case.dtype != "fp32")}
    return case.input_bytes + own.get(baseline, 0)


def with_largest_that_fit(
    suite: Suite, setup: Setup, grid: Sequence[Case], measure: Callable[..., Measurements], measured: Measurements
) -> tuple[list[Case], Measurements]:
    """Where a claim's largest N ran out of memory, the map gains the largest at which the claim's two sides fit.

    `measure` takes workloads and names, as `Suite.measure` does, and `measured` is what it gave on the map.
    """
    cells = list(grid)

    def complete(baseline: str, case: Case) -> Measurements:
        timed = set(select(measured.samples, case=case)["contender"])
        return measure([case], {style.OURS, FlashKMeans.name, baseline} - timed)

    for baseline in CLAIMS if FlashKMeans.name in suite.providers else ():
        needs = [FlashKMeans.name, baseline]
        for top in _largest_of_each_k(_cases_of(baseline, grid, setup.case)) if baseline in suite.providers else ():
            if not suite.ran_out_of_memory(top, *needs):
                continue
            if setup.gave(top):
                display.error(f"{suite.reason(top, *needs)}. A size that you give is never shrunk.")
            elif sizes := [case for case in setup.ladder(top) if not suite.ran_out_of_memory(case, *needs)]:
                sizes = sizing.fitting(sizes, partial(least_bytes, baseline), setup.room)
                case, more = suite.largest(sizes, partial(complete, baseline), needs=needs)
                measured = Measurements(*map(join, zip(measured, more, strict=True)))
                cells.append(case)
    checks = measured.checks.drop_duplicates(["case", "contender"], keep="last")  # a reader's function joins each time
    return list(dict.fromkeys(cells)), measured._replace(checks=checks)


def faiss_parts(samples: pd.DataFrame, resident: pd.DataFrame | None) -> pd.DataFrame:
    """Median ms of an iteration's parts. On a GPU, transfer is what its search takes beyond the `resident` one."""
    rows = []
    if not samples.empty and (resident is None or not resident.empty):
        search = samples["search_seconds"].median()
        parts = {"search": search, "update": (samples["seconds"] - samples["search_seconds"]).median()}
        if resident is not None:
            alone = resident["seconds"].median()
            parts = {TRANSFER: max(0.0, search - alone), **parts, "search": alone}
        rows = [(*samples.iloc[0][["case", "contender"]], part, seconds * 1e3) for part, seconds in parts.items()]
    return pd.DataFrame(rows, columns=["case", "contender", "part", "ms"])


def speedup_map(run: Run, samples: pd.DataFrame, grid: Sequence[Case]) -> pd.DataFrame:
    """The speed-up of the paper's design, of ours and of a reader's over each baseline, at each N and K."""
    parts, names = [], [FlashKMeans.name, style.OURS, *yours(samples)]
    for baseline, claim in CLAIMS.items():
        if has(rows := select(samples, case=grid, contender=[*names, baseline]), baseline):
            gains = speedups(rows, baseline, ["n", "k"])
            parts.append(gains.assign(baseline=baseline, published=run.claims[claim].published))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["baseline", "contender"])


def judge(suite: Suite, samples: pd.DataFrame, grid: Sequence[Case], headline: Case, faiss_note: str) -> None:
    """Each claim at its best on the map. fast_pytorch_kmeans is the paper's best baseline only at a small K."""
    dtype, k = headline.dtype, headline.shape.k
    differences = {
        style.FAISS_GPU: [f"FAISS works in fp32 from host memory, the release in {dtype} on the GPU", faiss_note],
        CuVS.name: [f"timed as cuVS, which is cuML's k-means, in fp32 against {dtype}"],
    }

    def departures(case: Case, over: str) -> list[str]:
        cases = _cases_of(over, grid, headline)
        shrunk = _shrunk(suite, samples, cases, over)
        for stall in _stalls(samples, cases, over):
            shrunk.append(f"leaves out {stall.shape}, where {over} took longer than on more points")
        if over != style.FAST_PYTORCH:
            main, *others = differences[over]
            return [*shrunk, f"{main}; the paper's grid is wider than ours", *others, f"the best case is {case.shape}"]
        cuvs = speedup_if_timed(select(samples, case=case), CuVS.name, over)
        stronger = [f"cuVS is a stronger baseline here, {cuvs.value:.2g}× as fast"] if cuvs and cuvs.value > 1 else []
        only = "only at the paper's K" if k == END_TO_END.k else f"only at K = {k:,}"
        others = [f"{only}, and the map has others"] if any(each.shape.k != k for each in grid) else []
        return [*shrunk, *others, *stronger, *Case(case.shape).departure_from(END_TO_END)]

    for baseline, claim in CLAIMS.items():
        cases = _cases_of(baseline, grid, headline)
        stalls = _stalls(samples, cases, baseline)
        judge_best_speedup(
            suite, claim, samples, [each for each in cases if each not in stalls], [baseline], departures
        )


def _stalls(samples: pd.DataFrame, cases: Sequence[Case], baseline: str) -> list[Case]:
    """Where the baseline took clearly longer than on more points. The best of the ratios would pick just those."""
    timed = {case: select(samples, case=case, contender=baseline) for case in cases}
    medians = {case: rows["seconds"].median() for case, rows in timed.items() if not rows.empty}
    return [
        case
        for case, seconds in medians.items()
        if any(
            other.shape.k == case.shape.k and other.shape.n > case.shape.n and seconds > STALL * more
            for other, more in medians.items()
        )
    ]


def _cases_of(baseline: str, grid: Sequence[Case], headline: Case) -> list[Case]:
    return [case for case in grid if baseline != style.FAST_PYTORCH or case.shape.k == headline.shape.k]


def _largest_of_each_k(cases: Sequence[Case]) -> list[Case]:
    return list({case.shape.k: case for case in sorted(cases)}.values())


def _shrunk(suite: Suite, samples: pd.DataFrame, cases: Sequence[Case], baseline: str) -> list[str]:
    """A departure for each K whose largest N did not fit. FAISS keeps its points on the host."""
    needs, notes = (FlashKMeans.name, baseline), []
    timed = _largest_of_each_k([case for case in cases if has(select(samples, case=case), *needs)])
    tops = {top.shape.k: top for top in _largest_of_each_k(cases)}
    for case in timed:
        if suite.ran_out_of_memory(top := tops[case.shape.k], *needs):
            on_host = baseline == style.FAISS_GPU and has(select(samples, case=top), FlashKMeans.name)
            what, where = f"the largest N at K = {top.shape.k:,}", torch.device("cpu") if on_host else suite.run.device
            notes.append(sizing.departure(what, short(case.shape.n), short(top.shape.n), where))
    return notes
