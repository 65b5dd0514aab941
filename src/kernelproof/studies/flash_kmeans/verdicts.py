"""From timing samples to findings, with a reason wherever a contender is missing."""

from collections.abc import Iterable

import pandas as pd

from kernelproof.lab import speedup, style
from kernelproof.lab.bench.roster import Roster
from kernelproof.lab.bench.tidy import has, of_case
from kernelproof.studies.flash_kmeans.lineup import DESIGN
from kernelproof.studies.flash_kmeans.workloads import Case, Shape


def other_shape(case: Case, paper: Shape) -> list[str]:
    return [] if case.shape == paper else [f"N × K × d is {case.shape}, not {paper}"]


def judge_speedup(
    lineup: Roster, claim: str, samples: pd.DataFrame, case: object, over: str, departures: Iterable[str] = ()
) -> None:
    rows = of_case(samples, case)
    ours = speedup(rows, style.OURS, over) if has(rows, style.OURS, over) else None
    if has(rows, DESIGN, over):
        lineup.run.judge(claim, speedup(rows, DESIGN, over), ours=ours, departures=departures)
    else:
        lineup.run.not_tested(claim, lineup.reason(case, DESIGN, over), ours=ours)
