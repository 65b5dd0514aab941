"""Check `-p NAME VALUE` against the notebooks' parameters cells, and give each value its type.

papermill alone would pass "false" and "[1,2]" on as text, and only warn about a misspelt name.
"""

import ast
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from nbformat import NotebookNode

from kernelproof.lab.provenance import is_path

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def declared(notebook: NotebookNode) -> dict[str, Any]:
    """The names and defaults in the cell tagged "parameters"."""
    defaults = {}
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            for statement in ast.parse(cell.source).body:
                match statement:
                    case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                        defaults[name] = _default(value)
                    case _:
                        raise ValueError(f"a parameters cell takes only NAME = VALUE, not: {ast.unparse(statement)}")
    return defaults


def distribute(
    given: Iterable[tuple[str, str]], defaults: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """For each notebook, the given parameters that it declares, typed like their defaults there."""
    values: dict[str, dict[str, Any]] = {notebook: {} for notebook in defaults}
    known = sorted({name for names in defaults.values() for name in names})
    for name, text in given:
        if name in ("label", "profile"):
            raise ValueError(f"-p {name}: use --{name} {text}")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"They have: {', '.join(known)}."
            raise ValueError(f"-p {name}: none of the chosen notebooks has this parameter. {hint}")
        for notebook, names in defaults.items():
            if name in names:
                values[notebook][name] = typed(name, text, names[name])
    return values


def typed(name: str, text: str, default: Any) -> Any:
    """Read `text` as the same kind of thing as `default`. With a default of None, it is whatever it looks like."""
    if isinstance(default, str) or (default is None and is_path(text)):
        return text
    value = _literal(text)
    looks_like_a_list = isinstance(value, tuple) or (text.startswith("[") and text.endswith("]"))
    if isinstance(default, list | tuple) or (default is None and looks_like_a_list):
        if not isinstance(value, list | tuple):
            value = [item.strip() for item in text.removeprefix("[").removesuffix("]").split(",")]
        return [typed(name, str(item), default[0] if default else None) for item in value]
    if default is None or type(default) not in _EXPECTED or type(value) is type(default):
        return value
    if type(default) is float and type(value) is int:
        return float(value)
    if type(default) is int and type(value) is float and value.is_integer():  # as in 1e6
        return int(value)
    raise ValueError(f"-p {name}: expected {_EXPECTED[type(default)]}, got {text!r}")


def _default(expression: ast.expr) -> Any:
    try:
        return ast.literal_eval(expression)
    except ValueError:  # such as 2**20: its type is unknown until the cell runs
        return None


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
