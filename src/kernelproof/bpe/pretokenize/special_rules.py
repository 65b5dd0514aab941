"""tiktoken's arguments for special tokens in a text, as the encoders take them."""

from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from kernelproof.bpe.texts import Text, on_host, refuse_any_of

Specials: TypeAlias = Literal["all"] | Collection[str] | None
Rules: TypeAlias = tuple[frozenset[str], frozenset[str]]  # those to encode and those to refuse; the rest are text
Numbered: TypeAlias = Iterable[tuple[int | None, Text]]

NOTHING: frozenset[str] = frozenset()


def of_tiktoken(
    known: frozenset[str], texts: Numbered, allowed_special: Specials, disallowed_special: Specials
) -> Rules:
    """Other strings can be disallowed too. `texts` are searched for those here."""
    if allowed_special == () and disallowed_special == "all":  # the defaults, where microseconds count
        return NOTHING, known
    if allowed_special == "all" == disallowed_special:
        return known, NOTHING
    allowed = known & _named(allowed_special, "allowed_special", known)
    disallowed = _named(disallowed_special, "disallowed_special", known - allowed)
    if others := disallowed - known:
        for index, text in texts:
            refuse_any_of(others, on_host(text), index)
    return allowed, known & disallowed


def _named(specials: Specials, argument: str, everything: Iterable[str]) -> set[str]:
    if specials is None:
        return set()
    if isinstance(specials, str):
        if specials == "all":
            return set(everything)
    elif isinstance(specials, Iterable):
        tokens = set(specials)
        if all(isinstance(token, str) for token in tokens):
            return tokens
    raise TypeError(f'{argument} must be "all" or a set of strings, not {specials!r}')
