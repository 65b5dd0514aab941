"""A byte-level BPE vocabulary, checked for everything that the kernels rely on."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from kernelproof.bpe.reference import merge

MAX_ID = 0xFFFE  # the kernels hold an id in 16 bits, and keep one value for "no token"
MAX_SPECIAL_TOKENS = 32
MAX_SPECIAL_BYTES = 32


class Merge(NamedTuple):
    left: int
    right: int
    merged: int


class Vocabulary:
    """Tokens whose ids are their merge ranks, as in tiktoken, and special tokens."""

    def __init__(self, ranks: Mapping[bytes, int], special_tokens: Mapping[str, int]) -> None:
        self.ranks = dict(ranks)
        self.special_tokens = dict(special_tokens)
        self.bytes_of = {rank: token for token, rank in ranks.items()}
        self.bytes_of |= {id_: token.encode() for token, id_ in special_tokens.items()}
        self._check_ids()
        self._check_special_tokens()
        self.merges = [self._last_merge(token) for token in sorted(ranks, key=ranks.__getitem__) if len(token) != 1]

    def _check_ids(self) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in self.ranks]:
            raise ValueError(f"the vocabulary has no token for the byte {missing[0]:#04x}")
        if len(self.bytes_of) != len(self.ranks) + len(self.special_tokens):
            raise ValueError("the vocabulary gives two tokens the same id")
        if stray := [id_ for id_ in self.bytes_of if not isinstance(id_, int) or not 0 <= id_ <= MAX_ID]:
            raise ValueError(f"the vocabulary has the id {stray[0]!r}; ids from 0 to {MAX_ID:,} are supported")

    def _check_special_tokens(self) -> None:
        if len(self.special_tokens) > MAX_SPECIAL_TOKENS:
            raise ValueError(f"the vocabulary has more than {MAX_SPECIAL_TOKENS} special tokens")
        for token in self.special_tokens:
            if not 0 < len(token.encode()) <= MAX_SPECIAL_BYTES:
                raise ValueError(f"the special token {token!r} is not 1 to {MAX_SPECIAL_BYTES} bytes long")
        # The GPU finds each occurrence on its own, so none may depend on whether an earlier one was taken.
        for first, second in product(self.special_tokens, repeat=2):
            chained = any(second.startswith(first[cut:]) for cut in range(1, len(first)))
            if chained or (first != second and second in first):
                raise ValueError(f"the special tokens {first!r} and {second!r} can overlap, which is not supported")

    def _last_merge(self, token: bytes) -> Merge:
        """Wherever a token forms, it forms from the same two parts: those that its own bytes merge into."""
        parts = merge(token, self.ranks, below=self.ranks[token])
        if len(parts) != 2:
            raise ValueError(
                f"the token {token!r} does not merge from two tokens with lower ids; "
                "only vocabularies whose ids are in merge order, as GPT-2's are, are supported"
            )
        return Merge(self.ranks[parts[0]], self.ranks[parts[1]], self.ranks[token])
