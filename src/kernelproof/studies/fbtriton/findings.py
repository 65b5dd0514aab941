"""From samples to the figure that each claim is judged on. Each is None if a provider is missing."""

import pandas as pd

from kernelproof.lab import Estimate, Suite, break_even, median, speedups
from kernelproof.lab.bench.tidy import has, join, select
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM
from kernelproof.studies.fbtriton.providers import DESIGN
from kernelproof.studies.fbtriton.workloads import FAMILY_SIZE, SCALED, Bags

REBUILD = "the design is our rebuild from the post's description, without its Blackwell-only parts"
OWN_SHAPE = "the shape is our choice"


def baseline(samples: pd.DataFrame) -> str:
    """What speed-ups are drawn against: FBGEMM's CUDA, or torch where that did not run."""
    return FBGEMM if has(samples, FBGEMM) else EMBEDDING_BAG


def gains(samples: pd.DataFrame, name: str, over: str = FBGEMM) -> pd.DataFrame:
    """A row for each case in which both were timed: speedup, low, high."""
    return speedups(select(samples, contender=[name, over]), over, "case")


def median_speedup(samples: pd.DataFrame, name: str) -> Estimate | None:
    table = gains(samples, name)
    return None if table.empty else median(table["speedup"])


def best_speedup(samples: pd.DataFrame, name: str) -> Estimate | None:
    table = gains(samples, name)[["speedup", "low", "high"]]
    return None if table.empty else Estimate(*map(float, table.loc[table["speedup"].idxmax()]))


def break_even_length(samples: pd.DataFrame, name: str) -> Estimate | None:
    """The segment length from which it stays level with FBGEMM or ahead."""
    return None if gains(samples, name).empty else break_even(samples, name, FBGEMM, "run")


def percent_lost(samples: pd.DataFrame, name: str) -> Estimate | None:
    """Of the configurations, to FBGEMM. The interval runs from the sure losses to the possible ones."""
    table = gains(samples, name)
    shares = (100 * float((table[column] < 1).mean()) for column in ("speedup", "high", "low"))
    return None if table.empty else Estimate(*shares)


def departures(suite: Suite, *own: str, of: tuple[str, ...] = (DESIGN, FBGEMM)) -> list[str]:
    """A claim's `own`, among those that every claim about these providers has."""
    return [REBUILD, *own, *caveats(suite, *of)]


def family_departures(suite: Suite, family: list[Bags], samples: pd.DataFrame) -> list[str]:
    compared, scaled = len(gains(samples, DESIGN)), sum(workload.name.endswith(SCALED) for workload in family)
    return departures(
        suite,
        "the configurations are our own",
        "the rebuild gives a whole warp to a row, however narrow",
        f"only {compared} of our family's {FAMILY_SIZE} configurations were compared" if compared < FAMILY_SIZE else "",
        f"{scaled} of them were scaled down" if scaled else "",
    )


def caveats(suite: Suite, *names: str) -> list[str]:
    """What a reader should know about these providers' times in the run's tables."""
    timed = join(table for table in suite.run.results().tables.values() if {"work", "clock"} <= set(table))
    cases = select(timed, clock="events", contender=names).groupby("contender", sort=False)["case"].nunique()
    waited = [
        f"{name} waited for the GPU on {count} workload(s), so its GPU time there includes some of the host's"
        for name, count in cases.items()
    ]
    return [provider.note for name, provider in suite.providers.items() if name in names and provider.note] + waited
