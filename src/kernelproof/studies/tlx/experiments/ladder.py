"""Meta's steps one by one at a single shape, beside torch's best and ours."""

import gc
import math
from itertools import pairwise
from typing import Any

import pandas as pd

from kernelproof.lab import Entries, Run, milliseconds
from kernelproof.lab.bench.memory import with_peak_memory
from kernelproof.lab.bench.tidy import median_seconds, speedup_if_timed
from kernelproof.lab.style import BASELINE
from kernelproof.studies.tlx.experiments.compress import Compress
from kernelproof.studies.tlx.providers import (
    BASELINE_PADDED,
    FUSED,
    FUSED_WIDE,
    PADDED,
    PERSISTENT,
    PERSISTENT_WIDE,
    RUNGS,
    Call,
    Compressor,
)
from kernelproof.studies.tlx.workloads import META, Case

TOTAL = "tlx.total"
STEPS = dict(zip(("tlx.decomposed", "tlx.padded", "tlx.fused", "tlx.persistent"), pairwise(RUNGS), strict=True))
CLAIMS = {**STEPS, TOTAL: (BASELINE, PERSISTENT)}  # the rung before, and the rung after
REBUILD = "steps 3 and 4 are our rebuild, which differs from the release as the notebook lists"
THEIR_CARD = "Meta's H100 has HBM2e memory of 2 TB/s, and its instructions lock the clocks"


class Ladder(Compress):
    """Also the column `peak_bytes`: what a call asks of torch's allocator beyond its inputs and output."""

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        samples = super().time(entries, **options)
        gc.collect()  # whatever was freed during a call would be taken off its count
        peaks = {name: entry.apply(Ladder.extra_bytes) for name, entry in entries.items()}
        return samples.assign(peak_bytes=samples["contender"].map(peaks))

    def extra_bytes(self, provider: Compressor, call: Call) -> int | None:
        out, peak = with_peak_memory(call, self.device, "requested")
        return None if peak is None else peak - out.nbytes


def memory(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each provider. Empty without a GPU, whose allocator does the counting."""
    return samples.reindex(columns=["contender", "peak_bytes"]).dropna().drop_duplicates()


def published(run: Run, case: Case) -> pd.DataFrame:
    """Meta's time for each rung. Empty at another shape, where those times mean nothing."""
    claims = run.claims
    times = {
        rung: ms for key, rungs in CLAIMS.items() for rung, ms in zip(rungs, claims[key].published_ms, strict=True)
    }
    return pd.DataFrame(list(times.items()) if case.shape == META else [], columns=["contender", "ms"])


def times(samples: pd.DataFrame, costs: pd.DataFrame) -> pd.DataFrame:
    """A row for each provider: its time, its gain over the baseline, and how near it comes to its own floor."""
    table = milliseconds(samples).set_index("contender")
    columns = {
        "clock": samples.groupby("contender")["clock"].last() if len(samples) else "",
        "ms": table["median"],
        "95% from": table["low"],
        "to": table["high"],
        "speed-up over the baseline": table["median"].get(BASELINE, math.nan) / table["median"],
        "floor ÷ time": (costs.set_index("contender")["floor_ms"] / table["median"]).dropna().map("{:.0%}".format),
    }
    return pd.DataFrame(columns).loc[table.index].reset_index()


def worth(run: Run, samples: pd.DataFrame) -> pd.DataFrame:
    """What each step that ran here gains over the rung before it, and the milliseconds that it saves."""
    ms, rows = median_seconds(samples) * 1e3, []

    def add(step: str, before: str, after: str, published: str = "", saved: float = math.nan) -> None:
        if gain := speedup_if_timed(samples, after, before):
            rows.append((step, published, "{:.2f}× [{:.2f}, {:.2f}]".format(*gain), saved, ms[before] - ms[after]))

    for key, rungs in CLAIMS.items():
        claim = run.claims[key]
        add(claim.statement, *rungs, f"{claim.published:.2f}×", claim.published_ms[0] - claim.published_ms[1])
    add("All four, against a baseline that is padded too", BASELINE_PADDED, PERSISTENT)
    add("Step 3, with a wider tile", PADDED, FUSED_WIDE)
    add("Step 4, with wider tiles in both", FUSED_WIDE, PERSISTENT_WIDE)
    add("All four, with a wider tile", BASELINE, PERSISTENT_WIDE)
    return pd.DataFrame(rows, columns=["step", "published", "here", "ms saved, published", "ms saved here"])


def departures(case: Case, rung: str) -> list[str]:
    shape = "" if case.shape == META else f"not Meta's shape but {case.shape}"
    return [shape, REBUILD if rung in (FUSED, PERSISTENT) else "", THEIR_CARD]
