"""Splits on the CPU, one step after the other, with Python's `re`. It shares only the parsed steps with the automata.

`re` follows another Unicode version, so it is given the text with each character replaced by the number of its class.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.charset import CharSet, Partition
from kernelproof.bpe.pretokenize.steps import BYTE_LETTERS, Step, sets_of
from kernelproof.bpe.pretokenize.syntax import Ahead, Atomic, Behind, Choice, Concat, Expression, Repeat

LONG_RUN = 64

Data = TypeVar("Data", str, bytes)


class Splitter:
    def __init__(self, steps: Sequence[Step]) -> None:
        characters, letters = (Partition.by(sets_of(steps, on_bytes)) for on_bytes in (False, True))
        self._classes = characters.table().tobytes().decode("latin-1")
        self._byte_classes = np.unique(letters.at(BYTE_LETTERS), return_inverse=True)[1].astype(np.uint8).tobytes()
        byte_examples = np.array(BYTE_LETTERS)[[self._byte_classes.index(n) for n in sorted(set(self._byte_classes))]]
        self._on_characters = [_Stage(step, characters.examples()) for step in steps if not step.on_bytes]
        self._on_bytes = [_Stage(step, byte_examples) for step in steps if step.on_bytes]

    def pieces(self, text: str) -> Iterator[bytes]:
        pieces = map(str.encode, _cut(text, text.translate(self._classes), self._on_characters))
        if not self._on_bytes:
            return pieces
        return chain.from_iterable(_cut(piece, self._of_bytes(piece), self._on_bytes) for piece in pieces)

    def may_be_slow(self, text: str) -> bool:
        """Whether `re` could read a long run again from each of its characters, as for `\\s+$`."""
        return _has_run(text.translate(self._classes), self._on_characters) or (
            bool(self._on_bytes) and _has_run(self._of_bytes(text.encode()), self._on_bytes)
        )

    def _of_bytes(self, data: bytes) -> str:
        return data.translate(self._byte_classes).decode("latin-1")


def _cut(data: Data, classes: str, stages: Sequence["_Stage"]) -> Iterator[Data]:
    pieces: Iterable[str] = stages[0].split(classes) if stages else filter(None, [classes])
    for stage in stages[1:]:
        pieces = chain.from_iterable(map(stage.split, pieces))
    start = 0
    for piece in pieces:
        yield data[start : (start := start + len(piece))]


def _has_run(classes: str, stages: Sequence["_Stage"]) -> bool:
    return any(run.search(classes) for stage in stages for run in stage.slow_runs)


class _Stage:
    def __init__(self, step: Step, examples: NDArray[np.int64]) -> None:
        self._step, self._examples = step, examples
        # Atomic, since after an empty match `re` would look for a longer one, where the libraries move on.
        self._regex = re.compile(f"((?>{self._spelt(step.expression)}))")
        self.slow_runs = [re.compile(run) for run in set(self._slow_runs(step.expression, can_fail_later=False))]

    def split(self, text: str) -> Iterator[str]:
        parts = self._regex.split(text)  # gaps and matches in turn
        return filter(None, parts) if self._step.behavior in ("Isolated", "Removed") else self._joined(text, parts)

    def _joined(self, text: str, parts: list[str]) -> Iterator[str]:
        start = end = 0
        after_match = False
        for index, part in enumerate(parts):
            is_match = index % 2 == 1
            if part or (is_match and not after_match):  # the libraries ignore an empty match right after another
                if start < end and self._step.separates(after_match, is_match):
                    yield text[start:end]
                    start = end
                end, after_match = end + len(part), is_match
        if start < end:
            yield text[start:]

    def _spelt(self, expression: Expression) -> str:
        match expression:
            case CharSet():
                members = "".join(f"\\x{number:02x}" for number in np.flatnonzero(expression.holds(self._examples)))
                return f"[{members}]" if members else r"[^\s\S]"
            case Concat(items):
                return "".join(map(self._spelt, items))
            case Choice(branches):
                return f"(?:{'|'.join(map(self._spelt, branches))})"
            case Repeat(body, least, most, lazy):
                return f"(?:{self._spelt(body)}){{{least},{'' if most is None else most}}}{'?' * lazy}"
            case Atomic(body):
                return f"(?>{self._spelt(body)})"
            case Ahead(body, negated) | Behind(body, negated):
                return f"(?{'<' * isinstance(expression, Behind)}{'!' if negated else '='}{self._spelt(body)})"

    def _slow_runs(self, expression: Expression, can_fail_later: bool) -> Iterator[str]:
        """For each repeat that may be read in vain, a regex that finds where that would matter."""
        match expression:
            case Concat(items):
                for item in reversed(items):
                    yield from self._slow_runs(item, can_fail_later)
                    can_fail_later |= not (isinstance(item, Repeat) and item.least == 0)
            case Choice(branches):
                for branch in branches:
                    yield from self._slow_runs(branch, can_fail_later)
            case Atomic(body) | Ahead(body) | Repeat(body, most=1):
                yield from self._slow_runs(body, can_fail_later or isinstance(expression, Ahead))
            case Repeat(CharSet() as body, most=None) if can_fail_later:
                yield f"(?<!{self._spelt(body)}){self._spelt(body)}{{{LONG_RUN}}}"
            case Repeat(body, least) if not isinstance(body, CharSet):
                # A group can be repeated in exponentially many ways, so then any text is too long.
                yield from [""] if can_fail_later or least > 1 else self._slow_runs(body, False)
