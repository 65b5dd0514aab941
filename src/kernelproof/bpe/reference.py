"""What the right ids are: split the text into pieces, then merge each piece's bytes. This is also the CPU path."""

import heapq
import math
import re
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from kernelproof.bpe.unicode import kinds

# GPT-2's pattern, for text in which every character beyond ASCII has been replaced by an ASCII one of its kind.
_PIECE = re.compile(r"'(?:[sdmt]|ll|ve|re)| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)|\s", re.ASCII)


@cache
def _stand_ins() -> bytes:
    table = np.frombuffer(b"x0\t!", np.uint8)[kinds()]
    table[:128] = np.arange(128)
    return table.tobytes()


def split(text: str) -> Iterator[str]:
    """GPT-2's pieces: no token spans two of them."""
    return (text[match.start() : match.end()] for match in _PIECE.finditer(text.translate(_stand_ins())))


def merge(piece: bytes, ranks: Mapping[bytes, int], below: float = math.inf) -> list[bytes]:
    """Joins the two neighbours whose union has the lowest rank, leftmost first, until no rank under `below` is left."""
    size = len(piece)
    end_of = list(range(1, size + 1))  # by a part's first byte; 0 once it has been absorbed
    start_before = list(range(-1, size))
    candidates: list[tuple[int, int, int]] = []

    def offer(start: int, end: int) -> None:
        rank = ranks.get(piece[start:end])
        if rank is not None and rank < below:
            heapq.heappush(candidates, (rank, start, end))

    for start in range(size - 1):
        offer(start, start + 2)
    while candidates:
        _, start, end = heapq.heappop(candidates)
        middle = end_of[start]
        if not 0 < middle < size or end_of[middle] != end:
            continue  # one of the two has merged with something else since
        end_of[start], end_of[middle], start_before[end] = end, 0, start
        if start > 0:
            offer(start_before[start], end)
        if end < size:
            offer(start, end_of[end])
    return [piece[start:end] for start, end in enumerate(end_of) if end]


def encode(text: str, ranks: Mapping[bytes, int], special_tokens: Mapping[str, int]) -> list[int]:
    """The ids of `text`, in which each of `special_tokens` is one token and ends the text before it."""
    specials = "|".join(map(re.escape, special_tokens))
    ids: list[int] = []
    for index, stretch in enumerate(re.split(f"({specials})", text) if specials else [text]):
        if index % 2:
            ids.append(special_tokens[stretch])
            continue
        for piece in map(str.encode, split(stretch)):
            ids.extend(ranks[token] for token in ([piece] if piece in ranks else merge(piece, ranks)))
    return ids
