"""Notices when cells that were run by hand no longer add up to one run with one set of parameters."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from IPython import get_ipython

from kernelproof.lab import display

_REMEDY = "Run on from the cell that makes `run`"


def by_hand() -> bool:
    """True in a cell that a person started. Such a front end offers the kernel input(); papermill does not."""
    return bool(_request().get("content", {}).get("allow_stdin"))


class Reruns:
    """Made with each Run of a notebook. `cells` are the ids of the notebook's code cells, in order."""

    _latest: ClassVar["Reruns | None"] = None

    def __init__(self, namespace: Mapping[str, Any], typed: Mapping[str, Any], cells: Sequence[str]) -> None:
        self._namespace = namespace
        # Rerunning the parameters cell brings back each value as it was written.
        self._values = {name: copy.deepcopy((namespace[name], value)) for name, value in typed.items()}
        self._changed: dict[str, None] = {}  # kept even if a value is put back, since a cell may have used it
        self._warned_in: object = None
        here = _this_cell()
        self._later = set(cells[cells.index(here) + 1 :]) if here in cells else set()
        self._ran: set[str] = set()
        self._stale: set[str] = set()  # cells whose variables come from an earlier Run
        if shell := get_ipython():
            if earlier := Reruns._latest:
                shell.events.unregister("post_run_cell", earlier._after_cell)
                self._stale = (earlier._ran | earlier._stale) & self._later
            shell.events.register("post_run_cell", self._after_cell)
            Reruns._latest = self

    def warn(self) -> None:
        """Says, once in a cell, that what it shows may mix old and new parameters."""
        request = _request().get("header", {}).get("msg_id", "")
        if (changed := self._note_changes()) and request != self._warned_in:
            self._warned_in = request
            display.note(f"Note: {changed} changed, and earlier cells still hold the old value. {_REMEDY} to save.")

    def conflict(self) -> str:
        """Why the results do not belong together, or nothing."""
        if changed := self._note_changes():
            return f"{changed} changed during the run, so the results may mix old and new values. {_REMEDY}"
        if stale := self._stale - {_this_cell()}:
            return f"{len(stale)} cell(s) still hold an earlier run's values. {_REMEDY}, or restart the kernel"
        return ""

    def _after_cell(self, result: Any) -> None:
        if result and (cell := result.info.cell_id) in self._later:
            self._note_changes()
            self._ran.add(cell)
            if result.success:
                self._stale.discard(cell)

    def _note_changes(self) -> str:
        for name, values in self._values.items():
            if repr(self._namespace.get(name)) not in map(repr, values):  # == would fail on an array
                self._changed[name] = None
        return ", ".join(self._changed)


def _request() -> dict[str, Any]:
    """The message that asked a Jupyter kernel for this cell; empty elsewhere."""
    shell = get_ipython()
    return (shell.get_parent() or {}) if hasattr(shell, "get_parent") else {}


def _this_cell() -> str:
    return str(_request().get("metadata", {}).get("cellId", ""))
