"""Check a requested sweep against its notebook, and lay out its points. Nothing is started or written here."""

import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof.gpu.device import resolve_device
from kernelproof.lab import parameters
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.names import matching, suggestion
from kernelproof.lab.project import REFERENCE, SCORECARD, Project, check_name, resolve_label, resolve_profile
from kernelproof.lab.results import load_results, provenance
from kernelproof.lab.results.inputs import file_and_suffix
from kernelproof.lab.runner import fingerprints, notebooks
from kernelproof.lab.runner import jobs as runner
from kernelproof.lab.sweep.layout import PREFIX, as_text
from kernelproof.lab.sweep.measurements import FINDINGS
from kernelproof.lab.sweep.request import MOST_POINTS, Request
from kernelproof.lab.sweep.yaml_file import located

_LONGEST_NAME = 64 - len(PREFIX)


@dataclass(frozen=True)
class Point:
    """An ordinary run of the one notebook, in the sweep's workspace, under a label that its parameters decide."""

    shown: dict[str, Any]  # its place on the grid, as the results name it
    plan: runner.Plan

    @property
    def job(self) -> runner.Job:
        return self.plan.jobs[0]

    def __str__(self) -> str:
        return " ".join(f"{name}={as_text(value)}" for name, value in self.shown.items())


@dataclass(frozen=True)
class Sweep:
    project: Project
    workspace: Project  # a project of its own under runs/, so that no point can replace or pass for an ordinary run
    notebook: Path
    label: str
    profile: str
    folder: str  # of the workspace, and of the first results; later ones that differ get a number after it
    machine: dict[str, Any]
    grid: dict[str, list[Any]]  # as the results name the values
    fixed: dict[str, Any]
    table: str | None
    points: list[Point]


def make_sweep(project: Project, request: Request) -> Sweep:
    load_register(project.claims)
    path = _find(project, request.notebook)
    notebook = notebooks.read(path)
    grid, fixed = _values(request, path, notebook)
    _check_table(project, path, request.table)

    devices = {asked: resolve_device(asked) for asked in grid.get("device", [fixed.get("device")])}
    device = max(devices.values(), key=lambda device: device.type == "cuda")
    profile = resolve_profile(request.profile, device)
    if request.label == REFERENCE:
        raise ValueError(f"label: {REFERENCE} is the recorded run, and holds no sweeps; choose another")
    label = resolve_label(request.label, profile, device)
    folder = PREFIX + _name(request.name, path, grid)
    workspace = Project(project.runs(label) / folder)

    machine = provenance.machine(device)
    made_with, hardware = fingerprints.Fingerprints(project, machine), provenance.describe(machine)
    shown = {name: _shown(name, values) for name, values in grid.items()}
    points = []
    for place in itertools.product(*(range(len(values)) for values in grid.values())):
        at = dict(zip(grid, place, strict=True))
        values = dict(sorted({**fixed, "profile": profile, **{name: grid[name][i] for name, i in at.items()}}.items()))
        own = hashlib.sha256(repr(values).encode()).hexdigest()[:12]
        job = runner.make_job(workspace.root / "notebooks" / path.name, notebook, values | {"label": own}, made_with)
        plan = runner.Plan(workspace, own, profile, hardware, [job])
        points.append(Point({name: shown[name][i] for name, i in at.items()}, plan))
    return Sweep(project, workspace, path, label, profile, folder, machine, shown, fixed, request.table, points)


def _find(project: Project, name: str) -> Path:
    if name.endswith(".ipynb") and Path(name).is_file():
        matches = [Path(name).absolute()]
    elif name.endswith(".ipynb") and Path(name).name != name:
        raise FileNotFoundError(f"there is no file {Path(name).absolute()}")
    else:
        paths = {path.stem: path for path in project.notebooks()}
        matches = [paths[stem] for stem in matching(name, list(paths))]
        matches = [path for path in matches if path.stem == Path(name).stem] or matches
    if len(matches) > 1:
        raise ValueError(f"{name}: a sweep takes one notebook, and these match: {', '.join(p.stem for p in matches)}")
    if check_name("notebook", matches[0].stem) == SCORECARD:
        raise ValueError(f"{SCORECARD} only sums up the other notebooks; sweep one of those")
    return matches[0]


def _values(request: Request, path: Path, notebook: Any) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The grid and the fixed parameters, typed and checked."""
    defaults, annotations = runner.read_parameters(path, notebook)
    known = [name for name in defaults if name not in ("label", "profile")]
    for name in [*request.grid, *request.parameters]:
        if name in ("label", "profile"):
            raise ValueError(f"{name}: a sweep has one; set it with --{name}, or at the top of the file")
        if name not in known:
            hint = suggestion(name, known) or f"It has: {', '.join(known)}."
            raise ValueError(f"{name}: {path.stem} has no such parameter. {hint}")
        if name in request.grid and name in request.parameters:
            raise ValueError(f"{name}: is both on the grid and fixed")
        if request.grid.get(name) == []:
            raise ValueError(f"{name}: has no values on the grid")
    if not request.grid:
        raise ValueError(f"there is no grid: add --grid NAME=A,B,C. {path.stem} has: {', '.join(known)}")
    if (count := math.prod(map(len, request.grid.values()))) > MOST_POINTS:
        raise ValueError(f"the grid has {count:,} points, and a sweep takes at most {MOST_POINTS:,}")

    def typed(name: str, written: parameters.Written) -> Any:
        try:
            value = parameters.typed(name, written, defaults[name], annotations.get(name, ()))
        except ValueError as error:
            raise ValueError(str(error).removeprefix("-p ")) from None
        if name.endswith("shape") and isinstance(value, list) and len(value) == 1 and "[" not in str(written):
            raise ValueError(f"{name}: {written} is not a whole shape; put each in brackets, as in [1,2,3],[4,5,6]")
        if name in request.homes:
            value = _from_file(name, value, annotations.get(name, ()), request.homes[name])
        return runner.checked(name, value, has_field="field" in [*request.grid, *request.parameters])

    grid = {name: [typed(name, written) for written in values] for name, values in request.grid.items()}
    for name, values in grid.items():
        texts = list(map(repr, values))
        if repeated := [text for index, text in enumerate(texts) if text in texts[:index]]:
            raise ValueError(f"{name}: {repeated[0]} is on the grid twice")
    return grid, {name: typed(name, written) for name, written in request.parameters.items()}


def _from_file(name: str, value: Any, kinds: parameters.Kinds, home: Path) -> Any:
    """Only a path is looked for beside the sweep's file."""
    if isinstance(value, list):
        return [_from_file(name, item, kinds, home) for item in value]
    if not isinstance(value, str):
        return value
    may_be_folder = name in parameters.MODELS and re.search(r"[./\\]", value)
    if not may_be_folder and not parameters.takes_paths(name, kinds):
        return value
    file, suffix = file_and_suffix(name, value)
    return located(file, home) + suffix


def _check_table(project: Project, path: Path, table: str | None) -> None:
    """Only a run can say what tables a notebook stores, so this refuses just the near misses of known ones."""
    if table is None:
        return
    recorded = load_results(project.results(REFERENCE) / path.stem)
    known = [FINDINGS, *(recorded.tables if recorded else ())]
    named = re.search(rf"\b{re.escape(table)}\\?[\"']", path.read_text(encoding="utf-8-sig"))
    if table not in known and not named and (hint := suggestion(table, known)):
        raise ValueError(f"table: {path.stem} stores no {table}. {hint}")


def _name(given: str | None, path: Path, grid: dict[str, list[Any]]) -> str:
    if given is None:
        return re.sub(r"[^a-z0-9._-]", "_", "-".join([path.stem, *sorted(grid)]).lower())[:_LONGEST_NAME]
    if len(check_name("name", given)) > _LONGEST_NAME:
        raise ValueError(f"name: may have at most {_LONGEST_NAME} characters")
    return given


def _shown(name: str, values: list[Any]) -> list[Any]:
    """Results name a file by its last part, so those that share it are numbered."""
    short = provenance.portable(values, name)
    texts = list(map(as_text, short))
    return [
        f"{text} ({texts[: index + 1].count(text)})" if texts.count(text) > 1 else value
        for index, (value, text) in enumerate(zip(short, texts, strict=True))
    ]
