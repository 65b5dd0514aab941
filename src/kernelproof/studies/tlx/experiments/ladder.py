"""Meta's steps one by one at a single shape, beside torch's best and ours."""

import gc
import math
import os
from itertools import pairwise
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Entries, Row, Run, Suite, milliseconds
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.memory import with_peak_memory
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import has, median_seconds, speedup_if_timed
from kernelproof.lab.style import BASELINE, OURS
from kernelproof.studies.tlx import providers as p
from kernelproof.studies.tlx.design import NO_TENSOR_CORES
from kernelproof.studies.tlx.experiments.compress import Compress, all_but_yours
from kernelproof.studies.tlx.providers import REBUILD_OF, Call, Compressor
from kernelproof.studies.tlx.workloads import META, Case, cut_note, cuts

TOTAL = "tlx.total"
STEPS = dict(zip(("tlx.decomposed", "tlx.padded", "tlx.fused", "tlx.persistent"), pairwise(p.RUNGS), strict=True))
CLAIMS = {**STEPS, TOTAL: (BASELINE, p.PERSISTENT)}  # the rung before, and the rung after
THEIR_CARD = "Meta's H100 has HBM2e of 2 TB/s, and its README locks the clocks"
THEIR_CARD_IN_STEP_3 = "this step saves memory traffic, and Meta's H100 has only 2 TB/s"
APART = "only the rungs and our kernel are interleaved, since all the providers do not fit in memory together"


class Ladder(Compress):
    """Adds two columns that hold one figure for each provider.

    `peak_bytes` is what a call asks of torch's allocator beyond its inputs and output. `sustained_ms` is the mean time
    of calls made back to back, as in Meta's script.
    """

    def check(self, provider: Compressor, call: Call) -> Row:
        return {**super().check(provider, call), "setting": provider.setting()}

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        samples = super().time(entries, **options)
        gc.collect()  # whatever was freed during a call would be taken off its count
        timed = {name: entries[name] for name in samples["contender"].unique()}
        for column, method in {"peak_bytes": Ladder.extra_bytes, "sustained_ms": Ladder.sustained_ms}.items():
            samples[column] = samples["contender"].map({name: entry.apply(method) for name, entry in timed.items()})
        return samples

    def extra_bytes(self, provider: Compressor, call: Call) -> int | None:
        out, peak = with_peak_memory(call, self.device, "requested")
        return None if peak is None else peak - out.nbytes

    def sustained_ms(self, provider: Compressor, call: Call) -> float:
        if not self.on_gpu:
            return math.nan
        from triton.testing import do_bench

        return float(do_bench(call))


def measure(suite: Suite, main: Case, **options: Any) -> tuple[Case, Measurements]:
    """Where memory is short, those who decide no verdict are timed alone, from here on. Only then is the batch cut."""

    def at(size: tuple[Case, bool]) -> Measurements:
        case, apart = size
        for name, provider in suite.providers.items():
            provider.timed_alone = apart and name not in (*p.RUNGS, *REBUILD_OF, OURS)
        return suite.measure(Ladder, [case], **options)

    sizes = [(main, False), *((case, True) for case in cuts(suite.run, main))]
    (case, apart), measured = suite.largest(sizes, at, needs=all_but_yours(suite))
    suite.run.depart(cut_note(suite.run, case, main), APART if apart else "")
    return case, measured


def memory(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each provider. Empty without a GPU, whose allocator does the counting."""
    return samples.reindex(columns=["contender", "peak_bytes"]).dropna().drop_duplicates()


def published(run: Run, case: Case) -> pd.DataFrame:
    """Meta's time for each rung. Empty at another shape or type, where those times mean nothing."""
    claims = run.claims
    times = {
        rung: ms for key, rungs in CLAIMS.items() for rung, ms in zip(rungs, claims[key].published_ms, strict=True)
    }
    applies = (case.shape, case.dtype) == (META, torch.float16)
    return pd.DataFrame(list(times.items()) if applies else [], columns=["contender", "ms"])


def times(samples: pd.DataFrame, costs: pd.DataFrame) -> pd.DataFrame:
    """A row for each provider: its time, its gain over the baseline, and how near it comes to its own floor."""
    table = milliseconds(samples).set_index("contender")
    last = samples.reindex(columns=["contender", "clock", "sustained_ms"]).groupby("contender").last()
    floors = of_rungs(costs, "floor_ms", list(table.index))
    columns = {
        "clock": last["clock"],
        "ms": table["median"],
        "95% from": table["low"],
        "to": table["high"],
        "ms back to back": last["sustained_ms"],
        "speed-up over the baseline": table["median"].get(deciding(samples, BASELINE)[0], math.nan) / table["median"],
        "floor ÷ time": (floors / table["median"]).dropna().map("{:.0%}".format),
    }
    return pd.DataFrame(columns).loc[table.index].reset_index()


def of_rungs(table: pd.DataFrame, column: str, names: list[str]) -> pd.Series:
    """The column for these providers. Meta's code and our rebuild share a rung's row."""
    return table.set_index("contender")[column].reindex([REBUILD_OF.get(name, name) for name in names]).set_axis(names)


def deciding(samples: pd.DataFrame, *rungs: str) -> list[str]:
    """Who stands for these rungs: Meta's code under its faster compiler or, unless it ran for all, our rebuilds."""
    released = [samples[samples["contender"].map(REBUILD_OF) == rung] for rung in rungs]
    return list(rungs) if any(rows.empty for rows in released) else [tidy.fastest(rows) for rows in released]


def rungs_timed(samples: pd.DataFrame) -> dict[str, str]:
    """Who stands for each rung that ran here."""
    return {rung: name for rung in p.RUNGS if has(samples, name := deciding(samples, rung)[0])}


def worth(run: Run, samples: pd.DataFrame) -> pd.DataFrame:
    """What each step that ran here gains over the rung before it, and the milliseconds that it saves."""
    ms, rows = median_seconds(samples) * 1e3, []

    def add(step: str, before: str, after: str, published: str = "", saved: float = math.nan) -> None:
        if gain := speedup_if_timed(samples, after, before):
            sustained = samples.groupby("contender")["sustained_ms"].last()
            here = "{:.2f}× [{:.2f}, {:.2f}]".format(*gain), sustained[before] / sustained[after]
            rows.append((step, after, published, *here, saved, ms[before] - ms[after]))

    for key, rungs in CLAIMS.items():
        claim, (before, after) = run.claims[key], deciding(samples, *rungs)
        add(claim.statement, before, after, f"{claim.published:.2f}×", claim.published_ms[0] - claim.published_ms[1])
    for fused, compiler in (p.META_FUSED, "stock Triton"), (p.META_FUSED_FORK, "fbtriton"):
        add(f"Step 3 under {compiler}", p.META_PADDED, fused)
        add(f"Step 4, over step 3 under {compiler}", fused, p.META_PERSISTENT)
    add("All four, against a baseline that is padded too", p.BASELINE_PADDED, deciding(samples, p.PERSISTENT)[0])
    add("Step 3, with a wider tile", p.PADDED, p.FUSED_WIDE)
    add("Step 4, with wider tiles in both", p.FUSED_WIDE, p.PERSISTENT_WIDE)
    add("All four, with a wider tile", BASELINE, p.PERSISTENT_WIDE)
    columns = ["step", "code", "published", "here", "back to back", "ms saved, published", "ms saved here"]
    return pd.DataFrame(rows, columns=columns)


def rebuild_gaps(*samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each of Meta's rungs and each case in which our rebuild of it ran too."""
    rows = pd.concat(samples)
    gaps = {release: tidy.rebuild_gap(rows, rebuild, release) for release, rebuild in REBUILD_OF.items()}
    return pd.concat(gaps, names=["release"]).reset_index("release").reset_index(drop=True)


def gap_summary(gaps: pd.DataFrame, main: object) -> pd.DataFrame:
    """A row for each of Meta's rungs."""
    percent = gaps.groupby("release", sort=False)["gap_percent"]
    at_main = tidy.select(gaps, case=main).set_index("release")["gap_percent"]
    table = pd.DataFrame({"main shape": at_main, "least": percent.min(), "most": percent.max()})
    return table.map("{:+.1f}%".format).assign(cases=percent.size()).reset_index()


def judge(suite: Suite, samples: pd.DataFrame, case: Case) -> None:
    """Steps 3 and 4 share one step 3, so the four gains multiply to the total."""
    for claim, rungs in CLAIMS.items():
        before, after = deciding(samples, *rungs)
        ours = speedup_if_timed(samples, OURS, before) if claim == TOTAL else None
        gain, notes = speedup_if_timed(samples, after, before), _departures(samples, before, after)
        if gain and p.FUSED in rungs and (unequal := _unequal_instructions(suite.run)):
            suite.run.not_tested(claim, f"{unequal}, so the {gain.value:.2g}× here says nothing of fusing")
            continue
        if after in p.RUNGS and has(samples, p.META_BASELINE) and suite.run.departures:
            # Meta's code is here, so the parameters may be why it does not decide.
            notes.insert(0, suite.reason(case, *(name for name, rung in REBUILD_OF.items() if rung in rungs)))
        suite.judge(claim, gain, case=case, needs=[after, before], ours=ours, departures=notes)


def _unequal_instructions(run: Run) -> str:
    """Why step 3's Triton and step 2's cuBLAS cannot be compared here, or nothing."""
    if run.on_turing:
        return f"{NO_TENSOR_CORES}, where step 2's cuBLAS does"
    emulated = "the architecture is emulated, but step 2's cuBLAS keeps the real card's instructions"
    return emulated if run.emulates_architecture else ""


def _departures(samples: pd.DataFrame, before: str, after: str) -> list[str]:
    is_tuned = after in (p.META_FUSED, p.META_FUSED_FORK, p.META_PERSISTENT)
    notes = [
        "FAST_TUNE is set, so Meta's tuners tried one setting" if is_tuned and os.environ.get("FAST_TUNE") else "",
    ]
    if before == p.META_FUSED:  # the post ran both under fbtriton
        alike = speedup_if_timed(samples, after, p.META_FUSED_FORK)
        notes.append(
            "over step 3 on stock Triton" + (f"; {alike.value - 1:+.1%} with both on fbtriton" if alike else "")
        )
    notes.append(THEIR_CARD_IN_STEP_3 if REBUILD_OF.get(after, after) == p.FUSED else THEIR_CARD)
    if has(samples, p.META_FUSED, p.META_FUSED_FORK) and {before, after} & {p.META_FUSED, p.META_FUSED_FORK}:
        notes.append("step 3 counts under the faster of stock Triton and fbtriton")
    return notes
