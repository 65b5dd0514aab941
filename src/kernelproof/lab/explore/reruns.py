"""Notices when cells that were run by hand no longer add up to one run with one set of parameters."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from IPython import get_ipython

from kernelproof.lab import display
from kernelproof.lab.explore import front_end
from kernelproof.lab.explore.progress import Progress

_REMEDY = "Run on from the cell that makes `run`"


class Reruns:
    """Made with each Run of a notebook."""

    _latest: ClassVar["Reruns | None"] = None

    def __init__(self, namespace: Mapping[str, Any], typed: Mapping[str, Any], progress: Progress) -> None:
        self.progress = progress
        self._namespace = namespace
        # Rerunning the parameters cell brings back each value as it was written.
        self._values = {name: copy.deepcopy((namespace[name], value)) for name, value in typed.items()}
        self._changed: dict[str, None] = {}  # kept even if a value is put back, since a cell may have used it
        self._warned_in: object = None
        if shell := get_ipython():
            if earlier := Reruns._latest:
                shell.events.unregister("post_run_cell", earlier._after_cell)
            shell.events.register("post_run_cell", self._after_cell)
            Reruns._latest = self

    def warn(self) -> None:
        """Says, once in a cell, that what it shows may mix old and new parameters."""
        request = front_end.request().get("header", {}).get("msg_id", "")
        if (changed := self._note_changes()) and request != self._warned_in:
            self._warned_in = request
            display.note(f"Note: {changed} changed, and earlier cells still hold the old value. {_REMEDY} to save.")

    def conflict(self) -> str:
        """Why the results do not belong together, or nothing."""
        if changed := self._note_changes():
            return f"{changed} changed during the run, so the results may mix old and new values. {_REMEDY}"
        return self.progress.unfinished()

    def _after_cell(self, result: Any) -> None:
        if result:
            self._note_changes()
            self.progress.note(result.info.cell_id, result.info.raw_cell, success=result.success)

    def _note_changes(self) -> str:
        for name, values in self._values.items():
            if repr(self._namespace.get(name)) not in map(repr, values):  # == would fail on an array
                self._changed[name] = None
        return ", ".join(self._changed)
