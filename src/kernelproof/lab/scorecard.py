"""Every claim and target under one label, judged from the stored results."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelproof.lab import style
from kernelproof.lab.attempts import load_attempt
from kernelproof.lab.claims import FAILS, HOLDS, MET, MISSED, NOT_TESTED, WEAKER, load_register
from kernelproof.lab.findings import Finding, claim_row, target_row
from kernelproof.lab.project import Project
from kernelproof.lab.results import Results, load_results

# Blue against orange and red-orange, which colour-blind readers can tell apart; the word is always there too.
_CHIPS = {
    HOLDS: "#BFE0F5",
    MET: "#BFE0F5",
    WEAKER: "#FBE3A6",
    FAILS: "#F5B99B",
    MISSED: "#F5B99B",
    NOT_TESTED: "#E8E8E8",
}
_COLUMNS = (0.0, 0.345, 0.505, 0.69, 0.85)  # left edges


def claims(project: Project, label: str) -> pd.DataFrame:
    return _table(project, label, load_register(project.claims).claims, claim_row)


def targets(project: Project, label: str) -> pd.DataFrame:
    return _table(project, label, load_register(project.claims).targets, target_row)


def sources(*tables: pd.DataFrame) -> pd.DataFrame:
    """The hardware and date behind each notebook in these tables."""
    return pd.concat(tables)[["notebook", "hardware", "date"]].drop_duplicates().sort_values("notebook")


def draw(results: Results) -> Figure:
    """The tables "claims" and "targets" as one picture, with a footnote for each machine."""
    claim_rows, target_rows = results.tables["claims"], results.tables["targets"]
    machines = list(dict.fromkeys(filter(None, [*claim_rows["hardware"], *target_rows["hardware"]])))
    height = len(claim_rows) + len(target_rows) + 2.5
    figure, ax = plt.subplots(figsize=(10, 0.4 * height + 0.4))
    ax.set(xlim=(0, 1), ylim=(height - 0.5, -0.5))
    ax.set_axis_off()
    _draw_rows(ax, claim_rows, ["claim", "published", "published design here", "verdict", "ours"], 0, machines)
    _draw_rows(ax, target_rows, ["our target", "goal", "measured", "verdict"], len(claim_rows) + 1.5, machines)
    notes = [f"({number}) {machine}." for number, machine in enumerate(machines, start=1)]
    style.caption(figure, " ".join([f"Label {results.manifest['label']}. Brackets give 95% intervals.", *notes]))
    return figure


def _table(
    project: Project, label: str, entries: Mapping[str, Any], row: Callable[..., dict[str, str]]
) -> pd.DataFrame:
    stored = {name: _current(project, label, name) for name in {entry.notebook for entry in entries.values()}}
    rows = []
    for key, entry in entries.items():
        results = stored[entry.notebook]
        finding, hardware, date = Finding(reason=f"{entry.notebook} was run before this was added"), "", ""
        if isinstance(results, str):
            finding = Finding(reason=results)
        elif key in results.manifest["findings"]:
            finding = Finding.from_json(results.manifest["findings"][key])
            hardware, date = results.hardware, results.manifest["created"][:16].replace("T", " ") + " UTC"
        rows.append({"id": key, **row(entry, finding), "notebook": entry.notebook, "hardware": hardware, "date": date})
    return pd.DataFrame(rows, columns=None if rows else ["id", "hardware"])


def _current(project: Project, label: str, notebook: str) -> Results | str:
    """A notebook's results, or why it has none that count."""
    try:
        results = load_results(project.results(label) / notebook)
    except ValueError as error:
        return str(error)
    attempt = load_attempt(project, label, notebook)
    if attempt and attempt.error and attempt.explains(results):
        return f"{notebook} failed" + ("; its stored results are kept but not counted" if results else "")
    return results or f"{notebook} has not been run"


def _draw_rows(ax: Axes, table: pd.DataFrame, columns: list[str], top: float, machines: list[str]) -> None:
    if table.empty:
        return
    look: dict[str, Any] = {"va": "center", "fontsize": 9, "color": style.INK, "parse_math": False}
    for x, column in zip(_COLUMNS, columns, strict=False):
        ax.text(x, top, column.capitalize(), fontweight="bold", **look)
    ax.axhline(top + 0.5, color=style.INK, linewidth=1)
    for index, row in enumerate(table.to_dict("records"), start=1):
        y = top + index
        ax.axhline(y + 0.5, color="#DDDDDD", linewidth=0.6)
        for x, column in zip(_COLUMNS, columns, strict=False):
            if column == "verdict":
                chip = {"boxstyle": "round,pad=0.3", "color": _CHIPS[row[column].removesuffix(" (borderline)")]}
                ax.text(x + 0.004, y, row[column], bbox=chip, **look)
            elif x == 0:
                mark = f"\N{NO-BREAK SPACE}({machines.index(row['hardware']) + 1})" if row["hardware"] else ""
                ax.text(x, y, textwrap.fill(row[column] + mark, 50), **look)
            else:
                text = row[column].replace(" [", "\n[") if len(row[column]) > 22 else row[column]
                ax.text(x, y, (text if "\n" in text else textwrap.fill(text, 22)) or "–", **look)
