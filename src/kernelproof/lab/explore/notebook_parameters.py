"""A running notebook's parameters, held to its parameters cell as `kernelproof run` holds `-p`.

Plain papermill hands over `false` and `1,2` as text and `1e6` as a float, and only warns about a misspelt name.
"""

import ast
import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernelproof.lab import parameters
from kernelproof.lab.names import suggestion

_INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds


def code_cells(path: Path) -> list[SimpleNamespace]:
    """With nbformat's `id`, `source` and `metadata`. Importing nbformat itself would cost every notebook seconds."""
    return [
        SimpleNamespace(id=cell.get("id"), source="".join(cell["source"]), metadata=cell["metadata"])
        for cell in json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
        if cell["cell_type"] == "code"
    ]


def read(cells: list[SimpleNamespace], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each name that the parameters cell assigns, as the type that it has there."""
    notebook: Any = SimpleNamespace(cells=cells)
    defaults, kinds = parameters.declared(notebook), parameters.annotated(notebook)
    if missing := [name for name in defaults if name not in namespace]:
        raise NameError(f"{', '.join(missing)}: not set. Run the parameters cell first, or add what it lacks")
    _refuse_misspelt(namespace.get("In", ()), list(defaults))
    return {name: _typed(name, namespace[name], default, kinds.get(name, ())) for name, default in defaults.items()}


def injected(namespace: Mapping[str, Any]) -> set[str]:
    """The parameters that were given to papermill, even if with their default values."""
    return {name for source in namespace.get("In", ()) if source.startswith(_INJECTED) for name in _assigned(source)}


def _refuse_misspelt(history: list[str], declared: list[str]) -> None:
    """A user's copy of the notebook may have more parameters, so whatever an earlier cell assigned is known too."""
    earlier: set[str] = set()
    for source in history:
        names = _assigned(source)
        injected = source.startswith(_INJECTED) and earlier.issuperset(declared)
        if injected and (unknown := sorted(names - earlier)):
            hint = suggestion(unknown[0], declared) or f"It has: {', '.join(declared)}."
            raise ValueError(f"{unknown[0]}: this notebook has no such parameter. {hint}")
        earlier |= names


def _assigned(source: str) -> set[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # a cell that failed stays in the kernel's history
        return set()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _typed(name: str, value: Any, default: Any, kinds: parameters.Kinds) -> Any:
    if (default is None and not kinds) or (value is None and not isinstance(default, int | float)):
        return value
    wants_text = all(kind in (None, [""]) or isinstance(kind, str) for kind in kinds or [default])
    if wants_text and isinstance(value, int | float):
        # The text cannot be had back: papermill has turned 007 into 7, and 1.10 into 1.1.
        raise TypeError(f"{name}: expected text, got {value!r}. Quote it, or give it to papermill with -r")
    try:
        return parameters.typed(name, _written(value), default, kinds)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("-p ")) from None


def _written(value: Any) -> parameters.Written:
    if isinstance(value, list | tuple | range):
        return list(map(_written, value))
    return str(value)
