"""Run a sweep's points one at a time, as the terminal shows it, and store what they add up to."""

import os
import shutil
import time
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table

from kernelproof.lab import style
from kernelproof.lab.names import suggestion
from kernelproof.lab.project import REFERENCE
from kernelproof.lab.results import Results, provenance, saving
from kernelproof.lab.results.store import read_folder, replace_folder
from kernelproof.lab.runner import terminal
from kernelproof.lab.runner.jobs import run_job
from kernelproof.lab.runner.kernel import interrupt_on_termination
from kernelproof.lab.sweep.figure import draw
from kernelproof.lab.sweep.gather import gather
from kernelproof.lab.sweep.layout import NAME, NOT_RUN, OK, column_of
from kernelproof.lab.sweep.plan import Sweep
from kernelproof.lab.sweep.storage import folder_for

_MOST_ROWS_SHOWN = 60


def run_sweep(sweep: Sweep, *, resume: bool = False) -> int:
    """Returns the exit status: 1 if a point has no results. After Ctrl-C, what is finished is stored all the same."""
    console, start, count = terminal.open_console(), time.perf_counter(), len(sweep.points)
    name, has_figure = sweep.folder, False
    with saving.lock_label(sweep.project, sweep.label):
        _prepare_workspace(sweep)
        heading = f"Sweep of {sweep.notebook.stem}, {count} point{'s' * (count > 1)}. Label {sweep.label}"
        console.print(f"{heading}, {sweep.profile} profile. {provenance.describe(sweep.machine)}.", soft_wrap=True)
        with interrupt_on_termination():
            try:
                for number, point in enumerate(sweep.points, start=1):
                    work = partial(run_job, point.plan, point.job, resume=resume)
                    terminal.follow(console, f"[{number}/{count}] {point}", point.job.cells, work)
            finally:
                results = gather(sweep)
                if (results.tables[NAME]["status"] != NOT_RUN).any():  # else an earlier sweep's results may stay
                    name = folder_for(sweep, results, resume=resume)
                    has_figure = _store(console, sweep, name, results)
    _print_measurements(console, sweep, results)
    status = _print_problems(console, sweep, results)
    if name != sweep.folder:
        console.print(f"{sweep.folder} holds another sweep, which is kept. This one is {name}.", soft_wrap=True)
    table, figure = (folder(sweep.label) / name for folder in (sweep.project.results, sweep.project.figures))
    console.print(f"Table: {os.path.relpath(table / f'{NAME}.csv')}", soft_wrap=True)
    drawn = os.path.relpath(figure / f"{NAME}.png") if has_figure else "none, as no point measured anything"
    console.print(f"Figure: {drawn}", soft_wrap=True)
    terminal.print_total_time(console, start)
    return status


def _prepare_workspace(sweep: Sweep) -> None:
    """With copies of what the notebook reads from a project."""
    project, workspace, notebook = sweep.project, sweep.workspace, sweep.notebook
    for source in (project.claims, notebook):
        folder = workspace.root / ("notebooks" if source == notebook else "data")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / source.name)
    for recorded, copy in ((project.results, "data/results"), (project.figures, "figures")):
        if files := read_folder(recorded(REFERENCE) / notebook.stem):  # shown where there is no GPU
            replace_folder(workspace.root / copy / REFERENCE / notebook.stem, files)


def _store(console: Console, sweep: Sweep, name: str, results: Results) -> bool:
    """The table is stored even if the drawing fails. Returns whether there is a figure."""
    named, png = Results(results.manifest | {"notebook": name}, results.tables), None
    try:
        png = style.render(draw, named)
    finally:
        if kept := saving.save(sweep.project, sweep.label, name, named, {f"{NAME}.png": png} if png else {}):
            console.print(saving.backup_note(kept), soft_wrap=True)
    return png is not None


def _print_measurements(console: Console, sweep: Sweep, results: Results) -> None:
    rows = results.tables[NAME].dropna(subset="value")
    if rows.empty or len(rows) > _MOST_ROWS_SHOWN:
        return
    names = [*map(column_of, sweep.grid), *(name for name in ("case", "contender", "measure") if rows[name].any())]
    table = Table(*names, "value", "95% interval", box=box.SIMPLE_HEAD)
    for row in rows.to_dict("records"):
        interval = f"{row['low']:.4g} to {row['high']:.4g}" if row["low"] < row["high"] else ""
        table.add_row(*(str(row[name]) for name in names), f"{row['value']:.4g} {row['unit']}", interval)
    console.print(table)


def _print_problems(console: Console, sweep: Sweep, results: Results) -> int:
    """Returns the exit status."""
    description, table = results.manifest[NAME], results.tables[NAME]
    lost = table[table["status"] != OK].drop_duplicates("point")
    problems = []
    for number, status in zip(lost["point"], lost["status"], strict=True):
        point = sweep.points[number - 1]
        log = os.path.relpath(sweep.workspace.runs(point.plan.label) / f"{point.job.name}.log")
        problems.append(f"{point}: {status}; see {log}")
    if problems:
        problems.append(f"{len(lost)} of {len(sweep.points)} points have no results.")
    if others := [name for name in description["available_tables"] if name not in description["tables"]]:
        gathered = ", ".join(description["tables"]) or "nothing"
        console.print(
            f"Gathered {gathered}. --resume --table NAME gathers another: {', '.join(others)}", soft_wrap=True
        )
    if sweep.table and description["available_tables"] and sweep.table not in description["tables"]:
        hint = suggestion(sweep.table, description["available_tables"])
        problems.append(f"No point stored numbers in a table named {sweep.table}. {hint}".rstrip())
    for problem in problems:
        console.print(problem, style="red", soft_wrap=True)
    return 1 if problems else 0
