"""The tables that every embedding notebook shows."""

import pandas as pd

from kernelproof.lab import display
from kernelproof.lab.bench.tidy import losses
from kernelproof.lab.style import OURS
from kernelproof.studies.fbtriton.lineup import Lineup

_ERRORS = ["output", "weights", "state"]


def show_checks(lineup: Lineup) -> None:
    """Stores the tables "workloads" and "checks", and shows each contender's worst errors."""
    run = lineup.run
    run.add_table("workloads", pd.DataFrame(lineup.workloads.values(), columns=None if lineup.workloads else ["case"]))
    columns = ["case", "contender", *_ERRORS, "allowed", "setting"]
    checks = run.add_table("checks", pd.DataFrame(lineup.checks.values(), columns=columns))
    contenders = checks.groupby("contender", sort=False)
    worst = contenders[[*_ERRORS, "allowed"]].max().map("{:.1e}".format)
    display.table(worst.assign(workloads=contenders.size()).reset_index())
    for name, settings in checks[checks["setting"] != ""].groupby("contender", sort=False)["setting"]:
        counts = "; ".join(f"{setting} on {count}" for setting, count in settings.value_counts().items())
        display.note(f"The fastest setting for {name}: {counts}.")
    for caveat in lineup.caveats(*lineup.names):
        display.note(f"Note: {caveat}.")


def show_losses(lineup: Lineup, *parts: pd.DataFrame, ours: str = OURS) -> None:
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
    shapes = pd.DataFrame(lineup.workloads.values()).set_index("case")
    display.table(table.join(shapes[["tables", "widths", "batch", "mean_bag", "mean_run"]], on="we lose at"))
