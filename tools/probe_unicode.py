"""Writes `bpe/pretokenize/unicode_classes.txt` by asking tiktoken and tokenizers about every code point.

Run it when a release of either moves to another Unicode version: `python tools/probe_unicode.py OUTPUT`.
"""

import sys
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

import tiktoken
from regex._regex_core import PROPERTIES  # only for the names of the categories and scripts
from tokenizers import Regex, normalizers, pre_tokenizers

EVERY_CHARACTER = "".join(map(chr, chain(range(0xD800), range(0xE000, 0x110000))))

_BYTES = {bytes([byte]): byte for byte in range(256)}
_HEADER = """\
# Written by tools/probe_unicode.py. Each line has a class's names, and some of its code points.
# The properties are those of Unicode 16.0, the version that tiktoken 0.14 and tokenizers 0.23 split by.
# These classes are no properties:
# .word is the regex crate's \\w. .numeric (17.0) and .punctuation (8.0) are what tokenizers' steps split at.
# .normalized has a combining class or a canonical decomposition in Unicode 9.0, by which tokenizers normalizes.
# .folds lists the groups of characters that match each other where case is ignored.
"""


def by_tiktoken(regex: str, text: str = EVERY_CHARACTER) -> str:
    """The characters of `text` that a pattern of one character matches."""
    encoding = tiktoken.Encoding("probe", pat_str=regex, mergeable_ranks=_BYTES, special_tokens={})
    return bytes(encoding.encode_ordinary(text)).decode()


def by_oniguruma(regex: str, text: str = EVERY_CHARACTER) -> str:
    return normalizers.Replace(Regex(rf"(?:(?!{regex})[\s\S]){{1,1000}}"), "").normalize_str(text)


def by_step(step: pre_tokenizers.PreTokenizer, text: str = EVERY_CHARACTER) -> str:
    """The characters that a step sets apart from an `a` on each side."""
    chunks = ("a".join(["", *text[start : start + 10_000], ""]) for start in range(0, len(text), 10_000))
    return "".join(piece for chunk in chunks for piece, _ in step.pre_tokenize_str(chunk) if "a" not in piece)


def folds() -> list[str]:
    cased = by_tiktoken(r"(?i:[\p{Changes_When_Casemapped}\p{Changes_When_Casefolded}])")
    groups = {by_tiktoken(rf"(?i:\x{{{ord(char):X}}})", cased) for char in cased}
    return sorted(group for group in groups if len(group) > 1)


def _normalized() -> Iterator[str]:
    nfd = normalizers.NFD().normalize_str
    for char in EVERY_CHARACTER:
        if unicodedata.combining(char) or unicodedata.decomposition(char):
            between_marks = f"\u0345{char}\u0334"  # the highest combining class and the lowest
            if nfd(between_marks) != between_marks:
                yield char


def _properties() -> Iterator[tuple[list[str], str]]:
    names_of = defaultdict(list)
    for kind in "GC", "SCRIPT":
        for name, number in PROPERTIES[kind][1].items():
            names_of[kind, number].append(name.lower())
    others = ["whitespace", "space"], ["alphabetic"], ["ideographic"], ["emoji"], ["extendedpictographic"]
    for names in chain(names_of.values(), others):
        names = sorted(filter(_is_known, names), key=len)
        # The groups of categories, such as L, are unions of the others.
        if names and len(names[0]) > 1 and names[0] not in ("lc", "assigned"):
            yield names, by_tiktoken(rf"\p{{{names[0]}}}")


def _is_known(name: str) -> bool:
    with suppress(Exception):  # tokenizers raises nothing narrower
        return by_tiktoken(rf"\p{{{name}}}", "") == by_oniguruma(rf"\p{{{name}}}", "")
    return False


def _ranges(chars: Iterable[str]) -> Iterator[str]:
    for _, run in groupby(enumerate(map(ord, chars)), lambda pair: pair[1] - pair[0]):
        codes = [code for _, code in run]
        yield f"{codes[0]:X}" if len(codes) == 1 else f"{codes[0]:X}-{codes[-1]:X}"


def main(output: Path) -> None:
    classes = {",".join(names): _ranges(chars) for names, chars in _properties()} | {
        ".word": _ranges(by_tiktoken(r"\w")),
        ".numeric": _ranges(by_step(pre_tokenizers.Digits(individual_digits=True))),
        ".punctuation": _ranges(by_step(pre_tokenizers.Punctuation())),
        ".normalized": _ranges(_normalized()),
        ".folds": (",".join(f"{ord(char):X}" for char in group) for group in folds()),
    }
    lines = [
        f"{names} {line}\n"
        for names, items in classes.items()
        for line in textwrap.wrap(" ".join(items), 119 - len(names), break_on_hyphens=False)
    ]
    output.write_text(_HEADER + "".join(lines), encoding="ascii")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
