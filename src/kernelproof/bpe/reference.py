"""The reference, and the CPU path: pre-tokenize the text into pieces, then merge each piece's bytes."""

import heapq
import re
from collections.abc import Collection, Container, Iterator, Mapping

from kernelproof.bpe.pretokenize import patterns

_LONGER_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]+")


def split(text: str, pattern: str = patterns.GPT2) -> Iterator[str]:
    """The pieces: no token spans two of them. A part of a character, as Falcon can leave, is shown as escapes."""
    return (piece.decode("utf-8", "backslashreplace") for piece in pieces(text, pattern))


def pieces(text: str, pattern: str) -> Iterator[bytes]:
    return patterns.find(pattern).pieces(text)


def around(tokens: Collection[str], text: str) -> list[str]:
    """The stretches of `text` between `tokens` at the even indices, and those tokens at the odd ones."""
    present = "|".join(re.escape(token) for token in tokens if token in text)
    return re.split(f"({present})", text) if present else [text]


def merge(piece: bytes, ranks: Mapping[bytes, int], characters: Container[bytes] | None = None) -> list[bytes]:
    """Joins the two neighbours whose union has the lowest rank, leftmost first, until no union has one.

    It starts from bytes. As in SentencePiece, those of any of `characters` start as one part.
    """
    size = len(piece)
    end_of = list(range(1, size + 1))  # by a part's first byte; 0 once it has been absorbed
    start_before = list(range(-1, size))
    candidates: list[tuple[int, int, int]] = []

    def offer(start: int, end: int) -> None:
        if (rank := ranks.get(piece[start:end])) is not None:
            heapq.heappush(candidates, (rank, start, end))

    if characters is not None:
        for found in _LONGER_CHARACTER.finditer(piece):
            if found[0] in characters:
                start, end = found.span()
                end_of[start:end], start_before[end] = [end] + [0] * (end - start - 1), start
    for start, middle in enumerate(end_of):
        if 0 < middle < size:
            offer(start, end_of[middle])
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


def encode(
    text: str, ranks: Mapping[bytes, int], special_tokens: Mapping[str, int], pattern: str = patterns.GPT2
) -> list[int]:
    """The ids of `text` by tiktoken's rule: a piece that is a token stays whole, and ids are ranks."""
    ids = []
    for index, stretch in enumerate(around(special_tokens, text)):
        if index % 2:
            ids.append(special_tokens[stretch])
            continue
        for piece in pieces(stretch, pattern):
            ids += map(ranks.__getitem__, [piece] if piece in ranks else merge(piece, ranks))
    return ids
