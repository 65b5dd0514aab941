"""Redraw a label's figures and write its tables, from stored results. What goes wrong with one spares the rest."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kernelproof.gpu.files import written_whole
from kernelproof.lab import canvas, images, overview, scorecard, style, sweep, tables
from kernelproof.lab.digests import digest
from kernelproof.lab.project import SCORECARD, Project
from kernelproof.lab.results import Results
from kernelproof.lab.sweep.layout import PREFIX as SWEEP_PREFIX
from kernelproof.lab.workers import Failure, spread

FORMATS = (*images.FORMATS, *tables.FORMATS)


@dataclass(frozen=True)
class Exhibits:
    """What is shown of one folder of results."""

    figures: Mapping[str, style.Draw]
    claims: Mapping[str, str] = field(default_factory=dict)  # the figure of each claim that the first does not show
    tables: Mapping[str, Callable[[pd.DataFrame], pd.DataFrame] | None] = field(default_factory=dict)
    """In place of `digest`. None leaves out a table that only feeds a figure."""


class Outcome(NamedTuple):
    name: str  # NOTEBOOK, NOTEBOOK/FIGURE or NOTEBOOK/TABLE
    files: Sequence[Path] = ()
    problem: str = ""


def exhibits(gallery: Mapping[str, Exhibits], folder: str) -> Exhibits:
    """A notebook of the user's own is not in the gallery, and has only tables."""
    if folder.startswith(SWEEP_PREFIX):
        return Exhibits({sweep.NAME: sweep.draw})
    return gallery.get(folder, Exhibits({}))


def load(project: Project, label: str, gallery: Mapping[str, Exhibits]) -> dict[str, Results | str]:
    """For each notebook and sweep, its results or why it has none. The scorecard is judged afresh from the others."""
    folders = (path.name for path in project.results(label).glob("[!.]*") if path.is_dir())
    names = sorted({*gallery, *folders} - {SCORECARD})
    stored = {name: scorecard.current(project, label, name) for name in names}
    return {SCORECARD: scorecard.of_results(project, label, stored), **stored}


def write(
    stored: Mapping[str, Results | str],
    gallery: Mapping[str, Exhibits],
    folder: Path,
    look: str,
    formats: Sequence[str],
) -> Iterator[Outcome]:
    """Figures go to FOLDER/LOOK/NOTEBOOK/, and tables to FOLDER/tables/NOTEBOOK/."""
    pictures, texts = ([kind for kind in formats if kind in known] for known in (images.FORMATS, tables.FORMATS))
    jobs: list[tuple[str, Callable[[], list[Path]]]] = []
    for notebook, results in stored.items():
        if isinstance(results, str):
            yield Outcome(notebook, problem=results)
            continue
        shown = exhibits(gallery, notebook)
        for name, draw in shown.figures.items() if pictures else ():
            job = partial(_write_figure, draw, results, canvas.STYLES[look], pictures, folder / look / notebook, name)
            jobs.append((f"{notebook}/{name}", job))
        for name in results.tables if texts else ():
            if present := shown.tables.get(name, digest):
                job = partial(_write_table, present, results, notebook, texts, folder / "tables" / notebook, name)
                jobs.append((f"{notebook}/{name}", job))
    for (name, _), done in zip(jobs, spread([job for _, job in jobs]), strict=True):
        yield Outcome(name, problem=f"{name}: {done.cause}") if isinstance(done, Failure) else Outcome(name, done)


def save(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path) as file:
        file.write(content)
    return path


def _write_figure(
    draw: style.Draw, results: Results, on: canvas.Canvas, formats: Sequence[str], folder: Path, name: str
) -> list[Path]:
    pages = style.pages(draw, results, on, lambda figure: {kind: images.FORMATS[kind](figure) for kind in formats})
    files = {
        f"{name}{f'-{number}' if number > 1 else ''}.{kind}": content
        for number, page in enumerate(pages, start=1)
        for kind, content in page.items()
    }
    return _replace(folder, rf"{re.escape(name)}(-\d+)?\.({'|'.join(formats)})", files)


def _write_table(
    present: Callable[[pd.DataFrame], pd.DataFrame],
    results: Results,
    notebook: str,
    formats: Sequence[str],
    folder: Path,
    name: str,
) -> list[Path]:
    if Path(name).name != name:
        raise ValueError("a table's name must be a file's name")
    files = {}
    if not results.tables[name].empty:
        table = present(results.tables[name])
        source = (
            " ".join(f"{m}." for m in overview.machines(results))
            if notebook == SCORECARD
            else style.provenance(results)
        )
        caption = f"{notebook}, {name}. Label {results.manifest['label']}. {source}"
        files = {f"{name}.{kind}": tables.FORMATS[kind](table, caption).encode(errors="replace") for kind in formats}
    return _replace(folder, rf"{re.escape(name)}\.({'|'.join(formats)})", files)


def _replace(folder: Path, pattern: str, files: Mapping[str, bytes]) -> list[Path]:
    """Write these files, and remove the pages of an earlier export that would now mislead."""
    written = [save(folder / name, content) for name, content in files.items()]
    for path in folder.glob("*"):
        if path.name not in files and re.fullmatch(pattern, path.name):
            path.unlink()
    return written
