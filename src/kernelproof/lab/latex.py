"""Any text as ASCII that pdflatex sets as it stands, and tables of such text that fit the line."""

import re
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import pandas as pd

_MATHS = {
    **{"×": "times", "≥": "geq", "≤": "leq", "≈": "approx", "≠": "neq", "±": "pm", "→": "rightarrow"},
    **{"µ": "mu", "μ": "mu", "∞": "infty", "·": "cdot"},
}
_SPELLINGS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"$\\{name}$" for sign, name in _MATHS.items()},
    # Braces keep these from being read as an option of \\, or from joining in a ligature.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\`{}"},
    **{"−": "$-$", "–": r"\textendash{}", "—": r"\textemdash{}", "…": r"\dots{}", "ß": r"\ss{}", "ø": r"\o{}"},
    **{"‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_NEEDS = r"% Needs \usepackage{array,booktabs,longtable}"
_LINE_CHARACTERS = 96  # at \footnotesize on a line of 6.5 inches
_GAP_CHARACTERS, _LONGEST_WORD, _PAGE_LINES = 2, 20, 45


def escape(text: str) -> str:
    """A character that pdflatex's fonts lack is written as its code point, such as <U+4E2D>."""
    spelt = "".join(map(_spell, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelt)


def table(rows: Sequence[Sequence[str]], numeric: Sequence[bool], caption: str) -> str:
    """The first row is the header. A table that would overrun a page is a longtable."""
    widths = _widths(rows)
    if wraps := any(len(cell) > width for row in rows for cell, width in zip(row, widths, strict=True)):
        shares = [(width + _GAP_CHARACTERS) / (sum(widths) + _GAP_CHARACTERS * len(widths)) - 1e-4 for width in widths]
        columns = "".join(
            rf">{{\ragged{'left' if right else 'right'}\arraybackslash}}p{{\dimexpr{share:.4f}\linewidth-2\tabcolsep}}"
            for share, right in zip(shares, numeric, strict=True)
        )
    else:
        columns = "".join("r" if right else "l" for right in numeric)
    header, *body = (list(map(_breakable if wraps else escape, row)) for row in rows)
    crowded = sum(widths) + _GAP_CHARACTERS * len(widths) > _LINE_CHARACTERS  # even with a word to a line
    size, gap = ("tiny", 2) if crowded else ("footnotesize", 4)
    styler = pd.DataFrame(body, columns=header).style.format(str).hide(axis="index")
    layout: dict[str, Any] = {"environment": "longtable"}
    if sum(max(map(len, map(textwrap.wrap, row, widths))) for row in rows) <= _PAGE_LINES:
        layout = {"environment": "table", "position": "htbp", "position_float": "centering"}
        styler.set_table_styles([{"selector": size, "props": ":"}])  # a float resets the size
    with pd.option_context("styler.render.max_elements", sys.maxsize):  # or a long table would be cut short
        source = styler.to_latex(column_format=columns, hrules=True, caption=escape(caption) or None, **layout)
    return f"{_NEEDS}\n{{\\{size}\\setlength{{\\tabcolsep}}{{{gap}pt}}\n{source}}}\n"


def _spell(character: str) -> str:
    if character in _SPELLINGS:
        return _SPELLINGS[character]
    if " " <= character <= "~":
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return rf"\textless{{}}U+{ord(character):04X}\textgreater{{}}"


def _breakable(text: str) -> str:
    """A long name may break after an underscore or a slash."""
    return re.sub(r"(\\_|/)(?=\w)", r"\1\\allowbreak{}", escape(text))


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """In characters. The widest columns give way first, down to their longest word."""
    columns = list(zip(*rows, strict=True))
    widths = [max(1, *map(len, column)) for column in columns]
    least = [min(_LONGEST_WORD, max(1, *map(len, re.split(r"[ _/]", " ".join(column))))) + 1 for column in columns]
    while sum(widths) + _GAP_CHARACTERS * len(widths) > _LINE_CHARACTERS:
        if not (yielding := [at for at, width in enumerate(widths) if width > least[at]]):
            break
        widths[max(yielding, key=lambda at: widths[at] - least[at])] -= 1
    return widths
