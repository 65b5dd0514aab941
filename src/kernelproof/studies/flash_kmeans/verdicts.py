"""From timing samples to findings, with a reason wherever a contender is missing."""

from collections.abc import Callable, Iterable

import pandas as pd

from kernelproof.lab import Estimate, median, speedup, style
from kernelproof.lab.bench.roster import Roster
from kernelproof.lab.bench.tidy import fastest, has, of_case
from kernelproof.studies.flash_kmeans.lineup import CUTE, DESIGN, Lineup
from kernelproof.studies.flash_kmeans.workloads import Case, Shape

FLASH_PEERS = (DESIGN, style.FLASHLIB, CUTE)
NO_CUTE = "flashlib ran without its CuTe kernel, which is faster here"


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


def target_of_time(
    lineup: Lineup,
    target: str,
    samples: pd.DataFrame,
    case: object,
    figure: Callable[[pd.Series], pd.Series],
    departures: Iterable[str] = (),
) -> None:
    """A target on our own time, which `figure` turns from seconds into the target's unit."""
    rows = of_case(samples, case)
    if not has(rows, style.OURS):
        lineup.run.not_tested(target, lineup.reason(case, style.OURS))
        return

    def measured(name: str) -> Estimate:
        return median(figure(rows.loc[rows["contender"] == name, "seconds"]))

    peer = fastest_peer(rows)
    beside = f"{_short(peer)}: {_show(lineup, target, measured(peer).value)}" if peer else ""
    lineup.run.target(target, measured(style.OURS), departures=departures, best_peer=beside)


def target_of_speedup(
    lineup: Lineup, target: str, samples: pd.DataFrame, case: Case, over: str, departures: Iterable[str] = ()
) -> None:
    """A target on our speed-up. Beside it stand the best peer's speed-up over the same baseline, and its time."""
    rows = of_case(samples, case)
    if not has(rows, style.OURS, over):
        lineup.run.not_tested(target, lineup.reason(case, style.OURS, over))
        return
    beside = ""
    if peer := fastest_peer(rows):
        milliseconds = rows.loc[rows["contender"] == peer, "seconds"].median() * 1e3
        gain = "" if peer == over else f", {_show(lineup, target, speedup(rows, peer, over).value)}"
        beside = f"{_short(peer)}: {milliseconds:.3g} ms{gain}"
    lineup.run.target(target, speedup(rows, style.OURS, over), departures=departures, best_peer=beside)


def fastest_peer(rows: pd.DataFrame) -> str | None:
    peers = rows[rows["contender"].isin(FLASH_PEERS)]
    return None if peers.empty else fastest(peers)


def _short(name: str) -> str:
    return "flash-kmeans" if name == DESIGN else name


def _show(lineup: Lineup, target: str, value: float) -> str:
    return lineup.run.targets[target].show(Estimate.of(value))
