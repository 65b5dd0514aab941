"""The copies of the notebooks that JupyterLab opens, since saving an original would replace its recorded outputs."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kernelproof._utils.io import atomic_write
from kernelproof.lab.project import Project

FOLDER = "my-notebooks"  # beside notebooks/, so that links to ../docs still work
_ORIGIN = "kernelproof_origin"  # in a copy's metadata: the hash of the cells that it started with


def update(project: Project) -> list[Path]:
    """Makes the missing copies, and renews the unedited ones whose original has changed.

    Returns the edited copies whose original has changed. They are left as they are.
    """
    folder = project.root / FOLDER
    folder.mkdir(exist_ok=True)
    if not (ignore := folder / ".gitignore").exists():
        ignore.write_text("*\n", encoding="utf-8")
    behind = []
    for source in project.notebooks():
        original, path = _load(source), folder / source.name
        latest = _hash(original)
        if path.exists():
            try:
                copy = _load(path)
                origin, edited = copy["metadata"].get(_ORIGIN), _hash(copy)
            except (KeyError, TypeError, ValueError):  # damaged, but it may still hold someone's work
                continue
            if latest in (origin, edited):
                continue
            if edited != origin:
                behind.append(path)
                continue
        original["metadata"][_ORIGIN] = latest
        with atomic_write(path) as file:
            file.write(f"{json.dumps(original, indent=1, ensure_ascii=False)}\n".encode())
    return behind


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path.name} is not a valid notebook: {error}") from None


def _hash(notebook: Any) -> str:
    """Without empty cells, of which JupyterLab adds one when the last cell is run."""
    sources = filter(None, ("".join(cell["source"]) for cell in notebook["cells"]))
    return hashlib.sha256(json.dumps(list(sources)).encode()).hexdigest()
