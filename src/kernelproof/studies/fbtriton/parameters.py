"""What the embedding notebooks' parameters ask for: a workload of the reader's own, and the departures."""

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelproof.lab import Run
from kernelproof.lab.validation import DTYPES, one_of
from kernelproof.studies.fbtriton import footprint, recorded, workloads
from kernelproof.studies.fbtriton.recorded import TableShape
from kernelproof.studies.fbtriton.workloads import THRESHOLD, Bags
from kernelproof.tbe.layout import MAX_ROWS, MAX_WIDTH
from kernelproof.tbe.module import MAX_RUN_THRESHOLD

MOST_TABLES, MOST_SKEW = 1024, 10
MOST_INTERPRETED = 512  # lookups, which take the interpreter a few minutes
_MOST = {"tables": MOST_TABLES, "rows": MAX_ROWS, "width": MAX_WIDTH, "batch": 2**24, "bag": 2**16}
_SHAPE = ("table_shapes", "rows", "tables", "width", "batch", "bag", "skew", "indices")
_DECIDES = {"table_shapes": ("tables", "rows", "width"), "indices": ("bag", "skew")}
_FIXED_BY = {"tables": ("table_shapes",), "rows": ("table_shapes",), "batch": ("indices",)}  # besides themselves
_SPELLING = "ROWSxWIDTH for each table, as in 1000x64,50x8; 26x1000x64 for 26 alike; or COLUMN=1000x64"


def own_workload(run: Run, usual: Bags) -> Bags | None:
    """Checks the parameters and lists their departures. Returns the workload that they describe, if they describe one.

    What they leave open is as in `usual`, at the profile's size or cut to fit. What they give is never scaled.
    """
    given = _given(run)
    _validate(given)
    own = _workload(run, usual, given) if given.keys() & _SHAPE else None
    dtype, threshold = given.get("dtype", "fp16"), given.get("run_threshold")
    run.depart(
        f"the design is changed: its threshold is {threshold:,}, not {THRESHOLD}"
        if threshold not in (None, THRESHOLD)
        else "",
        f"on {'the lookups of ' * bool(own.recorded)}{own}" if own else "",
        *workloads.cut_notes(run, [own] if own else []),
        f"{dtype} tables, not fp16" if dtype != "fp16" else "",
        "this card has no bf16 instructions" if dtype == "bf16" and run.on_turing else "",
        f"our layer's run_threshold is {threshold:,}" if threshold else "",
    )
    return own


def tutorial_workload(run: Run) -> Bags:
    """`own_workload` for kernels in cells, which without a GPU must be small enough for Triton's interpreter."""
    usual = workloads.TUTORIAL if run.on_gpu else workloads.TUTORIAL_INTERPRETED
    workload = own_workload(run, usual) or _workload(run, usual, _given(run))
    run.depart(*workloads.cut_notes(run, [workload]))
    if not run.on_gpu and (lookups := workload.lookups) > MOST_INTERPRETED:
        name = _blamed(_given(run), "batch", "bag", "tables")
        raise ValueError(f"{name}: without a GPU, tables × batch × bag may be {MOST_INTERPRETED}, not {lookups:,}")
    return workload


def table_shapes(items: Sequence[Any]) -> list[TableShape]:
    """Each item is text, or a pair of rows and width."""
    shapes: list[TableShape] = []
    for item in items:
        text = "x".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        column, _, sizes = text.rpartition("=")
        numbers = [_whole(part) for part in re.split("[xX×]", sizes)]
        if len(numbers) not in ((2,) if column else (2, 3)) or not all(numbers):
            raise ValueError(f"table_shapes: expected {_SPELLING}, got {item!r}")
        count, rows, width = [1, *numbers][-3:]
        for name, size in ("tables", len(shapes) + count), ("rows", rows), ("width", width):
            if size > _MOST[name]:
                raise ValueError(f"table_shapes: {name} may be at most {_MOST[name]:,}, got {size:,}")
        shapes += [TableShape(rows, width, column.strip())] * count
    if not shapes:
        raise ValueError(f"table_shapes: expected {_SPELLING}, got nothing")
    return shapes


def _given(run: Run) -> dict[str, Any]:
    return {name: value for name, value in run.parameters.items() if value is not None}


def _blamed(given: Mapping[str, Any], *names: str) -> str:
    return next((name for name in names if name in given), names[-1])


def _whole(text: str) -> int:
    """Zero, unless it is a whole number above zero."""
    try:
        number = float(text)
    except ValueError:
        return 0
    return int(number) if number > 0 and number.is_integer() else 0


def _validate(given: Mapping[str, Any]) -> None:
    for name, most in {**_MOST, "run_threshold": MAX_RUN_THRESHOLD}.items():
        if not 1 <= given.get(name, 1) <= most:
            raise ValueError(f"{name}: expected 1 to {most:,}, got {given[name]:,}")
    if not 0 <= given.get("skew", 0) <= MOST_SKEW:
        raise ValueError(f"skew: expected Zipf's exponent, from 0 for uniform to {MOST_SKEW}, got {given['skew']}")
    one_of("dtype", given.get("dtype"), DTYPES)
    if "indices" in given and "table_shapes" not in given:
        raise ValueError(f"table_shapes: indices needs it. Give {_SPELLING}")
    for decider, names in _DECIDES.items():
        if decider in given and (clashing := [name for name in names if name in given]):
            raise ValueError(f"{clashing[0]}: {decider} already decides that, so give only one of them")


def _workload(run: Run, usual: Bags, given: Mapping[str, Any]) -> Bags:
    base = workloads.for_profile(run, usual)
    if "table_shapes" in given:
        shapes = table_shapes(given["table_shapes"])
    else:
        alike = [TableShape(given.get("rows", rows), given.get("width", width)) for rows, width in base.tables]
        shapes = [alike[table % len(alike)] for table in range(given.get("tables", len(alike)))]
    rows, widths, _ = zip(*shapes, strict=True)
    own = replace(base, rows=rows, widths=widths, bags=(given.get("bag", base.bags[0]),) * len(shapes), own=True)
    own = replace(own, batch=given.get("batch", base.batch))
    if "skew" in given:
        own = replace(own, skew=float(given["skew"]), segments=None)
    if "indices" in given:
        return _largest(run, _with_lookups(run, own, shapes, given), given)
    own = _largest(run, own, given)
    return replace(own, name=_name(own))


def _with_lookups(run: Run, tables: Bags, shapes: Sequence[TableShape], given: Mapping[str, Any]) -> Bags:
    file = Path(given["indices"]).expanduser()
    batch = recorded.load(file, shapes, given.get("batch"))
    run.record_data(file.name, np.memmap(file, mode="r"))
    samples = (len(batch.offsets) - 1) // len(shapes)
    return replace(
        tables,
        name=f"{file.name}, batch {samples:,}",
        bags=tuple(max(1, round(lookups / samples)) for lookups in batch.offsets[::samples].diff().tolist()),
        batch=samples,
        skew=0.0,
        segments=None,
        ragged=bool((batch.offsets.diff().view(len(shapes), -1).diff() != 0).any()),
        weighted=batch.per_sample_weights is not None,
        recorded=tuple(part for part in batch if part is not None),
    )


def _name(workload: Bags) -> str:
    count, (rows, width) = len(workload.rows), workload.tables[0]
    tables = f"{count} × {rows:,} × {width}" if len(set(workload.tables)) == 1 else f"{count} tables"
    law = "text" if workload.text else f"Zipf {workload.skew:g}" if workload.skew else ""
    return ", ".join(filter(None, [tables, f"batch {workload.batch:,}", f"bag {workload.bags[0]:,}", law]))


def _largest(run: Run, own: Bags, given: Mapping[str, Any]) -> Bags:
    """Cuts only what the reader left open. A host that runs out of memory kills the kernel, so that is refused here."""
    budget = workloads.budget_of(run, for_torch=not run.on_gpu)
    cuts = list(own.cuts([size for size, others in _FIXED_BY.items() if given.keys() & {size, *others}]))
    if fitting := next(filter(budget.holds, cuts), None):
        return fitting
    least, room = cuts[-1], f"{max(budget.memory, 0) / 1e9:.3g} GB can be used here"
    one_sample = replace(least, batch=1)
    if footprint.reference_pooling(least) > budget.memory / 2:
        raise ValueError(
            f"{_blamed(given, 'indices', 'bag')}: a bag of {own.longest_bag:,} is too long to check in this memory"
        )
    if not budget.holds(one_sample):
        raise ValueError(
            f"{_blamed(given, 'table_shapes', 'rows', 'tables', 'width', 'dtype')}: the tables take "
            f"{least.table_bytes / 1e9:.3g} GB, and {budget.needed(one_sample) / 1e9:.3g} GB with a copy for each "
            f"provider; {room}"
        )
    name = "batch" if own.recorded else _blamed(given, "batch", "bag", "table_shapes", "tables", "width")
    most = bisect(range(1, least.batch), budget.memory, key=lambda batch: budget.needed(replace(least, batch=batch)))
    raise ValueError(f"{name}: a batch of {least.batch:,} such samples does not fit here, but {most:,} would")
