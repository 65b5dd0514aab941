"""Tokens that are found in the text before it is split: tiktoken's special tokens, and Hugging Face's added ones."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelproof.bpe.pretokenize import normalization
from kernelproof.bpe.pretokenize.unicode import white_space

MAX_SPECIAL_TOKENS = 8192
MAX_SPECIAL_BYTES = 64
MAX_PREFIXES = 0x7FFF  # the nodes of their trie


class AddedToken(NamedTuple):
    content: str
    id: int
    special: bool = True  # if not, no argument turns it off
    lstrip: bool = False  # it takes the white space before it
    normalized: bool = False  # it is looked for after the text has been normalized


def check(tokens: Sequence[AddedToken], nfc: bool) -> None:
    if len(tokens) > MAX_SPECIAL_TOKENS:
        raise ValueError(f"the vocabulary has more than {MAX_SPECIAL_TOKENS:,} special tokens")
    for token in tokens:
        if not isinstance(token.content, str) or not 0 < len(token.content.encode()) <= MAX_SPECIAL_BYTES:
            raise ValueError(f"the special token {token.content!r} is not text of 1 to {MAX_SPECIAL_BYTES} bytes")
    _refuse_overlaps([token.content for token in tokens])
    if any(token.lstrip for token in tokens):
        if nfc:
            raise ValueError("an added token with lstrip is not supported together with the normalizer NFC")
        if spaced := [token.content for token in tokens if set(token.content) & set(white_space())]:
            raise ValueError(f"the added token {spaced[0]!r} holds white space, which is not supported beside lstrip")
    for token in tokens if nfc else ():
        if not token.normalized and normalization.interferes_with(token.content):
            raise ValueError(f"NFC can make or change the added token {token.content!r}, which is not supported")
        if token.normalized and normalization.normalize(token.content)[0] != token.content:
            raise ValueError(f"the added token {token.content!r} is not in NFC, which is not supported")


def _refuse_overlaps(contents: Sequence[str]) -> None:
    """The GPU finds each occurrence on its own, so none may depend on whether an earlier one was taken."""
    spellings = {content.encode(): content for content in contents}
    starting_with = {spelling[:end]: content for spelling, content in spellings.items() for end in range(len(spelling))}
    if len(starting_with) > MAX_PREFIXES:
        raise ValueError(f"the special tokens have more than {MAX_PREFIXES:,} different beginnings")
    if len(spellings) < len(contents):
        raise ValueError("the vocabulary lists an added token twice")
    for spelling, first in spellings.items():
        for start in range(len(spelling)):
            second = starting_with.get(spelling[start:])
            for end in range(start + 1, len(spelling) + 1) if start else ():
                if second or (second := spellings.get(spelling[start:end])) or spelling[start:end] not in starting_with:
                    break
            if second:
                raise ValueError(f"the special tokens {first!r} and {second!r} can overlap, which is not supported")
