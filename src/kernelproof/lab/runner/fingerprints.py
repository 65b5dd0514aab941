"""What a notebook's results depend on, as `--resume` compares it."""

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from kernelproof.lab import parameters
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.project import Project
from kernelproof.lab.results import inputs, provenance
from kernelproof.lab.runner import notebooks

_IMPORTED = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


class Fingerprints:
    """Made once for a run or a sweep, so each input is looked at once."""

    def __init__(self, project: Project, machine: dict[str, Any]) -> None:
        # Every package, since a notebook may import any, and one that was missing may be a peer.
        packages = sorted({f"{package.name} {package.version}" for package in metadata.distributions()})
        self._setting = [provenance.source_hash(), provenance.versions(), packages, machine]
        self._entries = [entry for entries in load_register(project.claims) for entry in entries.values()]
        self._stamp = cache(inputs.stamp)

    def of(self, name: str, notebook: Any, values: Mapping[str, Any]) -> str:
        sources = notebooks.sources(notebook)
        files = [self._stamp(text) for text in texts(notebook, values)]
        modules = [self._stamp(folder, ".py") for folder in _own_modules("\n".join(sources))]
        entries = [entry for entry in self._entries if entry.notebook == name]
        return inputs.digest([self._setting, sources, values, files, modules, entries])


def texts(notebook: Any, values: Mapping[str, Any]) -> list[str]:
    """The given and default values that may name an input."""
    return inputs.named({**parameters.declared(notebook), **values})


def _own_modules(code: str) -> list[str]:
    """The folders of the modules that a notebook imports from the working directory or from PYTHONPATH."""
    places = [str(Path(place).absolute()) for place in ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]]
    found = (PathFinder.find_spec(name, places) for name in set(_IMPORTED.findall(code)) - {"kernelproof"})
    homes = (spec.submodule_search_locations or [str(Path(spec.origin or "").parent)] for spec in found if spec)
    return sorted({folder for folders in homes for folder in folders})
