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
CHIPS = {
    HOLDS: "#BFE0F5",
    MET: "#BFE0F5",
    WEAKER: "#FBE3A6",
    FAILS: "#F5B99B",
    MISSED: "#F5B99B",
    NOT_TESTED: "#E8E8E8",
}
_COLUMNS = ((0.0, 60), (0.35, 26), (0.51, 30), (0.7, 20), (0.82, 30))  # left edge, and width in characters
_LINE_INCHES = 0.155


def claims(project: Project, label: str) -> pd.DataFrame:
    return _table(project, label, load_register(project.claims).claims, claim_row)


def targets(project: Project, label: str) -> pd.DataFrame:
    return _table(project, label, load_register(project.claims).targets, target_row)


def sources(*tables: pd.DataFrame) -> pd.DataFrame:
    """The hardware and date behind each notebook in these tables."""
    return pd.concat(tables)[["notebook", "hardware", "date"]].drop_duplicates().sort_values("notebook")


def draw(results: Results) -> Figure:
    """The tables "claims" and "targets" as one picture, grouped by paper and library, with a footnote per machine."""
    claim_rows, target_rows = results.tables["claims"], results.tables["targets"]
    machines = list(dict.fromkeys(filter(None, [*claim_rows["hardware"], *target_rows["hardware"]])))
    figure, ax = plt.subplots()
    bottom = _draw_rows(ax, claim_rows, ["claim", "published", "published design here", "verdict", "ours"], 0, machines)
    bottom = _draw_rows(
        ax, target_rows, ["our target", "goal", "measured", "verdict", "best peer"], bottom + 1, machines
    )
    ax.set(xlim=(0, 1), ylim=(bottom + 0.2, 0))
    ax.set_axis_off()
    figure.set_size_inches(12, _LINE_INCHES * bottom + 0.4)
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


def _draw_rows(ax: Axes, table: pd.DataFrame, columns: list[str], top: float, machines: list[str]) -> float:
    """Returns where the table ends. The unit of y is a line of text, and a row is as tall as its longest cell."""
    if table.empty:
        return top
    columns = [column for column in columns if column in table]  # older results have no best peer
    look: dict[str, Any] = {"va": "center", "fontsize": 9, "color": style.INK, "parse_math": False}
    for (x, _), column in zip(_COLUMNS, columns, strict=False):
        ax.text(x, top + 1, column.capitalize(), fontweight="bold", **look)
    y = top + 2
    ax.axhline(y, color=style.INK, linewidth=1)
    for key, rows in table.groupby(table["id"].str.partition(".")[0], sort=False):
        heading = rows["claim"].iloc[0].partition(": ")[0] if "claim" in rows else f"kernelproof.{key}"
        ax.axhspan(y, y + 1.6, color="#F2F2F2", linewidth=0)
        ax.text(0, y + 0.85, heading, fontweight="bold", **look)
        y += 1.6
        for row in rows.to_dict("records"):
            mark = f"\N{NO-BREAK SPACE}({machines.index(row['hardware']) + 1})" if row["hardware"] else ""
            texts = [row[columns[0]].removeprefix(f"{heading}: ") + mark, *(row[column] for column in columns[1:])]
            cells = [_wrap(text, width) for text, (_, width) in zip(texts, _COLUMNS, strict=False)]
            height = max(cell.count("\n") for cell in cells) + 1.8
            for (x, _), column, cell in zip(_COLUMNS, columns, cells, strict=False):
                shade = CHIPS[cell.removesuffix(" (borderline)")] if column == "verdict" else None
                chip = {"boxstyle": "round,pad=0.25", "color": shade} if shade else None
                ax.text(x + (0.003 if chip else 0), y + height / 2, cell, bbox=chip, **look)
            y += height
            ax.axhline(y, color="#DDDDDD", linewidth=0.6)
    return y


def _wrap(text: str, width: int) -> str:
    """An interval stays in one piece."""
    if len(text) > width and " [" in text:
        return text.replace(" [", "\n[")
    return textwrap.fill(text, width) or "–"
