"""One run of one notebook: whether its results are current, and running it."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelproof.lab.datasets import fetch_from_hub
from kernelproof.lab.project import RECORDED, SCORECARD, Project
from kernelproof.lab.results import Results, inputs, saving
from kernelproof.lab.results.status import INTERRUPTED, RunStatus, created, load_status, save_status, status_file
from kernelproof.lab.runner import notebooks


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0.0
    error: str | None = None
    skipped: bool = False
    notes: Sequence[str] = ()  # for the terminal


@dataclass(frozen=True)
class Job:
    project: Project
    label: str
    notebook: notebooks.Notebook
    parameters: dict[str, Any]  # those that are given, with the profile and the label
    fingerprint: str

    @property
    def name(self) -> str:
        return self.notebook.path.stem

    def results(self) -> Results | None:
        """None if they cannot be read, since running the notebook again is the cure for that."""
        return saving.try_load(self.project.results(self.label) / self.name)

    def status(self) -> RunStatus | None:
        """Of the latest run, if that had this job's code, parameters, input files and machine."""
        status = load_status(self.project, self.label, self.name)
        return status if status and status.fingerprint == self.fingerprint else None

    def is_current(self) -> bool:
        """Whether `--resume` would skip it."""
        return bool((results := self.results()) and self._is_current(results))

    def run(self, *, resume: bool = False, on_cell: Callable[[], None] = lambda: None) -> Outcome:
        """Call with the label locked. The notebook's failure is reported in the outcome, and the disk's is raised."""
        project, label, name, before = self.project, self.label, self.name, self.results()
        if resume and before and self._is_current(before):
            return Outcome(skipped=True, notes=before.notes)

        executed, start = project.runs(label) / f"{name}.ipynb", time.perf_counter()
        executed.parent.mkdir(parents=True, exist_ok=True)
        save_status(project, label, name, RunStatus(self.fingerprint, INTERRUPTED, created(before)))
        try:
            error = notebooks.execute(project, self.notebook.path, executed, self.parameters, on_cell)
        except OSError:  # no fault of the notebook's, so its earlier results still count
            status_file(project, label, name).unlink(missing_ok=True)
            raise
        after = self.results()
        if not error and created(after) in (None, created(before)):
            error = f"it saved no results as {label}/{name}: give Run that name and `label`, and end with run.save()"
        if not error and label in RECORDED:
            error = notebooks.copy_outputs(executed, self.notebook.path, self._private_folders())
        save_status(project, label, name, RunStatus(self.fingerprint, error, created(after), self._revisions()))
        notes = after.notes if after and not error else []
        if after and not error and (backup := saving.backup_folder(project, label, name, after)).is_dir():
            notes.append(saving.backup_note(backup))
        return Outcome(time.perf_counter() - start, error, notes=notes)

    def _is_current(self, results: Results) -> bool:
        status = self.status() if self.name != SCORECARD else None
        if not status or status.error or not status.applies_to(results) or status.revisions != self._revisions():
            return False
        wanted = (fallback["wanted"] for fallback in results.manifest.get("fallbacks", ()))
        return not any(_can_fetch(*file) for file in wanted if file)

    def _revisions(self) -> dict[str, str]:
        return inputs.hub_revisions(inputs.named(self.notebook.defaults | self.parameters))

    def _private_folders(self) -> list[Path]:
        given = inputs.named(self.parameters, only_paths=True)
        return [self.project.root, Path(sys.prefix), Path.home(), *(Path(path).absolute().parent for path in given)]


@cache
def _can_fetch(*file: str) -> bool:
    """Asked once, since without a network each try takes seconds."""
    return fetch_from_hub(*file) is not None
