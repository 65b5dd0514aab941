"""The tables that the embedding notebooks show."""

import pandas as pd

from kernelproof.lab import Run, Suite, display, summarize
from kernelproof.lab.bench.tidy import join, losses
from kernelproof.lab.style import OURS
from kernelproof.studies.fbtriton.findings import caveats

_ERRORS = ["output", "weights", "state", "allowed"]


def show_checks(suite: Suite, *parts: pd.DataFrame) -> None:
    """Stores `Step`'s checks as the tables "workloads" and "checks", and shows each provider's worst errors."""
    rows = join(parts).drop_duplicates(["case", "contender"], keep="last")
    checks = suite.run.add_table("checks", rows.reindex(columns=["case", "contender", *_ERRORS, "setting"]))
    described = rows.loc[:, :"backward_bytes"] if len(rows) else rows[["case"]]  # what `batches.describe` gave
    suite.run.add_table("workloads", described.drop(columns="contender", errors="ignore").drop_duplicates("case"))
    providers = checks.groupby("contender", sort=False)
    display.table(providers[_ERRORS].max().map("{:.1e}".format).assign(workloads=providers.size()).reset_index())
    for name, settings in checks[checks["setting"] != ""].groupby("contender", sort=False)["setting"]:
        counts = "; ".join(f"{setting} on {count}" for setting, count in settings.value_counts().items())
        display.note(f"The fastest setting for {name}: {counts}.")
    for caveat in caveats(suite, *suite.providers):
        display.note(f"Note: {caveat}.")


def show_losses(run: Run, *parts: pd.DataFrame, ours: str = OURS) -> None:
    """Every case and kind of work in which anyone else was faster than `ours`, beside what the case is like."""
    samples = pd.concat(parts)
    rivals = samples[~samples["contender"].str.startswith(OURS)]
    if rivals.empty:
        display.note("No peer ran here.")
        return
    both = pd.concat([rivals, samples[samples["contender"] == ours].assign(contender=OURS)])
    table = pd.concat(losses(rows).assign(work=work) for work, rows in both.groupby("work", sort=False))
    if table.empty:
        display.note("Nobody was faster than kernelproof in any case measured here.")
        return
    shapes = run.results().tables["workloads"].set_index("case")
    display.table(table.join(shapes[["tables", "widths", "batch", "mean_bag", "mean_run"]], on="we lose at"))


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
