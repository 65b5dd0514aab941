"""The names in a stored sweep."""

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


def column_of(parameter: str) -> str:
    return f"grid_{parameter}" if parameter in _TAKEN else parameter


def as_text(value: Any) -> str:
    """As it would be typed after `-p`."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    return "none" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
