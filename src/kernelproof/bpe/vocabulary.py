"""A BPE vocabulary, checked for everything that the kernels rely on.

Pickled tokenizers name this module and its class, so neither can move.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.pretokenize.preparation import Metaspace, Prefix, Preparation
from kernelproof.bpe.vocab import added_tokens
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocab.disk_cache import Arrays
from kernelproof.bpe.vocab.merges import Merge, derive

MAX_ID = (1 << 22) - 1
MAX_TOKENS = 1 << 19
MAX_WHOLE_BYTES = 32
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]
_FORMAT = 2
_DEFAULTS: dict[str, Any] = {"metaspace": None, "prefix": "never", "decoder": "bytes", "byte_fallback": [], "spare": []}


class Vocabulary:
    """Tokens with their ids, how they merge, and how a text is prepared for that.

    By default the rule is tiktoken's: the ids are merge ranks, and a piece that is a token stays whole. `pairs` gives
    Hugging Face's: only those pairs merge, in that order, and bytes without a token are dropped. An empty
    `pattern` does not split. `Preparation` explains `nfc`, `metaspace` and `prefix`.

    With `metaspace` it is SentencePiece-style: merges start from characters, and each ▁ is spelt as a space. A
    character without a token becomes its bytes, whose ids `byte_fallback` has. No text encodes to a token in `spare`.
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
        metaspace: Metaspace = None,
        prefix: Prefix = "never",
        byte_fallback: Mapping[int, int] | None = None,
        spare: Mapping[int, bytes] | None = None,
        decoder: str = "bytes",
    ) -> None:
        name = pattern and patterns.find(pattern).name
        every_added = [*(AddedToken(token, id_) for token, id_ in special_tokens.items()), *added]
        _check_added(every_added, special_tokens, Preparation(nfc, metaspace, prefix))
        ranks, spare = _with_bytes(ranks, byte_fallback or {}, spare or {})
        _check_tokens(ranks, spare, every_added, special_tokens)
        missing = [byte for byte in range(256) if bytes([byte]) not in ranks]
        dropped = [byte for byte in missing if byte in UTF8_BYTES]
        if (lacking := dropped if metaspace else missing) and (pairs is None or metaspace):
            raise ValueError(f"the vocabulary has no token for the byte {lacking[0]:#04x}")
        merges = derive(ranks, pairs, by_characters=metaspace is not None)
        whole_only = _whole_only(ranks, merges, bool(name) and not metaspace) if whole_pieces else []

        # Later facts are left out where they have their defaults, so that the digest in a corpus's manifest holds.
        later = {"metaspace": metaspace, "prefix": prefix, "decoder": decoder}
        later_lists = {
            "byte_fallback": sorted((byte_fallback or {}).items()),
            "spare": [(id_, token.hex()) for id_, token in sorted(spare.items())],
        }
        extras = {key: value for key, value in (later | later_lists).items() if value != _DEFAULTS[key]}
        listed = [token if any(token[5:]) else token[:5] for token in every_added]
        is_first_format = not extras and name and all(len(fields) == 5 for fields in listed)
        facts = {"format": 1 if is_first_format else _FORMAT, "pattern": name, "whole_pieces": whole_pieces, "nfc": nfc}
        facts |= {"added": listed, "dropped_bytes": dropped} | extras
        self._adopt(
            {
                "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
                "spellings": np.frombuffer(b"".join(ranks), np.uint8),
                "sizes": np.array(list(map(len, ranks)), np.int32),
                "ids": np.array(list(ranks.values()), np.int32),
                "merges": merges,
                "whole_only": np.array(whole_only, np.int32),
            }
        )

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """From the `arrays` of one that has been checked. Quick, because the dictionaries are built on first use."""
        vocabulary = cls.__new__(cls)
        vocabulary._adopt(arrays)
        return vocabulary

    def _adopt(self, arrays: Arrays) -> None:
        facts = _DEFAULTS | json.loads(arrays["facts"].tobytes())
        if facts["format"] > _FORMAT:
            raise ValueError("this vocabulary was stored by a later release of kernelproof")
        self.arrays = arrays
        self.pattern: str = facts["pattern"]
        self.whole_pieces: bool = facts["whole_pieces"]
        self.nfc: bool = facts["nfc"]
        self.metaspace: Metaspace = facts["metaspace"]
        self.prefix: Prefix = facts["prefix"]
        self.preparation = Preparation(self.nfc, self.metaspace, self.prefix)
        self.decoder: str = facts["decoder"]
        self.byte_fallback: dict[int, int] = dict(facts["byte_fallback"])
        self.spare = {id_: bytes.fromhex(token) for id_, token in facts["spare"]}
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
        return self.spare | added | {id_: token for token, id_ in self.ranks.items()}

    @cached_property
    def merges(self) -> list[Merge]:
        """The one that makes each token, best first."""
        return list(map(Merge._make, self.arrays["merges"].tolist()))

    @cached_property
    def max_id(self) -> int:
        return max([int(self.arrays["ids"].max()), *self.spare, *(token.id for token in self.added)])


def _check_added(added: Sequence[AddedToken], of_tiktoken: Collection[str], preparation: Preparation) -> None:
    added_tokens.check_contents(added)
    normalized = [preparation.spelling(token) for token in added if token.normalized]
    added_tokens.check_spellings([token.content for token in added], normalized)
    if both := added_tokens.overlapping(of_tiktoken):  # tiktoken picks between them by the order of a hash map
        raise ValueError(f"the special tokens {both[0]!r} and {both[1]!r} can overlap, which is not supported")


def _with_bytes(
    ranks: Mapping[bytes, int], byte_fallback: Mapping[int, int], spare: Mapping[int, bytes]
) -> tuple[Mapping[bytes, int], Mapping[int, bytes]]:
    """A byte's fallback token is spare if the byte is a character with a token of its own."""
    tokens = {bytes([byte]): id_ for byte, id_ in byte_fallback.items()}
    unused = {id_: token for token, id_ in tokens.items() if token in ranks}
    return {**tokens, **ranks} if tokens else ranks, {**spare, **unused}


def _check_tokens(
    ranks: Mapping[bytes, int], spare: Mapping[int, bytes], added: Sequence[AddedToken], of_tiktoken: Mapping[str, int]
) -> None:
    """Hugging Face's added tokens may have any token's id: GPT-2 gives an added "é" that of the byte 0xE9."""
    if not 0 < len(ranks) + len(added) <= MAX_TOKENS or not ranks:
        raise ValueError(f"the vocabulary has {len(ranks):,} tokens; 1 to {MAX_TOKENS:,} are supported")
    if strange := [token for token in ranks if not isinstance(token, bytes) or not token]:
        raise ValueError(f"the vocabulary has the token {strange[0]!r}; a token is one or more bytes")
    ids = [*ranks.values(), *spare, *(token.id for token in added)]
    if stray := [id_ for id_ in ids if type(id_) is not int or not 0 <= id_ <= MAX_ID]:
        raise ValueError(f"the vocabulary has the id {stray[0]!r}; ids from 0 to {MAX_ID:,} are supported")
    token_of = {id_: token for token, id_ in ranks.items()}
    shared = [id_ for token, id_ in ranks.items() if token_of[id_] != token] + [id_ for id_ in spare if id_ in token_of]
    shared += [id_ for token, id_ in of_tiktoken.items() if token_of.get(id_) not in (None, token.encode())]
    if shared:
        raise ValueError(f"the vocabulary gives two tokens the same id, {shared[0]}")


def _whole_only(ranks: Mapping[bytes, int], merges: NDArray[np.int32], splits_bytes: bool) -> list[int]:
    """The ids of the tokens that no merge makes."""
    made = set(merges[:, 2].tolist())
    tokens = [token for token, id_ in ranks.items() if len(token) > 1 and id_ not in made]
    if tokens and not splits_bytes:
        raise ValueError("ignore_merges is supported only for byte-level BPE with a split pattern")
    if too_long := [token for token in tokens if len(token) > MAX_WHOLE_BYTES]:
        raise ValueError(
            f"the token {too_long[0]!r} does not merge from two others; "
            f"that is supported for tokens of up to {MAX_WHOLE_BYTES} bytes"
        )
    return [ranks[token] for token in tokens]
