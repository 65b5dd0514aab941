"""Whole fits from one start: their time, their wrong labels and their inertia."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kernelproof.lab import Benchmark, Contender, Entries, Mismatch, Row, Suite, Unavailable, speedups, style
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import join, select
from kernelproof.studies.flash_kmeans import reference
from kernelproof.studies.flash_kmeans.experiments.common import fit_of_length, require_lloyd
from kernelproof.studies.flash_kmeans.fit_sets import FitCase
from kernelproof.studies.flash_kmeans.parameters import Setup
from kernelproof.studies.flash_kmeans.providers import Fit, KMeansProvider, Lloyd, Ours, Yours
from kernelproof.studies.flash_kmeans.workloads import Case

UNPRUNED = f"{style.OURS}, unpruned"
SLOW_TIMER = {"samples": 5, "warmup": 0, "budget": 0.5, "at_least": 1}


class Unpruned(Ours):
    needs_gpu = True  # the CPU path never prunes

    def __init__(self) -> None:
        super().__init__(name=UNPRUNED)


class Fits(Benchmark[FitCase]):
    """A provider that is timed alone may take many seconds, so the fit that is checked is one of those timed."""

    operation = "fit"

    def __init__(self, workload: FitCase, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self.x, self.start = workload.generate(device, seed)
        self._timed: dict[str, tuple[pd.DataFrame, int]] = {}  # the samples, and the iterations that were run

    def prepare(self, provider: KMeansProvider) -> Lloyd:
        if provider.takes_batches:
            return provider.lloyd(self.x, self.start)
        problems = [provider.lloyd(*problem) for problem in _problems(self.x, self.start)]

        def in_turn(iterations: int) -> Fit:
            fits = [fit(iterations) for fit in problems]
            return Fit(torch.cat([fit.centres for fit in fits]), None, min(fit.iterations for fit in fits))

        return in_turn

    def check(self, provider: KMeansProvider, fit: Lloyd) -> Row:
        if isinstance(provider, Yours):
            require_lloyd(self.x, self.start, fit, self.workload.iterations)
        centres, labels, labelled = self._outcome(provider, fit)
        final = reference.Distances(self.x, centres)
        wrong = (final if labelled is centres else reference.Distances(self.x, labelled)).wrong(labels)
        row = {"checked": labels.numel(), "wrong": wrong, "inertia": final.inertia}
        if provider.exact and wrong:
            raise Mismatch(f"its fit ends with {wrong:,} wrong labels", row)
        if isinstance(provider, Ours) and provider.prune:
            self._require_unpruned_bits(fit)
        return row

    def contender(self, provider: KMeansProvider, fit: Lloyd, clock: Any = None) -> Contender:
        return fit_of_length(fit, self.workload.iterations)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        if not entries.keys() <= self._timed.keys():
            return super().time(entries, **options)
        (name,) = entries
        samples, done = self._timed[name]
        if done < self.workload.iterations:
            raise Unavailable(f"is not timed, as it stopped after {done} of {self.workload.iterations} iterations")
        return samples

    def _outcome(self, provider: KMeansProvider, fit: Lloyd) -> tuple[Tensor, Tensor, Tensor]:
        """The final centres, the provider's last labels, and the centres that it chose those among."""
        iterations = self.workload.iterations
        if provider.timed_alone:  # these return no labels, so their own search gives them
            results = [fit(1)]
            keeping = Contender(lambda: results.append(fit(iterations)))
            samples = self.measure({provider.name: keeping}, **SLOW_TIMER)
            self._timed[provider.name] = samples, min(result.iterations for result in results[1:])
            centres = results[-1].centres.to(self.device)
            return centres, torch.cat([provider.assign(*problem)() for problem in _problems(self.x, centres)]), centres
        if isinstance(provider, Ours):
            result: Any = fit(iterations)
            return result.centres, result.labels, result.centres
        # The labels are from before the last update, and atomic sums do not repeat, so one fit is made in two parts.
        before = fit(iterations - 1).centres.to(self.device).clone()
        result = provider.lloyd(self.x, before)(1)
        return result.centres.to(self.device), result.labels, before

    def _require_unpruned_bits(self, fit: Lloyd) -> None:
        unpruned, longest = Ours().lloyd(self.x, self.start), self.workload.iterations
        for iterations in {-(-longest // part) for part in (4, 2, 1)}:  # a wrong skip could heal before the end
            found, expected = fit(iterations), unpruned(iterations)
            if not all(map(_same_bits, found[:2], expected[:2])):
                raise Mismatch(f"after {iterations} iterations, the pruned fit differs from the unpruned one")


def _problems(x: Tensor, centres: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(x.split(1), centres.split(1), strict=True)


def _same_bits(first: Any, second: Any) -> bool:
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def least_bytes(case: Case) -> int:
    """The points in fp32 twice, as they are made, and the reference's blocks."""
    return 8 * case.shape.batch * case.shape.n * case.shape.d + 4 * 8 * reference.BLOCK_ON_A_GPU


def measure(suite: Suite, setup: Setup, cases: Iterable[FitCase], names: Sequence[str], **options: Any) -> Measurements:
    """Each case at the largest size that ours has room for."""

    def at(case: Any) -> Measurements:
        return suite.measure(Fits, [case], names, **options)

    sized = [suite.largest(setup.sizes(case, least_bytes), at, needs=[Ours.name]) for case in cases]
    suite.run.depart(*(f"{case.data}: {case.shrunk}" for case, _ in sized if case.shrunk))
    return Measurements(join(part.samples for _, part in sized), join(part.checks for _, part in sized))


def gains(samples: pd.DataFrame) -> pd.DataFrame:
    """For each case, the speed-up of our default fit over the faster of flashlib's back ends, and over our unpruned."""
    ms = samples.pivot_table("seconds", "case", "contender", aggfunc="median", sort=False) if len(samples) else None
    if ms is None or style.OURS not in ms:
        return pd.DataFrame(columns=["case"])
    others = {
        f"over {style.FLASHLIB}": ms.loc[:, ms.columns.str.startswith(style.FLASHLIB)].min(axis=1),
        "over unpruned": ms.get(UNPRUNED),
    }
    return pd.DataFrame(others).astype(float).div(ms[style.OURS], axis=0).dropna(axis=1, how="all").reset_index()


def pruning_cost(samples: pd.DataFrame) -> pd.DataFrame:
    """By how many percent our default fit is longer than the unpruned one, with the 95% interval."""
    ratios = speedups(select(samples, contender=[style.OURS, UNPRUNED]), style.OURS, "case")
    percent = 100 * (ratios.set_index("case")[["speedup", "low", "high"]].astype(float) - 1)
    return percent.set_axis(["percent longer", "95% low", "95% high"], axis=1).reset_index()


def excess_inertia(checks: pd.DataFrame) -> pd.DataFrame:
    """Adds `excess`: by how many percent each inertia is above that of our fit on the same case."""
    if checks.empty:
        return checks
    ours = select(checks, contender=style.OURS).set_index("case")["inertia"]
    return checks.assign(excess=100 * (checks["inertia"] / checks["case"].map(ours) - 1).round(7))
