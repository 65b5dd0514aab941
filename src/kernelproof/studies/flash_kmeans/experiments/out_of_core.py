"""An iteration over data in host memory: against fastkmeans, and against its own copy and compute."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kernelproof.lab import Benchmark, Contender, Entries, Row, Run, Suite, measure, ratio, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.tidy import fastest, join, median_seconds, select
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.flash_kmeans.experiments import host_copies
from kernelproof.studies.flash_kmeans.experiments.common import (
    FitCheck,
    fit_of_length,
    judge_best_speedup,
    require_exact,
    require_lloyd,
    slopes,
)
from kernelproof.studies.flash_kmeans.experiments.iteration import fit_lengths
from kernelproof.studies.flash_kmeans.parameters import Setup
from kernelproof.studies.flash_kmeans.providers import FastKMeans, FastKMeansWhole, KMeansProvider, Lloyd, Ours, Yours
from kernelproof.studies.flash_kmeans.workloads import KI, MI, POINTS_PER_CLUSTER, Case, Shape, short

D = 128
CLAIMS = {
    "flash_kmeans.out_of_core": Shape(10**9, 32_768, D),
    "flash_kmeans.out_of_core_400m": Shape(400_000_000, 16_384, D),
}
PINNED, PAGEABLE, MAPPED = "pinned array", "ordinary array", "mapped file"
LINK, STAGING, COMPUTE = "copy to the device", "copy through buffers", "compute"
WHOLE = "a whole call"
LENGTHS, SAMPLES = (1, 3), 3
OVERLAP_LENGTHS = 1, 7  # far enough apart that the noise in registering an array does not show
MOST_PILOTS = 8  # times the pilot's rows are read from a file, unless `shape` says how many
RELEASES_CHUNK = MI  # rows
HOST_COPIES = 8  # of the points: there are two more, and torch rounds pinned memory up to a power of two and keeps it


class Sizes(NamedTuple):
    pilot: int  # rows that are checked, and timed to choose the rest
    race_clusters: list[int]
    overlap_clusters: list[int]  # one bound by the copy, and one by the compute


ON_A_GPU = Sizes(4 * MI, [shape.k for shape in CLAIMS.values()], [1024, 32_768])
LEAN = ON_A_GPU._replace(pilot=2 * MI, overlap_clusters=[4096])  # the fewest rows that the release overlaps
# Without tensor cores the claims' K would take many minutes even so. This one is timed, and decides no verdict.
LEAN_ON_TURING = LEAN._replace(race_clusters=[4096])
ON_A_CPU = Sizes(32 * KI, [128], [16, 128])


class Budget:
    """Gives each workload as many rows as its share of `seconds`, the host's memory and the file allow.

    `shape` gives N, K and d instead. A file with fewer rows than the pilot's limits K.
    """

    def __init__(self, run: Run, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < float("inf")):
            raise ValueError(f"seconds: expected a positive number, got {seconds!r}")
        self._seconds = seconds or run.pick(cpu=2, quick=8, full=16)
        sizes = run.pick(cpu=ON_A_CPU, quick=ON_A_GPU, lean=LEAN_ON_TURING if run.on_turing else LEAN, full=ON_A_GPU)
        pilot = Shape(sizes.pilot, max(sizes.race_clusters), D)
        most_rows = 0 if run.parameters.get("shape") else MOST_PILOTS * sizes.pilot
        self.setup = setup = Setup(run, pilot, most_rows=most_rows)
        self._most_rows = host_bytes() // (HOST_COPIES * self.case(1, 1).input_bytes)
        self.pilot_rows = self._pilot_rows(run, min(sizes.pilot, setup.case.shape.n))
        if setup.file:
            self._most_rows = min(self._most_rows, len(setup.file.rows))
        most_k = self.pilot_rows // POINTS_PER_CLUSTER  # or a memory limit that holds the centres holds the data too
        if setup.shape and not (2 <= setup.shape.k <= most_k and setup.shape.n <= self._most_rows):
            limits = f"K from 2 to {most_k:,} at this N, and N at most {self._most_rows:,} on this host"
            raise ValueError(f"shape: expected {limits}, got {list(setup.shape[:3])}")
        self.race_clusters, self.overlap_clusters = (
            list(dict.fromkeys((setup.shape or setup.near(pilot._replace(k=k)).shape).k for k in ks))
            for ks in (sizes.race_clusters, sizes.overlap_clusters)
        )

    def _pilot_rows(self, run: Run, wanted: int) -> int:
        """The check holds them on the card, in fp32 for a whole call, beside a few of the release's chunks."""
        _, k, d, _ = self.setup.case.shape
        sizes = sizing.ladder(wanted, least=POINTS_PER_CLUSTER * k)
        on_host = on_card = sizing.fitting(sizes, lambda n: n, self._most_rows)[0]
        if run.on_gpu:
            on_card = sizing.fitting(sizes, lambda n: 4 * d * (n + 4 * min(n, RELEASES_CHUNK)), self.setup.room - 1e9)[
                0
            ]
        rows, where = (on_card, run.device) if on_card < on_host else (on_host, torch.device("cpu"))
        if not self.setup.shape:  # which gives N to all that is judged
            run.depart(sizing.departure("a whole call's N", short(rows), short(wanted), where))
        return rows

    def case(self, n: int, k: int) -> Case:
        return self.setup.at(Shape(n, k, self.setup.case.shape.d))

    def whole_call(self, k: int) -> Case:
        """By default in fp32, as the authors' README gives for this comparison."""
        n = self.setup.shape.n if self.setup.shape else self.pilot_rows
        return replace(self.case(n, k), dtype=self.setup.dtype or "fp32", purpose=WHOLE)

    def rows(self, pilot: pd.DataFrame, share: float) -> int:
        """For the fits that these rows of the pilot timed, and never fewer than it had."""
        if self.setup.shape:
            return self.setup.shape.n
        needed = (SAMPLES + 1) * pilot["seconds_short"].sum() + SAMPLES * pilot["seconds_long"].sum()
        rows = min(self.pilot_rows * self._seconds * share / needed, self._most_rows)
        step = max(1, self.pilot_rows // 4)
        return max(self.pilot_rows, int(rows // step) * step)


class Streamed(Benchmark[Case]):
    """Seconds per iteration from pinned memory. The peers' results are checked by `Pilot`."""

    operation = "stream"

    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.x = _host_points(workload, device, seed)
        self.start = _drawn_start(self.x, workload.shape.k, device, seed)

    def prepare(self, provider: KMeansProvider) -> Lloyd:
        return provider.stream(self.x, self.start.clone(), self.seed)

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row | None:
        centres, labels, *_ = fit(1)  # a warm-up too: flash-kmeans compiles for each length of chunk
        if provider.exact:
            require_exact(self.x[None], centres, labels)
        if isinstance(provider, Yours):  # it joins whether or not it passed the pilot
            require_lloyd(self.x[None], self.start[None], fit, max(LENGTHS))
        return None

    def contender(self, provider: KMeansProvider, fit: Lloyd, clock: Any = None, iterations: int = 1) -> Contender:
        return fit_of_length(fit, iterations)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        fits = {name: entry.contender for name, entry in entries.items()}
        return slopes(fits, LENGTHS, self.device, **self.workload.columns(), **options)


class Pilot(Streamed):
    """Its check compares a first iteration with one in memory, then times one short fit and one long one."""

    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.expected = FitCheck(self.x[None].to(device), self.start[None])

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row:
        row = self.expected.of(fit, provider)
        timed = slopes({provider.name: partial(fit_of_length, fit)}, LENGTHS, self.device, samples=1, warmup=0)
        seconds = timed[["seconds_short", "seconds_long", "seconds"]].iloc[0]
        return {**row, **seconds, "ran with": provider.stream_settings(self.workload.shape.k)}


class WholeCall(Pilot):
    """A call of one iteration with all its set-up, which is how the authors' script times."""

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row:
        return self.expected.of(fit, provider)

    time = Benchmark.time


def judge(suite: Suite, race: pd.DataFrame, calls: pd.DataFrame, cases: Mapping[int, Sequence[Case]]) -> None:
    """The samples are those of `Streamed` and of `WholeCall`, and `cases` has their workloads for each K.

    A claim gets its own K or, where the reader's shape or file sets K, the nearest.
    """
    run = suite.run
    if run.profile == "lean" and run.on_turing and not run.parameters.get("shape"):
        for claim, paper in CLAIMS.items():
            slow = f"Triton uses no tensor cores on sm_75, so K = {paper.k:,} is too slow for the lean profile"
            run.not_tested(claim, f"{slow}. Opt in with --profile full --only kmeans_out_of_core")
        return

    def departures(paper: Shape, case: Case, over: str) -> list[str]:
        whole = "a whole call of one iteration, with fastkmeans' set-up"
        timed = whole if over == FastKMeansWhole.name else "each further iteration, with fastkmeans tuned"
        n, k, d, _ = case.shape
        notes = [f"K × d is {k:,} × {d}, not {paper.k:,} × {paper.d}"] * ((k, d) != (paper.k, paper.d))
        notes.append(f"{timed}; N = {short(n)}")
        notes += ["the release takes so few points as one chunk, so nothing overlaps"] * (n <= RELEASES_CHUNK)
        fits = case.input_bytes < run.machine["gpu"].get("memory_bytes", float("inf"))
        return [*notes, "the data would fit the card, and is streamed on purpose" * fits]

    samples = join([race, calls.assign(case=f"{WHOLE}, " + calls["case"])])  # both may be of the same points
    for claim, paper in CLAIMS.items():
        _, k = min((abs(k - paper.k), k) for k in cases)
        baselines = [FastKMeans.name, FastKMeansWhole.name]
        judge_best_speedup(suite, claim, samples, cases[k], baselines, partial(departures, paper))


def passed(suite: Suite, pilot: pd.DataFrame, case: Case, wanted: Sequence[str]) -> set[str]:
    """Those of `wanted` that the pilot checked at this K. The rest of them are left out."""
    names = set(select(pilot, k=case.shape.k, contender=wanted)["contender"])
    for name in suite.providers:
        if name in wanted and name not in names and case.shape.n not in set(pilot["n"]):  # or its own reason stands
            suite.leave_out(name, case, "did not pass the pilot")
    return names


def overlap(run: Run, budget: Budget, pilot: pd.DataFrame) -> pd.DataFrame:
    """Our iteration from each kind of host memory, and its copy and its compute alone."""
    device, ours, parts = run.device, select(pilot, contender=style.OURS, k=budget.overlap_clusters), []
    x = _host_points(budget.case(budget.rows(ours, share=1 / 3), max(budget.overlap_clusters)), device, run.seed)
    with host_copies.as_mapped_file(x) as mapped:
        held = {PINNED: x, PAGEABLE: torch.empty(x.shape, dtype=x.dtype).copy_(x)} if run.on_gpu else {}
        copies = _copies(x, mapped, max(1, budget.pilot_rows // 4), device)
        for k in ours["k"].tolist():
            start, fits = _drawn_start(x, k, device, run.seed), {}
            for memory, rows in (held | {MAPPED: mapped}).items():
                fit = Ours().stream(rows, start, run.seed)
                require_exact(rows[None], *fit(1)[:2])
                fits[f"{style.OURS}, {memory}"] = partial(fit_of_length, fit)
            streamed = slopes(fits, OVERLAP_LENGTHS, device, samples=SAMPLES, warmup=0)
            found = join([streamed, _compute(run, budget, x, k), copies])
            parts.append(found.assign(**budget.case(len(x), k).columns()))
    return join(parts)


def overheads(overlap: pd.DataFrame) -> pd.DataFrame:
    """Each of our iterations over its slowest part. Only a mapped file has to go through buffers."""
    found = []
    for case, rows in overlap.groupby("case", sort=False):
        seconds, medians = rows.groupby("contender")["seconds"], median_seconds(rows)
        for memory, parts in {PINNED: [], PAGEABLE: [], MAPPED: [STAGING]}.items():
            if (ours := f"{style.OURS}, {memory}") in medians:
                slowest = medians[medians.index.isin([*parts, LINK, COMPUTE])].idxmax()
                found.append((case, memory, slowest, *ratio(seconds.get_group(ours), seconds.get_group(slowest))))
    return pd.DataFrame(found, columns=["case", "memory", "slowest part", "times that", "low", "high"])


def _host_points(case: Case, device: torch.device, seed: int) -> Tensor:
    """[N, d], pinned if there is a GPU, which is the best case for every library."""
    x = torch.empty((case.shape.n, case.shape.d), dtype=DTYPES[case.dtype], pin_memory=device.type == "cuda")
    if case.file:
        return case.file.copy_to(x)
    for number, rows in enumerate(x.split(MI)):
        part = replace(case, shape=case.shape._replace(n=len(rows)))
        rows.copy_(part.generate(device, seed + number, blobs_seed=seed - 1)[0][0])
    return x


def _drawn_start(x: Tensor, k: int, device: torch.device, seed: int) -> Tensor:
    """fastkmeans takes no start, so the others are given the rows that it draws."""
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:k]].to(device)


def _compute(run: Run, budget: Budget, x: Tensor, k: int) -> pd.DataFrame:
    """The fit in memory, on as many rows as fit there, up to four times the pilot's, scaled to all of them."""

    def timed(n: int) -> pd.DataFrame:
        fit = Ours().lloyd(x[None, :n].to(run.device), _drawn_start(x[:n], k, run.device, run.seed)[None])
        lengths = fit_lengths(budget.case(n, k), run.on_gpu, run.profile == "lean")
        return slopes({COMPUTE: partial(fit_of_length, fit)}, lengths, run.device, samples=SAMPLES, warmup=1)

    n, samples = sizing.largest(sizing.ladder(min(len(x), 4 * budget.pilot_rows), 2 * k), timed, run.device)
    return samples.assign(seconds=samples["seconds"] * len(x) / n)


def _copies(pinned: Tensor, mapped: Tensor, rows: int, device: torch.device) -> pd.DataFrame:
    """The best size of buffer depends on the host's caches, so several are tried."""
    staged = {str(parts): host_copies.through_buffers(mapped, -(-rows // parts), device) for parts in (1, 8, 16, 32)}
    calls = {STAGING: staged[fastest(measure(staged, device=device, samples=3, warmup=0))]}
    if device.type == "cuda":
        calls[LINK] = host_copies.direct(pinned, rows, device)
    return measure(calls, device=device, samples=5, warmup=1)
