"""A table as Markdown, CSV or LaTeX, in which every cell stays the text that it is."""

import re
from collections.abc import Callable, Iterable

import pandas as pd

from kernelproof.lab import latex as tex
from kernelproof.lab.results import Results

# An underscore inside a word and a bracket that opens no link are plain already, and read better unescaped.
_MARKDOWN = re.compile(r"[\\`*<>|~$&]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|(?<=\[)\^")


def markdown(frame: pd.DataFrame, caption: str = "") -> str:
    """A GitHub table without the index, ending in a newline. Columns of numbers are set to the right."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    header, *body = (map(_escaped, row) for row in _texts(frame))
    table = line(header) + line("---:" if right else "---" for right in _numeric(frame)) + "".join(map(line, body))
    return f"{table}\nTable: {_escaped(_one_line(caption))}\n" if caption else table


def csv(frame: pd.DataFrame) -> str:
    """As results are stored: numbers in full, and a `'` before text that a spreadsheet would run."""
    named = frame.rename(columns=lambda name: re.sub(r"^(?=[-=+@\s])", "'", str(name)))
    return Results({}, {"table": named}).to_files()["table.csv"].decode()


def latex(frame: pd.DataFrame, caption: str = "") -> str:
    """A table for `\\input`, in ASCII, no wider than the line. It needs array, booktabs and longtable."""
    return tex.table(_texts(frame), _numeric(frame), _one_line(caption))


FORMATS: dict[str, Callable[[pd.DataFrame, str], str]] = {
    "md": markdown,
    "csv": lambda frame, caption: csv(frame),
    "tex": latex,
}


def readable(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _texts(frame: pd.DataFrame) -> list[list[str]]:
    """The header, then the rows."""

    def text(value: object) -> str:
        if pd.isna(value) is True:
            return ""
        if isinstance(value, float):
            return readable(value)
        return f"{value:,}" if isinstance(value, int) and abs(value) >= 10_000 else _one_line(str(value))

    return [list(map(text, row)) for row in (frame.columns, *frame.itertuples(index=False))]


def _numeric(frame: pd.DataFrame) -> list[bool]:
    return [dtype.kind in "iuf" for dtype in frame.dtypes]
