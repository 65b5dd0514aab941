"""The ranking model's parts timed alone, the gain that Amdahl's law predicts from them, and the gain measured."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kernelproof.lab import Clock, Contender, Entries, Row, Run, Suite, speedup
from kernelproof.lab.bench import tidy
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import has
from kernelproof.lab.claims.register import number
from kernelproof.lab.style import BASELINE, is_yours
from kernelproof.studies.tlx.design import NO_TENSOR_CORES
from kernelproof.studies.tlx.experiments import amdahl
from kernelproof.studies.tlx.experiments.compress import Compress, all_but_yours, tune
from kernelproof.studies.tlx.experiments.ranking import Ranker, Size, check_scores
from kernelproof.studies.tlx.providers import (
    BASELINE_COPYING,
    FUSED,
    OURS_UNPADDED,
    PERSISTENT,
    Baseline,
    Call,
    Compressor,
    CopyingBaseline,
)
from kernelproof.studies.tlx.workloads import Case, Inputs, Shape, cut_note, cuts

PART, REQUEST, WITH_HOST = "part", "request", "request with host"
EMBEDDINGS, MLP = "embedding bags", "MLP"
SIZES = (Size("small", bag=1, hidden=256), Size("medium", bag=8, hidden=2048), Size("large", bag=24, hidden=8192))
# On a CPU each feature costs several calls to torch, so with many the operation's share would be too small to see.
CPU_SHAPE = Shape(batch=64, m=217, n=128, k_user=22, k_cand=6, per_user=16)
CPU_SIZES = (Size("small", bag=1, hidden=16, rows=500), Size("large", bag=8, hidden=128, rows=500))


@dataclass(frozen=True)
class Model(Case):
    size: Size = SIZES[0]


def models(run: Run, main: Case) -> list[Model]:
    sizes = run.pick(cpu=CPU_SIZES, quick=SIZES[:2], full=SIZES)
    return [Model(main.shape, main.dtype, str(size), run.on_gpu, size) for size in sizes]


def tune_last_step(suite: Suite, main: Case) -> pd.DataFrame:
    """Keeps step 3 only where step 4 cannot run."""
    samples = tune(suite, main, [PERSISTENT])
    if samples.empty:
        suite.run.depart(f"{NO_TENSOR_CORES}, which slows the paper's design" if suite.run.on_turing else "")
        return tune(suite, main, [FUSED])
    suite.providers.pop(FUSED, None)
    return samples


class Request(Compress):
    """Samples of each `work`. The check adds `gap`: how far a whole request's scores are from the baseline's."""

    workload: Model

    def generate(self, **options: Any) -> Inputs:
        self.model = Ranker(self.workload.shape, self.workload.size, super().generate(**options), self.seed)
        self.scores = self.model.request(CopyingBaseline())
        return self.model.embed()

    def check(self, provider: Compressor, call: Call) -> Row:
        return {**super().check(provider, call), "gap": check_scores(self.model.request(provider), self.scores)}

    def contender(self, provider: Compressor, call: Call, clock: Clock | None = None, whole: bool = False) -> Contender:
        return super().contender(provider, partial(self.model.request, provider) if whole else call, clock)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        if not {BASELINE, BASELINE_COPYING} <= set(entries):
            return tidy.join([])
        parts = {
            EMBEDDINGS: Contender(self.model.embed, self.clock),
            **{name: entry.contender() for name, entry in entries.items()},
            MLP: Contender(partial(self.model.score, Baseline().compress(self.inputs)()), self.clock),
        }
        samples = [self.measure(parts, flush_l2=True, **options).assign(work=PART)]
        served = {name: entry for name, entry in entries.items() if name != BASELINE}  # no request gets its copy free
        requests = {name: entry.contender(whole=True) for name, entry in served.items()}
        samples.append(self.measure(requests, flush_l2=True, **options).assign(work=REQUEST))
        if self.workload.with_host:
            requests = {name: entry.contender(clock="wall", whole=True) for name, entry in served.items()}
            samples.append(self.measure(requests, flush_l2=True, samples=10, burst=10).assign(work=WITH_HOST))
        return tidy.join(samples)


def measure(suite: Suite, main: Case, **options: Any) -> Measurements:
    """Every size of model, at the largest batch at which all of them fit."""
    run = suite.run
    case, measured = suite.largest(
        cuts(run, main), lambda case: suite.measure(Request, models(run, case), **options), needs=all_but_yours(suite)
    )
    run.depart(cut_note(run, case, main))
    return measured


def score_gaps(checks: pd.DataFrame) -> pd.DataFrame:
    rows = checks[~checks["contender"].isin([BASELINE, BASELINE_COPYING])]
    return rows.reindex(columns=["case", "contender", "gap"])


def times(samples: pd.DataFrame, work: str) -> pd.DataFrame:
    return tidy.times(tidy.select(samples, work=work))


def gains(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each model and provider. The prediction uses no request but the baseline's.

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
    table = table[~table["contender"].map(is_yours)]
    miss = (table["predicted"] / table["measured"] - 1).abs().max()
    return (
        f"The operation took {ours['share'].min():.0%} to {ours['share'].max():.0%} of a baseline request. "
        f"Our {number(ours['speedup'].median())}× on it became {number(ours['measured'].min())}× to "
        f"{number(ours['measured'].max())}× on the request. The prediction was never off by more than {miss:.1%}."
    )
