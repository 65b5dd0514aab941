"""Sets of code points as inversion lists, and the classes into which several sets divide Unicode."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

CODE_POINTS = 0x110000

_SURROGATES = 0xD800, 0xE000


@dataclass(frozen=True)
class CharSet:
    edges: tuple[int, ...] = ()  # each range's first code point, and the one after its last

    @classmethod
    def of_ranges(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """Each excludes its end. They may overlap."""
        edges: list[int] = []
        for start, end in sorted(ranges):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            elif start < end:
                edges += start, end
        return cls(tuple(edges))

    @classmethod
    def of(cls, chars: Iterable[str]) -> Self:
        return cls.of_ranges((ord(char), ord(char) + 1) for char in chars)

    @classmethod
    def union(cls, sets: Iterable["CharSet"]) -> Self:
        return cls.of_ranges(each for chars in set(sets) for each in chars.ranges())

    def ranges(self) -> Iterable[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2], strict=True)

    def holds(self, codes: ArrayLike) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self.edges, np.asarray(codes), "right") % 2, bool)

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __invert__(self) -> "CharSet":
        return CharSet(tuple(sorted({0, CODE_POINTS}.symmetric_difference(self.edges))))

    def __or__(self, other: "CharSet") -> "CharSet":
        return CharSet.union([self, other])

    def __and__(self, other: "CharSet") -> "CharSet":
        return ~(~self | ~other)


ANY = ~CharSet()


class Partition(NamedTuple):
    """A class for every code point, by intervals."""

    starts: NDArray[np.int64]
    classes: NDArray[np.int64]

    @classmethod
    def by(cls, sets: Iterable[CharSet]) -> Self:
        """Two code points share a class if no set tells them apart. Surrogates, which no text holds, go with U+FFFD."""
        distinct = set(sets)
        starts = np.array(sorted({0, *_SURROGATES}.union(*(chars.edges for chars in distinct)) - {CODE_POINTS}))
        codes = np.where((starts >= _SURROGATES[0]) & (starts < _SURROGATES[1]), 0xFFFD, starts)
        return cls(starts, classes_of(codes, distinct))

    def at(self, codes: ArrayLike) -> NDArray[np.int64]:
        return np.asarray(self.classes[np.searchsorted(self.starts, np.asarray(codes), "right") - 1])

    def examples(self) -> NDArray[np.int64]:
        """One code point of each class."""
        codes = self.starts[firsts(self.classes)]
        return np.where(codes == _SURROGATES[0], 0xFFFD, codes)

    def table(self) -> NDArray[np.uint8]:
        return np.repeat(self.classes.astype(np.uint8), np.diff(self.starts, append=CODE_POINTS))


def classes_of(codes: ArrayLike, sets: Iterable[CharSet]) -> NDArray[np.int64]:
    return numbered(np.stack([chars.holds(codes) for chars in (ANY, *sets)], axis=1))


def numbered(rows: NDArray[np.generic] | Sequence[NDArray[np.generic]]) -> NDArray[np.int64]:
    """Equal rows get equal numbers, in order of appearance."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def firsts(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each number first appears."""
    return np.unique(numbers, return_index=True)[1]
