"""A run as the terminal shows it: progress, a line per notebook, then the verdicts."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from kernelproof.lab.claims import scorecard
from kernelproof.lab.project import SCORECARD
from kernelproof.lab.results import Results, saving
from kernelproof.lab.runner import estimate, timings
from kernelproof.lab.runner.jobs import Job, Outcome
from kernelproof.lab.runner.kernel import interrupt_on_termination
from kernelproof.lab.runner.plan import Plan


def run_all(plan: Plan, *, resume: bool) -> int:
    """Returns the exit status: 1 if a notebook failed. A claim that fails is a result, not an error."""
    with command_console(plan) as console:
        console.print(str(plan))
        waiting = [job.name for job in plan.jobs if not (resume and job.is_current())]
        if expected := estimate.describe(waiting, plan.profile, plan.bandwidth, plan.machine["cpu"]["cores"]):
            console.print(expected)
        outcomes = {
            job.name: follow(console, f"[{number}/{len(plan.jobs)}] {job.name}", job, resume=resume)
            for number, job in enumerate(plan.jobs, start=1)
            if job.name != SCORECARD or plan.project.manifests(plan.label)  # or every other has failed
        }
        if plan.project.manifests(plan.label):
            _print_verdicts(console, plan, {name for name, outcome in outcomes.items() if not outcome.skipped})
        if failed := [name for name, outcome in outcomes.items() if outcome.error]:
            console.print(f"{len(failed)} of {len(outcomes)} notebooks failed: {', '.join(failed)}", style="red")
    return 1 if failed else 0


@contextmanager
def command_console(plan: Plan) -> Iterator[Console]:
    """Locks the label, lets SIGTERM clean up as Ctrl-C does, and prints the total time at the end."""
    console, start = Console(markup=False, highlight=False, emoji=False, soft_wrap=True), time.perf_counter()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 160
    with saving.lock_label(plan.project, plan.label, inheritable=True), interrupt_on_termination():
        yield console
    console.print("Total time: {} min {} s".format(*divmod(round(time.perf_counter() - start), 60)))


def follow(console: Console, heading: str, job: Job, *, resume: bool) -> Outcome:
    """Run the job with a progress bar, and say how it ended."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    if not console.is_terminal:
        console.print(f"{heading}: started")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(heading, total=job.notebook.code_cells)
        outcome = job.run(resume=resume, on_cell=partial(progress.advance, task))
    if outcome.error:
        console.print(f"{heading}: FAILED after {outcome.seconds:.0f} s: {outcome.error}", style="red")
    else:
        ending = "skipped, its results are current" if outcome.skipped else f"done in {outcome.seconds:.0f} s"
        console.print(f"{heading}: {ending}", *outcome.notes, sep="\n  ")
    return outcome


def _print_verdicts(console: Console, plan: Plan, ran: set[str]) -> None:
    """After `--only`, the chosen notebooks' timings and then only their verdicts."""
    chosen = {job.name: scorecard.current(plan.project, plan.label, job.name) for job in plan.jobs if plan.is_partial}
    chosen.pop(SCORECARD, None)
    for notebook, results in chosen.items():
        for timed in timings.tables(notebook, results, console.width) if isinstance(results, Results) else ():
            console.print(timed, soft_wrap=False)
    for name, table in scorecard.evaluate(plan.project, plan.label, chosen).tables.items():
        rows = table[table["notebook"].isin(list(chosen))] if chosen else table
        _print_table(console, rows, list(scorecard.COLUMNS[name]), ran)

    folders = (os.path.relpath(f(plan.label)) for f in (plan.project.results, plan.project.figures, plan.project.runs))
    console.print("Results: {}  Figures: {}  Executed notebooks and logs: {}".format(*folders))


def _print_table(console: Console, frame: pd.DataFrame, columns: list[str], ran: set[str]) -> None:
    """Reasons and departures repeat from row to row, so they become numbered notes."""
    if frame.empty:
        return
    table, notes = Table(*columns, "notes", box=box.SIMPLE_HEAD), dict[str, int]()
    for row in frame.to_dict("records"):
        earlier = row["date"] and row["notebook"] not in ran
        remarks = [row["reason"], row.get("code and card"), *row["departures"].split("; ")]
        remarks.append(f"from an earlier run, {row['date']}: {row['hardware']}" if earlier else "")
        numbers = [notes.setdefault(remark, len(notes) + 1) for remark in remarks if remark]
        table.add_row(*(row[column] for column in columns), " ".join(map(str, numbers)))
    console.print(table, soft_wrap=False)
    for remark, number in notes.items():
        console.print(f"  {number}. {remark}")
    console.print()
