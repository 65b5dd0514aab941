"""Turn a command's options into jobs, refusing bad ones before anything starts."""

import os
import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from kernelproof.gpu.device import resolve_device
from kernelproof.gpu.driver import memory_bandwidth
from kernelproof.lab import names
from kernelproof.lab.bench.releases import checked_folder
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.datasets import inspect_corpus, load_corpus
from kernelproof.lab.parameters import TEXT_PARAMETERS, VECTORS_PARAMETER
from kernelproof.lab.project import RECORDED, SCORECARD, Project, resolve_label, resolve_profile
from kernelproof.lab.results import inputs, provenance
from kernelproof.lab.runner import notebooks
from kernelproof.lab.runner.jobs import Job
from kernelproof.lab.runner.notebooks import Notebook
from kernelproof.lab.vectors import load_vectors, vector_files

_RECORDED_INDICES = (".npz", ".pt", ".parquet")  # a user's notebook may mean something else by `indices`
_IMPORTED = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


class Plan:
    """What the jobs of a run or a sweep share. Each input file is looked at once for them all."""

    def __init__(self, project: Project, devices: Sequence[Any], profile: str | None, label: str | None) -> None:
        device = max(map(resolve_device, devices), key=lambda device: device.type == "cuda")
        self.project = project
        self.profile = resolve_profile(profile, device)
        self.label = resolve_label(label, self.profile, device)
        self.machine = provenance.machine(device)
        self.bandwidth = memory_bandwidth(device.index) if device.type == "cuda" else None
        self.jobs: list[Job] = []
        self.is_partial = False  # `--only` chose the jobs
        # Every package, since a notebook may import any, and one that was missing may be a peer.
        packages = sorted({f"{package.name} {package.version}" for package in metadata.distributions()})
        self._environment = [provenance.source_hash(), provenance.versions(), packages, self.machine]
        self._entries = list(load_register(project.claims).claims.values())
        self._stamp = cache(inputs.stamp)

    def __str__(self) -> str:
        return f"Label {self.label}, {self.profile} profile. {provenance.describe(self.machine)}."

    def add(self, notebook: Notebook, values: dict[str, Any], project: Project, label: str) -> None:
        """The job's fingerprint covers all that its results depend on, for `--resume`."""
        values = values | {"profile": self.profile, "label": label}
        files = [self._stamp(text) for text in inputs.named(notebook.defaults | values)]
        modules = [self._stamp(folder, ".py") for folder in _own_modules("\n".join(notebook.sources))]
        entries = [entry for entry in self._entries if entry.notebook == notebook.path.stem]
        fingerprint = inputs.digest([self._environment, notebook.sources, values, files, modules, entries])
        self.jobs.append(Job(project, label, notebook, values, fingerprint))


def make_plan(
    project: Project,
    *,
    profile: str | None = None,
    label: str | None = None,
    only: Sequence[str] = (),
    given: Sequence[tuple[str, str]] = (),
) -> Plan:
    chosen = list(map(notebooks.load, _choose(project, only)))
    values = distribute(given, chosen)
    everything = {name: value for own in values for name, value in own.items()}
    for name, value in everything.items():
        takers = [own for own in values if name in own]
        if (checked := check_files(name, value, has_field=all("field" in own for own in takers))) is not value:
            for own in takers:
                own[name] = checked

    plan = Plan(project, [everything.get("device")], profile, label)
    plan.is_partial = bool(only)
    if (card := RECORDED.get(plan.label)) and not only and card not in provenance.describe(plan.machine):
        raise ValueError(f"--label {plan.label} would replace the {card}'s results; name the notebooks with --only")
    if [notebook.path.stem for notebook in chosen] == [SCORECARD] and not project.manifests(plan.label):
        raise ValueError(f"--label: there are {project.no_results(plan.label)}")
    for notebook, own in zip(chosen, values, strict=True):
        plan.add(notebook, own, project, plan.label)
    return plan


def distribute(given: Sequence[tuple[str, str]], chosen: Sequence[Notebook]) -> list[dict[str, Any]]:
    """For each notebook, the given parameters that it declares, with the types that they have there."""
    known = sorted({name for notebook in chosen for name in notebook.parameters})
    for name, text in given:
        if name in ("label", "profile"):
            raise ValueError(f"-p {name}: use --{name} {text}")
        if name not in known:
            hint = names.hint(name, known, "They have")
            raise ValueError(f"-p {name}: none of the chosen notebooks has this parameter. {hint}")
    declared = (notebook.parameters for notebook in chosen)
    try:
        return [{name: own[name].parse(text) for name, text in given if name in own} for own in declared]
    except ValueError as error:
        raise ValueError(f"-p {error}") from None


def check_files(name: str, value: Any, *, has_field: bool) -> Any:
    """The value to run with, once the text or vector files that it names have been opened.

    A notebook that is given a `field` may read a text's records by that, so they are left to it.
    """
    if name in TEXT_PARAMETERS and value is not None:
        (inspect_corpus if has_field else load_corpus)(value, name)
    if name == "authors_code" and value is not None:
        checked_folder(value)
    if name == "indices" and str(value).endswith(_RECORDED_INDICES) and not Path(value).expanduser().is_file():
        raise FileNotFoundError(f"indices: there is no file {Path(value).expanduser().absolute()}")
    if name == VECTORS_PARAMETER and (files := vector_files(value)):
        for file in files:
            load_vectors(file, rows=1)
        return list(map(str, files))  # a list, so that each is known for a path
    return value


def _choose(project: Project, only: Sequence[str]) -> list[Path]:
    """The notebooks whose names contain a pattern, then always the scorecard, which sums up the others."""
    if not (paths := project.notebooks()):
        raise FileNotFoundError(f"there are no notebooks in {project.root / 'notebooks'}")
    stems = {SCORECARD, *names.only(only, [path.stem for path in paths])}
    return sorted((path for path in paths if path.stem in stems), key=lambda path: path.stem == SCORECARD)


def _own_modules(code: str) -> list[str]:
    """The folders of the modules that a notebook imports from the working directory or from PYTHONPATH."""
    places = [str(Path(place).absolute()) for place in ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]]
    found = (PathFinder.find_spec(name, places) for name in set(_IMPORTED.findall(code)) - {"kernelproof"})
    homes = (spec.submodule_search_locations or [str(Path(spec.origin or "").parent)] for spec in found if spec)
    return sorted({folder for folders in homes for folder in folders})
