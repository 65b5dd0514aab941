"""From samples to the figure that each claim is judged on, and its verdict."""

from collections.abc import Mapping, Sequence

import pandas as pd

from kernelproof.lab import Estimate, Suite, break_even, median, speedups
from kernelproof.lab.bench.tidy import has, join, select, speedup_if_timed
from kernelproof.lab.claims.register import HOLDS, number
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies.fbtriton.providers import (
    DESIGN,
    FBGEMM_CHECK_1,
    FBGEMM_CHECK_2,
    FBGEMM_DEFAULTS,
    FIXED_THRESHOLD,
    OURS_LATE_SORT,
    PUBLISHED,
    RELEASE,
)
from kernelproof.studies.fbtriton.workloads import ALL_SHARDS, BAND, SCALED, Bags, cut_notes, histogram_table

OWN_SHAPE = "our own shape; the post names none"
NO_BLACKWELL = "without the design's Blackwell-only parts"
ONE_SHAPE = "the post's figure is for one shape that it chose"
IN_BAND = f"{ONE_SHAPE}, with runs of {BAND[0]} to {BAND[1]}"
SHORT = 4  # the post's runs that lose are shorter


def baseline(samples: pd.DataFrame) -> str:
    """What speed-ups are drawn against: FBGEMM's CUDA, or torch where that did not run."""
    return FBGEMM if has(samples, FBGEMM) else EMBEDDING_BAG


def gains(samples: pd.DataFrame, name: str, over: str = FBGEMM) -> pd.DataFrame:
    """A row for each case in which both were timed: speedup, low, high."""
    return speedups(select(samples, contender=[name, over]), over, "case")


def median_speedup(samples: pd.DataFrame, name: str, over: str) -> Estimate | None:
    table = gains(samples, name, over)
    return None if table.empty else median(table["speedup"])


def with_best_check(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The overheads' samples, and those of the one shard on which FBGEMM's newer check does best."""
    shards = join([tables.get("shards")])
    best = gains(shards, FBGEMM_CHECK_2, FBGEMM_CHECK_1).sort_values("speedup")["case"].tail(1)
    rows = select(shards, case=list(best))
    return join([tables["samples"], rows.assign(case=rows["case"] + ", the best")])


def judge_forward(suite: Suite, shards: Sequence[Bags], samples: pd.DataFrame) -> None:
    """The post does not say how FBGEMM was set up, so the design gets the easier baseline: FBGEMM as it comes."""
    name, over = suite.deciding(samples, PUBLISHED), FBGEMM_DEFAULTS
    compared, tuned = len(gains(samples, name, over)), median_speedup(samples, name, FBGEMM)
    workloads = [
        "our own shards; the post's 307 are not public",
        f"only {compared} of our {ALL_SHARDS} shards were compared" if compared < ALL_SHARDS else "",
        "the shards were scaled down" if any(w.name.endswith(SCALED) and not w.uncut for w in shards) else "",
        *cut_notes(suite.run, shards),
    ]
    has_histogram = any(histogram_table(shard.tables, shard.bags) is not None for shard in shards)
    notes = [
        *(["one workload says little about the post's median of 307"] if shards[0].own else workloads),
        f"against FBGEMM's defaults; against its fastest settings, {number(tuned.value)}×" if tuned else "",
        "on stock Triton, with its optional fused bounds check wherever that is faster" if name == RELEASE else "",
        "its histogram gets no tensor cores from Triton on this card" if has_histogram and suite.run.on_turing else "",
    ]
    estimate = speedup_if_timed if shards[0].own else median_speedup
    design, ours = (estimate(samples, each, over) for each in (name, OURS))
    departures = [*notes, *caveats(suite, samples, name, over)]
    suite.judge("fbtriton.forward", design, ours=ours, case=shards[0], needs=(name, over), departures=departures)


def judge_best(
    suite: Suite,
    claim: str,
    samples: pd.DataFrame,
    cases: Sequence[Bags],
    names: Sequence[str],
    *notes: str,
    over: str = FBGEMM,
    scope: str = IN_BAND,
) -> None:
    """On the case in which the first of `names` that ran does best. Ours is shown on that same case."""
    samples = select(samples, case=list(cases))
    name = suite.deciding(samples, names)
    if (table := gains(samples, name, over)).empty:
        return suite.judge(claim, None, case=cases[0], needs=(name, over))
    best, span = table.loc[table["speedup"].idxmax(), "case"], (table["speedup"].min(), table["speedup"].max())
    chosen = f"the best of {len(table)} shapes{'' if cases[0].own else ' of our own'}: {best}"
    alone = cases[0].own and len(table) == 1
    departures = ["" if alone else chosen, *cut_notes(suite.run, cases), *notes, *caveats(suite, samples, name, over)]
    conditions = {"departures": departures, "span": None if alone else span}
    suite.judge_speedup(claim, samples, best, name, over=over, ours=OURS_LATE_SORT, **conditions)
    if cases[0].own:
        _withhold_a_shortfall(suite, claim, select(samples, case=best), (name, over), (OURS_LATE_SORT, over), scope)


def judge_short_runs(suite: Suite, sweep: Sequence[Bags], samples: pd.DataFrame) -> None:
    """The post does not say that no longer runs lose, so those that do are listed and decide nothing."""
    claim = "fbtriton.short_runs_end"
    if sweep[0].own and not {(1, 1), (SHORT, SHORT)} <= {workload.segments for workload in sweep}:
        needs = f"needs runs of 1 to {SHORT}: generated lookups without skew, in tables of batch × bag rows or more"
        return suite.run.not_tested(claim, needs)
    name = suite.deciding(samples, PUBLISHED)
    design, ours = (_end_of_loss(samples, each) for each in (name, OURS_LATE_SORT))
    curve = _curve(samples, name)
    later = curve[(curve < 1) & (curve.index > design.value) & (curve.index <= BAND[1])] if design else curve
    again = ", ".join(f"{run:g} ({number(gain)}×)" for run, gain in later.items())
    no_loss = "it does not lose on the shortest runs here" if design and not design.low else ""
    found = "; ".join(filter(None, [no_loss, f"it is behind at runs of {again}" if again else ""]))
    notes = [found, "" if sweep[0].own else OWN_SHAPE, *cut_notes(suite.run, sweep), NO_BLACKWELL]
    departures = [*notes, *caveats(suite, samples, name, FBGEMM)]
    suite.judge(claim, design, ours=ours, case=sweep[0], needs=(name, FBGEMM), departures=departures)


def judge_early_sort(suite: Suite, case: Bags, samples: pd.DataFrame, pairs: dict[str, str]) -> None:
    """`pairs` gives who sorts in backward for each who sorts in forward: the release, the rebuild and ours."""
    *published, own = pairs
    rows = select(samples, case=case)
    name = suite.deciding(rows, published)
    design, ours = (speedup_if_timed(rows, early, pairs[early]) for early in (name, own))
    shape = "a shape like the post's example; the post's own is unnamed" + SCALED * case.name.endswith(SCALED)
    notes = [
        "" if case.own else shape,
        *cut_notes(suite.run, [case]),
        "the switch moves the sort along one stream, and nothing else runs beside it here",
    ]
    departures = [*notes, *caveats(suite, rows, name, pairs[name])]
    claim = "fbtriton.sort_in_forward"
    suite.judge(claim, design, ours=ours, case=case, needs=(name, pairs[name]), departures=departures)
    if case.own:
        _withhold_a_shortfall(suite, claim, rows, (name, pairs[name]), (own, pairs[own]), ONE_SHAPE)


def caveats(suite: Suite, timed: pd.DataFrame, *names: str) -> list[str]:
    """What a reader should know about these providers' times in these samples."""
    rows = select(timed.reindex(columns=["case", "contender", "clock"]), clock="events", contender=names)
    cases = rows.groupby("contender", sort=False)["case"].nunique()
    waited = [
        f"{name} waited for the GPU on {count} workload(s), so its GPU time there includes some of the host's"
        for name, count in cases.items()
    ]
    notes = [provider.note for name, provider in suite.providers.items() if name in names and provider.note]
    if suite.left_out.get((RELEASE, "")) == FIXED_THRESHOLD and any(name.startswith(DESIGN) for name in names):
        notes.append(f"{RELEASE} {FIXED_THRESHOLD}")
    return list(dict.fromkeys(notes)) + waited


def _withhold_a_shortfall(
    suite: Suite, claim_id: str, rows: pd.DataFrame, design: tuple[str, str], ours: tuple[str, str], scope: str
) -> None:
    """The reader's workload can confirm a best case, and cannot refute it. Each pair is a provider and its baseline."""
    claim, gain = suite.run.claims[claim_id], speedup_if_timed(rows, *design)
    if gain and claim.verdict(gain) != HOLDS:
        measured = f"{design[0]} gives {claim.show(gain)} on {rows['case'].iloc[0]}"
        reason = f"{measured}. That decides nothing, since {scope}"
        suite.run.not_tested(claim_id, reason, ours=speedup_if_timed(rows, *ours))


def _curve(samples: pd.DataFrame, name: str) -> pd.Series:
    """Speed-ups over FBGEMM by run length."""
    return speedups(select(samples, contender=[name, FBGEMM]), FBGEMM, "run").set_index("run")["speedup"]


def _end_of_loss(samples: pd.DataFrame, name: str) -> Estimate | None:
    """The break-even run length, among those up to the first from SHORT on at which it is level or ahead."""
    if (curve := _curve(samples, name)).empty:
        return None
    level = curve.index[(curve >= 1) & (curve.index >= SHORT)]
    return break_even(samples[samples["run"] <= level.min()] if len(level) else samples, name, FBGEMM, "run")
