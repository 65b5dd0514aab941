"""Where a text can be cut, so that the ids of its two halves are those of the whole."""

from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import normalization, patterns, unicode
from kernelproof.bpe.pretokenize.dfa import Answer, compile_pattern
from kernelproof.bpe.vocabulary import Vocabulary

_FIRST_WINDOW = 256  # bytes; most texts have a cut in every word
_LAST_WINDOW = 1 << 20
_CONTEXT = 12  # the bytes of the three characters that decide a cut


class Cuts:
    """Judges a position by the character before it and the two after, so any range of a file can be searched alone."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._class_of, self._splits = _sure_splits(vocabulary.pattern)
        self._unsteady = np.zeros(unicode.CODE_POINTS, bool)
        self._unsteady[0xDC80:0xDD00] = True  # bytes that are not UTF-8, or are part of a character outside the window
        if vocabulary.nfc:
            rules = normalization.rules()
            self._unsteady[list(map(ord, rules.joining | rules.unstable))] = True
        # An added token could take the white space before it, or lie across the cut.
        self._strippable = unicode.members(*["space"] * any(token.lstrip for token in vocabulary.added))
        pairs = {_pair(ord(a), ord(b)) for token in vocabulary.added for a, b in pairwise(token.content)}
        self._inside_added = np.array(sorted(pairs), np.int64)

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
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
        classes, steady = self._class_of[codes], ~self._unsteady[codes]
        before, after = codes[:-2], codes[1:-1]
        safe = self._splits[classes[:-2], classes[1:-1]] & steady[:-2] & steady[1:-1] & steady[2:]
        safe &= ~self._strippable[before] & ~np.isin(_pair(before, after), self._inside_added)
        return np.flatnonzero(safe) + 1


def _pair(first: int | NDArray[np.int64], second: int | NDArray[np.int64]) -> int | NDArray[np.int64]:
    return first * unicode.CODE_POINTS + second


@cache
def _sure_splits(pattern: str) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Each code point's class, and for two classes whether a cut between them leaves every piece as it is.

    A piece must start there in every state of both automata. No pattern looks behind, so the second half then splits as
    before. The first does if its last character leaves the leftward DFA in the state that it would at a text's end.
    """
    automaton = compile_pattern(patterns.known()[pattern])
    left, right = (dfa.transitions[: dfa.exact] for dfa in (automaton.from_left, automaton.from_right))
    starts = automaton.starts[left[:, None, :, None], right[None, :, None, :]] == Answer.YES  # [left, right, a, b]
    as_at_the_end = right[right] == right[0]  # [right, b, a]
    return automaton.class_of.astype(np.uint8)[unicode.symbols()], starts.all((0, 1)) & as_at_the_end.all(0).T
