"""The batch size and the candidates per user, varied against torch's best at each point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kernelproof.lab import Entries, Run, Suite, display, speedups
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.suite import INPUTS, Measurements
from kernelproof.lab.style import BASELINE, TORCH
from kernelproof.studies.tlx.experiments.compress import Compress, all_but_yours
from kernelproof.studies.tlx.providers import TORCH_FORMS
from kernelproof.studies.tlx.workloads import Case, cut_note, cuts

BEST_TORCH = f"{TORCH}, best form"
BATCH, PER_USER, WITH_HOST = "batch", "per_user", "batch, host included"
BATCHES = tuple(2**power for power in range(13))
PER_USERS = (1, 2, 3, 5, 10, 20, 70, 200, 1000)
LARGEST_WITH_HOST = 1024  # above this the host's share is small

TITLES = {  # of each sweep, and of its sizes
    BATCH: ("Batch size", "candidates"),
    PER_USER: ("Candidates per user", "candidates per user"),
    WITH_HOST: ("Batch size, host included", "candidates"),
}


@dataclass(frozen=True)
class Point(Case):
    sweep: str = BATCH  # the size that differs from the main shape


def points(run: Run, main: Case) -> list[Point]:
    batches = run.pick(cpu=BATCHES[:9:2], quick=BATCHES[:11:2], lean=BATCHES[:9:4], full=BATCHES)
    counts = run.pick(quick=PER_USERS[::2], lean=PER_USERS[:7:3], full=PER_USERS)
    per_users = [count for count in counts if count <= main.shape.batch]
    return [
        *(Point(replace(main.shape, batch=n), main.dtype, "", run.on_gpu and n <= LARGEST_WITH_HOST) for n in batches),
        *(Point(replace(main.shape, per_user=n), main.dtype, sweep=PER_USER) for n in per_users),
    ]


class Sweep(Compress):
    """Adds the `sweep` that a sample belongs to, and the `size` that it varies."""

    workload: Point

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        point = self.workload
        asynchronous = {name: entry for name, entry in entries.items() if not entry.provider.synchronizes}
        parts = [super().time(asynchronous, **options).assign(sweep=point.sweep)]
        if point.with_host:
            parts.append(super().time(entries, clock="wall", samples=30).assign(sweep=WITH_HOST))
        return tidy.join(parts).assign(size=getattr(point.shape, point.sweep))


def measure(suite: Suite, main: Case, names: Sequence[str], **options: Any) -> Measurements:
    """A point that lacked some providers would mislead, so batches end at the last that fits them all."""
    run, needs = suite.run, all_but_yours(suite)

    def at(chosen: list[Point]) -> Measurements:
        return suite.measure(Sweep, chosen, names, **options)

    def of(case: Case, sweep: str) -> list[Point]:
        return [point for point in points(run, case) if point.sweep == sweep]

    parts, fits = [], True
    for point in of(main, BATCH):
        if fits:
            measured, part = suite.largest([[point], []], at, needs=needs)
            parts.append(part)
        if not (fits := fits and bool(measured)):
            suite.leave_out(INPUTS, point, "does not fit in memory with the sweep's providers")
    case, part = suite.largest(cuts(run, main), lambda case: at(of(case, PER_USER)), needs=needs)
    if note := cut_note(run, case, main):
        display.note(f"In the sweep of candidates per user, {note}.")
    return Measurements(*map(tidy.join, zip(*parts, part, strict=True)))


def with_best_torch(samples: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """One sweep. The torch forms give way to the fastest of them at each point, whose name is kept in `form`."""
    samples = tidy.select(samples, sweep=sweep).reindex(columns=["size", "contender", "seconds"])
    is_torch = samples["contender"].isin(TORCH_FORMS)
    best = []
    for _, rows in samples[is_torch].groupby("size", sort=False):
        form = tidy.fastest(rows)
        best.append(rows[rows["contender"] == form].assign(contender=BEST_TORCH, form=form))
    return pd.concat([samples[~is_torch].assign(form=""), *best], ignore_index=True)


def times(samples: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """Median milliseconds at each size of one sweep."""
    rows = with_best_torch(samples, sweep)
    table = tidy.times(rows, "size")
    forms = rows[rows["form"] != ""].groupby("size")["form"].first()
    return table.assign(**{"that form": table["size"].map(forms)}).rename(columns={"size": TITLES[sweep][1]})


def over_baseline(samples: pd.DataFrame, sweep: str) -> pd.DataFrame:
    """Each speed-up over Meta's baseline, at each size of one sweep."""
    gains = speedups(with_best_torch(samples, sweep), BASELINE, "size")
    return tidy.wide(gains, "speedup", index="size").rename(columns={"size": TITLES[sweep][1]})


def show_losses(samples: pd.DataFrame) -> None:
    """Every point at which any provider was faster than ours, the baselines with their free copy included."""
    names = [f"{TITLES[row['sweep']][0]}: {row['size']}" for row in samples.to_dict("records")]
    tidy.show_losses(samples.assign(case=names))
