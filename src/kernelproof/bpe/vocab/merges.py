"""Reduces tiktoken's rule and Hugging Face's to one list of merges, in which a token has one merge or none."""

from collections.abc import Mapping, Sequence
from itertools import chain, starmap
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.reference import merge

Ints: TypeAlias = NDArray[np.int64]

_BITS = 20  # of a token's index, which is its place in `ranks`
_NO_TOKEN = (1 << _BITS) - 1
_NEVER = 1 << 62
_LONGEST_IN_ARRAYS = 24  # longer tokens are few, and arrays take quadratic time over them


class Merge(NamedTuple):
    left: int
    right: int
    merged: int


class _PairTable:
    def __init__(self, left: Ints, right: Ints, values: Ints) -> None:
        """Of a pair that is given twice, the last counts."""
        keys = left << _BITS | right
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = np.append(-1, keys[order]), np.append(_NEVER, values[order])

    def get(self, left: Ints, right: Ints) -> Ints:
        keys = left << _BITS | right
        places = np.searchsorted(self._keys, keys, side="right") - 1
        return np.where(self._keys[places] == keys, self._values[places], _NEVER)


def derive(
    ranks: Mapping[bytes, int], pairs: Sequence[tuple[bytes, bytes]] | None, by_characters: bool = False
) -> NDArray[np.int32]:
    """The ids of each `Merge`, best first. With `by_characters`, merging starts from those.

    Wherever a token forms, it forms from the same two parts: those that its own bytes merge into, by the merges of
    shorter tokens. Every other pair that spells it never gets its turn.
    """
    tokens, ids = list(ranks), np.fromiter(ranks.values(), np.int64, len(ranks))
    index_of = dict(zip(tokens, range(len(tokens)), strict=True))
    listed = None if pairs is None else _listed(pairs, index_of)
    units, starts, lengths = _units(tokens, by_characters)
    found = np.zeros((4, 0), np.int64)  # left, right, merged, priority
    priorities: dict[bytes, int] = {}
    for length in np.unique(lengths[lengths > 1]).tolist():
        group = np.flatnonzero(lengths == length)
        if length <= _LONGEST_IN_ARRAYS:
            table = _PairTable(found[0], found[1], found[3] << _BITS | found[2])
            left, right, merged = _two_parts(group, units[starts[group, None] + np.arange(length)], table)
        else:
            merged, priority = found[2:, len(priorities) :].tolist()
            priorities.update(zip(map(tokens.__getitem__, merged), priority, strict=True))
            parts = {each: merge(tokens[each], priorities, ranks if by_characters else None) for each in group.tolist()}
            rows = [[index_of.get(p, _NO_TOKEN) for p in two] + [each] for each, two in parts.items() if len(two) == 2]
            left, right, merged = np.array(rows, np.int64).reshape(-1, 3).T
        more = np.stack([left, right, merged, ids[merged] if listed is None else listed.get(left, right)])
        found = np.hstack([found, more[:, (more[3] != _NEVER) & (np.maximum(left, right) != _NO_TOKEN)]])
    return np.ascontiguousarray(ids[found[:3, np.argsort(found[3])]].T, np.int32)


def _listed(pairs: Sequence[tuple[bytes, bytes]], index_of: Mapping[bytes, int]) -> _PairTable:
    """The place of each pair."""
    try:
        parts = np.fromiter(map(index_of.__getitem__, chain.from_iterable(pairs)), np.int64, 2 * len(pairs))
        np.fromiter(map(index_of.__getitem__, starmap(add, pairs)), np.int64, len(pairs))
    except KeyError as error:
        left, right = next(pair for pair in pairs if error.args[0] in (*pair, add(*pair)))
        raise ValueError(f"the merge of {left!r} and {right!r} needs {error.args[0]!r}, which is not a token") from None
    return _PairTable(parts[::2], parts[1::2], np.arange(len(pairs)))


def _units(tokens: Sequence[bytes], by_characters: bool) -> tuple[Ints, Ints, Ints]:
    """The tokens of the bytes or characters of all `tokens` in a row, and where each one's start, and how many."""
    data, sizes = np.frombuffer(b"".join(tokens), np.uint8), np.fromiter(map(len, tokens), np.int64, len(tokens))
    codes, starts = data.astype(np.int64), sizes.cumsum() - sizes
    if by_characters:
        begins = data >> 6 != 2
        begins[starts] = True
        firsts, unit_of = np.flatnonzero(begins), begins.cumsum() - 1
        codes = np.add.reduceat(codes << 8 * ((np.arange(len(data)) - firsts[unit_of]) & 3), firsts)
        starts = unit_of[starts]
    lengths = np.diff(starts, append=len(codes))
    single = np.flatnonzero(lengths == 1)
    table = _PairTable(codes[starts[single]], np.zeros_like(single), single)
    return np.minimum(table.get(codes, np.zeros_like(codes)), _NO_TOKEN), starts, lengths


def _two_parts(tokens: Ints, parts: Ints, table: _PairTable) -> tuple[Ints, Ints, Ints]:
    """Merges a row of `parts` for each token, all in step. Returns the last two of each row that gets so far."""
    parts = np.pad(parts, ((0, 0), (1, 1)), constant_values=_NO_TOKEN)
    offers = np.pad(table.get(parts[:, 1:-2], parts[:, 2:-1]), ((0, 0), (1, 1)), constant_values=_NEVER)
    while parts.shape[1] > 4:
        best = offers.argmin(axis=1)
        offer = offers[np.arange(len(best)), best]
        if (stuck := offer == _NEVER).any():
            tokens, parts, offers, best, offer = (each[~stuck] for each in (tokens, parts, offers, best, offer))
        rows, stays = np.arange(len(best)), np.arange(offers.shape[1]) < best[:, None]
        parts = np.where(stays, parts[:, :-1], parts[:, 1:])
        offers = np.where(stays[:, :-1], offers[:, :-1], offers[:, 1:])
        parts[rows, best] = merged = offer & _NO_TOKEN
        if parts.shape[1] > 4:
            offers[rows, best - 1] = table.get(parts[rows, best - 1], merged)
            offers[rows, best] = table.get(merged, parts[rows, best + 1])
    return parts[:, 1], parts[:, 2], tokens
