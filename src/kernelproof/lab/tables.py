"""A table as Markdown, in which every cell stays the text that it is."""

import re
from collections.abc import Iterable

import pandas as pd

from kernelproof.lab.results import _kind

# An underscore inside a word and a bracket that opens no link are plain already, and read better unescaped.
_MARKDOWN = re.compile(r"[\\`*<>|~$&]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|(?<=\[)\^")


def markdown(frame: pd.DataFrame) -> str:
    """A GitHub table without the index, ending in a newline. Columns of numbers are set to the right."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    header, *body = ([_MARKDOWN.sub(r"\\\g<0>", cell) for cell in row] for row in _texts(frame))
    return line(header) + line("---:" if right else "---" for right in _numeric(frame)) + "".join(map(line, body))


def readable(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _texts(frame: pd.DataFrame) -> list[list[str]]:
    """The header, then the rows, each cell on one line."""

    def text(value: object) -> str:
        if pd.isna(value) is True:
            return ""
        return readable(value) if isinstance(value, float) else " ".join(str(value).split())

    return [list(map(text, row)) for row in (frame.columns, *frame.itertuples(index=False))]


def _numeric(frame: pd.DataFrame) -> list[bool]:
    return [_kind(column) in ("integer", "number") for _, column in frame.items()]
