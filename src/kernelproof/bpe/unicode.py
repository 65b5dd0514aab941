"""The character classes of GPT-2's split.

They ship as data because `re`, `regex` and `unicodedata` each follow another Unicode version than tiktoken does.
"""

from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CODE_POINTS = 0x110000


class Kind(IntEnum):
    LETTER = 0
    NUMBER = 1
    SPACE = 2
    OTHER = 3


@cache
def kinds() -> NDArray[np.uint8]:
    """The `Kind` of every code point."""
    table = np.full(CODE_POINTS, Kind.OTHER, np.uint8)
    for line in Path(__file__).with_name("unicode_classes.txt").read_text(encoding="ascii").splitlines():
        if not line.startswith("#"):
            name, *spans = line.split()
            for span in spans:
                first, _, last = span.partition("-")
                table[int(first, 16) : int(last or first, 16) + 1] = Kind[name.upper()]
    table.flags.writeable = False
    return table
