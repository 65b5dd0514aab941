"""Our kernel beside the best peer of the same run, computed from a stored tidy table whenever it is shown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from kernelproof.lab.bench.stats import RESAMPLES
from kernelproof.lab.claims.findings import REAL_BINARIES
from kernelproof.lab.claims.register import Comparison, number
from kernelproof.lab.results import Results
from kernelproof.lab.style import OURS, YOURS

Costs = NDArray[np.float64]  # a provider's samples on one case: lower is better

_FILLED = ("ours", "best peer", "speed-up", "worst case", "reason", "departures")
_NO_PEERS = f"{OURS}*", f"{YOURS} (*"  # a reader's function may get other inputs than the work names
_SAME_CLOCK = {"host": "wall", "own": "wall", "queued": "events"}  # what a caller waits for, or the GPU's time alone


def comparison_row(comparison: Comparison, results: Results | str) -> dict[str, str]:
    """Of several cases, each has its own best peer, and the figures are geometric means of the cases' medians."""
    row = {"work": comparison.work} | dict.fromkeys(_FILLED, "")
    cases = results if isinstance(results, str) else _cases(comparison, results)
    if isinstance(cases, str) or isinstance(results, str):
        return row | {"reason": str(cases)}
    ours = {case: costs.pop(comparison.ours) for case, costs in cases.items() if comparison.ours in costs}
    peers = {case: min(cases[case].items(), key=lambda peer: float(np.median(peer[1]))) for case in ours if cases[case]}
    if not ours:
        return row | {"reason": _unmeasured(results, "ours")}
    notes = [
        *results.manifest.get("departures", ()),
        *results.manifest.get("table_departures", {}).get(comparison.table, ()),
        REAL_BINARIES if (results.manifest["gpu"] or {}).get("emulated_architecture") else "",
        "" if results.manifest["gpu"] else "run on a CPU, where ours is the reference code",
        f"the {profile} profile" if (profile := results.manifest.get("profile", "full")) != "full" else "",
        f"only {len(peers)} of {len(cases)} cases have both ours and a peer" if 0 < len(peers) < len(cases) else "",
        *(f"run without {name}" for name in results.manifest.get("missing_peers", ())),
    ]
    row["departures"] = "; ".join(filter(None, notes))
    row["ours"] = _figure(comparison, [ours[case] for case in peers or ours])
    if not peers:
        return row | {"reason": "no peer was measured on the same work"}
    winners = Counter(comparison.rename.get(name, name) for name, _ in peers.values()).most_common()
    figure = _figure(comparison, [costs for _, costs in peers.values()])
    row["best peer"] = f"{' / '.join(name for name, _ in winners)}: {figure}"
    pairs = {case: (costs, ours[case]) for case, (_, costs) in peers.items()}
    row["speed-up"] = _speedup(list(pairs.values()))
    worst = min(pairs, key=lambda case: float(np.median(pairs[case][0]) / np.median(pairs[case][1])))
    if len(pairs) > 1:
        row["worst case"] = f"{_speedup([pairs[worst]])} at {worst} ({len(pairs)} cases)"
    elif worst:
        row["worst case"] = f"one case: {worst}"
    return row


def _cases(comparison: Comparison, results: Results) -> dict[str, dict[str, Costs]] | str:
    """By case and provider, ours and those peers that are on its kind of clock; or why there are none."""
    table = results.tables.get(comparison.table)
    if table is None or table.empty:
        return _unmeasured(results, f"the table {comparison.table}")
    if comparison.of in table and table[comparison.of].replace("", None).isna().all():
        return _unmeasured(results, comparison.of)
    missing = [name for name in ("contender", *comparison.by, *comparison.where) if name not in table]
    missing += [name for name in (comparison.of, comparison.per) if name and name not in table.select_dtypes("number")]
    if missing:
        return f"the table {comparison.table} has no usable column {missing[0]}"
    for column, wanted in comparison.where.items():
        if (table := table[table[column].isin(wanted if isinstance(wanted, list) else [wanted])]).empty:
            return f"nothing was measured with {column} = {wanted}"
    cost = (table[comparison.of] / table.get(comparison.per, 1)).astype(float)
    table = table.assign(cost=cost, clock=table.get("clock", "")).replace({"clock": _SAME_CLOCK})[np.isfinite(cost)]
    cases: dict[str, dict[str, dict[str, Costs]]] = defaultdict(lambda: defaultdict(dict))
    for (*key, clock, name), costs in table.groupby([*comparison.by, "clock", "contender"], sort=False)["cost"]:
        is_peer = not any(fnmatchcase(str(name), pattern) for pattern in (*_NO_PEERS, *comparison.exclude))
        if (is_peer or name == comparison.ours) and np.median(costs.to_numpy()) > 0:  # a slope may be all noise
            parts = (x if isinstance(x, str) else f"{by} = {x:,}" for by, x in zip(comparison.by, key, strict=True))
            cases[", ".join(parts)][str(clock)][str(name)] = costs.to_numpy()
    return {case: next((c for c in clocks.values() if comparison.ours in c), {}) for case, clocks in cases.items()}


def _speedup(pairs: Sequence[tuple[Costs, Costs]]) -> str:
    """The peer's cost over ours, with its 95% bootstrap interval unless some side has a single sample."""
    value = _geometric_mean([theirs for theirs, _ in pairs]) / _geometric_mean([ours for _, ours in pairs])
    if min(len(costs) for pair in pairs for costs in pair) < 2:
        return f"{number(value)}×"
    rng = np.random.default_rng(0)  # so that stored samples always give the same interval
    with np.errstate(divide="ignore", invalid="ignore"):  # a resampled slope may be zero or less
        medians = [[np.median(rng.choice(c, (RESAMPLES, c.size)), axis=1).clip(0) for c in pair] for pair in pairs]
        theirs, ours = np.log(medians).mean(axis=0)
        low, high = np.nanquantile(np.exp(theirs - ours), [0.025, 0.975], method="nearest")
    return f"{number(value)}× [{number(min(low, value))}×, {number(max(high, value))}×]"


def _geometric_mean(cases: Sequence[Costs]) -> float:
    return float(np.exp(np.mean([np.log(np.median(costs)) for costs in cases])))


def _figure(comparison: Comparison, cases: Sequence[Costs]) -> str:
    cost = _geometric_mean(cases)
    if comparison.per:
        return f"{number(1e-9 / cost)} GB/s"
    return f"{number(cost * 1e3)} ms" if "seconds" in comparison.of else f"{number(cost / 1e6)} MB"


def _unmeasured(results: Results, what: str) -> str:
    return f"the notebook did not measure {what}" if results.manifest["gpu"] else "needs a GPU"
