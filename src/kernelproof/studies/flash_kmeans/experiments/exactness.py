"""Do the providers find the FP64 reference's labels, and follow its trajectory?"""

import pandas as pd
import torch

from kernelproof.lab import Benchmark, Mismatch, Row
from kernelproof.studies.flash_kmeans import reference
from kernelproof.studies.flash_kmeans.providers import Call, KMeansProvider, Lloyd
from kernelproof.studies.flash_kmeans.vector_sets import CHECKPOINTS, PAPERS_DATA, VectorSet

ROUNDING_DRIFT = 1e-5  # sums in another order may round a few coordinates the other way


class Labels(Benchmark[VectorSet]):
    """One assignment of every row, to the centres at the end of the reference's path."""

    def __init__(self, workload: VectorSet, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.centres = workload.path[-1][None] if workload.path else workload.start
        self.labels = reference.LabelCheck(workload.x, self.centres, every_row=True)

    def prepare(self, provider: KMeansProvider) -> Call:
        torch.cuda.empty_cache()  # FAISS cannot draw on the blocks that the provider before left
        return provider.assign(self.workload.x, self.centres)

    def check(self, provider: KMeansProvider, call: Call) -> Row:
        if (wrong := self.labels.wrong(call())) and provider.exact:
            raise Mismatch(f"{wrong} wrong labels on {self.workload}")
        return {"wrong": wrong}


class Trajectory(Benchmark[VectorSet]):
    """The drift from the reference's centres, after fits of several lengths from the same start."""

    def prepare(self, provider: KMeansProvider) -> Lloyd:
        return provider.lloyd(self.workload.x, self.workload.start)

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row:
        path = self.workload.path
        drifts = {n: reference.drift(fit(n).centres[0], path[n - 1]) for n in CHECKPOINTS if n <= len(path)}
        if provider.exact and not all(drift <= ROUNDING_DRIFT for drift in drifts.values()):
            raise Mismatch(f"it leaves float64's path: {drifts}")
        return {"drifts": drifts}


def trajectories(checks: pd.DataFrame) -> pd.DataFrame:
    """A row for each length of fit in the checks of `Trajectory`."""
    rows = [(r["case"], r["contender"], *drift) for r in checks.to_dict("records") for drift in r["drifts"].items()]
    return pd.DataFrame(rows, columns=["case", "contender", "iterations", "drift"])


def departures(design: pd.DataFrame) -> list[str]:
    """From the design's rows in the checks of `Labels`."""
    found = [f"counted on {design['n'].sum():,} points, and the claim may mean exact arithmetic only"]
    for wrong, n in design.loc[design["case"] == PAPERS_DATA, ["wrong", "n"]].to_numpy():
        found.append(f"on the authors' kind of data, fp16 Gaussian, {wrong:,} of {n:,} labels are wrong")
    return found
