"""A vocabulary as the kernels read it: one block of bytes, laid out as `struct Tables` in `kernels/tables.cuh`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.cuda import added_tables, text_tables
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.vocab.boundaries import joinable_bytes, joinable_characters
from kernelproof.bpe.vocab.merge_schedule import chains, schedule_levels
from kernelproof.bpe.vocabulary import MAX_WHOLE_BYTES, Vocabulary

Table: TypeAlias = NDArray[Any]

NO_LEVEL = 0x7FFF
_LINE = 128
_FACTORS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)


def constants(variant: Variant) -> dict[str, int]:
    return {
        **{name.upper(): int(value) for name, value in variant._asdict().items()},
        **text_tables.CONSTANTS,
        **added_tables.CONSTANTS,
        "CUTS_CHARACTERS": int(variant.cuts_characters),
        "LINE": _LINE,
        "CODES": variant.codes,
        "NO_TOKEN": variant.no_token,
        "NO_LEVEL": NO_LEVEL,
        "WORD_BYTES": variant.word_bytes,
        "HASH_BITS": variant.hash_bits,
        "LONG_WORD_BITS": variant.long_word_bits,
        **{f"FACTOR_{index}": factor for index, factor in enumerate(_FACTORS.tolist())},
    }


def build(vocabulary: Vocabulary, variant: Variant) -> NDArray[np.uint8]:
    ranks = vocabulary.ranks
    ids = _ids_by_code(vocabulary) if variant.renumbered else np.arange(vocabulary.max_id + 1)
    code_of = np.zeros(vocabulary.max_id + 1, np.uint32)
    code_of[ids] = np.arange(len(ids))
    left, right, merged = code_of[vocabulary.arrays["merges"]].T
    levels, in_order_bit = _schedule(vocabulary)

    # Those that no merge makes come first, since no other path finds them.
    findable = [*vocabulary.whole_only.tolist(), *(id_ for token, id_ in ranks.items() if len(token) == 1)]
    if variant.by_characters:
        findable += [id_ for token, id_ in ranks.items() if len(token) <= 4 and len(token.decode(errors="ignore")) == 1]
    findable += vocabulary.arrays["merges"][:, 2].tolist()
    words = dict(zip(map(vocabulary.bytes_of.__getitem__, findable), code_of[findable].tolist(), strict=True))
    slot = f"u{variant.slot_bytes}"
    tables = [
        np.array([len(ids) - len(vocabulary.whole_only), in_order_bit], np.uint32),
        np.array([words.get(bytes([byte]), variant.no_token - 1) for byte in range(256)], slot),
        np.packbits(joinable_bytes(vocabulary), bitorder="little"),
        np.packbits(joinable_characters(vocabulary) if variant.cuts_characters else [0], bitorder="little"),
        _byte_pairs(vocabulary, code_of, variant).astype(slot),
        _words(words, variant),
        *_long_words(words, len(vocabulary.whole_only), variant),
        _pairs(left, right, merged, levels, variant),
        _scattered(variant.codes, merged, levels, np.uint16),
        _scattered(variant.codes, np.arange(len(ids)), ids, np.int32),
        *text_tables.build(vocabulary, [spelling[0] for spelling in added_tables.spellings(vocabulary, variant)[0]]),
        *added_tables.build(vocabulary, variant, code_of),
    ]
    flat = (np.ascontiguousarray(table).reshape(-1).view(np.uint8) for table in tables)
    return np.concatenate([np.pad(table, (0, -len(table) % _LINE)) for table in flat])


def _scattered(size: int, places: Table, values: Table | Sequence[int], dtype: type = np.uint32) -> Table:
    table: Table = np.zeros(size, dtype)
    table[places] = values
    return table


def _ids_by_code(vocabulary: Vocabulary) -> Table:
    last = np.concatenate([vocabulary.arrays["merges"][:, 2], vocabulary.whole_only])
    return np.concatenate([np.setdiff1d(list(vocabulary.bytes_of), last), last])


def _schedule(vocabulary: Vocabulary) -> tuple[NDArray[np.uint32], int]:
    """Each merge's level. If there are chains, which need an order, each level is split and its odd half has them."""
    merges = vocabulary.arrays["merges"]
    levels, leaders = np.array(schedule_levels(merges), np.uint32), chains(merges)
    chained = np.bincount(leaders)[leaders] > 1
    if chained.any():
        levels = 2 * levels + chained
    if levels.max(initial=0) >= NO_LEVEL:
        raise ValueError(f"the vocabulary's merges need more than {NO_LEVEL - 1:,} rounds, which is not supported")
    return levels, int(chained.any())


def _byte_pairs(vocabulary: Vocabulary, code_of: Table, variant: Variant) -> Table:
    table = np.full(1 << 16, variant.no_token)
    arrays = vocabulary.arrays
    chosen = (arrays["sizes"] == 2) & np.isin(arrays["ids"], arrays["merges"][:, 2])
    first, second = arrays["spellings"][arrays["sizes"].cumsum()[chosen] - [[2], [1]]].astype(np.int64)
    table[first << 8 | second] = code_of[arrays["ids"][chosen]]
    return table


def _keys(words: Mapping[bytes, int], sizes: range, key_bytes: int) -> tuple[Table, Table, Table]:
    """Words padded with 0xFF, which UTF-8 never holds, their hashes and their codes."""
    chosen = {word: code for word, code in words.items() if len(word) in sizes and 0xFF not in word}
    keys = np.frombuffer(b"".join(word.ljust(key_bytes, b"\xff") for word in chosen), np.uint32)
    keys = keys.reshape(-1, key_bytes // 4)
    hashes = np.zeros(len(keys), np.uint32)
    for first in range(0, key_bytes // 4, 4):
        hashes = _mixed(hashes + (keys[:, first : first + 4] * _FACTORS).sum(axis=1, dtype=np.uint32))
    return keys, hashes, np.array(list(chosen.values()), np.uint32)


def _mixed(sums: Table) -> Table:
    return (sums ^ sums >> 15) * _FACTORS[0]


def _words(words: Mapping[bytes, int], variant: Variant) -> NDArray[np.uint32]:
    """Whole tokens by their bytes, each with its code in the bytes that are left of 16."""
    keys, hashes, codes = _keys(words, range(variant.word_bytes + 1), 16)
    slots, _ = _probe(hashes, variant.hash_bits)
    shift = 8 * (variant.word_bytes - 12)
    table = np.full((1 << variant.hash_bits, 4), 0xFFFFFFFF, np.uint32)
    table[slots] = keys
    table[:, 3] &= (1 << shift) - 1
    table[:, 3] |= _codes_in_slots(len(table), slots, codes, variant) << shift
    return table


def _long_words(words: Mapping[bytes, int], required: int, variant: Variant) -> tuple[Table, Table]:
    """As many as leave the table half empty. The others are found by merging, unless among the first `required`."""
    sizes, room = range(variant.word_bytes + 1, MAX_WHOLE_BYTES + 1), 1 << variant.long_word_bits >> 1
    if sum(len(word) in sizes for word in list(words)[:required]) > room:
        raise ValueError(f"the vocabulary has over {room:,} long tokens that no merge makes, which is not supported")
    keys, hashes, codes = (column[:room] for column in _keys(words, sizes, MAX_WHOLE_BYTES))
    slots, _ = _probe(hashes, variant.long_word_bits)
    table = np.zeros((1 << variant.long_word_bits, keys.shape[1]), np.uint32)
    table[slots] = keys
    return table, _codes_in_slots(len(table), slots, codes, variant)


def _codes_in_slots(size: int, slots: list[int], codes: Table, variant: Variant) -> NDArray[np.uint32]:
    table = np.full(size, variant.no_token, np.uint32)
    table[slots] = codes
    return table


def _pairs(left: Table, right: Table, merged: Table, levels: Table, variant: Variant) -> NDArray[np.uint64]:
    """From the low bits up: the pair, its token, and if there is room its level.

    The top bit tells a search that misses here to go on.
    """
    bits = variant.no_token.bit_length()
    keys = left.astype(np.uint64) << bits | right
    entries = keys | merged.astype(np.uint64) << 2 * bits
    if variant.wide_codes:
        hashes, empty = _mixed(left * _FACTORS[1] + right * _FACTORS[2]), (1 << 3 * bits) - 1
    else:
        hashes, empty = keys.astype(np.uint32) * _FACTORS[0], (1 << 63) - 1
        entries |= levels.astype(np.uint64) << 3 * bits
    slots, passed = _probe(hashes, variant.hash_bits)
    table = np.full(1 << variant.hash_bits, empty, np.uint64)
    table[slots] = entries
    table[passed] |= np.uint64(1 << 63)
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
