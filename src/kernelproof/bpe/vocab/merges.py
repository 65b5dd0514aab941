"""Reduces tiktoken's rule and Hugging Face's to one list of merges, in which a token has one merge or none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelproof.bpe.reference import merge


class Merge(NamedTuple):
    left: int
    right: int
    merged: int


def derive(
    ranks: Mapping[bytes, int], pairs: Sequence[tuple[bytes, bytes]] | None, by_characters: bool = False
) -> list[Merge]:
    """Best first. Wherever a token forms, it forms from the same two parts: those that its own bytes merge into.

    Every other pair that spells it never gets its turn. With `by_characters`, merging starts from those.
    """
    place_of = None if pairs is None else {pair: place for place, pair in enumerate(pairs)}
    for left, right in place_of or ():
        if unknown := [token for token in (left, right, left + right) if token not in ranks]:
            raise ValueError(f"the merge of {left!r} and {right!r} needs {unknown[0]!r}, which is not a token")
    priorities: dict[bytes, int] = {}
    merges = {}
    for token in sorted(ranks, key=len):
        parts = merge(token, priorities, characters=ranks if by_characters else None)
        if len(parts) == 2:
            priority = ranks[token] if place_of is None else place_of.get((parts[0], parts[1]))
            if priority is not None:
                priorities[token] = priority
                merges[priority] = Merge(ranks[parts[0]], ranks[parts[1]], ranks[token])
    return [merges[priority] for priority in sorted(merges)]
