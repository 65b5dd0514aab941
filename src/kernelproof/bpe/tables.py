"""A vocabulary as the kernels read it: one block of bytes, laid out as `struct Tables` in `kernels/tables.cuh`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.unicode import CODE_POINTS, Kind, kinds
from kernelproof.bpe.vocabulary import MAX_SPECIAL_BYTES, MAX_SPECIAL_TOKENS, Merge, Vocabulary

NO_TOKEN = 0xFFFF
NO_LEVEL = 0x7FFF
WORD_BYTES = 14  # with its id, one 16-byte load
# Both hash tables are about a tenth full: a warp waits for the longest search among its 32 lanes.
WORD_BITS = 19
PAIR_BITS = 19
_FACTORS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)

CONSTANTS = {
    "NO_TOKEN": NO_TOKEN,
    "NO_LEVEL": NO_LEVEL,
    "WORD_BYTES": WORD_BYTES,
    "WORD_BITS": WORD_BITS,
    "PAIR_BITS": PAIR_BITS,
    "CODE_POINTS": CODE_POINTS,
    "MAX_SPECIAL_TOKENS": MAX_SPECIAL_TOKENS,
    "MAX_SPECIAL_BYTES": MAX_SPECIAL_BYTES,
    **{f"FACTOR_{index}": factor for index, factor in enumerate(_FACTORS)},
}


def build(vocabulary: Vocabulary) -> NDArray[np.uint8]:
    ranks = vocabulary.ranks
    tables: list[NDArray[np.generic]] = [
        _byte_classes(vocabulary),
        np.array([ranks[bytes([byte])] for byte in range(256)], np.uint16),
        _joinable(vocabulary),
        np.array([ranks.get(pair.to_bytes(2), NO_TOKEN) for pair in range(1 << 16)], np.uint16),
        kinds(),
        _words(vocabulary),
        _pairs(vocabulary.merges),
        _special_tokens(vocabulary),
    ]
    return np.concatenate([table.reshape(-1).view(np.uint8) for table in tables])


def merge_levels(merges: Sequence[Merge]) -> list[int]:
    """Groups the merges, given in rank order, into the fewest rounds that give the same result as one by one.

    Two merges commute unless one uses the other's token, or one's left token is the other's right, so that they can
    compete for it. A merge's level is one above every earlier merge that it does not commute with.
    """
    made: defaultdict[int, int] = defaultdict(int)
    used_left: defaultdict[int, int] = defaultdict(int)
    used_right: defaultdict[int, int] = defaultdict(int)
    for left, right, merged in merges:
        level = made[merged] = 1 + max(made[left], made[right], used_right[left], used_left[right])
        used_left[left] = max(used_left[left], level)
        used_right[right] = max(used_right[right], level)
    return [made[merge.merged] for merge in merges]


def _byte_classes(vocabulary: Vocabulary) -> NDArray[np.uint8]:
    """Eight flags for each byte, in the order of `enum Class`."""
    byte = np.arange(256)
    kind = np.where(byte < 0x80, kinds()[:256], Kind.OTHER)
    flags = [
        kind == Kind.LETTER,
        kind == Kind.NUMBER,
        kind == Kind.SPACE,
        byte >> 6 == 2,
        byte == ord(" "),
        byte == ord("'"),
        byte >= 0x80,
        np.isin(byte, [token.encode()[0] for token in vocabulary.special_tokens]),
    ]
    return np.stack(flags, axis=1).astype(np.uint8)


def _joinable(vocabulary: Vocabulary) -> NDArray[np.uint8]:
    """One bit for each two bytes: whether they are neighbours in any token. If not, no merge crosses them."""
    joinable = np.zeros((256, 256), bool)
    for left, right, _ in vocabulary.merges:
        joinable[vocabulary.bytes_of[left][-1], vocabulary.bytes_of[right][0]] = True
    return np.packbits(joinable, bitorder="little")


def _words(vocabulary: Vocabulary) -> NDArray[np.uint32]:
    """Whole tokens by their bytes, padded with 0xFF, which UTF-8 never holds."""
    words = sorted(
        (id_, word) for word, id_ in vocabulary.ranks.items() if len(word) <= WORD_BYTES and 0xFF not in word
    )
    entries = np.frombuffer(b"".join(word.ljust(16, b"\xff") for _, word in words), np.uint32).reshape(-1, 4).copy()
    mixed = (entries * np.array(_FACTORS, np.uint32)).sum(axis=1, dtype=np.uint32)
    slots, _ = _probe((mixed ^ mixed >> 15) * np.uint32(_FACTORS[0]), WORD_BITS)
    entries.view(np.uint16)[:, 7] = [id_ for id_, _ in words]
    table = np.full((1 << WORD_BITS, 4), 0xFFFFFFFF, np.uint32)
    table[slots] = entries
    return table


def _pairs(merges: Sequence[Merge]) -> NDArray[np.uint32]:
    """The merged token and the level of each pair. The top bit tells a search that misses here to go on."""
    left, right, merged = np.array(merges, np.uint32).reshape(-1, 3).T
    levels = np.array(merge_levels(merges), np.uint32)
    if levels.max(initial=0) >= NO_LEVEL:
        raise ValueError(f"the vocabulary's merges need more than {NO_LEVEL - 1:,} rounds, which is not supported")
    keys = left << 16 | right
    slots, passed = _probe(keys * np.uint32(_FACTORS[0]), PAIR_BITS)
    table = np.tile(np.array([0xFFFFFFFF, NO_LEVEL << 16 | NO_TOKEN], np.uint32), (1 << PAIR_BITS, 1))
    table[slots] = np.stack([keys, levels << 16 | merged], axis=1)
    table[passed, 1] |= np.uint32(1 << 31)
    return table


def _probe(hashes: NDArray[np.uint32], bits: int) -> tuple[list[int], list[int]]:
    """Linear probing: each key's slot, and the slots that some key passed over. Early, frequent keys stay at home."""
    taken: dict[int, None] = {}
    passed = []
    for slot in (hashes >> (32 - bits)).tolist():
        while slot in taken:
            passed.append(slot)
            slot = (slot + 1) % (1 << bits)
        taken[slot] = None
    return list(taken), passed


def _special_tokens(vocabulary: Vocabulary) -> NDArray[np.void]:
    table = np.zeros(MAX_SPECIAL_TOKENS, [("bytes", f"S{MAX_SPECIAL_BYTES}"), ("size", np.uint16), ("id", np.uint16)])
    for index, (token, id_) in enumerate(vocabulary.special_tokens.items()):
        table[index] = token.encode(), len(token.encode()), id_
    return table
