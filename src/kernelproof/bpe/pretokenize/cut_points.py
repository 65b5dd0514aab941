"""Where a text can be cut, so that the ids of its two halves are those of the whole.

The second half must be encoded as one that `continues` the first, which gives it no prefix space.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import normalization, patterns, unicode
from kernelproof.bpe.pretokenize.preparation import METASPACE
from kernelproof.bpe.vocab.boundaries import joinable_bytes, joinable_characters
from kernelproof.bpe.vocabulary import Vocabulary

_FIRST_WINDOW = 256  # bytes; most texts have a cut in every word
_LAST_WINDOW = 1 << 20
_CONTEXT = 12  # the bytes of the three characters that decide a cut

Codes: TypeAlias = NDArray[np.int64]
Separates: TypeAlias = Callable[[Codes], NDArray[np.bool_]]  # for each two neighbours, whether no token spans them


class Cuts:
    """Judges a position by the character before it and the two after, so any range of a file can be searched alone."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pattern = vocabulary.pattern
        self._separates = patterns.find(pattern).automaton.separates if pattern else _by_merges(vocabulary)
        self._unsteady = np.zeros(unicode.CODE_POINTS, bool)
        self._unsteady[0xDC80:0xDD00] = True  # bytes that are not UTF-8, or are part of a character outside the window
        if vocabulary.nfc:
            rules = normalization.rules()
            self._unsteady[list(map(ord, rules.joining | rules.unstable))] = True
        self._has_metaspace = vocabulary.metaspace is not None

        # An added token could lie across the cut, take the white space at it, or care what is on its other side.
        spelt = [(token, self._codes(vocabulary.preparation.spelling(token)).tolist()) for token in vocabulary.added]
        pairs = {_pair(a, b) for _, codes in spelt for a, b in pairwise(codes)}
        self._inside_added = np.array(sorted(pairs), np.int64)
        prefix_follows = vocabulary.prefix in ("always", "normalizer")
        self._not_before = _table(codes[0] for token, codes in spelt if token.single_word)
        self._not_after = _table(
            codes[-1] for token, codes in spelt if token.single_word or token.rstrip or prefix_follows
        )
        self._not_after |= unicode.members(*["space"] * any(token.lstrip or token.rstrip for token in vocabulary.added))

    def last(self, data: bytes | bytearray | memoryview) -> int:
        """The offset of the last cut in this UTF-8, or 0."""
        end, window = len(data), _FIRST_WINDOW
        while True:
            start = max(end - window, 0)
            text = str(data[start:end], errors="surrogateescape")
            if len(places := self.places(text)):
                return start + len(text[: places[-1]].encode(errors="surrogateescape"))
            if not start:
                return 0
            end, window = start + _CONTEXT, min(8 * window, _LAST_WINDOW)

    def places(self, text: str) -> NDArray[np.int64]:
        """The index of each character before which `text` can be cut, whatever surrounds it."""
        codes = self._codes(text)
        steady, before, after = ~self._unsteady[codes], codes[:-2], codes[1:-1]
        safe = self._separates(codes)[:-1] & steady[:-2] & steady[1:-1] & steady[2:]
        safe &= ~self._not_after[before] & ~self._not_before[after] & ~np.isin(_pair(before, after), self._inside_added)
        return np.flatnonzero(safe) + 1

    def _codes(self, text: str) -> Codes:
        text = text.replace(METASPACE, " ") if self._has_metaspace else text
        return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)


def _table(codes: Iterable[int]) -> NDArray[np.bool_]:
    return np.bincount(np.fromiter(codes, np.int64), minlength=unicode.CODE_POINTS) > 0


def _by_merges(vocabulary: Vocabulary) -> Separates:
    bytes_join, characters_join = joinable_bytes(vocabulary), joinable_characters(vocabulary)

    def separates(codes: Codes) -> NDArray[np.bool_]:
        text = codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        data = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        around = data.take(np.flatnonzero(data >> 6 != 2)[1:] + np.arange(-2, 2)[:, None], mode="clip")
        are_longer = (around[1] >= 0x80) & (around[2] >= 0xC0) & (not vocabulary.dropped_bytes)
        return ~bytes_join[around[1], around[2]] | (are_longer & ~characters_join[tuple(around & 63)])

    return separates


def _pair(first: int | NDArray[np.int64], second: int | NDArray[np.int64]) -> int | NDArray[np.int64]:
    return first * unicode.CODE_POINTS + second
