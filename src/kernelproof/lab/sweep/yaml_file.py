"""Read a sweep from a YAML file.

Only the file's structure is taken from YAML. Its own typing would make 1e6 text, `no` false and 010 eight, so each
value stays as it was written, until the notebook says what type it has.
"""

import os
import re
from pathlib import Path

import yaml

from kernelproof._utils.io import encoding_of
from kernelproof.lab.names import suggestion
from kernelproof.lab.parameters import Quoted, Written
from kernelproof.lab.sweep.request import MOST_POINTS, SETTINGS, Request, axis

SUFFIXES = (".yaml", ".yml")
_MOST_BYTES = 100_000
_KEYS = (*SETTINGS, "grid", "parameters")
_ESCAPED = re.compile("[\x00-\x1f\x85\u2028\u2029]")  # what \new, \texts or \Local turn into
_BACKSLASHES = "in double quotes a backslash starts an escape; put a Windows path in single quotes, or in none"


def read_request(path: Path) -> Request:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path.absolute()}")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path.name}: a sweep's file may have at most {_MOST_BYTES:,} bytes")
    try:
        return _File(path).request()
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise ValueError(f"{path.name}: cannot be read as text ({error.reason}); save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "escape" in problem:
            problem = _BACKSLASHES
        elif "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path.name}, line {line}: {problem}") from None
    except RecursionError:
        raise ValueError(f"{path.name}: its lists are nested too deeply") from None


def located(path: str, home: Path) -> str:
    """A path as this system spells it, from the working directory or else from `home`, the file's folder."""
    for spelling in (path, path.replace("\\", "/")):
        for candidate in (spelling, str(home / spelling)):
            if os.path.exists(os.path.expanduser(candidate)):  # noqa: PTH110, PTH111 (any text)
                return candidate
    return path


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lists: dict[yaml.Node, list[Written]] = {}  # an alias repeats a node, so each is read once

    def request(self) -> Request:
        raw, home = self._path.read_bytes(), self._path.parent
        entries = self._mapping(yaml.compose(raw.decode(encoding_of(raw)), yaml.SafeLoader), _KEYS)
        settings = {key: self._setting(key, entries[key]) for key in SETTINGS if key in entries}
        if not (notebook := settings.pop("notebook", None)):
            raise ValueError(f"{self._path.name}: say which notebook to run, as in `notebook: 21_kmeans_assign`")
        grid = {name: self._axis(name, node) for name, node in self._mapping(entries.get("grid")).items()}
        fixed = {name: self._value(node) for name, node in self._mapping(entries.get("parameters")).items()}
        notebook = located(notebook, home) if notebook.endswith(".ipynb") else notebook
        return Request(notebook, grid, fixed, homes=dict.fromkeys([*grid, *fixed], home), **settings)

    def _mapping(self, node: yaml.Node | None, known: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode) or not all(isinstance(k, yaml.ScalarNode) for k, _ in node.value):
            raise ValueError(f"{self._where(node)}: expected lines of `name: value`, with a space after the colon")
        entries = {}
        for key, value in node.value:
            if known and key.value not in known:
                hint = suggestion(key.value, known) or f"The keys are: {', '.join(known)}."
                raise ValueError(f"{self._where(key)}: unknown key {key.value}. {hint}")
            if key.value in entries:
                raise ValueError(f"{self._where(key)}: {key.value} is given twice")
            entries[key.value] = value
        return entries

    def _setting(self, key: str, node: yaml.Node) -> str | None:
        if isinstance(value := self._value(node), list):
            raise ValueError(f"{self._where(node)}: {key} takes one value, not a list")
        return value and str(value)

    def _axis(self, name: str, node: yaml.Node) -> list[Written]:
        value = self._value(node)
        if isinstance(value, str) and not isinstance(value, Quoted):
            return axis(f"{self._where(node)}: {name}", value)
        return value if isinstance(value, list) else [] if value is None else [value]

    def _value(self, node: yaml.Node) -> Written:
        if isinstance(node, yaml.SequenceNode):
            if len(node.value) > MOST_POINTS:
                raise ValueError(f"{self._where(node)}: a list may have at most {MOST_POINTS:,} items")
            if node not in self._lists:
                inner = [item for row in node.value if isinstance(row, yaml.SequenceNode) for item in row.value]
                if any(isinstance(item, yaml.SequenceNode) for item in inner):
                    raise RecursionError
                self._lists[node] = [self._value(item) for item in node.value]
            return self._lists[node]
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"{self._where(node)}: expected a value or a list; put text that holds ': ' in quotes")
        if node.style == '"' and _ESCAPED.search(node.value):
            raise ValueError(f"{self._where(node)}: {_BACKSLASHES}")
        if _is_null(node):
            return None
        return Quoted(node.value) if node.style else str(node.value)

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path.name}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
