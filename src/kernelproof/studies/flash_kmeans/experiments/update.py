"""The centroid update alone, as the sizes of the clusters go from even to skewed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch

from kernelproof import kmeans
from kernelproof.lab import Entries, Mismatch, Row, Suite, median
from kernelproof.lab.bench.tidy import select
from kernelproof.lab.bench.timing import FLUSH_BYTES
from kernelproof.studies.flash_kmeans import reference
from kernelproof.studies.flash_kmeans.experiments.common import OnDevice, require_means
from kernelproof.studies.flash_kmeans.providers import AtomicScatter, Call, KMeansProvider, Ours, Yours
from kernelproof.studies.flash_kmeans.workloads import GAUSSIAN, UPDATE, Case

NEAREST, EVEN, ZIPF, HALF, ONE = "nearest centroid", "even", "Zipf", "half in one cluster", "all in one cluster"
KINDS = NEAREST, EVEN, ZIPF, HALF, ONE


@dataclass(frozen=True)
class Labelled(Case):
    labels: str = NEAREST  # the only kind that has anything to do with the points

    def __str__(self) -> str:
        return f"{self.shape}, {self.dtype}{'' if self.data == GAUSSIAN else f' {self.data}'}: {self.labels}"

    @classmethod
    def of(cls, case: Case, labels: str) -> "Labelled":
        return cls(
            case.shape, case.dtype, case.data, file=case.file, labels=labels, wanted=case.wanted, shrunk=case.shrunk
        )

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"labels": self.labels}


def least_bytes(case: Case) -> int:
    """Beside the points: their labels, and those sorted, with 64-bit row numbers."""
    return case.input_bytes + 16 * case.shape.n + FLUSH_BYTES


def make_labels(kind: str, x: torch.Tensor, centroids: torch.Tensor, seed: int) -> torch.Tensor:
    """int32 [1, N]."""
    if kind == NEAREST:
        return kmeans.assign(x, centroids, device=x.device)
    k, generator = centroids.shape[1], torch.Generator(x.device).manual_seed(seed)
    ranks = torch.arange(1, k + 1, dtype=torch.float64)
    shares = 1 / ranks if kind == ZIPF else torch.ones_like(ranks)
    if kind == HALF:
        shares[0] = max(1, k - 1)
    if kind == ONE:
        shares[1:] = 0
    ends = (shares.cumsum(0) / shares.sum())[:-1].to(x.device)
    draws = torch.rand(x.shape[:2], dtype=torch.float64, generator=generator, device=x.device)
    return torch.searchsorted(ends, draws, out_int32=True)


class Update(OnDevice):
    """Its checks give the error against the FP64 means, and its samples the GB/s of points."""

    clock, operation = "events", "update"

    def __init__(self, workload: Labelled, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.labels = make_labels(workload.labels, self.x, self.start, seed)
        self.means = reference.MeanCheck(self.x, self.labels)
        self.largest_share = int(self.labels[0].bincount().max()) / self.labels.numel()

    def prepare(self, provider: KMeansProvider) -> Call:
        return partial(provider.update, *map(provider.convert, (self.x, self.labels, self.start)))

    def check(self, provider: KMeansProvider, call: Call) -> Row:
        centroids = call()
        if isinstance(provider, Yours):
            require_means(self.x, self.labels, centroids.to(self.device))
        if provider.exact and (units := self.means.error(centroids, reference.OUR_CENTRES)) > 1:
            raise Mismatch(f"its centroids are {units:.3g} units of rounding from the means")
        return {"largest_share": self.largest_share, "error": self.means.error(centroids)}

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        samples = super().time(entries, **options)
        return samples.assign(gb_per_second=self.workload.input_bytes / samples["seconds"] / 1e9)


def judge_atomics(suite: Suite, samples: pd.DataFrame, case: Labelled) -> None:
    """The paper does not say which labels gave its rate, so the claim gets those on which atomics are slowest."""
    samples = samples.reindex(columns=["contender", "labels", "gb_per_second"])  # it may be empty
    atomic, ours = (
        {kind: median(rows["gb_per_second"]) for kind, rows in select(samples, contender=name).groupby("labels")}
        for name in (AtomicScatter.name, Ours.name)
    )
    kind, rates = min(atomic, key=atomic.__getitem__, default=None), [rate.value for rate in atomic.values()]
    notes = [f"the labels are our choice: {kind}", *case.departure_from(UPDATE), "GB/s counts one read of the points"]
    claim, needs, span = "flash_kmeans.atomic_skewed", [AtomicScatter.name], (min(rates), max(rates)) if rates else None
    suite.judge(claim, atomic.get(kind), case=case, needs=needs, ours=ours.get(kind), span=span, departures=notes)
