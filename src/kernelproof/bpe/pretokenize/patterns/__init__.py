"""The patterns that split a text into pieces. Each is one TOML file in this folder.

A file gives `regex`, and under `also` the other spellings of the same split that vocabularies use.
"""

import re
import tomllib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kernelproof.bpe.pretokenize import unicode

GPT2 = "gpt2"

_LETTERS = ("upper", "lower", "caseless")
_CLASSES_OF = {
    r"\s": ("space",),
    r"\p{L}": _LETTERS,
    r"\p{Lu}\p{Lt}": ("upper",),
    r"\p{Ll}": ("lower",),
    r"\p{Lm}\p{Lo}": ("caseless",),
    r"\p{M}": ("mark",),
    r"\p{N}": ("number",),
    r"\p{Numeric}": ("number", "new_number"),
}
_CLASS = re.compile("|".join(map(re.escape, _CLASSES_OF)))
BRACKETS = r"\[(?:\\.|[^]\\])+\]"


@dataclass(frozen=True)
class Pattern:
    name: str
    regex: str
    also: tuple[str, ...] = ()

    @cached_property
    def over_representatives(self) -> re.Pattern[str]:
        """For Python's `re`, on text in which each character has been replaced by its representative."""
        if not self.regex.isascii() or re.search(r"\\[^rnt\W]", _CLASS.sub("", self.regex).replace(r"\S", "")):
            raise ValueError(f"the pattern {self.name} names characters other than ASCII and {', '.join(_CLASSES_OF)}")

        def rewrite(token: re.Match[str]) -> str:
            text = {r"\S": r"[^\s]", "$": r"\Z"}.get(token[0], token[0])
            return _CLASS.sub(_listed, f"[{text}]" if text in _CLASSES_OF else text)

        return re.compile(re.sub(rf"{BRACKETS}|\\p\{{\w+\}}|\\.|\$", rewrite, self.regex))


def _listed(found: re.Match[str]) -> str:
    inside = unicode.members(*_CLASSES_OF[found[0]])
    return "".join(symbol for symbol in unicode.ALPHABET if inside[ord(symbol)])


@cache
def known() -> dict[str, Pattern]:
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(Path(__file__).parent.glob("*.toml"))}
    return {name: Pattern(name, file["regex"], tuple(file.get("also", ()))) for name, file in files.items()}


def find(spelling: str) -> Pattern:
    """By its name, or by any of its spellings."""
    for pattern in known().values():
        if spelling in (pattern.name, pattern.regex, *pattern.also):
            return pattern
    raise ValueError(f"the pattern {spelling} is not supported: it does not split as GPT-2 or any of {list(known())}")
