"""Checks the contenders against float64, chooses the rebuilt kernels' settings, and times whoever passed."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Contender, Run, display, measure
from kernelproof.lab.bench.roster import Roster
from kernelproof.lab.bench.tidy import fastest, join
from kernelproof.lab.bench.timing import Clock
from kernelproof.studies.tlx import contenders, workloads
from kernelproof.studies.tlx.contenders import AUTOTUNED, ENTRIES
from kernelproof.studies.tlx.forms import Call, Form
from kernelproof.studies.tlx.oracle import Oracle
from kernelproof.studies.tlx.workloads import META, SMALL, Inputs, Shape

TUNING_SAMPLES = 7


class Lineup(Roster):
    def __init__(
        self, run: Run, lce_shape: Sequence[int] | None = None, autotune: bool = True, cpu_shape: Shape = SMALL,
        *, compared: bool = True,
    ) -> None:  # fmt: skip
        """`compared=False` is for a notebook in which none of the usual contenders takes part."""
        super().__init__(run)
        self.shape = self.choose(cpu=cpu_shape, quick=META, full=META) if lce_shape is None else _shape(lce_shape)
        self.at_metas_shape = self.shape == META
        self.dtype = torch.float16 if run.on_gpu else torch.float32  # most CPUs only emulate fp16
        self._forms: dict[str, Form | None] = {name: entry.form for name, entry in ENTRIES.items() if entry.form}
        self._checks: dict[tuple[str, str], tuple[float, float, float]] = {}
        self._tuning: dict[str, pd.DataFrame] = {}
        if not compared:
            return
        for name, entry in ENTRIES.items():
            if entry.needs_gpu and not run.on_gpu:
                self._exclude(name, "needs a GPU")
        if run.on_gpu and not (autotune and run.profile == "full"):
            self._exclude(AUTOTUNED, "is compiled only in the full profile, with autotune on")

    def __str__(self) -> str:
        return f"{self.shape}, in {str(self.dtype).removeprefix('torch.')}."

    def generate(self, shape: Shape, **options: Any) -> Inputs:
        return workloads.generate(shape, self.run.device, self.run.seed, **{"dtype": self.dtype, **options})

    def enter(self, case: object, inputs: Inputs, names: Iterable[str]) -> dict[str, Call]:
        """A call for each contender that is right on these unpadded inputs. An error of ours raises."""
        oracle, padded, calls = Oracle(inputs), inputs.padded(), {}
        for name in names:
            given = padded if ENTRIES[name].padded else inputs
            if name not in self._forms:
                self._choose_setting(name, given, oracle)
            form = self._forms[name]
            if form and (call := self.attempt(name, case, self._checked, name, case, form, given, oracle)):
                calls[name] = call
        return calls

    def form(self, name: str) -> Form:
        """Of a contender that has entered."""
        if not (form := self._forms.get(name)):
            raise ValueError(f"{name} has not entered")
        return form

    def time(
        self, case: object, calls: Mapping[str, Callable[[], object]], samples: int, clock: Clock = "queued"
    ) -> pd.DataFrame:
        """From a cold L2 cache. On the wall clock, several calls in a row, as a server's host would make them."""
        if not calls:
            return join([])
        timed = {name: Contender(call, clock) for name, call in calls.items()}
        burst = 10 if clock == "wall" else 1
        return measure(timed, device=self.run.device, samples=samples, burst=burst, flush_l2=True, case=str(case))

    def show_checks(self) -> None:
        """Stores the tables "checks" and "settings", and shows each contender's worst error and chosen setting."""
        rows = [(*key, *check) for key, check in self._checks.items()]
        columns = ["case", "contender", "error", "allowed", "first_call_seconds"]
        checks = self.run.add_table("checks", pd.DataFrame(rows, columns=columns)).groupby("contender", sort=False)
        worst = checks[["error", "allowed"]].max().map("{:.1e}".format)
        display.table(worst.assign(cases=checks.size()).reset_index())
        for name, tried in self.run.add_table("settings", join(self._tuning.values())).groupby("case", sort=False):
            display.note(f"The fastest of {tried['contender'].nunique()} settings for {name}: {fastest(tried)}.")

    def _checked(self, name: str, case: object, form: Form, inputs: Inputs, oracle: Oracle) -> Call:
        began, call = time.perf_counter(), form(inputs)
        error = oracle.check(name, call)
        self._checks[str(case), name] = error, oracle.allowed, time.perf_counter() - began
        return call

    def _choose_setting(self, name: str, inputs: Inputs, oracle: Oracle) -> None:
        """Once, on the first inputs that this kernel meets."""
        rebuilt = contenders.rebuilt(name, inputs)
        if isinstance(rebuilt, str):
            self._exclude(name, rebuilt)
            return
        forms = {str(setting): rebuilt.form(setting) for setting in rebuilt.settings}
        calls = {setting: form(inputs) for setting, form in forms.items()}
        right = {s: call for s, call in calls.items() if self.attempt(name, s, oracle.check, name, call) is not None}
        if right:
            self._tuning[name] = self.time(name, right, TUNING_SAMPLES)
            self._forms[name] = forms[fastest(self._tuning[name])]
        else:
            self._exclude(name, "has no setting that works here")

    def _exclude(self, name: str, reason: str) -> None:
        self._forms[name] = None
        self.leave_out(name, "", reason)


def _shape(sizes: Sequence[int]) -> Shape:
    names = [field.name for field in fields(Shape)]
    if not isinstance(sizes, list | tuple) or len(sizes) != len(names):
        raise ValueError(f"lce_shape: expected the {len(names)} sizes {', '.join(names)}, got {sizes!r}")
    return Shape(*sizes)
