"""How a vocabulary splits a text into pieces. A pattern is compiled from its spelling, which is one of:

- the name of a TOML file in this folder, which gives `regex` and under `also` its other spellings, or else `steps`
- a regular expression, as tiktoken reads it
- `tokenizers:` and the rows of a tokenizer.json's steps in JSON, as `of_steps` writes them. Pickles store this.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from kernelproof.bpe.pretokenize import dfa, steps
from kernelproof.bpe.pretokenize.backtracking import Splitter
from kernelproof.bpe.pretokenize.syntax import UnsupportedError
from kernelproof.bpe.vocab import disk_cache

GPT2 = "gpt2"
MAX_LENGTH = 10_000  # of a spelling

_STEPS = "tokenizers:"


@dataclass(frozen=True)
class Pattern:
    name: str
    regex: str  # or another spelling that is not a name
    also: tuple[str, ...] = ()

    @cached_property
    def automaton(self) -> dfa.Automaton:
        key = b"pattern", self.regex.encode(errors="surrogatepass")
        return dfa.Automaton(disk_cache.cached(key, lambda: dfa.compile_steps(self._steps())))

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self._steps())

    def pieces(self, text: str) -> Iterator[bytes]:
        """By `re`, unless that may take more than linear time. It never does for those in this folder."""
        if self.name in known() or not self.splitter.may_be_slow(text):
            return self.splitter.pieces(text)
        data = text.encode()
        return (data[start:end] for start, end in pairwise([*self.automaton.piece_starts(text).tolist(), len(data)]))

    def _steps(self) -> list[steps.Step]:
        if len(self.regex) > MAX_LENGTH:
            raise UnsupportedError(f"has more than {MAX_LENGTH:,} characters")
        if self.regex.startswith(f"{_STEPS}["):
            return steps.of_rows(json.loads(self.regex.removeprefix(_STEPS)))
        return steps.of_tiktoken(self.regex) if self.regex else []


@cache
def known() -> dict[str, Pattern]:
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(Path(__file__).parent.glob("*.toml"))}
    return {
        name: Pattern(name, file.get("regex") or _spelling(file["steps"]), tuple(file.get("also", ())))
        for name, file in files.items()
    }


def find(spelling: str) -> Pattern:
    """The empty spelling does not split. Raises ValueError for what cannot be compiled exactly."""
    if not isinstance(spelling, str):
        raise TypeError(f"pattern must be a name or a regular expression in a str, not {spelling!r}")
    return known().get(spelling) or _spelt(spelling) or _compiled(spelling)


def _spelt(spelling: str) -> Pattern | None:
    return next((pattern for pattern in known().values() if spelling in (pattern.regex, *pattern.also)), None)


@lru_cache(64)
def _compiled(spelling: str) -> Pattern:
    pattern, gpt2 = Pattern(spelling, spelling), known()[GPT2]
    try:
        return gpt2 if pattern.automaton.splits_as(gpt2.automaton) else pattern  # that one has a faster kernel
    except (UnsupportedError, json.JSONDecodeError) as error:
        reason = f"it {error}" if isinstance(error, UnsupportedError) else f"its steps are not JSON ({error})"
        if spelling.replace("-", "_").replace(".", "_").isidentifier():
            reason = f"it is none of {', '.join(known())}, and as a regular expression {reason}"
        shown = spelling if len(spelling) < 1000 else f"{spelling[:1000]}…"
        raise ValueError(f"the pattern {shown} is not supported: {reason}") from None


def of_steps(pre_tokenizers: Iterable[Mapping[str, Any]]) -> str:
    """The spelling of a tokenizer.json's flattened pre-tokenizers, or "" if none splits. Ignores `add_prefix_space`."""
    rows = [row for step in pre_tokenizers for row in _rows(step)]
    if rows.count(["ByteLevel"]) > 1:
        raise ValueError("it uses the pre-tokenizer ByteLevel twice, which is not supported")
    if rows[-1:] == [["ByteLevel"]]:
        rows.pop()
    match rows:
        # The named ones match every character, and but for {m,n}+ both libraries read them alike.
        case [["Regex", str(regex), "Isolated", _] | ["Regex", str(regex), "Removed", True]]:
            if (pattern := _spelt(regex)) and not regex.startswith(_STEPS) and not re.search(r"\d}\+", regex):
                return pattern.name
    return _spelling(rows) if rows else ""


def _rows(step: Mapping[str, Any]) -> list[list[Any]]:
    match step:
        case {"type": "ByteLevel"}:
            return [["Regex", known()[GPT2].regex, "Isolated", False]] * step.get("use_regex", True) + [["ByteLevel"]]
        case {"type": "Split", "pattern": {"Regex": text} | {"String": text} as pattern, "behavior": behavior}:
            return [["Regex" if "Regex" in pattern else "String", text, behavior, bool(step.get("invert"))]]
        case {"type": "Digits"}:
            return [["Digits", bool(step.get("individual_digits"))]]
        case {"type": "Punctuation"}:
            return [["Punctuation", step.get("behavior", "Isolated")]]
    raise ValueError(f"it uses the pre-tokenizer {step.get('type')}, which is not supported")


def _spelling(rows: list[list[Any]]) -> str:
    return _STEPS + json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
