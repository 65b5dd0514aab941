"""The scorecard's rows for one paper or library, and the machines that they were measured on."""

from collections import defaultdict
from typing import Any

import pandas as pd

from doc_blocks.record import Record
from kernelproof.lab.claims.register import NOT_TESTED, load_register
from kernelproof.lab.claims.scorecard import COLUMNS
from kernelproof.lab.tables import markdown

CLAIM_COLUMNS = {
    "claim": "Claim",
    "published": "Published",
    "published design here": "Its design, measured",
    "verdict": "Verdict",
    "ours": "Ours",
}
COMPARISON_COLUMNS = {name: name.capitalize() for name in COLUMNS["comparisons"]}
_NOT_TIMED = ("numpy", "pandas", "papermill", "pyarrow", "seaborn")


def source(record: Record, paper: str) -> str:
    cited = load_register(record.project.claims).papers[paper]
    return f"{cited.citation}. [Paper]({cited.link}). [Authors' code]({cited.release})."


def claims(record: Record, paper: str, label: str = "") -> str:
    """With a label, those that were tested in that run."""
    rows = _of((record.runs[label] if label else record).scorecard["claims"], paper)
    rows = rows[rows["verdict"] != NOT_TESTED] if label else rows
    columns = CLAIM_COLUMNS | {"code and card": "Run"}
    return _with_notes(rows.assign(claim=rows["claim"].str.partition(": ")[2]), columns)


def comparisons(record: Record, library: str, *notebooks: str) -> str:
    """All of a library's, or only those of the notebooks with these numbers."""
    rows = _of(record.scorecard["comparisons"], library)
    rows = rows[rows["notebook"].str.startswith(notebooks or "")]
    cards = [record.card(int(name[:2])) if name[:2] in record.notebooks else "" for name in rows["notebook"]]
    is_mixed = len(set(cards) - {""}) > 1
    return _with_notes(rows.assign(card=cards), COMPARISON_COLUMNS | ({"card": "Card"} if is_mixed else {}))


def machines(record: Record, *prefixes: str) -> str:
    """A row for each machine behind the notebooks whose numbers start so, with the versions that ran on it."""
    groups = defaultdict(list)
    for number, results in (item for run in record.runs.values() for item in run.notebooks.items()):
        if number.startswith(prefixes or "") and number != "00":  # the scorecard measures nothing
            gpu = results.manifest["gpu"]
            driver = f"; driver {gpu['driver']}, CUDA {gpu['torch_cuda']}" if gpu else ""
            groups[results.hardware + driver].append(results.manifest)
    rows = [
        (", ".join(manifest["notebook"][:2] for manifest in manifests), machine, _versions(manifests))
        for machine, manifests in groups.items()
    ]
    return markdown(pd.DataFrame(rows, columns=["Notebooks", "Machine", "Versions"]))


def _versions(manifests: list[dict[str, Any]]) -> str:
    pairs = dict.fromkeys(pair for manifest in manifests for pair in manifest["packages"].items())
    return ", ".join(f"{name} {version}" for name, version in pairs if name not in _NOT_TIMED)


def _of(table: pd.DataFrame, group: str) -> pd.DataFrame:
    return table[table["id"].str.startswith(f"{group}.")]


def _with_notes(rows: pd.DataFrame, columns: dict[str, str]) -> str:
    """Reasons and departures repeat from row to row, so they become numbered notes."""
    if rows.empty:
        raise ValueError("claims.toml has no such entries")
    remarks = [list(filter(None, [row.reason, *row.departures.split("; ")])) for row in rows.itertuples()]
    notes = list(dict.fromkeys(remark for own in remarks for remark in own))
    table = rows[list(columns)].rename(columns=columns)
    table["Notes"] = [", ".join(str(notes.index(remark) + 1) for remark in own) for own in remarks]
    table["Notebook"] = [f"[{name[:2]}]" for name in rows["notebook"]]
    links = "".join(f"[{name[:2]}]: ../notebooks/{name}.ipynb\n" for name in rows["notebook"].unique())
    parts = [markdown(table.loc[:, (table != "").any()]), links]
    if notes:
        parts.append(markdown(pd.DataFrame(enumerate(notes, start=1), columns=["Note", "Departure or reason"])))
    return "\n".join(parts)
