"""A stored sweep: its names, and whether one may take the place of another."""

import json
from typing import Any

from kernelproof.lab.results import Results

NAME = "sweep"  # of its table, its figure, and its entry in the manifest
PREFIX = "sweep-"  # of its folder. A notebook's starts with a digit

OK, FAILED, OUT_OF_MEMORY, KILLED, NOT_RUN = "ok", "failed", "out of memory", "killed", "not run"

MEASUREMENT = ["case", "contender", "measure", "value", "low", "high", "unit", "samples", "details"]
_TAKEN = {"point", "status", "error", *MEASUREMENT, "left_out"}


def is_sweep(results: Results) -> bool:
    return NAME in results.manifest


def supersedes(new: Results, earlier: Results, resume: bool) -> bool:
    """A point's name is a hash of all its parameters and its profile."""
    now, before = new.manifest[NAME], earlier.manifest[NAME]
    if now["notebook"] != before["notebook"] or not (resume or set(now["points"]) == set(before["points"])):
        return False
    same = now["tables"] == before["tables"] and set(before["hardware"]) <= set(now["hardware"])
    return not _measured(earlier) or (same and _measured(earlier) <= _measured(new))


def _measured(results: Results) -> set[str]:
    table = results.tables[NAME]
    return {results.manifest[NAME]["points"][number - 1] for number in table.loc[table["status"] == OK, "point"]}


def column_of(parameter: str) -> str:
    return f"grid_{parameter}" if parameter in _TAKEN else parameter


def as_text(value: Any) -> str:
    """As it would be typed after `-p`."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    return "none" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
