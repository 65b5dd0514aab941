"""The reference, and the CPU path: pre-tokenize the text into pieces, then merge each piece's bytes."""

import heapq
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from kernelproof.bpe.pretokenize import normalization, patterns
from kernelproof.bpe.pretokenize.unicode import representatives, white_space


def split(text: str, pattern: str = patterns.GPT2) -> Iterator[str]:
    """The pieces: no token spans two of them."""
    matches = patterns.known()[pattern].over_representatives.finditer(text.translate(representatives()))
    return (text[match.start() : match.end()] for match in matches)


def around(tokens: Collection[str], text: str) -> list[str]:
    """The stretches of `text` between `tokens` at the even indices, and those tokens at the odd ones."""
    present = "|".join(re.escape(token) for token in tokens if token in text)
    return re.split(f"({present})", text) if present else [text]


def rewrite(text: str, added: Collection[str], stripping: Collection[str], nfc: bool) -> tuple[str, list[int]]:
    """What is split in place of `text`, and where each of its characters came from.

    The stretches between `added` are normalized, and lose their last white space before those that are `stripping`.
    """
    stretches, origins, done = around(added, text), [], 0
    for index, stretch in enumerate(stretches):
        kept = stretch
        if index % 2 == 0 and index + 1 < len(stretches) and stretches[index + 1] in stripping:
            kept = stretch.rstrip(white_space())
        stretches[index], sources = normalization.normalize(kept) if nfc else (kept, range(len(kept)))
        origins += [done + source for source in sources]
        done += len(stretch)
    return "".join(stretches), origins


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


def locate(
    text: str, tokens_of: Callable[[bytes], list[bytes]], added: Collection[str], pattern: str
) -> Iterator[tuple[bytes | str, int]]:
    """Each token with its byte offset. Each of `added` is one token, given as a `str`, and ends the text before it."""
    offset = 0
    for index, stretch in enumerate(around(added, text)):
        if index % 2:
            yield stretch, offset
            offset += len(stretch.encode())
            continue
        for piece in map(str.encode, split(stretch, pattern)):
            start, offset = offset, offset + len(piece)
            for token in tokens_of(piece):
                yield token, start
                start += len(token)


def encode(
    text: str, ranks: Mapping[bytes, int], special_tokens: Mapping[str, int], pattern: str = patterns.GPT2
) -> list[int]:
    """The ids of `text` by tiktoken's rule: a piece that is a token stays whole, and ids are ranks."""
    tokens = locate(text, lambda piece: [piece] if piece in ranks else merge(piece, ranks), special_tokens, pattern)
    return [special_tokens[token] if isinstance(token, str) else ranks[token] for token, _ in tokens]
