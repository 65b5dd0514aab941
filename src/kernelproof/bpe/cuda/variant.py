"""The compile-time specialization of the kernels for a vocabulary, which pays only for the features that it uses."""

from typing import NamedTuple, Self

import numpy as np

from kernelproof.bpe.pretokenize import normalization, patterns
from kernelproof.bpe.vocab.added_tokens import overlapping
from kernelproof.bpe.vocabulary import MAX_TOKENS, Vocabulary

_NARROW_CODES = 0xFFFE  # 16 bits, less two marks
_LONGEST_IN_TILE = 64  # bytes of an added token that a tile's halo can hold


class Variant(NamedTuple):
    """The kernels know a token by its code: a merge with a lower code goes first. The defaults are GPT-2's."""

    wide_codes: bool = False  # 20 bits instead of 16
    renumbered: bool = False  # the codes are not the ids
    split_by_automaton: bool = False
    whole_only_tokens: bool = False  # no merge makes them, and they match a whole piece
    drops_bytes: bool = False
    applies_nfc: bool = False
    strips_space: bool = False
    unsplit: bool = False
    splits_characters: bool = False  # a piece can start inside one
    by_characters: bool = False
    adds_prefix: bool = False
    marks_tokens: bool = False  # added tokens depend on their surroundings, so kernels of their own find them
    disallows_in_tile: bool = True  # those are not needed where no token is allowed
    special_bytes: int = 32  # the longest added token that a tile finds

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Self:
        wide = len(vocabulary.arrays["ids"]) + len(vocabulary.spare) + len(vocabulary.added) > _NARROW_CODES
        ids_in_merge_order = bool((np.diff(vocabulary.arrays["merges"][:, 2]) > 0).all())
        ids_fit = vocabulary.max_id < (MAX_TOKENS if wide else _NARROW_CODES)
        whole_only = len(vocabulary.whole_only) > 0
        by_automaton = vocabulary.pattern not in ("", patterns.GPT2)
        marks = _needs_marks(vocabulary)
        longest = max((len(each.content.encode()) for each in vocabulary.added if each.special or not marks), default=0)
        in_tile = longest <= _LONGEST_IN_TILE and vocabulary.preparation.is_usually_idle
        return cls(
            wide_codes=wide,
            renumbered=whole_only or not (ids_in_merge_order and ids_fit),
            split_by_automaton=by_automaton,
            whole_only_tokens=whole_only,
            drops_bytes=bool(vocabulary.dropped_bytes),
            applies_nfc=vocabulary.nfc,
            strips_space=any(token.lstrip for token in vocabulary.added),
            unsplit=not vocabulary.pattern,
            splits_characters=by_automaton and patterns.find(vocabulary.pattern).automaton.splits_characters,
            by_characters=vocabulary.metaspace is not None,
            adds_prefix=vocabulary.prefix != "never",
            marks_tokens=marks,
            disallows_in_tile=in_tile,
            special_bytes=_LONGEST_IN_TILE if in_tile and longest > cls().special_bytes else cls().special_bytes,
        )

    @property
    def cuts_characters(self) -> bool:
        """In a small vocabulary of bytes, pairs of bytes give cuts enough."""
        return (self.wide_codes or self.by_characters) and not self.drops_bytes

    @property
    def slot_bytes(self) -> int:
        return 4 if self.wide_codes else 2

    @property
    def codes(self) -> int:
        return MAX_TOKENS if self.wide_codes else 1 << 16

    @property
    def no_token(self) -> int:
        return 0xFFFFF if self.wide_codes else 0xFFFF

    @property
    def word_bytes(self) -> int:
        """With its code, a word this long is one 16-byte load."""
        return 13 if self.wide_codes else 14

    @property
    def hash_bits(self) -> int:
        """Both tables are a tenth to a fifth full: a warp waits for the longest search among its 32 lanes."""
        return 20 if self.wide_codes else 19

    @property
    def long_word_bits(self) -> int:
        """A small vocabulary has too few long words to be worth a table, unless no merge makes them."""
        return 16 if self.wide_codes or self.whole_only_tokens else 0


def _needs_marks(vocabulary: Vocabulary) -> bool:
    """If not, every occurrence of an added token is one, before NFC and after it, and its id says so."""
    if vocabulary.metaspace or vocabulary.prefix != "never":
        return True
    for token in vocabulary.added:
        content = token.content.encode()
        if token.lstrip or token.rstrip or token.single_word or len(content) > _LONGEST_IN_TILE:
            return True
        if vocabulary.nfc and (token.normalized or normalization.interferes_with(token.content)):
            return True
        if vocabulary.ranks.get(spelling := vocabulary.bytes_of[token.id]) == token.id and spelling != content:
            return True
    return overlapping([token.content for token in vocabulary.added]) is not None
