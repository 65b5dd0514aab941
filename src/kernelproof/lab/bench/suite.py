"""Takes providers through a benchmark, and keeps the reason for whatever could not be measured."""

import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pandas as pd
import torch

from kernelproof.lab import display, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.benchmark import Benchmark, Entry, Mismatch, Provider, Unavailable, W, Workload
from kernelproof.lab.bench.remote import RemoteEntry
from kernelproof.lab.bench.stats import Estimate
from kernelproof.lab.bench.tidy import has, join, select, speedup_if_timed
from kernelproof.lab.run import Run

S = TypeVar("S")
T = TypeVar("T")
MakeBenchmark = Callable[[W, torch.device, int], Benchmark[Any]]

INPUTS = "the data"  # stands for a provider's name when a whole workload is left out
OUT_OF_MEMORY = "ran out of memory"


class Measurements(NamedTuple):
    """Tidy tables, with the workload's columns and the provider's name in `contender`."""

    samples: pd.DataFrame
    checks: pd.DataFrame


class Suite:
    """The providers that a notebook compares. One that is missing, wrong or fails is left out, with the reason.

    Our own code is excused only for a lack of memory: any other error of ours raises.

    Parameters
    ----------
    run : Run
    providers : list of Provider
        In the order of the tables' rows.

    Examples
    --------
    >>> suite = Suite(run, [Ours(), NumPy()])  # doctest: +SKIP
    >>> samples, checks = suite.measure(Sort, [Length(1000), Length(10**6)], samples=20)  # doctest: +SKIP
    """

    def __init__(self, run: Run, providers: Sequence[Provider] = ()) -> None:
        self.run = run
        self.providers: dict[str, Any] = {}  # those that loaded
        self._from_functions = (providers[0] if providers else Provider).from_functions
        self._added: dict[str, set[str]] = {}  # the operations of each of the reader's providers
        self._shown: set[tuple[str, str]] = set()  # their failures in this `measure`
        self._wrong: set[str] = set()  # those that have failed a check, so that passing another proves nothing
        self._remotes: dict[str, RemoteEntry] = {}
        self.left_out: dict[tuple[str, str], str] = {}  # reasons by name and case; no case stands for all
        self._benchmark: object = None  # the one being run
        self._tried_by: dict[tuple[str, str], object] = {}  # so that only the same benchmark takes a reason back
        self._needed: set[str] = set()  # those whose lack of memory makes `largest` step down
        if run.on_gpu:
            torch.cuda.set_device(run.device)  # the peers launch on the current GPU
        names = [provider.name for provider in providers]
        if not all(names) or len(set(names)) < len(names):
            raise ValueError(f"providers: each needs a name of its own, got {names}")
        for provider in providers:
            self.attempt(provider.name, "", self.load, provider)

    def __repr__(self) -> str:
        absent = [f"Left out: {name} {reason}." for (name, case), reason in self.left_out.items() if not case]
        return "\n".join([f"Providers: {'; '.join(self.providers)}.", *absent])

    def add(self, name: str, **functions: Callable[..., Any]) -> None:
        """Make plain functions a provider, "yours (NAME)", in place of an earlier one of that name.

        It joins each later `measure` of its operations, and is checked and timed like the rest, until it fails a check.

        Parameters
        ----------
        name : str
        **functions
            By the study's name for the operation, as in `suite.add("mine", assign=my_assign)`.
        """
        if not (isinstance(name, str) and name and functions and all(map(callable, functions.values()))):
            raise TypeError('add takes a name and a function for an operation, as in add("mine", assign=my_assign)')
        provider = self._from_functions(f"{style.YOURS} ({name})", **functions)
        self._added[provider.name] = set(functions)
        self._wrong.discard(provider.name)
        self.left_out = {key: reason for key, reason in self.left_out.items() if key[0] != provider.name}
        self.attempt(provider.name, "", self.load, provider)

    def measure(
        self,
        benchmark: MakeBenchmark[W],
        workloads: Iterable[W] | Mapping[W, Iterable[str]],
        providers: Iterable[str] | None = None,
        *,
        timed: bool = True,
        **options: Any,
    ) -> Measurements:
        """On each workload, check every provider against the reference, then time those that passed, interleaved.

        Parameters
        ----------
        benchmark : subclass of Benchmark
            Or a `functools.partial` of one, for arguments of its own.
        workloads : list of Workload, or dict
            A dict gives the names of the providers for each.
        providers : list of str, optional
            The names of those to run. By default, all. Those from `add` go wherever any other is wanted.
        timed : bool
            False only checks.
        **options
            For the benchmark's `time`: `clock`, and the options of `kernelproof.lab.measure`.

        Returns
        -------
        samples, checks : DataFrame
        """
        wanted, parts = set(self.providers if providers is None else providers), []
        self._benchmark = getattr(benchmark, "func", benchmark)
        operation, self._shown = getattr(self._benchmark, "operation", ""), set()
        yours = {name for name, operations in self._added.items() if operation in operations}
        for workload in workloads:
            names = wanted & set(workloads[workload]) if isinstance(workloads, Mapping) else wanted
            joining = yours - self._wrong if timed else yours
            names = names - set(self._added) | (joining if names else set())
            chosen = [p for name, p in self.providers.items() if name in names and p.supports(workload)]
            make = partial(benchmark, workload, self.run.device, self.run.seed)
            if chosen and (part := self.attempt(INPUTS, workload, self._measure, make, chosen, timed, options)):
                parts.append(part)
            self.release()
        samples = join(part.samples[~part.samples["contender"].isin(self._wrong)] for part in parts)
        return Measurements(samples, join(part.checks for part in parts))

    def largest(self, sizes: Sequence[S], action: Callable[[S], T], *, needs: Iterable[str]) -> tuple[S, T]:
        """Measure at the first of `sizes` at which the data and the providers that a claim needs all fit in memory.

        Parameters
        ----------
        sizes : list
            Workloads, or whatever `action` makes them from, the largest first. At the last, whoever runs out of memory
            is left out as usual, so a size that must not shrink is a list of one.
        action : callable
            Takes a size, as in `lambda case: suite.measure(Sort, [case])`. It is abandoned at the first that is too
            large, and nothing that was left out there is remembered.
        needs : list of str
            The names of the design and its baselines.

        Returns
        -------
        size, result
        """
        before, needed = (self.left_out, self._tried_by), {INPUTS, *needs}

        def attempt(index: int) -> T:
            self.left_out, self._tried_by = before[0].copy(), before[1].copy()
            self._needed = needed if index < len(sizes) - 1 else set()
            try:
                return action(sizes[index])
            finally:
                self._needed = set()

        index, result = sizing.largest(range(len(sizes)), attempt, self.run.device)
        for (name, case), reason in self.left_out.items():
            if name in needed and reason == OUT_OF_MEMORY and (name, case) not in before[0]:
                display.error(f"{case} does not fit: {name} {reason}, and no smaller size may stand in for it.")
        return sizes[index], result

    def attempt(self, name: str, case: object, action: Callable[..., T], *arguments: Any) -> T | None:
        """`action(*arguments)`, or None with the reason kept."""
        key = name, str(case)
        if key not in self.left_out or self._tried_by.get(key, self._benchmark) == self._benchmark:
            self.left_out.pop(key, None)
            self._tried_by[key] = self._benchmark
        try:
            return action(*arguments)
        except Unavailable as error:
            reason, details = str(error), ""
        except Exception as error:  # a peer's compiler or bindings can raise anything
            if sizing.is_out_of_memory(error) and name not in self._needed:
                reason, details = OUT_OF_MEMORY, ""
            elif sizing.is_out_of_memory(error) or name == INPUTS or name.startswith(style.OURS):
                raise
            else:
                reason, details = describe(error), "" if isinstance(error, Mismatch) else _own_traceback(error)
                self._wrong |= {name} & set(self._added) if isinstance(error, Mismatch) else set()
        if name in self._added and (name, reason) not in self._shown:
            self._shown.add((name, reason))
            display.error(f"Not timed{f' at {case}' if case else ''}: {name} {reason}.\n{details}".strip())
        self.leave_out(name, case, reason)
        if reason == OUT_OF_MEMORY:
            sizing.reclaim(self.run.device)
        self.release()
        return None

    def leave_out(self, name: str, case: object, reason: str) -> None:
        self.left_out[name, str(case)] = reason

    def ran_out_of_memory(self, case: object, *names: str) -> bool:
        """Whether the data did on this case, or any of these providers."""
        return any(self.left_out.get((name, str(case))) == OUT_OF_MEMORY for name in (*names, INPUTS))

    def release(self) -> None:
        """Hand torch's cached blocks back, since FAISS, cuML and other processes cannot draw on them."""
        if self.run.on_gpu:
            torch.cuda.empty_cache()

    def reason(self, case: object, *names: str) -> str:
        """Why these providers have no figure for this case."""
        found = [
            f"{name} {reason}" + (f" at {where}" if where else "")
            for (name, where), reason in self.left_out.items()
            if name in (*names, INPUTS) and where in ("", str(case))
        ]
        return "; ".join(found) or f"this run's profile or parameters leave out {case}"

    def judge(
        self,
        claim: str,
        design: Estimate | float | None,
        *,
        case: object,
        needs: Iterable[str],
        ours: Estimate | float | None = None,
        **conditions: Any,
    ) -> None:
        """`Run.judge` on the code of the first of `needs`. Without `design`, it says why they missed `case`."""
        if design is None:
            self.run.not_tested(claim, self.reason(case, *needs), ours=ours)
        else:
            conditions.setdefault("code", getattr(self.providers.get(next(iter(needs), "")), "code", ""))
            self.run.judge(claim, design, ours=ours, **conditions)

    def deciding(self, rows: pd.DataFrame, names: Sequence[str]) -> str:
        """The first of these, such as a release and its rebuild, that has rows. If none has, the first that loaded."""
        return min(names, key=lambda name: (not has(rows, name), name not in self.providers))

    def judge_speedup(
        self,
        claim: str,
        samples: pd.DataFrame,
        case: object,
        design: str | Sequence[str],
        *,
        over: str,
        ours: str = style.OURS,
        **conditions: Any,
    ) -> None:
        """`judge` for the speed-up on one workload of `design`, or the `deciding` one of several, and of `ours`."""
        rows = select(samples, **case.columns()) if isinstance(case, Workload) else select(samples, case=case)
        design = design if isinstance(design, str) else self.deciding(rows, design)
        theirs, own = (speedup_if_timed(rows, name, over) for name in (design, ours))
        self.judge(claim, theirs, case=case, needs=(design, over), ours=own, **conditions)

    def show_left_out(self) -> None:
        """Store and show everything that could not be measured."""
        rows = [(name, case or "all", reason) for (name, case), reason in self.left_out.items()]
        used = {name for name, case in self._tried_by if case} | {name for name, _ in self.left_out}
        rows += [(name, "all", "was given no workload") for name in self.providers if name not in used]
        table = self.run.add_table("left_out", pd.DataFrame(rows, columns=["left out", "case", "reason"]))
        if rows:
            display.table(table)

    def load(self, provider: Provider) -> None:
        """Call it again after changing a provider that has a process of its own, which holds a copy."""
        if provider.needs_gpu and not self.run.on_gpu:
            raise Unavailable("needs a GPU")
        if provider.process:
            remote = self._remotes[provider.name] = RemoteEntry(provider, self.run.device)
            for package, version in remote.versions.items():
                self.run.record_package(f"{package} ({provider.name})", version)
        else:
            provider.import_and_load(self.run.device, self.run.peer)
        self.providers[provider.name] = provider

    def _measure(
        self, make: Callable[[], Benchmark[Any]], providers: list[Provider], timed: bool, options: dict[str, Any]
    ) -> Measurements:
        benchmark, checks = make(), {}
        workload = benchmark.workload

        def enter(provider: Provider) -> Entry:
            remote = self._remotes.get(provider.name)
            entry, row = remote.enter(make) if remote else Entry(benchmark, provider), None
            try:
                row = entry.apply(type(benchmark).check) or {}
            except Mismatch as error:
                row = error.row
                error.add_note(f"Checking {provider.name} at {workload}")
                raise
            finally:
                if row is not None:
                    checks[provider.name] = {**workload.columns(), "contender": provider.name, **row}
            return entry

        def time(entries: dict[str, Entry], own_options: Mapping[str, Any]) -> pd.DataFrame | None:
            return benchmark.time(entries, **{**options, **own_options}) if entries and timed else None

        def interleaved(entries: dict[str, Entry]) -> pd.DataFrame | None:
            try:
                return time(entries, {})
            except Exception as error:  # timing each alone shows whose it was
                traceback.clear_frames(error.__traceback__)  # or they would hold what the failed call had allocated
                rest = {n: e for n, e in entries.items() if self.attempt(n, workload, time, {n: e}, {}) is not None}
                if rest == entries:
                    raise
            return time(rest, {})

        def alone(provider: Provider) -> pd.DataFrame | None:
            self.release()
            return time({provider.name: enter(provider)}, provider.timer_options)

        apart = [provider for provider in providers if provider.timed_alone or benchmark.timed_alone]
        try:
            shared = ((p.name, self.attempt(p.name, workload, enter, p)) for p in providers if p not in apart)
            parts = [interleaved({name: entry for name, entry in shared if entry})]
            parts += [self.attempt(p.name, workload, alone, p) for p in apart]
        finally:
            for remote in self._remotes.values():
                remote.leave()
        return Measurements(join(parts), pd.DataFrame(checks.values()))


def _own_traceback(error: BaseException) -> str:
    """The whole message, after the lines of the notebook's cells that led to it. Triton wraps an error in another."""
    stack = traceback.walk_tb(error.__traceback__)
    frames = [(frame, line) for frame, line in stack if frame.f_globals.get("__name__") == "__main__"]
    lines = [f"{frame.name}, line {frame.lineno}: {frame.line}\n" for frame in traceback.StackSummary.extract(frames)]
    cause = _own_traceback(error.__cause__) if error.__cause__ else ""
    return "".join([cause, *lines, *traceback.format_exception_only(error)])


def describe(error: Exception) -> str:
    """A reason that follows a provider's name. Results are shared, so it keeps no folder names."""
    message = re.sub(r"(?<![\w.])(/[^\s/]+)+/", "", str(error).strip().partition("\n")[0])[:160]
    failure = "failed its check" if isinstance(error, Mismatch) else f"failed with {type(error).__name__}"
    return failure + (f" ({message})" if message else "")
