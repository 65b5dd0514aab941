"""How long a new user waits for the first labels, and what the heuristic's choice costs afterwards."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from kernelproof.lab import Estimate, Mismatch, Process, Run, Suite, speedup, style
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.suite import INPUTS
from kernelproof.lab.bench.tidy import has, join, select
from kernelproof.lab.bench.worker import Worker
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.flash_kmeans import cards, cold_start
from kernelproof.studies.flash_kmeans.providers import Autotuned, FlashKMeans, KMeansProvider, Yours
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, GAUSSIAN, MI, Case, Shape

PAPER = Shape(8 * MI, 65_536, 128)
WAIT, LOSS = "flash_kmeans.first_result", "flash_kmeans.heuristic_loss"
OPT_IN = f"--only kmeans_first_result -p shape {PAPER.n},{PAPER.k},{PAPER.d}"
CACHES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
CORES_TO_OVERLAP = 8
LEAN = ASSIGN._replace(n=ASSIGN.n // 8)
QUICK_CONFIGS, LEAN_CONFIGS = 2, 3
PROCESS_BYTES = 1.5e9  # on the host, torch; on the card, a context and the check's temporaries
LIMIT_SECONDS = 1800  # at the default shape. It grows with the operations


class FirstCalls(NamedTuple):
    steps: pd.DataFrame
    config: dict[str, int] | None  # the autotuner's choice


def most_configs(run: Run) -> int | None:
    """Of the autotuner's list. Without tensor cores, each of its large tiles would compile for minutes."""
    return run.pick(
        quick=QUICK_CONFIGS, lean=LEAN_CONFIGS, full=LEAN_CONFIGS if cards.lacks_tensor_cores(run.device) else None
    )


def process_bytes(case: Case) -> float:
    """On the card: the points, three quarters of them again, and their squares."""
    return 3 * case.input_bytes + PROCESS_BYTES


def first_calls(suite: Suite, case: Case) -> FirstCalls:
    """Each provider in a fresh process, and on a GPU in a second one that finds the first one's caches.

    All load torch together, untimed, and are then timed in turn. The autotuner compiles on one core for far longer
    than the rest take together. So where there are cores to spare and its trial runs are short, it runs meanwhile.
    Where memory is short, each process starts only for its turn.
    """
    run, jobs, rows, config = suite.run, {}, [], None
    for number, (name, provider) in enumerate(suite.providers.items()):
        if getattr(provider, "tile", None) or (isinstance(provider, Yours) and "assign" not in provider.functions):
            continue  # a tile changes the kernel's speed, and not the wait
        jobs[name] = provider, str(number)
        if run.on_gpu and not provider.autotunes:
            jobs[f"{name if style.is_yours(name) else name.partition(' (')[0]}, caches filled"] = jobs[name]
    suite.release()
    together = len(jobs) <= min(sizing.room(run.device) / process_bytes(case), host_bytes() / PROCESS_BYTES)
    overlap = case.shape.operations <= ASSIGN.operations and run.machine["cpu"]["cores"] >= CORES_TO_OVERLAP
    limit = LIMIT_SECONDS * max(1, case.shape.operations / ASSIGN.operations)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(jobs)) as threads, ExitStack() as stack:
        workers: dict[str, Worker] = {}
        ready: dict[str, Future[None]] = {}
        saved = None
        if case.data != GAUSSIAN and not (saved := suite.attempt(INPUTS, case, _save, run, case, Path(folder))):
            jobs.clear()
        suite.release()

        def start(name: str) -> None:
            provider, caches = jobs[name]
            own, empty = provider.process or Process(), {c: str(Path(folder, caches, c.lower())) for c in CACHES}
            process = Process(own.path, {**own.env, **empty})
            workers[name] = stack.enter_context(Worker(process))
            inputs: Any = *case.shape[:3], DTYPES[case.dtype], run.device, run.seed, saved
            ready[name] = threads.submit(workers[name].call, cold_start.prepare, *inputs)

        for name in jobs if together else ():
            start(name)
        wait(ready.values())

        def take_turn(name: str) -> dict[str, Any]:
            ready[name].result()  # raises what went wrong there
            report = workers[name].call(cold_start.first_calls, jobs[name][0].cold_import)
            if not jobs[name][0].autotunes:  # so that its caches are as a user's script would leave them
                workers[name].join()
            return report

        early = {name: threads.submit(take_turn, name) for name in workers if overlap and jobs[name][0].autotunes}
        for name, (provider, _) in jobs.items():
            if not together:
                start(name)
            with workers[name]:
                turn = early.get(name) or threads.submit(take_turn, name)
                report = suite.attempt(name, case, _checked_report, turn, provider, limit)
            if report:
                config = report.get("config", config)
                found = {column: report.get(column) for column in ("checked", "wrong", "configs", "same_config")}
                for step, seconds in report["seconds"].items():
                    rows.append({**case.columns(), "contender": name, "step": step, "seconds": seconds, **found})
    return FirstCalls(join([pd.DataFrame(rows)]), config)


def judge(suite: Suite, case: Case, first: FirstCalls, steady: pd.DataFrame) -> None:
    """A tile is tuned for a real card, so an emulated architecture gives no verdict on the heuristic's."""
    _judge_as_timed(suite, case, first, steady)
    if suite.run.emulates_architecture:
        mixed = "under emulation, tiles are compiled for one architecture and timed on another, as on no real card"
        suite.run.not_tested(LOSS, mixed)


def _judge_as_timed(suite: Suite, case: Case, first: FirstCalls, steady: pd.DataFrame) -> None:
    """With the autotuner's list cut short, the wait says nothing, and a loss is only a lower bound."""
    run, compared = suite.run, (FlashKMeans.name, Autotuned.name)
    if not has(first.steps, *compared) or run.profile == "quick":
        quick = f"the quick profile lets the autotuner try only {QUICK_CONFIGS} configurations"
        for claim in WAIT, LOSS:
            run.not_tested(claim, quick if has(first.steps, *compared) else suite.reason(case, *compared))
        return
    firsts, elsewhere = select(first.steps, step=cold_start.FIRST).set_index("contender"), case.departure_from(PAPER)
    if count := most_configs(run):
        few = f"the autotuner tries only {count} of its configurations here"
        run.not_tested(WAIT, f"{few}. On a card with sm_80 or later, opt in with --profile full {OPT_IN}")
        loss = heuristic_loss(steady) if has(steady, *compared) else None
        if loss and (firsts["same_config"][Autotuned.name] or loss.low <= run.claims[LOSS].published):
            run.not_tested(LOSS, f"{few}, and none beats the heuristic's")
        else:
            notes = [f"{few}, so the loss may be greater", *elsewhere, "timed on the assignment alone"]
            suite.judge(LOSS, loss, case=case, needs=compared, departures=notes)
        return
    gains = firsts["seconds"][Autotuned.name] / firsts["seconds"]
    gain = gains[FlashKMeans.name]
    if case.shape.operations < PAPER.operations:
        smaller = f"the ratio grows with the shape, and is {gain:.3g}× at {case.shape}"
        run.not_tested(WAIT, f"{smaller}. The paper's takes minutes, so it is opt-in: {OPT_IN}")
    else:
        notes = [*elsewhere, "one sample each, at the paper's best shape"]
        suite.judge(WAIT, gain, case=case, needs=compared, ours=gains.get(style.OURS), departures=notes)
    if firsts["same_config"][Autotuned.name]:  # timing one kernel against itself would judge only the noise
        notes = [*elsewhere, "the autotuner chose the heuristic's own kernel"]
        suite.judge(LOSS, 0.0, case=case, needs=compared, departures=notes)
    else:
        loss = heuristic_loss(steady) if has(steady, *compared) else None
        suite.judge(LOSS, loss, case=case, needs=compared, departures=[*elsewhere, "timed on the assignment alone"])


def heuristic_loss(steady: pd.DataFrame) -> Estimate:
    """The heuristic's extra time as a share of the autotuned kernel's. Being faster is no loss."""
    return Estimate(*(max(0.0, bound - 1) for bound in speedup(steady, Autotuned.name, over=FlashKMeans.name)))


def _save(run: Run, case: Case, folder: Path) -> Path:
    torch.save(case.generate(run.device, run.seed), file := folder / "points.pt")
    return file


def _checked_report(turn: Future[dict[str, Any]], provider: KMeansProvider, limit: float) -> dict[str, Any]:
    if wait([turn], limit).not_done:
        raise TimeoutError(f"no result within {limit:g} s")
    report = turn.result()
    if (provider.exact and report["wrong"]) or (isinstance(provider, Yours) and report["beyond_rounding"]):
        raise Mismatch("its first assignment has wrong labels")
    return report
