"""Gather whatever the workspace holds about a sweep's points into one `Results`."""

from datetime import UTC, datetime
from typing import Any

import pandas as pd

from kernelproof.lab.bench.sizing import NO_MEMORY
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.results import Results, inputs, provenance
from kernelproof.lab.results.status import INTERRUPTED
from kernelproof.lab.runner.notebooks import KERNEL_DIED
from kernelproof.lab.sweep import measurements
from kernelproof.lab.sweep.layout import FAILED, KILLED, NAME, NOT_RUN, OK, OUT_OF_MEMORY, as_text, column_of
from kernelproof.lab.sweep.plan import Point, Sweep


def gather(sweep: Sweep) -> Results:
    """A point counts only if it ran with the present code, parameters, input files and machine."""
    points = dict(enumerate(sweep.points, start=1))
    found = {number: _results_or_error(point) for number, point in points.items()}
    stored = {number: results for number, results in found.items() if isinstance(results, Results)}
    available = measurements.available(stored)
    tables = [sweep.table] if sweep.table in available else measurements.choose(stored)
    register = load_register(sweep.project.claims)
    measured = measurements.measurements(stored, tables, register)

    rows, with_rows = [], set(measured["point"])
    for number, point in points.items():
        left_out = _left_out(stored[number]) if number in stored else ""
        error = "" if number in stored else str(found[number])
        if number not in with_rows and NO_MEMORY.search(left_out):  # the notebook caught it, and went on
            error = left_out
        place = {column_of(name): _cell(value, sweep.grid[name]) for name, value in point.shown.items()}
        rows.append({"point": number, **place, "status": _status(error), "error": error, "left_out": left_out})
    table = pd.DataFrame(rows).merge(measured.astype({"point": int}), on="point", how="left")
    table = table.astype({"value": float, "low": float, "high": float, "samples": "Int64"})
    table["left_out"] = table.pop("left_out")

    description = {
        "notebook": sweep.notebook.stem,
        **({"title": sweep.title} if sweep.title else {}),
        "grid": sweep.grid,
        "tables": tables,
        "available_tables": available,
        "published": {key: register.claims[key].published for key in measured["case"] if key in register.claims},
        "hardware": list(dict.fromkeys(results.hardware for results in stored.values())),
        "left_out": list(dict.fromkeys(name for results in stored.values() for name, *_ in _absent(results))),
        "points": [point.job.label for point in sweep.points],
    }
    return Results.from_files(Results(_manifest(sweep, stored) | {NAME: description}, {NAME: table}).to_files())


def _results_or_error(point: Point) -> Results | str:
    status, results = point.job.status(), point.job.results()
    if status and status.error:
        return status.error
    return results if status and results and status.applies_to(results) else NOT_RUN


def _status(error: str) -> str:
    known = {"": OK, NOT_RUN: NOT_RUN, INTERRUPTED: NOT_RUN, KERNEL_DIED: KILLED}
    return known.get(error) or (OUT_OF_MEMORY if NO_MEMORY.search(error) else FAILED)


def _absent(results: Results) -> list[list[str]]:
    return results.tables.get("left_out", pd.DataFrame()).astype(str).to_numpy().tolist()


def _left_out(results: Results) -> str:
    return "; ".join(": ".join(filter(None, row)) for row in _absent(results))


def _cell(value: Any, axis: list[Any]) -> Any:
    """A column keeps its type if all its values have one."""
    kinds = set(map(type, axis))
    return value if kinds <= {int, float} or kinds == {bool} else as_text(value)


def _manifest(sweep: Sweep, stored: dict[int, Results]) -> dict[str, Any]:
    def merged(field: str) -> dict[str, Any]:
        return {key: value for results in stored.values() for key, value in results.manifest[field].items()}

    seeds = {results.manifest["seed"] for results in stored.values()}
    digests = {digest for results in stored.values() if (digest := results.manifest.get("inputs_sha256"))}
    data: dict[str, Any] = {}
    for number, results in stored.items():
        for name, facts in results.manifest["data"].items():
            if data.setdefault(name, facts) != facts and facts not in data.values():
                data[f"{name} (point {number})"] = facts
    return {
        "notebook": sweep.folder,
        "label": sweep.label,
        "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "commit": provenance.commit(sweep.project.root),
        "source_sha256": provenance.source_hash(),
        "profile": sweep.profile,
        "seed": seeds.pop() if len(seeds) == 1 else None,
        "parameters": provenance.portable(sweep.fixed),
        "inputs_sha256": inputs.digest(sorted(digests)) if digests else None,
        "data": data,
        **sweep.machine,
        "packages": provenance.versions() | merged("packages"),
        "missing_peers": merged("missing_peers"),
        "fallbacks": list({f["note"]: f for r in stored.values() for f in r.manifest.get("fallbacks", ())}.values()),
        "findings": {},  # verdicts come from ordinary runs alone
    }
