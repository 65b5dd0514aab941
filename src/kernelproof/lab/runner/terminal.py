"""A run as the terminal shows it: progress, a line per notebook, then the verdicts."""

import os
import time
from collections.abc import Callable
from functools import partial

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from kernelproof.lab.claims import scorecard
from kernelproof.lab.results import saving
from kernelproof.lab.runner.jobs import Outcome, Plan, run_job
from kernelproof.lab.runner.kernel import interrupt_on_termination


def run_all(plan: Plan, *, resume: bool) -> int:
    """Returns the exit status: 1 if a notebook failed. A claim that fails is a result, not an error."""
    with saving.lock_label(plan.project, plan.label, inheritable=True), interrupt_on_termination():
        return _run_all(plan, resume)


def _run_all(plan: Plan, resume: bool) -> int:
    console, start = open_console(), time.perf_counter()
    console.print(f"Label {plan.label}, {plan.profile} profile. {plan.hardware}.")
    outcomes = []
    for number, job in enumerate(plan.jobs, start=1):
        work = partial(run_job, plan, job, resume=resume)
        outcomes.append(follow(console, f"[{number}/{len(plan.jobs)}] {job.name}", job.cells, work))

    ran = {outcome.notebook for outcome in outcomes if not outcome.skipped}
    claims, targets = scorecard.claims(plan.project, plan.label), scorecard.targets(plan.project, plan.label)
    _print_table(console, claims, ["claim", "published", "published design here", "verdict", "ours"], ran)
    _print_table(console, targets, ["our target", "goal", "measured", "verdict", "best peer"], ran)

    folders = (os.path.relpath(f(plan.label)) for f in (plan.project.results, plan.project.figures, plan.project.runs))
    console.print("Results: {}  Figures: {}  Executed notebooks and logs: {}".format(*folders), soft_wrap=True)
    failed = [outcome.notebook for outcome in outcomes if outcome.error]
    if failed:
        console.print(f"{len(failed)} of {len(outcomes)} notebooks failed: {', '.join(failed)}", style="red")
    print_total_time(console, start)
    return 1 if failed else 0


def open_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 160
    return console


def follow(console: Console, heading: str, cells: int, work: Callable[..., Outcome]) -> Outcome:
    """Show the progress of `work(on_cell=...)`, then how it ended."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    if not console.is_terminal:
        console.print(f"{heading}: started", soft_wrap=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        outcome = work(on_cell=partial(progress.advance, progress.add_task(heading, total=cells)))
    console.print(f"{heading}: {_ending(outcome)}", style="red" if outcome.error else None, soft_wrap=True)
    return outcome


def print_total_time(console: Console, start: float) -> None:
    console.print("Total time: {} min {} s".format(*divmod(round(time.perf_counter() - start), 60)))


def _ending(outcome: Outcome) -> str:
    if outcome.error:
        return f"FAILED after {outcome.seconds:.0f} s: {outcome.error}"
    ending = "skipped, its results are current" if outcome.skipped else f"done in {outcome.seconds:.0f} s"
    return "\n  ".join([ending, *outcome.notes])


def _print_table(console: Console, frame: pd.DataFrame, columns: list[str], ran: set[str]) -> None:
    """Reasons and departures repeat from row to row, so they become numbered notes."""
    if frame.empty:
        return
    table, notes = Table(*columns, "notes", box=box.SIMPLE_HEAD), dict[str, int]()
    for row in frame.to_dict("records"):
        earlier = row["date"] and row["notebook"] not in ran
        remarks = [row["reason"], *row["departures"].split("; ")]
        remarks.append(f"from an earlier run, {row['date']}: {row['hardware']}" if earlier else "")
        numbers = [notes.setdefault(remark, len(notes) + 1) for remark in remarks if remark]
        table.add_row(*(row[column] for column in columns), " ".join(map(str, numbers)))
    console.print(table)
    for remark, number in notes.items():
        console.print(f"  {number}. {remark}", soft_wrap=True)
    console.print()
