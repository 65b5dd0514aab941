"""What our fit costs besides its iterations: memory, and the choice of a start."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from kernelproof.kmeans import KMeans
from kernelproof.lab import Contender, Entries, Row, style
from kernelproof.lab.bench.memory import with_peak_memory
from kernelproof.lab.bench.tidy import join
from kernelproof.studies.flash_kmeans.experiments.common import OnDevice, require_exact

STARTS = ("k-means++", "random")
SeededFit = Callable[[str, int], KMeans]  # takes the kind of start and the iterations


class WholeFit(OnDevice):
    """Its check gives the peak memory of a default fit, k-means++ included."""

    def prepare(self, provider: Any) -> SeededFit:
        return partial(provider.seeded_fit, self.x, self.start.shape[1], self.seed)

    def check(self, provider: Any, fit: SeededFit) -> Row | None:
        model, peak = with_peak_memory(partial(fit, "k-means++", 3), self.device)
        require_exact(self.x, model.cluster_centers_, model.labels_)
        return {"peak_bytes": peak}


class Seeding(WholeFit):
    """The time and the inertia of a fit of one iteration, from each kind of start."""

    def check(self, provider: Any, fit: SeededFit) -> None:
        self.inertia = {}
        for init in STARTS:
            model = fit(init, 1)
            require_exact(self.x, model.cluster_centers_, model.labels_)
            self.inertia[init] = float(model.inertia_[0]) / self.x.shape[1]

    def contender(self, provider: Any, fit: SeededFit, clock: Any = None, init: str = STARTS[0]) -> Contender:
        return Contender(partial(fit, init, 1))

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        (entry,) = entries.values()
        samples = self.measure({init: entry.contender(init=init) for init in STARTS}, **options)
        inertia = entry.apply(lambda benchmark, *_: benchmark.inertia)
        return samples.assign(inertia_a_point=samples["contender"].map(inertia))


def memory(ours: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    """Peak bytes per point beyond the input: ours from `WholeFit`, and the peers' from the checks of an iteration."""
    if ours.empty:
        return ours
    if not checks.empty:
        peers = checks[~checks["contender"].str.startswith(style.OURS)].dropna(subset="peak_bytes")
        ours = join([ours, peers[ours.columns]])
    return ours.assign(bytes_a_point=ours["peak_bytes"].astype(float) / ours["n"])
