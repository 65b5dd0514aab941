"""One workload's data and contenders: each is checked against float64, and only then timed."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kernelproof.lab import Contender, measure
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import fastest, join
from kernelproof.lab.bench.timing import Clock
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM
from kernelproof.studies.fbtriton import batches
from kernelproof.studies.fbtriton.layers import Forward, Layer
from kernelproof.studies.fbtriton.lineup import DESIGN, ENTRIES, Lineup
from kernelproof.studies.fbtriton.oracle import Oracle
from kernelproof.studies.fbtriton.workloads import Workload

FORWARD, BACKWARD, STEP, WITH_HOST = "forward", "backward", "step", "step with host"
# Settings of which none wins everywhere. Each workload gets the fastest.
FBGEMM_FORWARDS = {
    f"{kernel} forward, check v{version}": {
        "is_experimental": kernel == "experimental",
        "bounds_check_version": version,
    }
    for kernel in ("experimental", "standard")
    for version in (1, 2)
}
DESIGN_SORTS = {"torch's sort": {"fbgemm_sort": False}, "FBGEMM's sort": {"fbgemm_sort": True}}
STEPS_IN_A_ROW = 10  # as in a training loop. The host's time depends on what it ran just before
FEW_SAMPLES = 3  # for torch, and for anyone on a CPU


class Entrant(NamedTuple):
    layer: Layer
    forward: Forward
    gradient: Tensor
    settings: Mapping[str, Any]

    def configure(self) -> None:
        self.layer.configure(self.settings)

    def pool(self) -> Tensor:
        with torch.no_grad():
            return self.forward()

    def step(self) -> Tensor:
        output = self.forward()
        output.backward(self.gradient)
        return output

    def timed(self, call: Callable[[], object], clock: Clock = "queued") -> Contender:
        return Contender(lambda _: call(), clock, self.configure)

    def contender(self, work: str) -> Contender:
        if work == BACKWARD:
            return Contender(lambda output: output.backward(self.gradient), "queued", self._untimed_forward)
        return self.timed(self.pool if work == FORWARD else self.step, "wall" if work == WITH_HOST else "queued")

    def _untimed_forward(self) -> Tensor:
        self.configure()
        return self.forward()


class Trial:
    def __init__(self, lineup: Lineup, workload: Workload, names: Iterable[str] | None = None) -> None:
        self.lineup, self.workload, self.run = lineup, workload, lineup.run
        lineup.keep_only(workload.tables)
        self.batch = batches.generate(workload, self.run.device, self.run.seed, lineup.tokens)
        lineup.workloads[workload.name] = batches.describe(workload, self.batch)

        generator = torch.Generator(self.run.device).manual_seed(self.run.seed + 1)
        self.gradient = torch.randn(workload.batch, sum(workload.widths), generator=generator, device=self.run.device)
        self.start = torch.empty(workload.table_bytes // 2, dtype=torch.float16, device=self.run.device)
        self.start.uniform_(-1, 1, generator=generator)
        oracle = Oracle(workload, self.start, self.batch, self.gradient)

        wanted = lineup.names if names is None else [name for name in names if name in lineup.names]
        entered = {name: lineup.attempt(name, workload, self._enter, name, oracle) for name in wanted}
        self.entrants = {name: entrant for name, entrant in entered.items() if entrant}

    def time(self, work: str, names: Iterable[str] | None = None, samples: int = 15) -> pd.DataFrame:
        chosen = self.entrants if names is None else [name for name in names if name in self.entrants]
        return self.measure(work, {name: self.entrants[name].contender(work) for name in chosen}, samples)

    def measure(self, work: str, contenders: Mapping[str, Contender], samples: int = 15) -> pd.DataFrame:
        """torch is far slower, so it gets few samples. Its backward waits for the GPU, so that takes the wall clock."""
        burst = STEPS_IN_A_ROW if work.startswith(WITH_HOST) else 1
        timed = partial(self._measure, case=self.workload.name, work=work, burst=burst)
        others = {name: contender for name, contender in contenders.items() if name != EMBEDDING_BAG}
        parts: list[pd.DataFrame | None] = [timed(others, samples)] if others else []
        if slow := contenders.get(EMBEDDING_BAG):
            alone = {EMBEDDING_BAG: slow if work == FORWARD else Contender(slow.call, "wall", slow.setup)}
            parts.append(self.lineup.attempt(EMBEDDING_BAG, self.workload, timed, alone, FEW_SAMPLES, 0))
        return join(parts)

    def _measure(
        self, contenders: Mapping[str, Contender], samples: int, warmup: int = 1, **options: Any
    ) -> pd.DataFrame:
        samples = samples if self.run.on_gpu else min(samples, FEW_SAMPLES)
        found = measure(contenders, device=self.run.device, samples=samples, warmup=warmup, flush_l2=True, **options)
        for name, clocks in found.groupby("contender")["clock"]:
            self.lineup.waited[str(name), self.workload.name, options.get("work", "")] = "events" in set(clocks)
        return found

    def _enter(self, name: str, oracle: Oracle) -> Entrant:
        layer = self.lineup.layer(name, self.workload.tables)
        entrant = Entrant(layer, layer.bind(self.batch), self.gradient, ENTRIES[name].settings)
        chosen = ""
        if name == FBGEMM:
            chosen, entrant = self._fastest(entrant, FORWARD, FBGEMM_FORWARDS)
        elif name.startswith(DESIGN) and FBGEMM in self.lineup.names and not self.workload.weighted:
            chosen, entrant = self._fastest(entrant, STEP, DESIGN_SORTS)
        layer.restart(self.start)

        entrant.configure()
        pooled = entrant.pool()  # may take another path than a forward that expects a backward
        errors = oracle.errors(entrant.step(), layer.tables, layer.state)
        errors = errors._replace(output=max(errors.output, oracle.output_error(pooled)))
        row = {"case": self.workload.name, "contender": name, **errors._asdict(), "allowed": layer.tolerance}
        self.lineup.checks[self.workload.name, name] = row | {"setting": chosen}
        for part, error in errors._asdict().items():
            if error > layer.tolerance:
                raise AssertionError(f"{name} has an error of {error:.3g} in its {part} at {self.workload}")
        return entrant

    def _fastest(self, entrant: Entrant, work: str, choices: Mapping[str, Mapping[str, Any]]) -> tuple[str, Entrant]:
        plain = {name: entrant._replace(settings=own).contender(work) for name, own in choices.items()}
        name = fastest(self._measure(plain, samples=3))
        return name, entrant._replace(settings={**entrant.settings, **choices[name]})


def sweep(
    lineup: Lineup,
    workloads: Iterable[Workload],
    action: Callable[[Trial], pd.DataFrame],
    names: Iterable[str] | None = None,
) -> pd.DataFrame:
    """The rows that `action` returns for each workload. One that does not fit in memory is left out."""

    def one(workload: Workload) -> pd.DataFrame:
        return action(Trial(lineup, workload, names))

    found = join(lineup.attempt(THE_DATA, workload, one, workload) for workload in workloads)
    return found.assign(work="") if found.empty else found
