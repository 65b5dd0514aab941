"""An iteration over data in host memory: against fastkmeans, and against its own copy and compute."""

from typing import NamedTuple

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kernelproof.lab import Results, measure, milliseconds, ratio, style
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.tidy import fastest, join, median_seconds
from kernelproof.lab.plotting.bar_charts import mark_speedups
from kernelproof.studies.flash_kmeans import figures, host_copies, iteration, libraries, oracle, verdicts, workloads
from kernelproof.studies.flash_kmeans.lineup import DESIGN
from kernelproof.studies.flash_kmeans.streamers import WITHOUT_TRITON, Streamers
from kernelproof.studies.flash_kmeans.workloads import KI, MI, Case, Shape

D = 128
CLAIMS = {
    "flash_kmeans.out_of_core": Shape(10**9, 32_768, D),
    "flash_kmeans.out_of_core_400m": Shape(400_000_000, 16_384, D),
}
PINNED, PAGEABLE, MAPPED = "pinned array", "ordinary array", "mapped file"
LINK, STAGING, COMPUTE = "copy to the device", "copy through buffers", "compute"
LENGTHS, SAMPLES = (1, 3), 3
OVERLAP_LENGTHS = 1, 7  # far enough apart that the noise in locking an array does not show


class Sizes(NamedTuple):
    pilot: int  # rows that are checked, and timed to choose the rest
    race_clusters: list[int]
    overlap_clusters: list[int]  # one bound by the copy, and one by the compute


ON_A_GPU = Sizes(4 * MI, [shape.k for shape in CLAIMS.values()], [1024, 32_768])
ON_A_CPU = Sizes(32 * KI, [128], [16, 128])


class Study:
    """Holds the host's data. Each case takes as many of its rows as its share of `seconds` allows."""

    def __init__(self, streamers: Streamers, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < float("inf")):
            raise ValueError(f"seconds: expected a positive number, got {seconds!r}")
        self.streamers, self.run = streamers, streamers.run
        self.sizes = ON_A_GPU if self.run.on_gpu else ON_A_CPU
        self.seconds = seconds or streamers.choose(cpu=2, quick=8, full=16)
        self._dtype = "fp16" if self.run.on_gpu else "fp32"
        self._row_bytes = self.case(1, 1).input_bytes
        # There are two more copies, and torch rounds pinned memory up to a power of two and keeps it when freed.
        self._most_rows = host_bytes() // (8 * self._row_bytes)

    def case(self, n: int, k: int) -> Case:
        return Case(Shape(n, k, D), self._dtype)

    def pilot(self) -> pd.DataFrame:
        """Checks each library's first iteration, then times one short fit and one long one."""
        x, rows = self._data(self.sizes.pilot), []
        for k in sorted({*self.sizes.race_clusters, *self.sizes.overlap_clusters}):
            case = self.case(len(x), k)
            check = iteration.FitCheck(x[None].to(self.run.device), self.streamers.start(x, k)[None])
            for name in self.streamers.libraries if k in self.sizes.race_clusters else [style.OURS]:
                if row := self.streamers.attempt(name, "", self._checked, name, x, k, check):
                    rows.append({**case.columns(), "contender": name, **row})
        return pd.DataFrame(rows)

    def race(self, pilot: pd.DataFrame) -> pd.DataFrame:
        """Seconds an iteration for every library, from pinned memory."""
        parts = []
        for k in self.sizes.race_clusters:
            entrants = pilot[(pilot["k"] == k) & (pilot["contender"] != WITHOUT_TRITON)]  # too slow to be given a share
            x = self._data(self._affordable(entrants, self.seconds / len(self.sizes.race_clusters)))
            case = self.case(len(x), k)
            fits = {
                name: fit
                for name in entrants["contender"]
                if (fit := self.streamers.attempt(name, case, self._warmed, name, x, k))
            }
            parts.append(self._slopes(fits, LENGTHS).assign(**case.columns()) if fits else None)
        return join(parts)

    def overlap(self, pilot: pd.DataFrame) -> pd.DataFrame:
        """Our iteration from each kind of host memory, and its copy and its compute alone."""
        ours = pilot[(pilot["contender"] == style.OURS) & pilot["k"].isin(self.sizes.overlap_clusters)]
        x, parts = self._data(self._affordable(ours, self.seconds / 3)), []
        with host_copies.as_mapped_file(x) as mapped:
            held = {PINNED: x, PAGEABLE: torch.empty(x.shape, dtype=x.dtype).copy_(x)} if self.run.on_gpu else {}
            held[MAPPED] = mapped
            copies = self._copies(x, mapped)
            for k in ours["k"].tolist():
                fits = {f"{style.OURS}, {memory}": self._warmed(style.OURS, rows, k) for memory, rows in held.items()}
                found = join([self._slopes(fits, OVERLAP_LENGTHS), self._compute(x, k), copies])
                parts.append(found.assign(**self.case(len(x), k).columns()))
        return join(parts)

    def _data(self, n: int) -> Tensor:
        """Pinned if there is a GPU, which is the best case for every library."""
        x = torch.empty((n, D), dtype=workloads.DTYPES[self._dtype], pin_memory=self.run.on_gpu)
        for number, rows in enumerate(x.split(MI)):
            rows.copy_(workloads.generate(self.case(len(rows), 1), self.run.device, self.run.seed + number)[0][0])
        return x

    def _affordable(self, pilot: pd.DataFrame, seconds: float) -> int:
        """Rows, and never fewer than the pilot's."""
        needed = (SAMPLES + 1) * pilot["seconds_short"].sum() + SAMPLES * pilot["seconds_long"].sum()
        rows = min(self.sizes.pilot * seconds / needed, self._most_rows)
        step = self.sizes.pilot // 4
        return max(self.sizes.pilot, int(rows // step) * step)

    def _checked(self, name: str, x: Tensor, k: int, check: iteration.FitCheck) -> dict[str, float]:
        fit = self.streamers.libraries[name](x, k)
        row = check.first_iteration(fit(1))
        if name == style.OURS and (row["wrong"] or not row["drift"] <= torch.finfo(oracle.OUR_CENTRES).eps):
            raise AssertionError(f"our streamed fit differs from our assignment and update in memory: {row}")
        timed = iteration.slopes({name: fit}, LENGTHS, self.run.device, samples=1, warmup=0)
        return {**row, **timed[["seconds_short", "seconds_long", "seconds"]].iloc[0]}

    def _warmed(self, name: str, x: Tensor, k: int) -> libraries.Lloyd:
        fit = self.streamers.libraries[name](x, k)
        centres, labels, *_ = fit(1)  # flash-kmeans compiles for each length of chunk
        if name == style.OURS:
            iteration.require_exact(x[None], centres, labels, self.case(len(x), k))
        return fit

    def _slopes(self, fits: dict[str, libraries.Lloyd], lengths: tuple[int, int]) -> pd.DataFrame:
        return iteration.slopes(fits, lengths, self.run.device, samples=SAMPLES, warmup=0)

    def _compute(self, x: Tensor, k: int) -> pd.DataFrame:
        """The fit in memory, on at most four times the pilot's rows, scaled to all of them."""
        rows = x[: 4 * self.sizes.pilot]
        fit = libraries.ours().lloyd(rows[None].to(self.run.device), self.streamers.start(rows, k)[None])
        lengths = iteration.run_lengths(self.case(len(rows), k), self.run.on_gpu)
        samples = iteration.slopes({COMPUTE: fit}, lengths, self.run.device, samples=SAMPLES, warmup=1)
        return samples.assign(seconds=samples["seconds"] * len(x) / len(rows))

    def _copies(self, pinned: Tensor, mapped: Tensor) -> pd.DataFrame:
        """The best size of buffer depends on the host's caches, so several are tried."""
        device, rows = self.run.device, self.sizes.pilot // 4
        staged = {str(parts): host_copies.through_buffers(mapped, rows // parts, device) for parts in (1, 8, 16, 32)}
        calls = {STAGING: staged[fastest(measure(staged, device=device, samples=3, warmup=0))]}
        if self.run.on_gpu:
            calls[LINK] = host_copies.direct(pinned, rows, device)
        return measure(calls, device=device, samples=5, warmup=1)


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


def judge(study: Study, race: pd.DataFrame) -> None:
    for claim, paper in CLAIMS.items():
        sizes = [] if race.empty else race.loc[race["k"] == paper.k, "n"].tolist()
        case = study.case(sizes[0] if sizes else study.sizes.pilot, paper.k)
        departures = [*verdicts.other_shape(case, paper), "the data would fit the card, and is streamed on purpose"]
        verdicts.judge_speedup(study.streamers, claim, race, case, style.FASTKMEANS, departures)


def draw(table: str, results: Results) -> Figure | None:
    samples = results.tables[table]
    if samples.empty:
        return None
    summary = milliseconds(samples, "case")

    def mark(ax: Axes, case: str) -> None:
        k = verdicts.of_case(samples, case)["k"].iloc[0]
        for claim, paper in CLAIMS.items():
            if paper.k == k:
                mark_speedups(ax, verdicts.of_case(summary, case), DESIGN, {style.FASTKMEANS: claim})

    return figures.bar_panels(summary, "ms an iteration", mark=mark)
