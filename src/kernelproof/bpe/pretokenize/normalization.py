"""NFC as tokenizers applies it: by the tables of Unicode 9.0, in which later characters are left alone.

Unicode never changes how an existing character normalizes, so Python's tables serve for those that 9.0 had.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kernelproof.bpe.pretokenize.unicode import members

_HANGUL_TAILS = "".join(map(chr, [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]))  # vowels and final consonants


class Rules(NamedTuple):
    combining: dict[str, int]  # the classes other than 0
    decomposed: dict[str, str]  # in full; Hangul syllables would only be put together again
    composed: dict[str, str]  # by pair, without Hangul
    joining: frozenset[str]  # these can act on the character before, so they continue its cluster
    unstable: frozenset[str]  # these change even when alone


@cache
def rules() -> Rules:
    known = list(map(chr, np.flatnonzero(members("normalized"))))
    combining = {char: order for char in known if (order := unicodedata.combining(char))}
    decomposed = {char: parts for char in known if (parts := unicodedata.normalize("NFD", char)) != char}
    unstable = frozenset(char for char in decomposed if unicodedata.normalize("NFC", char) != char)
    composed = {
        "".join(chr(int(code, 16)) for code in unicodedata.decomposition(char).split()): char
        for char in decomposed
        if char not in unstable
    }
    joining = {*combining, *_HANGUL_TAILS, *(pair[1] for pair in composed)}
    joining |= {char for char, parts in decomposed.items() if parts[0] in joining}
    return Rules(combining, decomposed, composed, frozenset(joining), unstable)


@cache
def _changeable() -> re.Pattern[str]:
    joining, unstable = ("".join(sorted(chars)) for chars in (rules().joining, rules().unstable))
    first = min(joining + unstable)  # a cheap test before the long lists
    return re.compile(f"(?=.?[{first}-\U0010ffff])(?:[^{joining}]?[{joining}]+|[{unstable}])", re.DOTALL)


def interferes_with(token: str) -> bool:
    """Whether normalizing the text around it could change the token, or make it out of other characters."""
    return any(char in _involved() or "가" <= char <= "힣" for char in token)


@cache
def _involved() -> frozenset[str]:
    known = rules()
    return known.joining.union(known.decomposed, *(known.decomposed[char] for char in known.unstable))


def normalize(text: str) -> tuple[str, list[int]]:
    """The text in NFC, and for each of its characters the index of the one that tokenizers' offsets trace it to."""
    origins: list[int] = []
    parts, done = [], 0
    for cluster in _changeable().finditer(text):
        parts.append(text[done : cluster.start()])
        origins += range(done, cluster.start())
        done = cluster.start()
        for char, weight in _composed(cluster[0]):
            parts.append(char)
            origins.append(done if weight else done - 1)
            done += weight
    return "".join([*parts, text[done:]]), [*origins, *range(done, len(text))]


def _composed(cluster: str) -> list[tuple[str, int]]:
    """Each character with its weight: how many of the original ones have their first part in it."""
    result: list[tuple[str, int]] = []
    starter, last_order = None, 0
    for char, weight in _in_canonical_order(cluster):
        order = rules().combining.get(char, 0)
        if starter is not None and (starter == len(result) - 1 or last_order < order):
            first, first_weight = result[starter]
            if joined := _pair(first, char):
                result[starter] = joined, first_weight + weight
                continue
        if not order:
            starter = len(result)
        result.append((char, weight))
        last_order = order
    return result


def _in_canonical_order(cluster: str) -> Iterator[tuple[str, int]]:
    known = rules()
    parts = ((part, int(at == 0)) for char in cluster for at, part in enumerate(known.decomposed.get(char, char)))
    for _, run in groupby(parts, lambda part: part[0] in known.combining):
        yield from sorted(run, key=lambda part: known.combining.get(part[0], 0))


def _pair(first: str, second: str) -> str | None:
    if second in _HANGUL_TAILS and len(syllable := unicodedata.normalize("NFC", first + second)) == 1:
        return syllable
    return rules().composed.get(first + second)
