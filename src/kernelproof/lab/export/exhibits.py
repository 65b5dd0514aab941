"""What a label has to show: its stored results, and the figures and tables of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pandas as pd

from kernelproof.lab import style, sweep
from kernelproof.lab.claims import scorecard
from kernelproof.lab.export.digests import without_empty_columns
from kernelproof.lab.project import SCORECARD, Project
from kernelproof.lab.results import Results
from kernelproof.lab.sweep.layout import PREFIX as SWEEP_PREFIX


@dataclass(frozen=True)
class Exhibits:
    """What is shown of one folder of results."""

    figures: Mapping[str, style.Draw]
    claims: Mapping[str, str] = field(default_factory=dict)  # the figure of each claim that the first does not show
    tables: Mapping[str, Callable[[pd.DataFrame], pd.DataFrame] | None] = field(default_factory=dict)
    """In place of `digest`. None leaves out a table that only feeds a figure."""


def exhibits_of(gallery: Mapping[str, Exhibits], folder: str) -> Exhibits:
    """A notebook of the user's own is not in the gallery, and has only tables."""
    if folder.startswith(SWEEP_PREFIX):
        return Exhibits({sweep.NAME: sweep.draw}, tables={sweep.NAME: _without_remarks})
    return gallery.get(folder, Exhibits({}))


def folders(project: Project, label: str, gallery: Mapping[str, Exhibits]) -> list[str]:
    stored = (path.name for path in project.results(label).glob("[!.]*") if path.is_dir())
    return sorted({*gallery, *stored} - {SCORECARD})


def load(project: Project, label: str, gallery: Mapping[str, Exhibits]) -> dict[str, Results | str]:
    """For each notebook and sweep, its results or why it has none. The scorecard is judged afresh from the others."""
    stored = {name: scorecard.current(project, label, name) for name in folders(project, label, gallery)}
    return {SCORECARD: scorecard.of_results(project, label, stored), **stored}


def _without_remarks(points: pd.DataFrame) -> pd.DataFrame:
    """A sweep repeats who was left out in every row, and that would fill the page."""
    return without_empty_columns(points.drop(columns="left_out", errors="ignore"))
