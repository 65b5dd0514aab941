"""What a label exports: its stored results, and the figures and tables that each notebook declares."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from kernelproof.lab import style, sweep
from kernelproof.lab.claims import scorecard
from kernelproof.lab.export.notebook_source import Call, calls, looks
from kernelproof.lab.export.summaries import summarise, without_empty_columns
from kernelproof.lab.plotting.canvas import Canvas
from kernelproof.lab.project import SCORECARD, Project, check_name
from kernelproof.lab.results import Results
from kernelproof.lab.sweep.layout import PREFIX as SWEEP_PREFIX

T = TypeVar("T")
Present = Callable[[pd.DataFrame], pd.DataFrame]


class FigureSpec(NamedTuple):
    draw: style.Draw | str  # text says why it cannot be redrawn
    claims: Sequence[str] = ()
    png: Path | None = None  # as the notebook saved it, for when it cannot be redrawn

    def pages(self, results: Results, on: Canvas, save: Callable[[Figure], T]) -> list[T]:
        if isinstance(self.draw, str):
            raise ValueError(self.draw)
        return style.pages(self.draw, results, on, save)

    @property
    def is_png_only(self) -> bool:
        """Then using the PNG is no failure, as it is when `draw` raises."""
        return isinstance(self.draw, str) and self.png is not None


def folders(project: Project, label: str) -> list[str]:
    stored = (path.name for path in project.results(label).glob("[!.]*") if path.is_dir())
    return sorted({*(path.stem for path in project.notebooks()), *stored, SCORECARD})


def load(project: Project, label: str, only: Collection[str] | None = None) -> dict[str, Results | str]:
    """For each notebook and sweep, its results or why it has none. The scorecard is evaluated afresh from the rest."""
    names = folders(project, label) if only is None else only
    stored = {name: scorecard.current(project, label, name) for name in names if name != SCORECARD}
    return {SCORECARD: scorecard.evaluate(project, label, stored), **stored} if SCORECARD in names else stored


def figures(project: Project, label: str, folder: str) -> dict[str, FigureSpec]:
    """The notebook's `run.figure` calls in order, then any other figure that it saved under this label."""
    found = {sweep.NAME: FigureSpec(sweep.draw)} if folder.startswith(SWEEP_PREFIX) else {}
    for name, call in _named_calls(project, folder, "figure").items():
        try:
            found[name] = FigureSpec(call.argument("draw", 1), call.argument("claims", default=()))
        except ValueError as error:
            found[name] = FigureSpec(str(error))
    undeclared = FigureSpec(f"no `run.figure` in notebooks/{folder}.ipynb spells out its name")
    if folder != SCORECARD:  # whose saved figures may show earlier verdicts
        for png in sorted((project.figures(label) / folder).glob("[!.]*.png")):
            found[png.stem] = found.get(png.stem, undeclared)._replace(png=png)
    return found


def tables(project: Project, folder: str, results: Results) -> dict[str, Present]:
    """How to present each table that is exported, as `run.add_table(..., export=...)` says."""
    # Quoted numbers, which under our caption would pass for measurements. Only earlier releases stored reference_ms.
    quoted = ["published", *(name for name, table in results.tables.items() if "reference_ms" in table)]
    chosen: dict[str, Present | bool] = dict.fromkeys(quoted, False)
    if folder.startswith(SWEEP_PREFIX):
        chosen[sweep.NAME] = _without_remarks
    for name, call in _named_calls(project, folder, "add_table").items():
        with suppress(ValueError):  # it is then summarised like any other
            chosen[name] = call.argument("export", default=chosen.get(name, True))
    return {name: how if callable(how) else summarise for name in results.tables if (how := chosen.get(name, True))}


def _named_calls(project: Project, notebook: str, method: str) -> Mapping[str, Call]:
    """By the figure's or table's name. Stored results only choose among the project's own notebooks."""
    named = {}
    for path in (path for path in project.notebooks() if path.stem == notebook):
        with suppress(OSError, LookupError, TypeError, ValueError):  # not a notebook
            style.LOOKS.update(looks(path))  # as defining its providers did when it ran
            for call in calls(path, method):
                with suppress(ValueError):  # a name that the notebook computes
                    named[check_name(method, call.argument("name", 0))] = call
    return named


def _without_remarks(points: pd.DataFrame) -> pd.DataFrame:
    """A sweep repeats who was left out in every row, and that would fill the page."""
    return without_empty_columns(points.drop(columns="left_out", errors="ignore"))
