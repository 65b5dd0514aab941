"""The character classes that the patterns split by.

They ship as data because `re`, `regex` and `unicodedata` each follow another Unicode version than tiktoken does.
"""

from collections import defaultdict
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.charset import ANY, CharSet
from kernelproof.bpe.pretokenize.charset import CODE_POINTS as CODE_POINTS

_GROUPS = {
    names: parts.split()
    for names, parts in [
        (("l", "letter"), "lu ll lt lm lo"),
        (("lc", "casedletter"), "lu ll lt"),
        (("m", "mark", "combiningmark"), "mn mc me"),
        (("n", "number"), "nd nl no"),
        (("p", "punctuation", "punct"), "pc pd ps pe pi pf po"),
        (("s", "symbol"), "sm sc sk so"),
        (("z", "separator"), "zs zl zp"),
        (("c", "other"), "cc cf co cn"),
    ]
}


class Kind(IntEnum):
    """What GPT-2's split tells apart."""

    LETTER = 0
    NUMBER = 1
    SPACE = 2
    OTHER = 3


@cache
def _lines() -> dict[str, list[str]]:
    lines = defaultdict(list)
    for line in Path(__file__).with_name("unicode_classes.txt").read_text(encoding="ascii").splitlines():
        if not line.startswith("#"):
            names, items = line.split(" ", 1)
            for name in names.split(","):
                lines[name].append(items)
    return dict(lines)


def _items(name: str) -> list[str]:
    return " ".join(_lines()[name]).split()


@cache
def _listed(name: str) -> CharSet:
    ranges = (item.partition("-") for item in _items(name))
    return CharSet.of_ranges((int(first, 16), int(last or first, 16) + 1) for first, _, last in ranges)


@cache
def of_property(name: str) -> CharSet | None:
    """What `\\p{name}` matches. As in both engines, case, spaces, hyphens and underscores do not count."""
    name = name.lower().translate(dict.fromkeys(b" -_"))
    for names, parts in _GROUPS.items():
        if name in names:
            return CharSet.union(map(_listed, parts))
    if name.isalnum() and name in _lines():
        return _listed(name)
    return {"any": ANY, "ascii": CharSet((0, 128)), "assigned": ~_listed("cn")}.get(name)


def named(name: str) -> CharSet:
    """One of the classes of `unicode_classes.txt` that are no properties, or else a property."""
    chars = _listed(f".{name}") if f".{name}" in _lines() else of_property(name)
    if chars is None:
        raise KeyError(name)
    return chars


def members(*classes: str) -> NDArray[np.bool_]:
    """For every code point, whether it is in one of these classes."""
    table = np.zeros(CODE_POINTS, bool)
    for start, end in CharSet.union(map(named, classes)).ranges():
        table[start:end] = True
    return table


@cache
def _folds() -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every pair of characters that match each other where case is ignored."""
    groups = [[int(code, 16) for code in item.split(",")] for item in _items(".folds")]
    one, other = np.array([(a, b) for group in groups for a in group for b in group if a != b]).T
    return one, other


def in_any_case(chars: CharSet) -> CharSet:
    one, other = _folds()
    return chars | CharSet.of(map(chr, other[chars.holds(one)].tolist()))


@cache
def long_folds() -> dict[str, str]:
    """The characters that fold to several, as ß does to ss. Unicode 16.0 has the same ones as Python 3.11."""
    return {char: folded for char in map(chr, range(0xFB18)) if len(folded := char.casefold()) > 1}


@cache
def kinds() -> NDArray[np.uint8]:
    """The `Kind` of every code point."""
    table = np.full(CODE_POINTS, Kind.OTHER, np.uint8)
    for kind in Kind.LETTER, Kind.NUMBER, Kind.SPACE:
        table[members(kind.name)] = kind
    table.flags.writeable = False
    return table


@cache
def white_space() -> str:
    """Not `str.isspace`, which takes four control characters too."""
    return "".join(chr(code) for start, end in named("space").ranges() for code in range(start, end))
