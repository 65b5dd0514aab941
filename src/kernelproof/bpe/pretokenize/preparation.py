"""What Hugging Face's library does to a text before it splits it, in plain Python.

1. It finds the added tokens that are not `normalized`.
2. It normalizes each stretch of text between them.
3. It finds the other added tokens in those stretches.
4. It may put a space before each stretch that is left.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import normalization, unicode
from kernelproof.bpe.vocab.added_tokens import AddedToken

METASPACE = "▁"

Metaspace: TypeAlias = Literal["normalizer", "pre_tokenizer"] | None
Prefix: TypeAlias = Literal["never", "first", "always", "normalizer"]


class Preparation(NamedTuple):
    """`metaspace` is the step, 2 or 4, from which ▁ and the space are one character. Here that is the space.

    With the `prefix` "normalizer", every stretch gets a space in step 2. With "always", those without one get it in
    step 4, and with "first" only that at the text's start does.
    """

    nfc: bool = False
    metaspace: Metaspace = None
    prefix: Prefix = "never"

    @property
    def normalizes(self) -> bool:
        return self.nfc or "normalizer" in (self.metaspace, self.prefix)

    @property
    def is_usually_idle(self) -> bool:
        """Whether it has at most one step, and that leaves most texts as they are."""
        return self.prefix == "never" and not (self.nfc and self.metaspace)

    def spelling(self, token: AddedToken) -> str:
        """As it is looked for."""
        if not (token.normalized and self.normalizes):
            return token.content
        return _normalized(self, Stretch(token.content, range(len(token.content))), not token.user_defined).text


class Stretch(NamedTuple):
    """Ordinary text, or an added token with the white space that it strips."""

    text: str
    origins: Sequence[int]  # of each character, in the text as given
    token: AddedToken | None = None
    stripped: int = 0  # characters before the token

    def part(self, start: int, end: int, token: AddedToken | None = None, stripped: int = 0) -> "Stretch":
        return Stretch(self.text[start:end], self.origins[start:end], token, stripped)

    def prefixed(self) -> "Stretch":
        return Stretch(" " + self.text, [self.origins[0], *self.origins])


class Preparer:
    def __init__(self, preparation: Preparation, added: Sequence[AddedToken]) -> None:
        self._preparation = preparation
        spaces = unicode.white_space()
        self._raw = _Finder({token.content: token for token in added if not token.normalized}, spaces)
        self._normalized = _Finder(
            {preparation.spelling(token): token for token in added if token.normalized},
            spaces.replace(" ", "") if preparation.metaspace == "normalizer" else spaces,
        )

    def stretches(self, text: str, allowed: Collection[str], continues: bool = False) -> Iterator[Stretch]:
        """Special tokens that are not `allowed` stay text. One that `continues` another gets no space in front."""
        preparation, is_first = self._preparation, True
        for outer in self._raw.split(Stretch(text, range(len(text))), allowed):
            if outer.token:
                yield outer
                is_first = False
                continue
            for inner in self._normalized.split(_normalized(preparation, outer, not (is_first and continues)), allowed):
                if not inner.token:
                    if preparation.metaspace:
                        inner = inner._replace(text=inner.text.replace(METASPACE, " "))
                    takes_prefix = preparation.prefix == "always" or (preparation.prefix == "first" and is_first)
                    if takes_prefix and inner.text[0] != " " and not (is_first and continues):
                        inner = inner.prefixed()
                yield inner
                is_first = False


def _normalized(preparation: Preparation, stretch: Stretch, may_prefix: bool) -> Stretch:
    if preparation.nfc:
        text, sources = normalization.normalize(stretch.text)
        stretch = Stretch(text, [stretch.origins[source] for source in sources])
    if preparation.metaspace == "normalizer":
        stretch = stretch._replace(text=stretch.text.replace(METASPACE, " "))
    return stretch.prefixed() if preparation.prefix == "normalizer" and may_prefix else stretch


class _Finder:
    def __init__(self, tokens: dict[str, AddedToken], spaces: str) -> None:
        self._tokens, self._spaces = tokens, spaces
        sizes = defaultdict(set)
        for spelling in tokens:
            sizes[spelling[0]].add(len(spelling))
        self._sizes = {first: sorted(each, reverse=True) for first, each in sizes.items()}
        self._beginning = re.compile("|".join({re.escape(spelling[:2]) for spelling in tokens}) or "(?!)")

    def split(self, stretch: Stretch, allowed: Collection[str]) -> Iterator[Stretch]:
        """A token can start in white space that the one before would strip, which then strips no further."""
        text, done = stretch.text, 0
        taken = [match for match in self._matches(text) if _is_taken(text, *match, allowed)] if self._tokens else []
        for index, (start, end, token) in enumerate(taken):
            first, limit = start, taken[index + 1][0] if index + 1 < len(taken) else len(text)
            while token.lstrip and first > done and text[first - 1] in self._spaces:
                first -= 1
            while token.rstrip and end < limit and text[end] in self._spaces:
                end += 1
            if done < first:
                yield stretch.part(done, first)
            yield stretch.part(first, end, token, start - first)
            done = end
        if done < len(text):
            yield stretch.part(done, len(text))

    def _matches(self, text: str) -> Iterator[tuple[int, int, AddedToken]]:
        """Leftmost, then longest. A match that is not taken still hides those that overlap it."""
        place = 0
        while found := self._beginning.search(text, place):
            start, place = found.start(), found.start() + 1
            for size in self._sizes[text[start]]:
                if start + size <= len(text) and (token := self._tokens.get(text[start : start + size])):
                    yield start, (place := start + size), token
                    break


def _is_taken(text: str, start: int, end: int, token: AddedToken, allowed: Collection[str]) -> bool:
    if token.special and token.content not in allowed:
        return False
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    return not (token.single_word and any(_word_characters()[ord(char)] for char in neighbours))


@cache
def _word_characters() -> NDArray[np.bool_]:
    return unicode.members("word")
