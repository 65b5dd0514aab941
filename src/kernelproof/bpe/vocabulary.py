"""A byte-level BPE vocabulary, checked for everything that the kernels rely on.

Pickled tokenizers name this module and its class, so neither can move.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.reference import merge
from kernelproof.bpe.vocab import added_tokens
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocab.disk_cache import Arrays

MAX_ID = (1 << 22) - 1
MAX_TOKENS = 1 << 19
MAX_WHOLE_BYTES = 32
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]
_FORMAT = 1


class Merge(NamedTuple):
    left: int
    right: int
    merged: int


class Vocabulary:
    """Tokens with their ids, how they merge, and how a text is prepared for that.

    By default the rule is tiktoken's: the ids are merge ranks, and a piece that is a token stays whole. `pairs` gives
    Hugging Face's: only those pairs merge, in that order, and bytes without a token are dropped.
    """

    def __init__(
        self,
        ranks: Mapping[bytes, int],
        special_tokens: Mapping[str, int],
        *,
        pattern: str = patterns.GPT2,
        pairs: Sequence[tuple[bytes, bytes]] | None = None,
        whole_pieces: bool = True,
        added: Sequence[AddedToken] = (),
        nfc: bool = False,
    ) -> None:
        every_added = [*(AddedToken(token, id_) for token, id_ in special_tokens.items()), *added]
        facts = {"format": _FORMAT, "pattern": patterns.find(pattern).name, "whole_pieces": whole_pieces, "nfc": nfc}
        added_tokens.check(every_added, nfc)
        _check_tokens(ranks, every_added)
        missing = [byte for byte in range(256) if bytes([byte]) not in ranks]
        if missing and pairs is None:
            raise ValueError(f"the vocabulary has no token for the byte {missing[0]:#04x}")
        merges = _merges(ranks, pairs)
        made = {merge.merged for merge in merges}
        whole_only = [token for token, id_ in ranks.items() if whole_pieces and len(token) > 1 and id_ not in made]
        if too_long := [token for token in whole_only if len(token) > MAX_WHOLE_BYTES]:
            raise ValueError(
                f"the token {too_long[0]!r} does not merge from two others; "
                f"that is supported for tokens of up to {MAX_WHOLE_BYTES} bytes"
            )
        facts |= {"added": every_added, "dropped_bytes": [byte for byte in missing if byte in UTF8_BYTES]}
        self._adopt(
            {
                "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
                "spellings": np.frombuffer(b"".join(ranks), np.uint8),
                "sizes": np.array(list(map(len, ranks)), np.int32),
                "ids": np.array(list(ranks.values()), np.int32),
                "merges": np.array(merges, np.int32).reshape(-1, 3),
                "whole_only": np.array([ranks[token] for token in whole_only], np.int32),
            }
        )

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """From the `arrays` of one that has been checked. Quick, because the dictionaries are built on first use."""
        vocabulary = cls.__new__(cls)
        vocabulary._adopt(arrays)
        return vocabulary

    def _adopt(self, arrays: Arrays) -> None:
        facts = json.loads(arrays["facts"].tobytes())
        if facts["format"] > _FORMAT:
            raise ValueError("this vocabulary was stored by a later release of kernelproof")
        self.arrays = arrays
        self.pattern: str = facts["pattern"]
        self.whole_pieces: bool = facts["whole_pieces"]
        self.nfc: bool = facts["nfc"]
        self.dropped_bytes = bytes(facts["dropped_bytes"])
        self.added = [AddedToken(*fields) for fields in facts["added"]]
        self.special_tokens = {token.content: token.id for token in self.added if token.special}
        self.added_ids = {token.content.encode(): token.id for token in self.added}
        self.whole_only: NDArray[np.int32] = arrays["whole_only"]  # the ids of tokens that no merge makes

    def __getstate__(self) -> dict[str, Any]:
        return {"arrays": self.arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state["arrays"])

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(b"%d:" % a.size + a.tobytes() for _, a in sorted(self.arrays.items()))).digest()

    @cached_property
    def ranks(self) -> dict[bytes, int]:
        """The id of each token but the added ones."""
        spellings, ends = self.arrays["spellings"].tobytes(), self.arrays["sizes"].cumsum().tolist()
        tokens = [spellings[start:end] for start, end in pairwise([0, *ends])]
        return dict(zip(tokens, self.arrays["ids"].tolist(), strict=True))

    @cached_property
    def bytes_of(self) -> dict[int, bytes]:
        """Of two added tokens with one id, as in o200k_harmony, the first is its text."""
        added = {token.id: token.content.encode() for token in reversed(self.added)}
        return {id_: token for token, id_ in self.ranks.items()} | added

    @cached_property
    def merges(self) -> list[Merge]:
        """The one that makes each token, best first."""
        return list(map(Merge._make, self.arrays["merges"].tolist()))

    @cached_property
    def max_id(self) -> int:
        return max([int(self.arrays["ids"].max()), *(token.id for token in self.added)])


def _check_tokens(ranks: Mapping[bytes, int], added: Sequence[AddedToken]) -> None:
    if not 0 < len(ranks) + len(added) <= MAX_TOKENS or not ranks:
        raise ValueError(f"the vocabulary has {len(ranks):,} tokens; 1 to {MAX_TOKENS:,} are supported")
    if strange := [token for token in ranks if not isinstance(token, bytes) or not token]:
        raise ValueError(f"the vocabulary has the token {strange[0]!r}; a token is one or more bytes")
    ids = [*ranks.values(), *(token.id for token in added)]
    if stray := [id_ for id_ in ids if type(id_) is not int or not 0 <= id_ <= MAX_ID]:
        raise ValueError(f"the vocabulary has the id {stray[0]!r}; ids from 0 to {MAX_ID:,} are supported")
    token_of = {id_: token for token, id_ in ranks.items()}
    shared = [id_ for token, id_ in ranks.items() if token_of[id_] != token]
    shared += [token.id for token in added if token_of.get(token.id) not in (None, token.content.encode())]
    if shared:
        raise ValueError(f"the vocabulary gives two tokens the same id, {shared[0]}")


def _merges(ranks: Mapping[bytes, int], pairs: Sequence[tuple[bytes, bytes]] | None) -> list[Merge]:
    """Wherever a token forms, it forms from the same two parts: those that its own bytes merge into.

    Every other pair that spells it never gets its turn. So under either rule a token has one merge, or none.
    """
    place_of = None if pairs is None else {pair: place for place, pair in enumerate(pairs)}
    for left, right in place_of or ():
        if unknown := [token for token in (left, right, left + right) if token not in ranks]:
            raise ValueError(f"the merge of {left!r} and {right!r} needs {unknown[0]!r}, which is not a token")
    priorities: dict[bytes, int] = {}
    merges = {}
    for token in sorted(ranks, key=len):
        parts = merge(token, priorities)
        if len(parts) == 2:
            priority = ranks[token] if place_of is None else place_of.get((parts[0], parts[1]))
            if priority is not None:
                priorities[token] = priority
                merges[priority] = Merge(ranks[parts[0]], ranks[parts[1]], ranks[token])
    return [merges[priority] for priority in sorted(merges)]
