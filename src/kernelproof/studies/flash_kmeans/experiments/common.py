"""What the benchmarks share: their inputs, the checks of a fit, and the slope that times an iteration."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kernelproof import kmeans
from kernelproof.lab import Benchmark, Contender, Mismatch, measure
from kernelproof.studies.flash_kmeans import reference
from kernelproof.studies.flash_kmeans.providers import Fit, Lloyd
from kernelproof.studies.flash_kmeans.workloads import Case

MOST_WRONG = 0.25  # the share of labels past which a peer is computing something else, and is not timed


class OnDevice(Benchmark[Case]):
    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.x, self.start = workload.generate(device, seed)


class FitCheck:
    """Our first iteration is checked against the FP64 reference. Every provider's is then checked against ours."""

    def __init__(self, x: Tensor, start: Tensor) -> None:
        self._x, self._start_labels = x, reference.LabelCheck(x, start)
        labels = kmeans.assign(x, start, device=x.device)
        self._centres = kmeans.update(x, labels, start, device=x.device)
        wrong = self._start_labels.wrong(labels)
        error = reference.MeanCheck(x, labels).error(self._centres, reference.OUR_CENTRES)
        if wrong or error > 1:
            raise Mismatch(f"our first iteration has {wrong} wrong labels, and means {error:.3g} roundings off")

    def first_iteration(self, fit: Fit, exact: bool) -> dict[str, Any]:
        x = self._x
        check = reference.LabelCheck(x, fit.centres.to(x.device)) if fit.final_labels else self._start_labels
        wrong = None if fit.labels is None else check.wrong(fit.labels)
        drift = reference.drift(fit.centres, self._centres)
        if exact and (wrong or not drift <= torch.finfo(reference.OUR_CENTRES).eps):
            raise Mismatch(f"its fit differs from our assignment and update: {wrong} wrong labels, drift {drift:.3g}")
        if wrong and wrong > MOST_WRONG * check.checked:
            raise Mismatch(f"{wrong} wrong labels of {check.checked}")
        return {"checked": check.checked, "wrong": wrong, "drift": drift}


def require_exact(x: Tensor, centres: Tensor, labels: Any) -> None:
    if wrong := reference.LabelCheck(x, centres).wrong(labels):
        raise Mismatch(f"its fit ends with {wrong} wrong labels")


def fit_of_length(fit: Lloyd, iterations: int) -> Contender:
    def fit_exactly() -> Fit:
        result = fit(iterations)
        if result.iterations < iterations:
            raise RuntimeError(f"a fit stopped after {result.iterations} of {iterations} iterations")
        return result

    return Contender(fit_exactly)


def slopes(
    fits: Mapping[str, Callable[..., Contender]], lengths: tuple[int, int], device: torch.device, **options: Any
) -> pd.DataFrame:
    """A sample is the slope between a short and a long fit of the same round, so work that is done once cancels.

    Each of `fits` takes `iterations`, as `partial(fit_of_length, fit)` does.
    """
    short, long = lengths
    contenders = {f"{count} {name}": fit(iterations=count) for name, fit in fits.items() for count in lengths}
    runs = measure(contenders, device=device, **options)
    runs[["iterations", "contender"]] = runs["contender"].str.split(" ", n=1, expand=True)
    first, second = (runs[runs["iterations"] == str(count)].drop(columns="iterations") for count in lengths)
    paired = first.merge(second, on=list(first.columns.drop("seconds")), suffixes=("_short", "_long"))
    slope = (paired["seconds_long"] - paired["seconds_short"]) / (long - short)
    return paired.assign(seconds=slope, short=short, long=long)
