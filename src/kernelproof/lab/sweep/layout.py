"""The names in a stored sweep."""

from kernelproof.lab.results import Results

NAME = "sweep"  # of its table, its figure, and its entry in the manifest
PREFIX = "sweep-"  # of its folder. A notebook's starts with a digit

OK, FAILED, OUT_OF_MEMORY, KILLED, NOT_RUN = "ok", "failed", "out of memory", "killed", "not run"

OUTCOME = ["status", "error"]
MEASUREMENT = ["case", "contender", "measure", "value", "low", "high", "unit", "samples", "details"]
_TAKEN = {"point", *OUTCOME, *MEASUREMENT, "left_out"}


def is_sweep(results: Results) -> bool:
    return NAME in results.manifest


def column_of(parameter: str) -> str:
    return f"grid_{parameter}" if parameter in _TAKEN else parameter
