"""Plan a run, refusing bad options before anything starts; then take the notebooks one at a time."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelproof.gpu.device import resolve_device
from kernelproof.lab import names, parameters
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.datasets import fetch_from_hub, inspect_corpus, load_corpus
from kernelproof.lab.parameters import TEXT_PARAMETERS, VECTORS_PARAMETER
from kernelproof.lab.project import REFERENCE, SCORECARD, Project, resolve_label, resolve_profile
from kernelproof.lab.results import Results, inputs, provenance, saving
from kernelproof.lab.results.status import INTERRUPTED, RunStatus, created, delete_status, load_status, save_status
from kernelproof.lab.runner import fingerprints, notebooks
from kernelproof.lab.vectors import load_vectors, vector_files


@dataclass(frozen=True)
class Job:
    path: Path
    parameters: dict[str, Any]
    cells: int
    fingerprint: str
    inputs: list[str]  # the parameters' values that may name a file, a folder or a model

    @property
    def name(self) -> str:
        return self.path.stem


@dataclass(frozen=True)
class Plan:
    project: Project
    label: str
    profile: str
    hardware: str
    jobs: list[Job]


@dataclass(frozen=True)
class Outcome:
    notebook: str
    seconds: float = 0.0
    error: str | None = None
    skipped: bool = False
    notes: Sequence[str] = ()  # for the terminal


def make_plan(
    project: Project,
    *,
    profile: str | None = None,
    label: str | None = None,
    only: Sequence[str] = (),
    given: Sequence[tuple[str, str]] = (),
) -> Plan:
    load_register(project.claims)
    chosen = {path: notebooks.read(path) for path in _choose(project, only)}
    read = {path.stem: read_parameters(path, notebook) for path, notebook in chosen.items()}
    defaults, annotations = ({name: cell[part] for name, cell in read.items()} for part in (0, 1))
    values = parameters.distribute(given, defaults, annotations)
    everything = {name: value for own in values.values() for name, value in own.items()}
    for name, value in everything.items():
        has_field = all("field" in own for own in values.values() if name in own)
        if (resolved := checked(name, value, has_field=has_field)) is not value:
            values = {stem: own | {name: resolved} if name in own else own for stem, own in values.items()}

    device = resolve_device(everything.get("device"))
    profile = resolve_profile(profile, device)
    label = resolve_label(label, profile, device)
    machine = provenance.machine(device)
    hardware = provenance.describe(machine)
    if label == REFERENCE and not only and "H100" not in hardware:
        raise ValueError(f"--label {REFERENCE} would replace the H100's results; name the notebooks with --only")
    if [path.stem for path in chosen] == [SCORECARD] and not project.manifests(label):
        raise ValueError(f"--label: there are {project.no_results(label)}")

    made_with = fingerprints.Fingerprints(project, machine)
    jobs = [
        make_job(path, notebook, {"profile": profile, "label": label, **values[path.stem]}, made_with)
        for path, notebook in chosen.items()
    ]
    return Plan(project, label, profile, hardware, jobs)


def read_parameters(path: Path, notebook: Any) -> tuple[dict[str, Any], dict[str, parameters.Kinds]]:
    """The defaults in a notebook's parameters cell, and its annotations."""
    try:
        return parameters.declared(notebook), parameters.annotated(notebook)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def checked(name: str, value: Any, *, has_field: bool) -> Any:
    """The value to run with, once the text or vector files that it names have been opened.

    A notebook that is given a `field` may read a text's records by that, so they are left to it.
    """
    if name in TEXT_PARAMETERS and value is not None:
        (inspect_corpus if has_field else load_corpus)(value, name)
    if name == VECTORS_PARAMETER and (files := vector_files(value)):
        for file in files:
            load_vectors(file, rows=1)
        return list(map(str, files))  # a list, so that each is known for a path
    return value


def make_job(path: Path, notebook: Any, values: dict[str, Any], made_with: fingerprints.Fingerprints) -> Job:
    cells = 1 + sum(cell.cell_type == "code" and bool(cell.source.strip()) for cell in notebook.cells)
    return Job(path, values, cells, made_with.of(path.stem, notebook, values), fingerprints.texts(notebook, values))


def will_run(plan: Plan, job: Job, *, resume: bool) -> bool:
    """False if `resume` finds the job's results current. The scorecard always runs."""
    if not resume or job.name == SCORECARD:
        return True
    last, stored = load_status(plan.project, plan.label, job.name), stored_results(plan, job)
    if not (last and stored) or last.error or last.fingerprint != job.fingerprint or not last.applies_to(stored):
        return True
    wanted = (tuple(fallback["wanted"]) for fallback in stored.manifest.get("fallbacks", ()) if fallback["wanted"])
    return last.revisions != inputs.hub_revisions(job.inputs) or any(_can_fetch(*file) for file in wanted)


def run_job(plan: Plan, job: Job, *, resume: bool = False, on_cell: Callable[[], None] = lambda: None) -> Outcome:
    """Run one notebook, for the holder of the label. Its failure is reported in the outcome, and the disk's raised."""
    project, label, before = plan.project, plan.label, stored_results(plan, job)
    if not will_run(plan, job, resume=resume):
        return Outcome(job.name, skipped=True, notes=before.fallbacks if before else ())
    if job.name == SCORECARD and not project.manifests(label):
        return Outcome(job.name, error=f"there are no results under the label {label}")

    executed = project.runs(label) / job.path.name
    executed.parent.mkdir(parents=True, exist_ok=True)
    save_status(project, label, job.name, RunStatus(job.fingerprint, INTERRUPTED, created(before)))
    start = time.perf_counter()
    try:
        error = notebooks.execute(project, job.path, executed, job.parameters, on_cell)
    except OSError:  # no fault of the notebook's, so its earlier results still count
        delete_status(project, label, job.name)
        raise
    after = stored_results(plan, job)
    if not error and created(after) in (None, created(before)):
        error = f"it saved no results as {label}/{job.name}: give Run that name and `label`, and end with run.save()"
    if not error and label == REFERENCE:
        private = [project.root, Path(sys.prefix), Path.home(), *(path.parent for path in _paths(job.parameters))]
        try:
            notebooks.copy_outputs(executed, job.path, private)
        except ValueError as problem:
            error = str(problem)
    revisions = inputs.hub_revisions(job.inputs)
    save_status(project, label, job.name, RunStatus(job.fingerprint, error, created(after), revisions))
    notes = after.fallbacks if after and not error else []
    if after and not error and (kept := saving.backup_folder(project, label, job.name, after)).is_dir():
        notes.append(saving.backup_note(kept))
    return Outcome(job.name, time.perf_counter() - start, error, notes=notes)


def _choose(project: Project, only: Sequence[str]) -> list[Path]:
    """The notebooks whose names contain a pattern, then always the scorecard, which sums up the others."""
    paths = project.notebooks()
    if not paths:
        raise FileNotFoundError(f"there are no notebooks in {project.root / 'notebooks'}")
    stems = {SCORECARD, *names.only(only, [path.stem for path in paths])}
    chosen = [path for path in paths if path.stem in stems]
    return sorted(chosen, key=lambda path: (path.stem == SCORECARD, path.name))


def _paths(values: dict[str, Any]) -> list[Path]:
    items = [(name, item) for name, value in values.items() for item in (value if isinstance(value, list) else [value])]
    return [Path(os.path.expanduser(item)).absolute() for name, item in items if parameters.is_path(name, item)]  # noqa: PTH111


@cache
def _can_fetch(*file: str) -> bool:
    """Asked once, since without a network each try takes seconds."""
    return fetch_from_hub(*file) is not None


def stored_results(plan: Plan, job: Job) -> Results | None:
    """Running the notebook again is the cure for unreadable ones."""
    return saving.try_load(plan.project.results(plan.label) / job.name)
