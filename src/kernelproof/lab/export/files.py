"""Redraw a label's figures and write its tables, from stored results. What goes wrong with one spares the rest."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kernelproof._utils.io import atomic_write
from kernelproof.lab import style, tables
from kernelproof.lab.claims import overview
from kernelproof.lab.export.digests import digest
from kernelproof.lab.export.exhibits import Exhibits, exhibits_of
from kernelproof.lab.export.workers import Failure, spread
from kernelproof.lab.plotting import canvas, images
from kernelproof.lab.project import SCORECARD
from kernelproof.lab.results import Results

FORMATS = (*images.FORMATS, *tables.FORMATS)
_PUBLISHED = "published"  # a paper's numbers, kept for a figure; under our caption they would pass for measurements


class Outcome(NamedTuple):
    name: str  # NOTEBOOK, NOTEBOOK/FIGURE or NOTEBOOK/TABLE
    files: Sequence[Path] = ()
    problem: str = ""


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
        shown = exhibits_of(gallery, notebook)
        for name, draw in shown.figures.items() if pictures else ():
            job = partial(_write_figure, draw, results, canvas.STYLES[look], pictures, folder / look / notebook, name)
            jobs.append((f"{notebook}/{name}", job))
        for name in results.tables if texts else ():
            if present := shown.tables.get(name, None if name == _PUBLISHED else digest):
                job = partial(_write_table, present, results, notebook, texts, folder / "tables" / notebook, name)
                jobs.append((f"{notebook}/{name}", job))
    for (name, _), done in zip(jobs, spread([job for _, job in jobs]), strict=True):
        yield Outcome(name, problem=f"{name}: {done.cause}") if isinstance(done, Failure) else Outcome(name, done)


def save(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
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
        caption = " ".join([f"{notebook}, {name}. Label {results.manifest['label']}.", source, *results.fallbacks])
        files = {f"{name}.{kind}": tables.FORMATS[kind](table, caption).encode(errors="replace") for kind in formats}
    return _replace(folder, rf"{re.escape(name)}\.({'|'.join(formats)})", files)


def _replace(folder: Path, pattern: str, files: Mapping[str, bytes]) -> list[Path]:
    """Write these files, and remove the pages of an earlier export that would now mislead."""
    written = [save(folder / name, content) for name, content in files.items()]
    for path in folder.glob("*"):
        if path.name not in files and re.fullmatch(pattern, path.name):
            path.unlink()
    return written
