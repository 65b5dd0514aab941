"""Meta's steps one by one at a single shape, beside torch's best and ours."""

import math
from itertools import pairwise

import pandas as pd
import torch

from kernelproof.lab import Estimate, median, milliseconds, speedup
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import has, join, median_seconds
from kernelproof.lab.style import BASELINE, OURS
from kernelproof.studies.tlx.contenders import (
    BASELINE_COPYING,
    BASELINE_PADDED,
    FUSED,
    FUSED_WIDE,
    OURS_BF16,
    OURS_SHUFFLED,
    OURS_TRITON,
    OURS_UNPADDED,
    PADDED,
    PERSISTENT,
    PERSISTENT_WIDE,
    RUNGS,
    TORCH_FORMS,
    WIDENED,
)
from kernelproof.studies.tlx.forms import Call
from kernelproof.studies.tlx.lineup import Lineup

TOTAL = "tlx.total"
STEPS = dict(zip(("tlx.decomposed", "tlx.padded", "tlx.fused", "tlx.persistent"), pairwise(RUNGS), strict=True))
CLAIMS = {**STEPS, TOTAL: (BASELINE, PERSISTENT)}  # the rung before, and the rung after
TIME, UNPADDED = "lce.time", "lce.unpadded"
REBUILD = "steps 3 and 4 are our rebuild, which differs from the release as the notebook lists"
THEIR_CARD = "Meta's H100 has HBM2e memory of 2 TB/s, and its instructions lock the clocks"
OTHER_SHAPE = "it is stated for Meta's shape"

_PEERS = (*RUNGS, *WIDENED, BASELINE_COPYING, BASELINE_PADDED, *TORCH_FORMS)
_ORDER = (*_PEERS, OURS, OURS_UNPADDED, OURS_TRITON)


def enter(lineup: Lineup) -> dict[str, Call]:
    """Everyone who passes the check at the lineup's shape."""

    def on(names: list[str], **options: object) -> dict[str, Call]:
        return lineup.enter(lineup.shape, lineup.generate(lineup.shape, **options), names)

    def everyone() -> dict[str, Call]:
        calls = on(list(dict.fromkeys(_ORDER)))
        return calls | on([OURS_SHUFFLED], shuffled=True) | on([OURS_BF16], dtype=torch.bfloat16)

    return lineup.attempt(THE_DATA, lineup.shape, everyone) or {}


def time(lineup: Lineup, calls: dict[str, Call]) -> pd.DataFrame:
    return join([lineup.time(lineup.shape, calls, samples=lineup.run.pick(quick=15, full=50))])


def published(lineup: Lineup) -> pd.DataFrame:
    """Meta's time for each rung. Empty at another shape, where those times mean nothing."""
    claims = lineup.run.claims
    times = {
        rung: ms for key, rungs in CLAIMS.items() for rung, ms in zip(rungs, claims[key].published_ms, strict=True)
    }
    return pd.DataFrame(list(times.items()) if lineup.at_metas_shape else [], columns=["contender", "ms"])


def times(samples: pd.DataFrame, costs: pd.DataFrame) -> pd.DataFrame:
    """A row for each contender: its time, its gain over the baseline, and how near it comes to its own floor."""
    table = milliseconds(samples).set_index("contender")
    columns = {
        "clock": samples.groupby("contender")["clock"].last() if len(samples) else "",
        "ms": table["median"],
        "95% from": table["low"],
        "to": table["high"],
        "times the baseline's speed": table["median"].get(BASELINE, math.nan) / table["median"],
        "floor ÷ time": (costs.set_index("contender")["floor_ms"] / table["median"]).dropna().map("{:.0%}".format),
    }
    return pd.DataFrame(columns).loc[table.index].reset_index()


def worth(lineup: Lineup, samples: pd.DataFrame) -> pd.DataFrame:
    """What each step that ran here gains over the rung before it, and the milliseconds that it saves."""
    ms, rows = median_seconds(samples) * 1e3, []

    def add(step: str, before: str, after: str, published: str = "", saved: float = math.nan) -> None:
        if gain := _gain(samples, after, before):
            rows.append((step, published, "{:.2f}× [{:.2f}, {:.2f}]".format(*gain), saved, ms[before] - ms[after]))

    for key, rungs in CLAIMS.items():
        claim = lineup.run.claims[key]
        add(claim.statement, *rungs, f"{claim.published:.2f}×", claim.published_ms[0] - claim.published_ms[1])
    add("All four, against a baseline that is padded too", BASELINE_PADDED, PERSISTENT)
    add("Step 3, with a wider tile", PADDED, FUSED_WIDE)
    add("Step 4, with wider tiles in both", FUSED_WIDE, PERSISTENT_WIDE)
    add("All four, with a wider tile", BASELINE, PERSISTENT_WIDE)
    return pd.DataFrame(rows, columns=["step", "published", "here", "ms saved, published", "ms saved here"])


def judge_claims(lineup: Lineup, samples: pd.DataFrame) -> None:
    shape = "" if lineup.at_metas_shape else f"not Meta's shape but {lineup.shape}"
    for key, (before, after) in CLAIMS.items():
        ours = _gain(samples, OURS, BASELINE) if key == TOTAL else None
        if gain := _gain(samples, after, before):
            rebuild = REBUILD if after in (FUSED, PERSISTENT) else ""
            lineup.run.judge(key, gain, ours=ours, departures=[shape, rebuild, THEIR_CARD])
        else:
            lineup.run.not_tested(key, lineup.reason(lineup.shape, before, after), ours=ours)


def judge_targets(lineup: Lineup, samples: pd.DataFrame) -> None:
    run = lineup.run
    if not (lineup.at_metas_shape and has(samples, OURS, OURS_UNPADDED)):
        for target in TIME, UNPADDED:
            run.not_tested(target, why_not(lineup, OURS, OURS_UNPADDED))
        return
    ms = median_seconds(samples) * 1e3
    peers = ms[ms.index.isin([*RUNGS, *WIDENED, *TORCH_FORMS])]
    best = "" if peers.empty else f"{peers.idxmin()}: {peers.min():.3g} ms"
    run.target(TIME, median(samples.loc[samples["contender"] == OURS, "seconds"] * 1e3), best_peer=best)
    run.target(UNPADDED, speedup(samples, OURS, over=OURS_UNPADDED))


def why_not(lineup: Lineup, *names: str) -> str:
    """Why a target at the main shape has no figure."""
    return lineup.reason(lineup.shape, *names) if lineup.at_metas_shape else OTHER_SHAPE


def _gain(samples: pd.DataFrame, name: str, over: str) -> Estimate | None:
    return speedup(samples, name, over) if has(samples, name, over) else None
