"""The benchmark of one forward pass, and the choice of a rebuilt kernel's setting."""

import copy
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Benchmark, Entries, Row, Suite, display, style
from kernelproof.lab.bench.tidy import fastest, join
from kernelproof.studies.tlx.providers import Call, Compressor
from kernelproof.studies.tlx.reference import Reference
from kernelproof.studies.tlx.workloads import Case, Inputs, generate


class Compress(Benchmark[Case]):
    """GPU time from a cold L2 cache."""

    clock, operation = "queued", "compress"

    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        self._use({})

    def generate(self, **options: Any) -> Inputs:
        return generate(self.workload.shape, self.device, self.seed, **{"dtype": self.workload.dtype, **options})

    def prepare(self, provider: Compressor) -> Call:
        if provider.inputs != self._options:
            self._use(provider.inputs)
        self._began = time.perf_counter()
        inputs = self.padded if provider.padded else self.inputs
        if style.is_yours(provider.name):  # whatever it does to its inputs must not reach the others
            inputs = Inputs._make(map(torch.clone, inputs))
        return provider.compress(inputs)

    def check(self, provider: Compressor, call: Call) -> Row:
        return self.reference.check(call) | {"first_call_seconds": time.perf_counter() - self._began}

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        """On the wall clock, several calls in a row, as a server's host would make them."""
        return super().time(
            entries, **{"flush_l2": True, "burst": 10 if options.get("clock") == "wall" else 1} | options
        )

    def _use(self, options: Mapping[str, Any]) -> None:
        self._options, self.inputs = options, self.generate(**options)
        self.padded, self.reference = self.inputs.padded(), Reference(self.inputs)


def tune(suite: Suite, case: Case, names: Iterable[str] | None = None) -> pd.DataFrame:
    """Leaves each provider with its fastest setting that is right, or drops it. Returns the settings' samples."""
    parts = []
    for name in [name for name in names or suite.providers if name in suite.providers]:
        provider, candidates = suite.providers[name], {}
        for setting in provider.settings:
            candidate = candidates[str(setting)] = copy.copy(provider)
            candidate.name, candidate.settings = str(setting), [setting]
        if not candidates:
            continue
        of_settings = Suite(suite.run, list(candidates.values()))
        parts.append(samples := of_settings.measure(Compress, [replace(case, name=name)], samples=7).samples)
        for (setting, _), reason in of_settings.left_out.items():
            suite.leave_out(name, "" if samples.empty else setting, reason)
        if samples.empty:
            del suite.providers[name]
        else:
            provider.settings = sorted(provider.settings, key=lambda setting: str(setting) != fastest(samples))
            if provider.process:
                suite.load(provider)
            display.note(f"The fastest of {samples['contender'].nunique()} settings for {name}: {fastest(samples)}.")
    return join(parts)


def all_but_yours(suite: Suite) -> list[str]:
    """Those for whom a workload is cut to fit. A reader's function may need any amount of memory."""
    return [name for name in suite.providers if not style.is_yours(name)]


def show_checks(checks: pd.DataFrame) -> None:
    """Each provider's worst error."""
    if not checks.empty:
        providers = checks.groupby("contender", sort=False)
        worst = providers[["error", "allowed"]].max().map("{:.1e}".format)
        display.table(worst.assign(cases=providers.size()).reset_index())
