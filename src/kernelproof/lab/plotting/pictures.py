"""A drawn figure that knows what it was drawn from, so that it is drawn again only if that changes."""

from collections.abc import Callable, Mapping
from typing import Any

from kernelproof.lab import style
from kernelproof.lab.results import Results


class Picture:
    """`stamps` has a value for each table, which differs whenever the table does."""

    def __init__(self, draw: style.Draw, results: Results, stamps: Mapping[str, object]) -> None:
        self.draw = draw
        self._fields, self._stamps = {key: repr(value) for key, value in results.manifest.items()}, dict(stamps)
        self._read_fields, self._read_tables = _Watched(results.manifest), _Watched(results.tables)
        self.png = style.render(draw, Results(self._read_fields, self._read_tables))
        self._read_tables.clear()  # only the names are needed from here on

    def is_current(self, manifest: Mapping[str, Any], stamps: Mapping[str, object]) -> bool:
        fields = {key: repr(value) for key, value in manifest.items()}
        return self._read_fields.agree(self._fields, fields) and self._read_tables.agree(self._stamps, stamps)


def _reads_one(method: Callable[..., Any]) -> Any:
    def watched(self: "_Watched", key: str, *default: Any) -> Any:
        self.keys_read.add(key)
        return method(self, key, *default)

    return watched


def _reads_all(method: Callable[..., Any]) -> Any:
    def watched(self: "_Watched", *arguments: Any) -> Any:
        self.all_read = True
        return method(self, *arguments)

    return watched


class _Watched(dict[str, Any]):
    """Notes which keys are asked for, present or not."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__(items)
        self.keys_read: set[str] = set()
        self.all_read = False

    __getitem__, __contains__ = _reads_one(dict.__getitem__), _reads_one(dict.__contains__)
    get, pop = _reads_one(dict.get), _reads_one(dict.pop)
    __iter__, __len__, __repr__ = map(_reads_all, (dict.__iter__, dict.__len__, dict.__repr__))
    keys, values, items = map(_reads_all, (dict.keys, dict.values, dict.items))

    def agree(self, before: Mapping[str, object], now: Mapping[str, object]) -> bool:
        """Whether the two are the same wherever this was read."""
        return before == now if self.all_read else all(before.get(key) == now.get(key) for key in self.keys_read)
