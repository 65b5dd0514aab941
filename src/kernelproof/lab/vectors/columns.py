"""Which columns of a table are data. An error's message follows the file's name."""

import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.lab.vectors.arrays import some_of

SAMPLE_ROWS = 1000  # decide what each column is, however many rows are wanted
SURELY_IDS = 50  # rows that all differ in the first column, and in no other of whole numbers
_ID = re.compile(r"(?i:(.*[ _.-])?id|idx|index|row|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]|")
_DOUBTFUL = re.compile(rf"(?i:(.*[ _.-])?(idx|index|key|label|target|class))|{_ID.pattern}")


class Column(NamedTuple):
    name: str
    kind: str  # "numbers", "vectors" or "other"
    sample: NDArray[Any] | None = None  # its first numbers


def data_columns(file: Path, columns: Sequence[Column], choice: str | None) -> Sequence[int]:
    """The places of one column of vectors, or of several of numbers."""
    names = [column.name for column in columns]
    if choice is not None:
        parts = [choice] if _span(names, choice) else choice.split("+")
        if not all(spans := [_span(names, part) for part in parts]):
            raise ValueError(f"has no columns {choice!r}; it has {some_of(names)}")
        chosen = list(dict.fromkeys(place for span in spans for place in span))
        if len(chosen) > 1 and any(columns[place].kind == "vectors" for place in chosen):
            raise ValueError(f"has a column of vectors among {choice!r}, which must be chosen alone")
        return chosen
    if places := [place for place, column in enumerate(columns) if column.kind == "vectors"]:
        if len(places) > 1:
            listed, example = some_of(names[place] for place in places), f"{file.name}:{names[places[0]]}"
            raise ValueError(f"has several columns of vectors: {listed}. Choose one, as in {example}")
        return places

    data = {
        place: column.sample
        for place, column in enumerate(columns)
        if column.sample is not None and not (_ID.fullmatch(column.name) and _tells_rows_apart(column.sample))
    }
    if not data:
        raise ValueError(f"has no column of numbers that is data; it has {some_of(map(repr, names))}")
    if suspects := [place for place in data if _DOUBTFUL.fullmatch(names[place])] or _numbering(data):
        others = [place for place in data if place not in suspects] or suspects
        raise ValueError(
            f"has a column {names[suspects[0]]!r} that looks like ids or labels, but may be data. Say which columns "
            f"are data, as in {file.name}:{_as_choice(names, others)}"
        )
    if left_out := [repr(name) for place, name in enumerate(names) if place not in data]:
        warnings.warn(f"{file.name}: left out as ids or text: {some_of(left_out)}", stacklevel=1)
    return list(data)


def _span(names: list[str], choice: str) -> range:
    """`NAME` or `FIRST..LAST`. Empty if the table has no such columns."""
    ends = [choice] if choice in names else choice.split("..", 1)
    return range(names.index(ends[0]), names.index(ends[-1]) + 1) if set(ends) <= set(names) else range(0)


def _as_choice(names: list[str], places: list[int]) -> str:
    runs = ([names[place] for _, place in run] for _, run in groupby(enumerate(places), lambda at: at[1] - at[0]))
    return "+".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def _tells_rows_apart(sample: NDArray[Any]) -> bool:
    """Whole numbers without repeats. NaN stands for ids that only start like numbers."""
    values = sample[~np.isnan(sample)]
    return bool((values == values.round()).all()) and len(np.unique(values)) == len(values)


def _numbering(data: dict[int, NDArray[Any]]) -> list[int]:
    """A column of whole numbers that counts the rows, or that stands out at one end of the table."""
    whole = [place for place, values in data.items() if len(values) > 2 and (values == values.round()).all()]
    different = {place: len(np.unique(data[place])) for place in whole}
    counting = [place for place in whole if (np.diff(data[place]) == 1).all()]
    varied = [place for place in whole if different[place] > 1]
    among_fractions = varied if len(whole) < len(data) and set(varied) <= {min(data), max(data)} else []
    unique = [place for place in whole if different[place] == len(data[place]) >= SURELY_IDS]
    alone_unique = unique if unique == [min(data)] and len(data) > 1 else []
    return (counting + among_fractions + alone_unique)[:1]


def stacked(vectors: Sequence[Any] | NDArray[Any], places: Iterable[str]) -> NDArray[Any]:
    for vector, place in zip(vectors, places, strict=True):
        if vector is None:
            raise ValueError(f"has no vector in {place}")
        if len(vector) != len(vectors[0]):
            raise ValueError(f"has dimension {len(vectors[0])} at first but {len(vector)} in {place}")
    return np.stack(list(vectors)) if len(vectors) else np.empty((0, 0))
