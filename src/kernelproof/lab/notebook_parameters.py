"""A running notebook's parameters, checked against its parameters cell.

Plain papermill hands over `false` and `1,2` as text and `1e6` as a float, and only warns about a misspelt name.
"""

import ast
import difflib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelproof.lab.provenance import is_path

_INJECTED = "# Parameters\n"  # how papermill starts the cell that it adds
_EXAMPLES = {"bool": False, "int": 0, "float": 0.0, "str": "", "list[int]": [0], "list[str]": [""]}


def code_cells(path: Path) -> list[dict[str, Any]]:
    """Read as plain JSON, since importing nbformat would cost every notebook seconds."""
    return [cell for cell in json.loads(path.read_text(encoding="utf-8-sig"))["cells"] if cell["cell_type"] == "code"]


def read(cells: list[dict[str, Any]], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each name that the parameters cell assigns, as the type that it has there."""
    source = "\n".join("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    declared = {name: (annotation, _literal(default)) for name, annotation, default in _assignments(source)}
    if missing := [name for name in declared if name not in namespace]:
        raise NameError(f"{', '.join(missing)}: not set. Run the parameters cell first, or add what it lacks")
    _refuse_misspelt(namespace.get("In", ()), list(declared))
    return {name: _typed(name, namespace[name], *declared[name]) for name in declared}


def _assignments(source: str) -> Iterator[tuple[str, str, ast.expr]]:
    with suppress(SyntaxError):  # a cell that failed stays in the kernel's history
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    yield name, "", value
                case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                    yield name, ast.unparse(annotation).removesuffix(" | None"), value


def _literal(expression: ast.expr) -> Any:
    with suppress(ValueError):  # such as 2**20
        return ast.literal_eval(expression)


def _refuse_misspelt(history: list[str], declared: list[str]) -> None:
    """A user's copy of the notebook may have more parameters, so whatever an earlier cell assigned is known too."""
    known = list(declared)
    for source in history:
        names = [name for name, _, _ in _assignments(source)]
        injected = source.startswith(_INJECTED) and len(known) > len(declared)  # it never comes first
        if injected and (unknown := [name for name in names if name not in known]):
            nearest = difflib.get_close_matches(unknown[0], known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"It has: {', '.join(declared)}."
            raise ValueError(f"{unknown[0]}: this notebook has no such parameter. {hint}")
        known += names


def _typed(name: str, value: Any, annotation: str, default: Any) -> Any:
    example = _EXAMPLES.get(annotation or type(default).__name__)
    if isinstance(value, tuple | range):
        value = list(value)
    if example is None or _fits(value, example) or (value is None and not isinstance(default, int | float)):
        return value
    if example in ("", [""]) and not isinstance(value, str | os.PathLike):
        # The text cannot be had back: papermill has turned 007 into 7, and 1.10 into 1.1.
        raise TypeError(f"{name}: expected text, got {value!r}. Quote it, or give it to papermill with -r")
    if example == [""] and is_path(os.fspath(value)):  # its name may hold a comma
        return [os.fspath(value)]

    from kernelproof.lab.parameters import typed  # not at the top: it is slow to import, and seldom needed

    try:
        return None if default is None and typed(name, str(value), None) is None else typed(name, str(value), example)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("-p ")) from None


def _fits(value: Any, example: Any) -> bool:
    if isinstance(example, list):
        return isinstance(value, list) and all(_fits(item, example[0]) for item in value)
    if isinstance(example, str):
        return isinstance(value, str | os.PathLike)
    return type(value) is type(example) or (type(value), type(example)) == (int, float)
