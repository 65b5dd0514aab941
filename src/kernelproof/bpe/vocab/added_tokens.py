"""Tokens that are found in the text before it is split: tiktoken's special tokens, and Hugging Face's added ones."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelproof.bpe.pretokenize.unicode import white_space

MAX_ADDED_TOKENS = 1 << 15
MAX_ADDED_BYTES = 256
MAX_TRIE_NODES = 1 << 16


class AddedToken(NamedTuple):
    content: str
    id: int
    special: bool = True  # if not, no argument turns it off
    lstrip: bool = False  # it takes the white space before it
    normalized: bool = False  # it is looked for after the others, in the normalized text between them
    rstrip: bool = False  # it takes the white space after it
    single_word: bool = False  # it is ordinary text beside a letter, digit or underscore
    user_defined: bool = False  # SentencePiece's: `normalized`, but looked for without a space in front


def check_contents(tokens: Sequence[AddedToken]) -> None:
    if len(tokens) > MAX_ADDED_TOKENS:
        raise ValueError(f"the vocabulary has more than {MAX_ADDED_TOKENS:,} added or special tokens")
    for token in tokens:
        if not isinstance(token.content, str) or not 0 < len(token.content.encode()) <= MAX_ADDED_BYTES:
            raise ValueError(f"the special token {token.content!r} is not text of 1 to {MAX_ADDED_BYTES} bytes")
        # Hugging Face's library takes quadratic time on a run of these, and panics on some.
        if (token.lstrip or token.rstrip) and not token.content.strip(white_space()):
            raise ValueError(f"the added token {token.content!r} is white space that strips, which is not supported")


def check_spellings(contents: Sequence[str], normalized: Sequence[str]) -> None:
    """What is looked for in the text as given, and in the normalized text."""
    nodes = 0
    for spellings in contents, normalized:
        if twice := [spelling for spelling, count in Counter(spellings).items() if count > 1]:
            raise ValueError(f"the vocabulary lists the added token {twice[0]!r} twice")
        nodes += 1 + len({data[: end + 1] for data in map(str.encode, spellings) for end in range(len(data))})
    if nodes > MAX_TRIE_NODES:
        raise ValueError(f"the added tokens have more than {MAX_TRIE_NODES - 2:,} different beginnings")


def overlapping(contents: Collection[str]) -> tuple[str, str] | None:
    """Two, or one twice, whose occurrences in a text can share a character."""
    whole = set(contents)
    starting_with = {content[:end]: content for content in contents for end in range(len(content))}
    for first in contents:
        for start in range(len(first)):
            if second := starting_with.get(first[start:]):
                return first, second
            for end in range(start + 1, len(first) + 1) if start else ():
                if first[start:end] in whole:
                    return first, first[start:end]
                if first[start:end] not in starting_with:
                    break
    return None
