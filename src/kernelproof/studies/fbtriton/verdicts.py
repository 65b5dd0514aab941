"""From samples to findings, with a reason wherever a contender is missing."""

from collections.abc import Iterable

import pandas as pd

from kernelproof.lab import Estimate, speedups
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.style import FBGEMM
from kernelproof.studies.fbtriton import catalogue
from kernelproof.studies.fbtriton.lineup import DESIGN, Lineup
from kernelproof.studies.fbtriton.workloads import SCALED, Workload

REBUILD = "the design is our rebuild from the post's description, without its Blackwell-only parts"
OWN_SHAPE = "the shape is our choice"
OWN_FAMILY = ("the configurations are our own", "the rebuild gives a whole warp to a row, however narrow")


def of_work(samples: pd.DataFrame, work: str) -> pd.DataFrame:
    return samples[samples["work"] == work]


def gains(samples: pd.DataFrame, name: str, over: str = FBGEMM) -> pd.DataFrame:
    """A row for each case in which both were timed: speedup, low, high."""
    return speedups(samples[samples["contender"].isin([name, over])], over, "case")


def gain_at(table: pd.DataFrame, row: int) -> Estimate:
    return Estimate(*map(float, table.loc[row, ["speedup", "low", "high"]]))


def judge(
    lineup: Lineup,
    claim: str,
    design: Estimate | None,
    ours: Estimate | None,
    workloads: Iterable[Workload],
    departures: Iterable[str],
    needs: tuple[str, ...] = (DESIGN, FBGEMM),
) -> None:
    if design is None:
        lineup.run.not_tested(claim, why_not(lineup, workloads, *needs), ours=ours)
    else:
        lineup.run.judge(claim, design, ours=ours, departures=[REBUILD, *departures, *lineup.caveats(*needs)])


def why_not(lineup: Lineup, workloads: Iterable[Workload], *names: str) -> str:
    """The reason at the first workload stands for the rest."""
    return lineup.reason(next(iter(workloads), THE_DATA), *names)


def family_departures(family: list[Workload], measured: int) -> list[str]:
    whole = catalogue.SEEDED + 1 + len(catalogue.TEXTS)
    changed = sum(workload.name.endswith(SCALED) for workload in family)
    return [
        f"only {measured} of our family's {whole} configurations were compared" if measured < whole else "",
        f"{changed} of them were scaled down" if changed else "",
    ]
