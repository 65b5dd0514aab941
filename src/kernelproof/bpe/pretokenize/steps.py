"""A pre-tokenizer as a list of steps, each of which splits the pieces of the one before as if they were whole texts."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kernelproof.bpe.pretokenize import syntax, unicode
from kernelproof.bpe.pretokenize.charset import CharSet
from kernelproof.bpe.pretokenize.syntax import Behind, Concat, Dialect, Expression

BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")


class Step(NamedTuple):
    """tokenizers' `Split`. It divides a text into matches and the gaps between them, and its behavior joins some."""

    expression: Expression
    behavior: str = "Isolated"
    invert: bool = False  # the gaps are the delimiters, instead of the matches
    on_bytes: bool = False  # it follows ByteLevel, and sees each byte as its letter in BYTE_LETTERS

    def separates(self, after_match: bool, before_match: bool) -> bool:
        """Whether a piece starts between two neighbours, each a match or a gap."""
        first, second = after_match != self.invert, before_match != self.invert
        match self.behavior:
            case "Contiguous":
                return first != second
            case "MergedWithPrevious":
                return first or not second
            case "MergedWithNext":
                return second or not first
        return True

    def sets(self) -> set[CharSet]:
        return {part for part in syntax.walk(self.expression) if isinstance(part, CharSet)}

    def sets_behind(self) -> set[CharSet]:
        return {part.body for part in syntax.walk(self.expression) if isinstance(part, Behind)}


def _byte_letters() -> list[int]:
    """A visible Latin-1 byte is itself, and the others are U+0100 onwards."""
    invisible = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [256 + invisible.index(byte) if byte in invisible else byte for byte in range(256)]


BYTE_LETTERS = _byte_letters()


def sets_of(steps: Iterable[Step], on_bytes: bool) -> set[CharSet]:
    return {chars for step in steps if step.on_bytes == on_bytes for chars in step.sets()}


def of_tiktoken(regex: str) -> list[Step]:
    """tiktoken keeps only the matches."""
    return [Step(syntax.parse(regex, Dialect.TIKTOKEN), "Removed", invert=True)]


def of_rows(rows: Iterable[Sequence[Any]]) -> list[Step]:
    """The rows are those of `patterns.of_steps`."""
    steps, on_bytes = [], False
    for row in rows:
        match row:
            case ["ByteLevel"] if not on_bytes:
                on_bytes = True
            case ["Regex", str(regex), behavior, bool(invert)] if behavior in BEHAVIORS:
                steps.append(Step(syntax.parse(regex, Dialect.ONIGURUMA), behavior, invert, on_bytes))
            case ["String", str(string), behavior, bool(invert)] if behavior in BEHAVIORS:
                steps.append(Step(Concat(tuple(map(CharSet.of, string))), behavior, invert, on_bytes))
            case ["Digits", bool(individual)]:
                steps.append(
                    Step(unicode.named("numeric"), "Isolated" if individual else "Contiguous", False, on_bytes)
                )
            case ["Punctuation", behavior] if behavior in BEHAVIORS:
                steps.append(Step(unicode.named("punctuation"), behavior, False, on_bytes))
            case _:
                raise syntax.UnsupportedError(f"has the step {row}")
    return steps
