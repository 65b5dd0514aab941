"""The recorded run, and the table of medians that most blocks make of it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from kernelproof.lab.bench.releases import AUTHORS
from kernelproof.lab.claims import scorecard
from kernelproof.lab.claims.register import number
from kernelproof.lab.project import RECORDED, REFERENCE, Project
from kernelproof.lab.results import Results, load_results, provenance
from kernelproof.lab.tables import markdown

MISSING = "–"


class Record:
    """One recorded run or, without a label, each notebook's newest. A notebook is named by its number."""

    def __init__(self, project: Project, label: str = "") -> None:
        self.project, self.label = project, label

    @cached_property
    def runs(self) -> dict[str, "Record"]:
        return {label: Record(self.project, label) for label in RECORDED}

    @cached_property
    def notebooks(self) -> dict[str, Results]:
        names = sorted({path.name for label in RECORDED for path in self.project.results(label).glob("[0-9]*")})
        folders = (self.project.results(self.label or self.project.newest_record(name)) / name for name in names)
        return {folder.name[:2]: results for folder in folders if (results := load_results(folder))}

    @cached_property
    def scorecard(self) -> dict[str, pd.DataFrame]:
        """Without a label, a verdict on the authors' code and the paper's own card stands, though another is newer."""
        stored = {results.manifest["notebook"]: results for results in self.notebooks.values()}
        tables = scorecard.evaluate(self.project, self.label or REFERENCE, stored).tables
        claims = tables["claims"].set_index("id")
        for label, run in () if self.label else self.runs.items():
            rows = run.scorecard["claims"].set_index("id")
            ran = rows["code and card"]
            claims.update(rows[ran.str.startswith(AUTHORS) & ran.str.endswith(f" on {RECORDED[label]}")])
        return tables | {"claims": claims.reset_index()}

    def card(self, notebook: int) -> str:
        return provenance.card(self.notebooks[f"{notebook:02}"].manifest)

    def table(self, notebook: int, name: str, **wanted: Any) -> pd.DataFrame:
        """The rows that have the wanted value, or one of a list of them, in each named column. Adds `ms` to times."""
        table = self.notebooks[f"{notebook:02}"].tables[name]
        for column, values in wanted.items():
            table = table[table[column].isin(values if isinstance(values, list) else [values])]
        if table.empty:
            raise ValueError(f"notebook {notebook} recorded nothing in {name} for {wanted}")
        return table.assign(ms=table["seconds"] * 1e3) if "seconds" in table else table


def medians(samples: pd.DataFrame, rows: str | Sequence[str], columns: str, of: str = "ms") -> pd.DataFrame:
    """In the order of first appearance."""
    return samples.pivot_table(of, rows, columns, aggfunc="median", sort=False)


def shown(frame: pd.DataFrame, corner: str) -> str:
    """With the index as the first column, headed by `corner`, which gives the unit."""
    texts = frame.map(_text).rename(columns=_text)
    texts.insert(0, corner, [_text(label) for label in frame.index])
    return markdown(texts)


def listed(figures: dict[str, Any], corner: str) -> str:
    return shown(pd.Series(figures, dtype=object).to_frame("Measured"), corner)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, str):
        return value
    return MISSING if pd.isna(value) else "never" if math.isinf(value) else number(value)
