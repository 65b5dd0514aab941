"""The character classes that the patterns split by.

They ship as data because `re`, `regex` and `unicodedata` each follow another Unicode version than tiktoken does.
"""

from collections import defaultdict
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CODE_POINTS = 0x110000

# Beyond ASCII, a pattern can tell characters apart only by class, so one member represents each.
_REPRESENTATIVE_OF = {
    "upper": "É",
    "lower": "é",
    "caseless": "水",
    "mark": "\u0301",
    "number": "²",
    "new_number": "\U00011de0",
    "space": "\u2003",
}
_OTHER = "—"
_FOLDED_TO_ASCII = "\u017f\u212a"  # long s and the Kelvin sign match s and k where case is ignored
ALPHABET = "".join([*map(chr, range(128)), *_REPRESENTATIVE_OF.values(), _OTHER, *_FOLDED_TO_ASCII])


class Kind(IntEnum):
    """What GPT-2's split tells apart."""

    LETTER = 0
    NUMBER = 1
    SPACE = 2
    OTHER = 3


@cache
def _ranges() -> dict[str, list[slice]]:
    spans = defaultdict(list)
    for line in Path(__file__).with_name("unicode_classes.txt").read_text(encoding="ascii").splitlines():
        if not line.startswith("#"):
            name, *ranges = line.split()
            for first, _, last in (text.partition("-") for text in ranges):
                spans[name].append(slice(int(first, 16), int(last or first, 16) + 1))
    return dict(spans)


def members(*classes: str) -> NDArray[np.bool_]:
    """For every code point, whether it is in one of these classes of `unicode_classes.txt`."""
    table = np.zeros(CODE_POINTS, bool)
    for name in classes:
        for span in _ranges()[name]:
            table[span] = True
    return table


@cache
def kinds() -> NDArray[np.uint8]:
    """The `Kind` of every code point."""
    table = np.full(CODE_POINTS, Kind.OTHER, np.uint8)
    table[members("upper", "lower", "caseless")] = Kind.LETTER
    table[members("number")] = Kind.NUMBER
    table[members("space")] = Kind.SPACE
    table.flags.writeable = False
    return table


@cache
def symbols() -> NDArray[np.uint8]:
    """For every code point, the index of its representative in `ALPHABET`."""
    table = np.full(CODE_POINTS, ALPHABET.index(_OTHER), np.uint8)
    for name, representative in _REPRESENTATIVE_OF.items():
        table[members(name)] = ALPHABET.index(representative)
    table[list(map(ord, ALPHABET))] = range(len(ALPHABET))
    table.flags.writeable = False
    return table


@cache
def representatives() -> str:
    """The same as a table for `str.translate`."""
    return np.array(list(map(ord, ALPHABET)), "<u4")[symbols()].tobytes().decode("utf-32-le")


@cache
def white_space() -> str:
    """Not `str.isspace`, which takes four control characters too."""
    return "".join(map(chr, np.flatnonzero(members("space"))))
