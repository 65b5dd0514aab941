"""Check `-p NAME VALUE` against the notebooks' parameters cells, and give each value its type.

papermill alone would pass "false" and "[1,2]" on as text, and only warn about a misspelt name.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelproof.lab.names import suggestion

if TYPE_CHECKING:
    from nbformat import NotebookNode

Written: TypeAlias = "str | list[Written] | None"  # a value before it has a type; only a file gives lists and None
Kinds = Sequence[Any]  # an example of each type that an annotation allows, such as ([0], None)

TEXT_PARAMETERS = ("corpus", "multilingual", "chinese")  # each names a text file
VECTORS_PARAMETER = "vectors"  # names a file of vectors, or a list of them

# The notebooks' parameters that name files or folders, and those that name a folder or a model on the hub.
_FILES = (*TEXT_PARAMETERS, VECTORS_PARAMETER)  # in any notebook, since the runner opens these
PATHS = (*_FILES, "files", "rank_files", "folder")
MODELS = ("model", "embeddings", "vocabularies")

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"yes": True, "no": False, "on": True, "off": False}  # only where a bool is expected
_A_PATH = "./"
_EXAMPLES = {"bool": False, "int": 0, "float": 0.0, "str": "", "Path": _A_PATH, "list": []}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_PLURALS = {bool: "trues and falses", int: "whole numbers", float: "numbers", str: "texts"}
_PIECES = re.compile(r"""(?:^|(?<=[,\[(]))\s*(?:"[^"]*"|'[^']*')(?=\s*(?:$|[,\])]))|.""", re.DOTALL)


class Quoted(str):
    """Text that was written in quotes, and so stays text wherever text is allowed."""


def declared(notebook: "NotebookNode") -> dict[str, Any]:
    """The names and defaults in the cell tagged "parameters"."""
    return {name: _default(value) for name, _, value in _assignments(notebook)}


def annotated(notebook: "NotebookNode") -> dict[str, Kinds]:
    """What each annotation in that cell allows. A default of None allows None, and unknown types are left out."""
    found: dict[str, Kinds] = {}
    for name, annotation, value in _assignments(notebook):
        if annotation and (kinds := _kinds(annotation)):
            found[name] = [*kinds, None] if ast.unparse(value) == "None" and None not in kinds else kinds
    return found


def distribute(
    given: Iterable[tuple[str, str]],
    defaults: Mapping[str, Mapping[str, Any]],
    annotations: Mapping[str, Mapping[str, Kinds]] | None = None,
) -> dict[str, dict[str, Any]]:
    """For each notebook, the given parameters that it declares, with the types that they have there."""
    values: dict[str, dict[str, Any]] = {notebook: {} for notebook in defaults}
    known = sorted({name for names in defaults.values() for name in names})
    for name, text in given:
        if name in ("label", "profile"):
            raise ValueError(f"-p {name}: use --{name} {text}")
        if name not in known:
            hint = suggestion(name, known) or f"They have: {', '.join(known)}."
            raise ValueError(f"-p {name}: none of the chosen notebooks has this parameter. {hint}")
        for notebook, names in defaults.items():
            if name in names:
                kinds = (annotations or {}).get(notebook, {}).get(name, ())
                values[notebook][name] = typed(name, text, names[name], kinds)
    return values


def typed(name: str, text: Written, default: Any, kinds: Kinds = ()) -> Any:
    """Read `text` as one of `kinds`, or else like `default`. With a default of None, it is whatever it looks like."""
    if not kinds and default is None and name in _FILES:
        kinds = [None, "", [""]]
    if not kinds and not isinstance(default, (*_EXPECTED, list, tuple)):
        return _guess(text)
    kinds = kinds or [default]
    listed = isinstance(text, str) and text.startswith("[") and text.endswith("]")
    for kind in sorted(kinds, key=lambda kind: _precedence(kind, isinstance(text, Quoted), listed)):
        with suppress(ValueError):
            return _as(kind, text)
    expected = " or ".join(_describe(kind) for kind in kinds if kind is not None) or "none"
    raise ValueError(f"-p {name}: expected {expected}, got {'nothing' if text is None else repr(text)}")


def is_path(name: str, value: Any) -> bool:
    """By the parameter and the spelling, never by what exists. A hub name such as "openai-community/gpt2" is none."""
    return isinstance(value, str) and (name in PATHS or bool(re.match(r"(\.{0,2}|~[\w.-]*|[A-Za-z]:)[/\\]", value)))


def takes_paths(name: str, kinds: Kinds) -> bool:
    return name in PATHS or _A_PATH in kinds or [_A_PATH] in kinds


def split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    items, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth = max(0, depth + (piece in ("[", "(")) - (piece in ("]", ")")))
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += piece
    return [_unquote(item.strip()) for item in items]


def _assignments(notebook: "NotebookNode") -> Iterator[tuple[str, ast.expr | None, ast.expr]]:
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            for statement in ast.parse(cell.source).body:
                match statement:
                    case ast.Assign([ast.Name(name)], value):
                        yield name, None, value
                    case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                        yield name, annotation, value
                    case _:
                        raise ValueError(f"a parameters cell takes only NAME = VALUE, not: {ast.unparse(statement)}")


def _kinds(annotation: ast.expr) -> list[Any]:
    match annotation:
        case ast.Constant(None):
            return [None]
        case ast.Constant(str(source)):
            return _kinds(ast.parse(source, mode="eval").body)
        case ast.Name(name) if name in _EXAMPLES:
            return [_EXAMPLES[name]]
        case ast.BinOp(left, ast.BitOr(), right) if _kinds(left) and _kinds(right):
            return _kinds(left) + _kinds(right)
        case ast.Subscript(ast.Name("Optional"), inner) if _kinds(inner):
            return [*_kinds(inner), None]
        case ast.Subscript(ast.Name("list"), inner):
            return [[kind] for kind in _kinds(inner)] if len(_kinds(inner)) == 1 else [[]]
    return []


def _precedence(kind: Any, quoted: bool, listed: bool) -> int:
    """Anything can be read as text and most things as a list of one, so those are tried last."""
    if isinstance(kind, str):
        return 0 if quoted else 4
    if isinstance(kind, list | tuple):
        return 3 if listed else 5
    return 2 if isinstance(kind, float) else 1


def _as(kind: Any, text: Written) -> Any:
    if isinstance(kind, list | tuple) and text is not None:
        return [typed("", item, kind[0] if kind else None) for item in _items(text)]
    if isinstance(kind, str) and isinstance(text, str):
        return str(text)
    value = _literal(text.strip()) if isinstance(text, str) else text
    if type(kind) is bool and isinstance(value, str):
        value = _SWITCHES.get(value.lower())
    if type(kind) is float and type(value) is int:
        return float(value)
    if type(kind) is int and type(value) is float and value.is_integer():  # as in 1e6
        return int(value)
    if type(value) is not type(kind):
        raise ValueError(text)
    return value


def _items(text: str | list[Written]) -> Sequence[Written]:
    if isinstance(text, list):
        return text
    inside = text.strip()[1:-1] if re.fullmatch(r"\[.*\]|\(.*\)", text.strip()) else text
    return split(inside.strip().removesuffix(",")) if inside.strip() else []


def _guess(text: Written) -> Any:
    if isinstance(text, Quoted):
        return str(text)
    if isinstance(text, str):
        value = _literal(text)
        if not isinstance(value, tuple) and not (text.startswith("[") and text.endswith("]")):
            return value
    return None if text is None else [_guess(item) for item in _items(text)]


def _describe(kind: Any) -> str:
    if isinstance(kind, list | tuple):
        return f"a list of {_PLURALS[type(kind[0])]}" if kind and type(kind[0]) in _PLURALS else "a list"
    return _EXPECTED[type(kind)]


def _unquote(item: str) -> str:
    return Quoted(item[1:-1]) if re.fullmatch(r""""[^"]*"|'[^']*'""", item) else item


def _default(expression: ast.expr) -> Any:
    try:
        return ast.literal_eval(expression)
    except ValueError:  # such as 2**20: its type is unknown until the cell runs
        return None


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch("00+", text) or "#" in text:  # Python would read 1,000 as two numbers, and 1#2 as 1
        return text
    try:
        return ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text
