"""How long a new user waits for the first labels, and what the heuristic's choice costs afterwards."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kernelproof.lab import Estimate, Mismatch, Process, Suite, speedup, style
from kernelproof.lab.bench.tidy import has, join, select
from kernelproof.lab.bench.worker import Worker
from kernelproof.studies.flash_kmeans import cold_start
from kernelproof.studies.flash_kmeans.providers import Autotuned, FlashKMeans
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, DTYPES, MI, Case, Shape

PAPER = Shape(8 * MI, 65_536, 128)
CLAIMS = "flash_kmeans.first_result", "flash_kmeans.heuristic_loss"
CACHES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
CORES_TO_OVERLAP = 8
QUICK_CONFIGS = 2
LIMIT_SECONDS = 1800


class FirstCalls(NamedTuple):
    steps: pd.DataFrame
    config: dict[str, int] | None  # the autotuner's choice
    overlapped: bool  # whether the autotuner ran while the others took their turns


def first_calls(suite: Suite, case: Case) -> FirstCalls:
    """Each provider in a fresh process, and on a GPU in a second one that finds the first one's caches.

    All load torch together, untimed, and are then timed in turn. The autotuner compiles on one core for far longer
    than the rest take together. So where there are cores to spare and its trial runs are short, it runs meanwhile.
    """
    run, jobs, rows, config = suite.run, {}, [], None
    for number, (name, provider) in enumerate(suite.providers.items()):
        jobs[name] = provider, str(number)
        if run.on_gpu and not provider.autotunes:
            jobs[f"{name.partition(' (')[0]}, caches filled"] = jobs[name]
    overlap = case.shape.operations <= ASSIGN.operations and run.machine["cpu"]["cores"] >= CORES_TO_OVERLAP
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(jobs)) as threads, ExitStack() as stack:
        workers, ready = {}, {}
        for name, (provider, caches) in jobs.items():
            own, empty = provider.process or Process(), {c: str(Path(folder, caches, c.lower())) for c in CACHES}
            process = Process(own.path, {**own.env, **empty})
            workers[name] = stack.enter_context(Worker(process))
            inputs: Any = *case.shape[:3], DTYPES[case.dtype], run.device, run.seed
            ready[name] = threads.submit(workers[name].call, cold_start.prepare, *inputs)
        wait(ready.values())

        def take_turn(name: str) -> dict[str, Any]:
            ready[name].result()  # raises what went wrong there
            report = workers[name].call(cold_start.first_calls, jobs[name][0].cold_import)
            workers[name].join()  # so that its caches are as a user's script would leave them
            return report

        early = {name: threads.submit(take_turn, name) for name in jobs if overlap and jobs[name][0].autotunes}
        for name, (provider, _) in jobs.items():
            with workers[name]:
                turn = early.get(name) or threads.submit(take_turn, name)
                report = suite.attempt(name, case, _checked_report, turn, provider.exact)
            if report:
                config = report.get("config", config)
                found = {column: report.get(column) for column in ("checked", "wrong", "configs")}
                for step, seconds in report["seconds"].items():
                    rows.append({**case.columns(), "contender": name, "step": step, "seconds": seconds, **found})
    return FirstCalls(join([pd.DataFrame(rows)]), config, bool(early))


def judge(suite: Suite, case: Case, first: FirstCalls, steady: pd.DataFrame) -> None:
    run, compared, reason = suite.run, (FlashKMeans.name, Autotuned.name), ""
    if not (has(first.steps, *compared) and has(steady, *compared)):
        reason = suite.reason(case, *compared)
    elif run.profile == "quick":
        reason = f"the quick profile lets the autotuner try only {QUICK_CONFIGS} configurations"
    if reason:
        for claim in CLAIMS:
            run.not_tested(claim, reason)
        return
    seconds = select(first.steps, step=cold_start.FIRST).set_index("contender")["seconds"]
    gains = seconds[Autotuned.name] / seconds
    gain, departures = gains[FlashKMeans.name], [*case.departure_from(PAPER), "one sample each, so no interval"]
    if first.overlapped:
        departures.append("the autotuner ran while the others took their turns")
    if case.shape.operations < PAPER.operations:
        reason = f"the ratio grows with the shape, and is {gain:.3g}× at {case.shape}; the paper's is {PAPER}"
        run.not_tested(CLAIMS[0], reason)
    else:
        run.judge(CLAIMS[0], gain, ours=gains.get(style.OURS), departures=departures)
    run.judge(CLAIMS[1], heuristic_loss(steady), departures=case.departure_from(PAPER))


def heuristic_loss(steady: pd.DataFrame) -> Estimate:
    """The heuristic's extra time as a share of the autotuned kernel's. Being faster is no loss."""
    return Estimate(*(max(0.0, bound - 1) for bound in speedup(steady, Autotuned.name, over=FlashKMeans.name)))


def _checked_report(turn: Future[dict[str, Any]], exact: bool) -> dict[str, Any]:
    if wait([turn], LIMIT_SECONDS).not_done:
        raise TimeoutError(f"no result within {LIMIT_SECONDS} s")
    if exact and turn.result()["wrong"]:
        raise Mismatch("its first assignment has wrong labels")
    return turn.result()
