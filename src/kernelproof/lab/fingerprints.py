"""What a notebook's results depend on, as `--resume` compares it."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub

from kernelproof.lab import notebooks, parameters, provenance
from kernelproof.lab.claims import load_register
from kernelproof.lab.inputs import file_and_suffix
from kernelproof.lab.project import Project

MOST_FILES = 100_000  # in a folder that a parameter names; a larger one always counts as changed
_NO_INPUTS = ("profile", "label", "device")
_IMPORTED = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)


class Fingerprints:
    """Made once for a run or a sweep, so each input is looked at once."""

    def __init__(self, project: Project, machine: dict[str, Any]) -> None:
        # Every package, since a notebook may import any, and one that was missing may be a peer.
        packages = sorted({f"{package.name} {package.version}" for package in metadata.distributions()})
        self._setting = [provenance.source_hash(), provenance.versions(), packages, machine]
        self._entries = [entry for entries in load_register(project.claims) for entry in entries.values()]
        self._stamps: dict[tuple[str, str], str] = {}

    def of(self, name: str, notebook: Any, values: Mapping[str, Any]) -> str:
        sources = notebooks.sources(notebook)
        inputs = [self._stamp(text) for text in texts(notebook, values)]
        modules = [self._stamp(folder, ".py") for folder in _own_modules("\n".join(sources))]
        entries = [entry for entry in self._entries if entry.notebook == name]
        return _hash([self._setting, sources, values, inputs, modules, entries])

    def _stamp(self, path: str, suffix: str = "") -> str:
        if (path, suffix) not in self._stamps:
            found = list(islice(_files(path, suffix, set()), MOST_FILES + 1))
            self._stamps[path, suffix] = _hash(found) if len(found) <= MOST_FILES else secrets.token_hex()
        return self._stamps[path, suffix]


def texts(notebook: Any, values: Mapping[str, Any]) -> list[str]:
    """The given and default values that may name an input. Any text may, in a user's own notebook."""
    return [
        file_and_suffix(name, item)[0]
        for name, value in {**parameters.declared(notebook), **values}.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if name not in _NO_INPUTS and isinstance(item, str) and item
    ]


def hub_revisions(names: list[str]) -> dict[str, str]:
    """The commit that the hub's cache holds, for those that are a model's name."""
    revisions = {}
    for name in names:
        with suppress(OSError, ValueError):
            revisions[name] = Path(hub.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "refs/main").read_text()
    return revisions


def _files(path: str, suffix: str, seen: set[tuple[int, int]]) -> Iterator[tuple[Any, ...]]:
    """Links are followed. The time of the last change also shows a file that was copied in with its old date.

    With a `suffix`, only such files count, and only those folders below that are Python packages.
    """
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        if not Path(path).is_dir():
            if path.endswith(suffix):
                yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif (status.st_dev, status.st_ino) not in seen and not (suffix and seen and not _is_package(path)):
            seen.add((status.st_dev, status.st_ino))
            for child in sorted(Path(path).iterdir()):
                yield from _files(str(child), suffix, seen)


def _is_package(folder: str) -> bool:
    return Path(folder, "__init__.py").is_file()


def _own_modules(code: str) -> list[str]:
    """The folders of the modules that a notebook imports from the working directory or from PYTHONPATH."""
    places = [str(Path(place).absolute()) for place in ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]]
    found = (PathFinder.find_spec(name, places) for name in set(_IMPORTED.findall(code)) - {"kernelproof"})
    homes = (spec.submodule_search_locations or [str(Path(spec.origin or "").parent)] for spec in found if spec)
    return sorted({folder for folders in homes for folder in folders})


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
