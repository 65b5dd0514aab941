"""How long a new user waits for the first labels, and what the heuristic's choice costs afterwards."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import Contender, Estimate, Results, measure, speedup, style
from kernelproof.lab.bench.processes import child_environment
from kernelproof.lab.plotting.bar_charts import mark_speedups
from kernelproof.studies.flash_kmeans import figures, fresh_process, libraries, oracle, verdicts
from kernelproof.studies.flash_kmeans.fresh_process import FIRST, Job
from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup, join
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, MI, ON_A_CPU, Case, Shape

PAPER = Shape(8 * MI, 65_536, 128)
AUTOTUNED = f"{style.DESIGN}, autotuned"
OURS_WARM = f"{style.OURS}, caches filled"
DESIGN_WARM = f"{style.DESIGN}, caches filled"
CACHES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
CORES_TO_OVERLAP = 8
QUICK_CONFIGS = 2
LIMIT_SECONDS = 1800


class FirstCalls(NamedTuple):
    steps: pd.DataFrame
    config: dict[str, int] | None  # the autotuner's choice
    overlapped: bool  # whether the autotuner ran while the others took their turns


def default_case(lineup: Lineup, shape: Shape | None) -> Case:
    return Case(shape or ASSIGN) if lineup.run.on_gpu else Case(shape or ON_A_CPU, "fp32")


def first_calls(lineup: Lineup, case: Case) -> FirstCalls:
    """All processes load torch together, untimed, and are then timed in turn.

    The autotuner compiles on one core for far longer than the rest take together. So where there are cores to spare and
    its trial runs are short, the others take their turns meanwhile.
    """
    run = lineup.run
    jobs = {style.OURS: "kernelproof"}
    if run.on_gpu:
        jobs[OURS_WARM] = "kernelproof"
    if DESIGN in lineup.libraries:
        jobs |= {DESIGN: "heuristic", DESIGN_WARM: "heuristic", AUTOTUNED: "autotuned"}
    small = case.shape.operations <= ASSIGN.operations
    overlap = AUTOTUNED in jobs and small and run.machine["cpu"]["cores"] >= CORES_TO_OVERLAP
    most_configs = run.pick(quick=QUICK_CONFIGS, full=None)
    reports = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = {}
        for name, library in jobs.items():
            job = Job(library, case.shape, case.dtype, str(run.device), run.seed, most_configs)
            workers[name] = stack.enter_context(
                _worker(job, Path(folder, library))
            )  # a library's second finds its caches
        for worker in workers.values():
            worker.wait_until_ready()
        if overlap:
            workers[AUTOTUNED].start()
        for name, worker in workers.items():
            if report := lineup.attempt(name, case, worker.report):
                reports[name] = report
    if any(reports[name]["wrong"] for name in reports if name.startswith(style.OURS)):
        raise AssertionError(f"our first assignment has wrong labels at {case}")
    rows = [
        {**case.columns(), "contender": name, "step": step, "seconds": seconds}
        | {"checked": report["checked"], "wrong": report["wrong"], "configs": report.get("configs")}
        for name, report in reports.items()
        for step, seconds in report["seconds"].items()
    ]
    return FirstCalls(join([pd.DataFrame(rows)]), reports.get(AUTOTUNED, {}).get("config"), overlap)


def steady_state(lineup: Lineup, case: Case, config: dict[str, int] | None) -> pd.DataFrame:
    """The heuristic's kernel against the autotuner's choice, and ours, once all are compiled."""

    def time_all(x: torch.Tensor, c: torch.Tensor) -> pd.DataFrame:
        check = oracle.LabelCheck(x, c)
        entries = {**lineup.libraries, AUTOTUNED: libraries.flash_kmeans(config)}
        calls = {name: library.assign(x, c) for name, library in entries.items()}
        wrong = {name: check.wrong(call()) for name, call in calls.items()}
        contenders = {name: Contender(call, "events") for name, call in calls.items()}
        options: dict[str, Any] = {"samples": lineup.run.pick(quick=10, full=100), "budget": 1.0, "flush_l2": True}
        samples = measure(contenders, device=lineup.run.device, **options, **case.columns())
        return samples.assign(checked=check.checked, wrong=samples["contender"].map(wrong))

    data = lineup.data(case) if config else None
    return join([lineup.attempt(AUTOTUNED, case, time_all, *data) if data else None])


def judge(lineup: Lineup, case: Case, first: FirstCalls, steady: pd.DataFrame) -> None:
    run, steps = lineup.run, first.steps
    claims = ("flash_kmeans.first_result", "flash_kmeans.heuristic_loss")
    if not verdicts.has(steps, DESIGN, AUTOTUNED) or steady.empty:
        for claim in claims:
            run.not_tested(claim, lineup.reason(case, DESIGN, AUTOTUNED))
        return
    if run.profile == "quick":
        for claim in claims:
            run.not_tested(claim, f"the quick profile lets the autotuner try only {QUICK_CONFIGS} configurations")
        return
    seconds = steps[steps["step"] == FIRST].set_index("contender")["seconds"]
    shape = verdicts.other_shape(case, PAPER)
    departures = [*shape, "one sample each, so no interval"]
    if first.overlapped:
        departures.append("the autotuner ran while the others took their turns")
    gains = seconds[AUTOTUNED] / seconds
    if case.shape.operations < PAPER.operations:
        reason = f"the ratio grows with the shape, and is {gains[DESIGN]:.3g}× at {case.shape}; the paper's is {PAPER}"
        run.not_tested(claims[0], reason)
    else:
        run.judge(claims[0], gains[DESIGN], ours=gains.get(style.OURS), departures=departures)
    run.judge(claims[1], heuristic_loss(steady), departures=shape)


def heuristic_loss(steady: pd.DataFrame) -> Estimate:
    """The heuristic's extra time as a share of the autotuned kernel's. Being faster is no loss."""
    return Estimate(*(max(0.0, bound - 1) for bound in speedup(steady, AUTOTUNED, over=DESIGN)))


def draw(results: Results) -> Figure | None:
    steps = results.tables["steps"]
    if steps.empty:
        return None
    seconds = steps["seconds"]
    summary = steps.assign(case=steps["step"].str.capitalize().replace(" n$", " N", regex=True))
    summary = summary.assign(median=seconds, low=seconds, high=seconds)

    def mark(ax: Axes, case: str) -> None:
        if case == FIRST.capitalize():
            mark_speedups(ax, verdicts.of_case(summary, case), DESIGN, {AUTOTUNED: "flash_kmeans.first_result"})

    figure = figures.bar_panels(summary, "seconds", log=True, mark=mark)
    notes = f"The steps follow each other in a process, and are timed once. The paper's shape is {PAPER}."
    style.caption(figure, f"{results.hardware}. {steps['case'].iloc[0]}. {notes}")
    return figure


class _Worker:
    def __init__(self, process: subprocess.Popen[str], errors: Any) -> None:
        self._process, self._errors = process, errors
        self._started = False

    def wait_until_ready(self) -> None:
        """Also returns if the process has died, which `report` then explains."""
        for line in self._process.stdout or ():
            if line.strip() == fresh_process.READY:
                return

    def start(self) -> None:
        if self._process.stdin and not self._started:
            self._started = True
            with contextlib.suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), b"\n")

    def report(self) -> dict[str, Any]:
        self.start()
        try:
            output, _ = self._process.communicate(timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            raise TimeoutError(f"no result within {LIMIT_SECONDS} s") from None
        if self._process.returncode:
            self._errors.seek(0)
            lines = self._errors.read().strip().splitlines() or [f"exit status {self._process.returncode}"]
            raise (MemoryError if "OutOfMemoryError" in lines[-1] else RuntimeError)(
                "\n".join([lines[-1], *lines[:-1]])
            )
        return json.loads(output.splitlines()[-1])


@contextlib.contextmanager
def _worker(job: Job, caches: Path) -> Iterator[_Worker]:
    environment = child_environment() | {name: str(caches / name.lower()) for name in CACHES}
    command = [sys.executable, "-m", fresh_process.__name__, json.dumps(job)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, text=True, **pipes) as process,
    ):
        try:
            yield _Worker(process, errors)
        finally:
            process.kill()
