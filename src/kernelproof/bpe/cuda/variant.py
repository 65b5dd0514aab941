"""The compile-time specialization of the kernels for a vocabulary, which pays only for the features that it uses."""

from typing import NamedTuple, Self

import numpy as np

from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.vocabulary import MAX_TOKENS, Vocabulary

_NARROW_CODES = 0xFFFE  # 16 bits, less two marks


class Variant(NamedTuple):
    """The kernels know a token by its code: a merge with a lower code goes first. The defaults are GPT-2's."""

    wide_codes: bool = False  # 20 bits instead of 16
    renumbered: bool = False  # the codes are not the ids
    split_by_automaton: bool = False
    whole_only_tokens: bool = False  # no merge makes them, and they match a whole piece
    drops_bytes: bool = False
    applies_nfc: bool = False
    strips_space: bool = False
    special_bytes: int = 32  # the longest that an added token may be

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Self:
        wide = len(vocabulary.arrays["ids"]) + len(vocabulary.added) > _NARROW_CODES
        ids_in_merge_order = bool((np.diff(vocabulary.arrays["merges"][:, 2]) > 0).all())
        ids_fit = vocabulary.max_id < (MAX_TOKENS if wide else _NARROW_CODES)
        whole_only = len(vocabulary.whole_only) > 0
        long_specials = any(len(token.content.encode()) > cls().special_bytes for token in vocabulary.added)
        return cls(
            wide_codes=wide,
            renumbered=whole_only or not (ids_in_merge_order and ids_fit),
            split_by_automaton=vocabulary.pattern != patterns.GPT2,
            whole_only_tokens=whole_only,
            drops_bytes=bool(vocabulary.dropped_bytes),
            applies_nfc=vocabulary.nfc,
            strips_space=any(token.lstrip for token in vocabulary.added),
            special_bytes=64 if long_specials else cls().special_bytes,
        )

    @property
    def cuts_characters(self) -> bool:
        """In a small vocabulary, pairs of bytes give cuts enough."""
        return self.wide_codes and not self.drops_bytes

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
