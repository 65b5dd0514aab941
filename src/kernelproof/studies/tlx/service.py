"""The ranking model's parts timed alone, the gain that Amdahl's law predicts from them, and the gain measured."""

from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Results, speedup, style
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import has, join
from kernelproof.lab.claims.register import number
from kernelproof.lab.style import BASELINE
from kernelproof.studies.tlx import amdahl
from kernelproof.studies.tlx.contenders import BASELINE_COPYING, ENTRIES, FUSED, IN_PLACE, OURS_UNPADDED, PERSISTENT
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.ranking import Ranker, Size, check_scores
from kernelproof.studies.tlx.workloads import Shape

PART, REQUEST, WITH_HOST = "part", "request", "request with host"
EMBEDDINGS, MLP = "embedding bags", "MLP"
SIZES = (Size("small", bag=1, hidden=256), Size("medium", bag=8, hidden=2048), Size("large", bag=24, hidden=8192))
# On a CPU each feature costs several calls to torch, so with many the operation's share would be too small to see.
CPU_SHAPE = Shape(batch=64, m=217, n=128, k_user=22, k_cand=6, per_user=16)
CPU_SIZES = (Size("small", bag=1, hidden=16, rows=500), Size("large", bag=8, hidden=128, rows=500))


def sizes(lineup: Lineup) -> tuple[Size, ...]:
    return lineup.choose(cpu=CPU_SIZES, quick=SIZES[:2], full=SIZES)


def measure(lineup: Lineup) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Samples of each `work` for each size of model; and how far each contender's scores are from the baseline's."""
    found = [lineup.attempt(THE_DATA, size, _of_model, lineup, size) for size in sizes(lineup)]
    lineup.release()
    samples, gaps = (join(pair[side] for pair in found if pair) for side in (0, 1))
    return samples.assign(work="") if samples.empty else samples, gaps


def times(samples: pd.DataFrame, work: str) -> pd.DataFrame:
    return tidy.times(samples[samples["work"] == work])


def gains(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each model and contender. The prediction uses no request but the baseline's.

    It comes twice: for the operation with its broadcast copy, and for the product alone, as Meta times it.
    """
    rows = []
    for case, of_model in samples.groupby("case", sort=False):
        parts, requests, waits = (of_model[of_model["work"] == work] for work in (PART, REQUEST, WITH_HOST))
        seconds = tidy.median_seconds(parts)
        whole = requests.loc[requests["contender"] == BASELINE_COPYING, "seconds"].median()
        # Timed apart, a part that is nearly everything can come out longer than the whole.
        shares = (seconds / whole).clip(upper=1)
        for name in requests["contender"].unique():
            if name != BASELINE_COPYING:
                own, over_product = (seconds[slow] / seconds[name] for slow in (BASELINE_COPYING, BASELINE))
                with_host = speedup(waits, name, BASELINE_COPYING).value if has(waits, name) else np.nan
                predicted = amdahl.gain(shares[BASELINE_COPYING], own)
                measured = speedup(requests, name, BASELINE_COPYING)
                alone = shares[BASELINE], over_product, amdahl.gain(shares[BASELINE], over_product)
                rows.append((case, name, shares[BASELINE_COPYING], own, predicted, *measured, with_host, *alone))
    columns = ["share", "speedup", "predicted", "measured", "low", "high", "with_host"]
    return pd.DataFrame(
        rows, columns=["case", "contender", *columns, "product_share", "product_speedup", "product_predicted"]
    )


def conclusion(table: pd.DataFrame) -> str:
    """Of the table from `gains`."""
    ours = table[table["contender"] == OURS_UNPADDED]
    if ours.empty:
        return "No model could be measured here."
    miss = (table["predicted"] / table["measured"] - 1).abs().max()
    return (
        f"The operation took {ours['share'].min():.0%} to {ours['share'].max():.0%} of a baseline request. "
        f"Our {number(ours['speedup'].median())}× on it became {number(ours['measured'].min())}× to "
        f"{number(ours['measured'].max())}× on the request. The prediction was never off by more than {miss:.1%}."
    )


def draw(results: Results) -> Figure | None:
    samples = results.tables["samples"]
    if (table := gains(samples)).empty:
        return None
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 5), width_ratios=(2, 3))
    _draw_parts(left, times(samples, PART).set_index("case"))
    shares = np.linspace(0, 1, 201)
    for name, rows in table.groupby("contender", sort=False):
        own, look = rows["speedup"].median(), {"color": style.colour(name)}
        right.plot(100 * shares, [amdahl.gain(share, own) for share in shares], linewidth=1.2, **look)
        spread = [rows["measured"] - rows["low"], rows["high"] - rows["measured"]]
        label = f"{name}: {number(own)}× on the operation"
        right.errorbar(100 * rows["share"], rows["measured"], spread, fmt=style.marker(name), label=label, **look)
    yours = results.tables["yours"].iloc[0]
    label = f"yours: {number(yours['speedup'])}× on {yours['share']:.0%}"
    right.plot(100 * yours["share"], yours["gain"], "*", color=style.INK, markersize=12, label=label)
    right.set(title="Amdahl's law (lines), and measured requests (points)", xlim=(0, 100))
    right.set(xlabel="the operation's % of a baseline request, copy included", ylabel="times faster a request")
    right.set_ylim(0, 1.1 * right.get_ylim()[1])
    right.legend(loc="upper left", fontsize="small")
    return figure


def _of_model(lineup: Lineup, size: Size) -> tuple[pd.DataFrame, pd.DataFrame]:
    model = Ranker(lineup.shape, size, lineup.generate(lineup.shape), lineup.run.seed)
    inputs = model.embed()
    calls = lineup.enter(size, inputs, (BASELINE, BASELINE_COPYING, IN_PLACE, PERSISTENT, OURS_UNPADDED))
    if PERSISTENT not in calls:
        calls |= lineup.enter(size, inputs, [FUSED])
    if not {BASELINE, BASELINE_COPYING} <= set(calls):
        return join([]), join([])
    requests = {n: partial(model.request, lineup.form(n), ENTRIES[n].padded) for n in calls if n != BASELINE}
    expected = requests[BASELINE_COPYING]()
    gaps = [(str(size), n, check_scores(n, call(), expected)) for n, call in requests.items() if n != BASELINE_COPYING]

    parts: dict[str, Callable[[], object]] = {
        EMBEDDINGS: model.embed,
        **calls,
        MLP: partial(model.score, calls[BASELINE]()),
    }
    count = lineup.run.pick(quick=10, full=20)
    samples = [
        lineup.time(size, parts, count).assign(work=PART),
        lineup.time(size, requests, count).assign(work=REQUEST),
    ]
    if lineup.run.on_gpu:
        samples.append(lineup.time(size, requests, 10, "wall").assign(work=WITH_HOST))
    return join(samples), pd.DataFrame(gaps, columns=["case", "contender", "gap"])


def _draw_parts(ax: Axes, ms: pd.DataFrame) -> None:
    parts = {
        EMBEDDINGS: (ms[EMBEDDINGS], "#BBBBBB"),
        "broadcast copy": ((ms[BASELINE_COPYING] - ms[BASELINE]).clip(lower=0), "#CC99B0"),
        "product": (ms[BASELINE], style.colour(BASELINE)),
        MLP: (ms[MLP], style.MUTED),
    }
    labels, below = [case.replace(": ", "\n").replace(", ", "\n") for case in ms.index], np.zeros(len(ms))
    for name, (height, shade) in parts.items():
        ax.bar(labels, height, 0.6, below, color=shade, label=name)
        below = below + height.to_numpy()
    ax.set(title="A baseline request, part by part", ylabel="ms", ylim=(0, 1.25 * below.max()))
    ax.grid(visible=False, axis="x")
    ax.legend(loc="upper left", ncols=2, fontsize="small")
