"""The assignment alone: its time, its wrong labels and its memory."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Clock, Contender, Entries, Estimate, Mismatch, Row, Suite, ratio
from kernelproof.lab.bench.memory import with_peak_memory
from kernelproof.lab.bench.tidy import select
from kernelproof.lab.bench.timing import FLUSH_BYTES
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans.experiments.common import OnDevice, require_nearest
from kernelproof.studies.flash_kmeans.providers import Call, FlashKMeans, KMeansProvider, Ours, Yours
from kernelproof.studies.flash_kmeans.reference import LabelCheck
from kernelproof.studies.flash_kmeans.workloads import OFFSET, Case

PRODUCT = "the product alone"
FEWEST_CLUSTERS = 1024  # for the claim on memory: with few, the labels alone are more than its share of the matrix


class Assign(OnDevice):
    clock: Clock = "events"
    operation = "assign"

    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.labels = LabelCheck(self.x, self.start)

    def prepare(self, provider: KMeansProvider) -> Call:
        return provider.assign(self.x, self.start)

    def check(self, provider: KMeansProvider, call: Call) -> Row:
        labels, peak = with_peak_memory(call, self.device)
        peak = peak if provider.torch_memory else None
        row: Row = {"checked": self.labels.checked, "wrong": self.labels.wrong(labels), "peak_bytes": peak}
        tolerated = None if self.workload.data == OFFSET else provider.most_wrong  # that data shows cancellation
        if isinstance(provider, Yours):
            require_nearest(self.labels, labels, self.workload.shape.k)
        elif row["wrong"] > (0 if provider.exact else (tolerated or 1) * row["checked"]):
            raise Mismatch(f"{row['wrong']} wrong labels of {row['checked']}", row)
        with torch.inference_mode():  # in which a peer's tensor may have been made
            labels.fill_(-1)  # or the next provider's `torch.empty` could inherit a right answer
        details = provider.assignment_details(self.x, self.start)
        torch.cuda.empty_cache()  # or the next provider's peak would depend on this one's blocks
        return {**row, **details}


class Traffic(Assign):
    """An assignment, interleaved with its matrix product alone."""

    operation = ""  # every sample that is not the product's decides the verdict

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        product = Contender(lambda: torch.bmm(self.x, self.start.mT), self.clock)
        return self.measure({PRODUCT: product} | {name: each.contender() for name, each in entries.items()}, **options)


def least_bytes(case: Case) -> int:
    """The textbook formula holds three matrices: the norms' sum, the doubled product, and the difference."""
    return case.input_bytes + 3 * case.matrix_bytes + FLUSH_BYTES


def least_traffic_bytes(case: Case) -> int:
    return case.input_bytes + case.matrix_bytes + FLUSH_BYTES


def traffic_share(samples: pd.DataFrame) -> Estimate | None:
    """The share of an assignment's time that is not its product."""
    if samples.empty:
        return None
    is_product = samples["contender"] == PRODUCT
    part = ratio(samples.loc[is_product, "seconds"], samples.loc[~is_product, "seconds"])
    return Estimate(1 - part.value, 1 - part.high, 1 - part.low)


def floor_ms(case: Case, ceilings: Mapping[str, float]) -> float:
    """The longer of the product at this machine's best rate, and one read of the points."""
    rate = ceilings.get(hardware.MATMUL_FP16, ceilings[hardware.MATMUL_FP32])
    return max(case.shape.operations / rate / 1e9, case.input_bytes / ceilings[hardware.MEMORY_READ] / 1e6)


def judge_memory(suite: Suite, peaks: pd.DataFrame, case: Case) -> None:
    """At the largest K that the release ran, as a share of the N×K matrix. If it ran none, `case` says why."""
    claim, design = "flash_kmeans.no_matrix", FlashKMeans.name
    if (ran := select(peaks, contender=design)).empty:
        suite.judge(claim, None, case=case, needs=[design])
    elif (k := ran["k"].max()) < FEWEST_CLUSTERS:
        suite.run.not_tested(claim, f"needs a K of {FEWEST_CLUSTERS:,} or more, and the points allow only {k:,}")
    else:
        rows = select(peaks, k=k).set_index("contender")
        largest, shares = rows["case"].iloc[0], rows["peak_bytes"] / rows["matrix_bytes"]
        notes = ["peak memory is measured, not memory traffic", f"at {largest}"]
        suite.judge(claim, shares[design], case=largest, needs=[design], ours=shares.get(Ours.name), departures=notes)
