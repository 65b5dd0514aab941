"""Which of a notebook's cells have run to their end since the one that made its `run`."""

import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernelproof.lab.explore import front_end
from kernelproof.lab.explore.notebook_parameters import code_cells

_OPEN_FILE = ("__session__", "__vsc_ipynb_file__")  # where JupyterLab and VS Code leave the notebook's path
_STORES = re.compile(r"\brun\.(add_table|figure|judge|not_tested)\(")
_ALWAYS_MAKES = re.compile(r"""^(?![\s#]).*\brun\.(add_table|figure)\(["']([\w.-]+)["']""", re.MULTILINE)


class Progress:
    """A cell is known by its id, which outlasts an edit, or by its source where the front end sends no id."""

    def __init__(self, original: Path, namespace: Mapping[str, Any]) -> None:
        self._starts = re.compile(rf"""of_notebook\(\s*["']{re.escape(original.stem)}["']""")
        self._original, self._namespace = code_cells(original), namespace
        self._succeeded: dict[str, bool] = {}

    def note(self, cell_id: str | None, source: str, *, success: bool) -> None:
        self._succeeded |= dict.fromkeys(filter(None, (cell_id, source.strip())), success)

    def unfinished(self) -> str:
        """Names the cells that stopped or, by hand, were skipped.

        papermill skips none, so a cell that it has not sent is one that the user's copy lacks or has changed.
        """
        by_hand = front_end.by_hand()
        outcomes = [(cell, self._outcome(cell)) for cell in self._needed()]
        cells = [cell for cell, outcome in outcomes if outcome is False or (by_hand and outcome is None)]
        if not cells:
            return ""
        starts = "; ".join(f"`{textwrap.shorten(cell.source, 50, placeholder=' …')}`" for cell in cells)
        remedy = ". Run them and then this one. If you have deleted one, save the notebook first" if by_hand else ""
        return f"{len(cells)} cell(s) have not run to their end since `run` was made: {starts}{remedy}"

    def skipped_files(self) -> set[str]:
        """What the cells that have not been seen would have stored, by the names of its files."""
        found = (_ALWAYS_MAKES.findall(cell.source) for cell in self._needed() if not self._outcome(cell))
        return {f"{name}.{'png' if call == 'figure' else 'csv'}" for calls in found for call, name in calls}

    def _outcome(self, cell: SimpleNamespace) -> bool | None:
        return self._succeeded.get(cell.id, self._succeeded.get(cell.source.strip()))

    def _needed(self) -> list[SimpleNamespace]:
        """From the cell that makes `run`: the original's cells down to this one, and any that store something."""
        cells, request = self._cells(), front_end.request()
        cells = cells[next((at for at, cell in enumerate(cells) if self._starts.search(cell.source)), 0) :]
        cell_id, source = request.get("metadata", {}).get("cellId"), request.get("content", {}).get("code", "")
        places = [at for at, cell in enumerate(cells) if cell_id and cell.id == cell_id]
        places = places or [at for at, cell in enumerate(cells) if cell.source.strip() == source.strip()]
        here = places[-1] if places else len(cells)
        original = {key for cell in self._original for key in (cell.id, cell.source) if key}
        above = [cell for cell in cells[:here] if {cell.id, cell.source} & original or _STORES.search(cell.source)]
        below = [cell for cell in cells[here + 1 :] if front_end.by_hand() and _STORES.search(cell.source)]
        return [
            cell
            for cell in above + below
            if cell.source.strip() not in ("", "run.save()") and "raises-exception" not in cell.metadata.get("tags", ())
        ]

    def _cells(self) -> list[SimpleNamespace]:
        """Those of the file that is open, as it was last saved, or else the original's."""
        for name in _OPEN_FILE if front_end.by_hand() else ():
            with suppress(KeyError, OSError, TypeError, ValueError):  # no such front end, or the file has moved
                cells = code_cells(Path(self._namespace[name]))
                if any(self._starts.search(cell.source) for cell in cells):
                    return cells
        return self._original
