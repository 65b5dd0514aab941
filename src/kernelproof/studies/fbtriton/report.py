"""The tables that the embedding notebooks show."""

from collections.abc import Iterable, Sequence

import pandas as pd

from kernelproof.lab import Run, Suite, display, summarize
from kernelproof.lab.bench import tidy
from kernelproof.lab.style import OURS, YOURS
from kernelproof.studies.fbtriton import batches
from kernelproof.studies.fbtriton.findings import caveats, gains
from kernelproof.studies.fbtriton.providers import DESIGN, PUBLISHED, RELEASE
from kernelproof.studies.fbtriton.workloads import Bags, cut_notes

_ERRORS = ["output", "weights", "state", "allowed"]


def show_checks(suite: Suite, *parts: pd.DataFrame) -> None:
    """Stores `Step`'s checks as the tables "workloads" and "checks", and shows each provider's worst errors."""
    rows = tidy.join(parts).drop_duplicates(["case", "contender"], keep="last")
    checks = suite.run.add_table("checks", rows.reindex(columns=["case", "contender", *_ERRORS, "setting"]))
    facts = rows.loc[:, :"backward_bytes"] if len(rows) else rows[["case"]]  # what `batches.describe` gave
    suite.run.add_table("workloads", facts.drop(columns="contender", errors="ignore").drop_duplicates("case"))
    show_errors(checks)
    for name, settings in checks[checks["setting"] != ""].groupby("contender", sort=False)["setting"]:
        counts = "; ".join(f"{setting} on {count}" for setting, count in settings.value_counts().items())
        display.note(f"The fastest setting for {name}: {counts}.")
    timed = tidy.join(table for table in suite.run.results().tables.values() if {"work", "clock"} <= set(table))
    for caveat in caveats(suite, timed, *suite.providers):
        display.note(f"Note: {caveat}.")


def show_cuts(run: Run, groups: dict[str, Sequence[Bags]]) -> None:
    """For notebooks with claims, each of whose verdicts lists only the cuts to its own workloads."""
    for name, group in groups.items():
        if notes := cut_notes(run, group):
            display.note(f"{name}: {'; '.join(notes)}.")


def show_errors(checks: pd.DataFrame) -> None:
    """Each provider's worst, beside what is allowed. A part that it does not compute is blank."""
    providers = checks.reindex(columns=["contender", *_ERRORS]).groupby("contender", sort=False)
    worst = providers[_ERRORS].max().map("{:.1e}".format).replace("nan", "")
    display.table(worst.assign(workloads=providers.size()).reset_index())


def described(run: Run, workloads: Iterable[Bags]) -> pd.DataFrame:
    """The table "workloads", before anything is measured."""
    return pd.DataFrame([batches.describe(w, batches.generate(w, run.device, run.seed)) for w in workloads])


def show_gap(run: Run, *parts: pd.DataFrame) -> None:
    """Stores the table "rebuild_gap", and shows for each kind of work how far the rebuild is from the release."""
    samples = tidy.join(parts).reindex(columns=["work", "case", "contender", "seconds"])
    by_work = samples.groupby("work", sort=False)
    gaps = tidy.join(tidy.rebuild_gap(rows, DESIGN, RELEASE).assign(work=work) for work, rows in by_work)
    if gaps.empty:
        display.note("The authors' code did not run here, so the rebuild cannot be held against it.")
    else:
        display.table(gap_summary(run.add_table("rebuild_gap", gaps)).reset_index())


def gap_summary(gaps: pd.DataFrame) -> pd.DataFrame:
    """By how much the rebuild's time is the longer."""
    percent = gaps.groupby("work", sort=False)["gap_percent"]
    close = percent.agg(lambda gap: f"{(gap.abs() <= 15).sum()} of {len(gap)}")
    extremes = percent.agg(least="min", median="median", most="max").map("{:+.0f}%".format)
    return extremes.assign(**{"within 15%": close})


def parity(samples: pd.DataFrame) -> pd.DataFrame:
    """For each provider under test, its median speed-up over FBGEMM, and how often it is level or ahead."""
    names = [name for name in samples["contender"].unique() if name in PUBLISHED or name.startswith((OURS, YOURS))]
    found = {name: ratios for name in names if len(ratios := gains(samples, name)["speedup"])}
    rows = [(name, ratios.median(), f"{(ratios >= 1).sum()} of {len(ratios)}") for name, ratios in found.items()]
    return pd.DataFrame(rows, columns=["contender", "median speed-up", "level or ahead in"])


def by_work(*parts: pd.DataFrame, ours: str = OURS) -> pd.DataFrame:
    """For `tidy.show_losses`: each kind of work is a case of its own, and `ours` stands for our layer."""
    samples = tidy.join(parts).replace({"contender": {ours: OURS}})
    return samples.assign(case=samples["case"] + ": " + samples["work"])


def bandwidths(run: Run, samples: pd.DataFrame, limit: float) -> pd.DataFrame:
    """Of backward passes. `limit` is the memory's speed, in GB/s."""
    table = summarize(samples, ["case", "work"]).merge(run.results().tables["workloads"], on="case")
    table = table.sort_values("work", kind="stable")
    counted, needed = (table[column] / table["median"] / 1e9 for column in ("counted_bytes", "backward_bytes"))
    columns = {
        "ms": table["median"] * 1e3,
        "GB/s as FBGEMM counts": 2 * counted,
        "GB/s that must reach memory": needed,
        "share of the limit": (needed / limit).map("{:.0%}".format),
    }
    return table[["work", "contender"]].assign(**columns)
