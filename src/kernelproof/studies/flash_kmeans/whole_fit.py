"""What a fit costs besides its iterations: memory, and the choice of a start."""

from functools import partial

import pandas as pd
import torch

from kernelproof.kmeans import KMeans
from kernelproof.lab import measure, milliseconds, style
from kernelproof.studies.flash_kmeans import verdicts
from kernelproof.studies.flash_kmeans.iteration import require_exact
from kernelproof.studies.flash_kmeans.lineup import Lineup, join
from kernelproof.studies.flash_kmeans.workloads import CLUSTERED, END_TO_END, KI, MI, Case, Shape

STARTS = ("k-means++", "random")


def memory(lineup: Lineup, checks: pd.DataFrame, judged: Case) -> pd.DataFrame:
    """Peak bytes a point beyond the input, results included. Empty without a GPU.

    Ours is a whole default fit, k-means++ included, as K grows. The peers' is their first iteration from a given start.
    """
    clusters = lineup.choose(cpu=[], quick=[END_TO_END.k], full=[256, END_TO_END.k, 8192, 32_768])
    cases = [Case(END_TO_END._replace(k=k)) for k in clusters]
    table = join(lineup.attempt(style.OURS, f"a whole fit, {case}", _peak, lineup, case) for case in cases)
    if not table.empty and not checks.empty:
        peers = verdicts.of_case(checks, judged).dropna(subset="peak_bytes")
        table = join([table, peers.loc[~peers["contender"].str.startswith(style.OURS), table.columns]])
    return table if table.empty else table.assign(bytes_a_point=table["peak_bytes"].astype(float) / table["n"])


def seeding(lineup: Lineup) -> pd.DataFrame:
    """The time and the inertia of a fit of one iteration, from each kind of start."""
    shapes = lineup.choose(
        cpu=[Shape(4 * KI, 128, 32)], quick=[Shape(MI, 1024, 128)], full=[Shape(MI, k, 128) for k in (1024, 8192)]
    )
    cases = [Case(shape, "fp16" if lineup.run.on_gpu else "fp32", CLUSTERED) for shape in shapes]
    return join(lineup.attempt(style.OURS, f"seeding, {case}", _seeding, lineup, case) for case in cases)


def seeding_table(samples: pd.DataFrame) -> pd.DataFrame:
    if samples.empty:
        return samples
    table = milliseconds(samples, ["case", "inertia_a_point"])[["case", "contender", "median", "inertia_a_point"]]
    return table.set_axis(["case", "start", "ms, with one iteration", "inertia a point"], axis=1)


def _fit(lineup: Lineup, x: torch.Tensor, k: int, init: str, iterations: int) -> KMeans:
    return KMeans(k, init, max_iter=iterations, random_state=lineup.run.seed, device=x.device).fit(x)


def _peak(lineup: Lineup, case: Case) -> pd.DataFrame | None:
    if not (data := lineup.data(case)):
        return None
    model, peak = lineup.with_peak(partial(_fit, lineup, data[0], data[1].shape[1], "k-means++", 3))
    require_exact(data[0], model.cluster_centers_, model.labels_, case)
    return pd.DataFrame([{**case.columns(), "contender": style.OURS, "peak_bytes": peak}])


def _seeding(lineup: Lineup, case: Case) -> pd.DataFrame | None:
    if not (data := lineup.data(case)):
        return None
    x, inertia = data[0], {}
    fits = {init: partial(_fit, lineup, x, data[1].shape[1], init, 1) for init in STARTS}
    for init, fit in fits.items():
        model = fit()
        require_exact(x, model.cluster_centers_, model.labels_, case)
        inertia[init] = float(model.inertia_[0]) / x.shape[1]
    samples = measure(fits, device=lineup.run.device, samples=5, warmup=0, **case.columns())
    return samples.assign(inertia_a_point=samples["contender"].map(inertia))
