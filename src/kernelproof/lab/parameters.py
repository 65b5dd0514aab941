"""The parameters that a notebook declares, and how the text of `-p NAME VALUE` gets their types.

papermill alone would pass "false" and "[1,2]" on as text, and only warn about a misspelt name.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeAlias, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

Raw: TypeAlias = "str | Sequence[Raw] | None"  # a value before it has a type; only a YAML file gives lists and None

TEXT_PARAMETERS = ("corpus", "multilingual", "chinese")  # each names a text file
VECTORS_PARAMETER = "vectors"  # names a file of vectors, or a list of them
MODELS = ("model", "embeddings", "encoder", "vocabularies")  # each names a folder, or a model on the hub
_FILES = (*TEXT_PARAMETERS, VECTORS_PARAMETER)  # in any notebook, since the runner opens these
_PATHS = (*_FILES, "files", "rank_files", "folder", "authors_code", "kept_ids", "indices")

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"yes": True, "no": False, "on": True, "off": False}
_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "Path": str, "list": list[Any]}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list[str]: "a list of texts"}
_EXPECTED |= {list[int]: "a list of whole numbers", list[float]: "a list of numbers", NoneType: "none"}
_PIECES = re.compile(r"""(?:^|(?<=[,\[(]))\s*(?:"[^"]*"|'[^']*')(?=\s*(?:$|[,\])]))|.""", re.DOTALL)
_INVALID = object()  # is of no type that a parameter can have
_adapter = cache(TypeAdapter)


class Quoted(str):
    """Text that was written in quotes, and so stays text wherever text is allowed."""


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    type: Any  # from the annotation, or else from the default. With `Any`, a value is whatever it looks like
    takes_paths: bool

    def parse(self, raw: Raw) -> Any:
        if (value := _parse(raw, self.type)) is _INVALID:
            wanted = [_EXPECTED.get(option, "a list") for option in _options(self.type) if option is not NoneType]
            got = "nothing" if raw is None else repr(raw)
            raise ValueError(f"{self.name}: expected {' or '.join(wanted) or 'none'}, got {got}")
        return value

    @property
    def is_text(self) -> bool:
        return set(_options(self.type)) <= {str, list[str], NoneType}


def declared(cells: Iterable[Any]) -> dict[str, Parameter]:
    """Those in the cell tagged "parameters", by name."""
    sources = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    return {found.name: found for source in sources for found in map(_parameter, ast.parse(source).body)}


def is_path(name: str, value: Any) -> bool:
    """By the parameter and the spelling, never by what exists. A hub name such as "openai-community/gpt2" is none."""
    return isinstance(value, str) and (name in _PATHS or bool(re.match(r"(\.{0,2}|~[\w.-]*|[A-Za-z]:)[/\\]", value)))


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


def _parameter(statement: ast.stmt) -> Parameter:
    match statement:
        case ast.Assign([ast.Name(name)], value):
            annotation: ast.expr = ast.Name("Any")
        case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
            pass
        case _:
            raise ValueError(f"a parameters cell takes only NAME = VALUE, not: {ast.unparse(statement)}")
    default, kind = None, _annotated_type(annotation)
    with suppress(ValueError):  # such as 2**20, whose value is unknown until the cell runs
        default = ast.literal_eval(value)
    if Any in _options(kind):
        kind = str | list[str] | None if default is None and name in _FILES else _type_of(default)
    elif ast.unparse(value) == "None":
        kind |= None
    return Parameter(name, default, kind, name in _PATHS or bool(re.search(r"\bPath\b", ast.unparse(annotation))))


def _annotated_type(annotation: ast.expr) -> Any:
    match annotation:
        case ast.Constant(None):
            return NoneType
        case ast.Constant(str(source)):
            return _annotated_type(ast.parse(source, mode="eval").body)
        case ast.BinOp(left, ast.BitOr(), right):
            return _annotated_type(left) | _annotated_type(right)
        case ast.Subscript(ast.Name("Optional"), inner):
            return _annotated_type(inner) | None
        case ast.Subscript(ast.Name("list"), inner):
            return list[_annotated_type(inner)]  # type: ignore[misc]
    return _TYPES.get(ast.unparse(annotation), Any)


def _type_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        return list[_type_of(default[0]) if default else Any]  # type: ignore[misc]
    return type(default) if type(default) in _EXPECTED and default is not None else Any


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _parse(raw: Raw, kind: Any) -> Any:
    """The likeliest reading that has the type. Strict, or pydantic would take 010 for 10 and 1 for true."""
    for reading in _readings(raw, kind):
        with suppress(ValidationError):
            return _adapter(kind).validate_python(reading, strict=True)
    return _INVALID


def _readings(raw: Raw, kind: Any) -> Iterator[Any]:
    """Anything can be read as text, and most things as a list of one, so those come last."""
    item_types = [Any] if kind is Any else [item for option in _options(kind) for item in get_args(option)]
    lists = ([_parse(item, item_type) for item in _items(raw or [])] for item_type in item_types)
    if not isinstance(raw, str):
        yield from [None] if raw is None else lists
        return
    if isinstance(text := _unquote(raw) if kind is Any else raw, Quoted):
        yield str(text)
    if not isinstance(value := _literal(raw.strip()), str | list | tuple):
        yield value
    if isinstance(value, float) and value.is_integer():  # as in 1e6
        yield int(value)
    if kind is not Any and raw.strip().lower() in _SWITCHES:
        yield _SWITCHES[raw.strip().lower()]
    if (raw.startswith("[") and raw.endswith("]")) or (kind is Any and isinstance(value, tuple)):
        yield from lists
    yield str(raw)
    yield from lists


def _items(raw: str | Sequence[Raw]) -> Sequence[Raw]:
    if not isinstance(raw, str):
        return raw
    inside = raw.strip()[1:-1] if re.fullmatch(r"\[.*\]|\(.*\)", raw.strip()) else raw
    return split(inside.strip().removesuffix(",")) if inside.strip() else []


def _unquote(item: str) -> str:
    return Quoted(item[1:-1]) if re.fullmatch(r""""[^"]*"|'[^']*'""", item) else item


def _literal(text: str) -> Any:
    if re.fullmatch("00+", text) or "#" in text:  # Python would read 1,000 as two numbers, and 1#2 as 1
        return text
    try:
        return ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return _WORDS.get(text.lower(), text)
