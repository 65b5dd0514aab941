"""A regular expression as an NFA whose choices are in the order that a backtracking engine tries them."""

from dataclasses import dataclass
from functools import reduce
from graphlib import TopologicalSorter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.charset import CharSet
from kernelproof.bpe.pretokenize.syntax import (
    Ahead,
    Atomic,
    Behind,
    Choice,
    Concat,
    Expression,
    Repeat,
    UnsupportedError,
)

MAX_NODES = 2000

FAIL, ACCEPT = 0, 1  # the first two nodes, and the first two outcomes


@dataclass(frozen=True)
class _Take:
    chars: CharSet
    then: int


@dataclass(frozen=True)
class _Branch:
    """On to `yes` if a match from `test` succeeds, else to `no`. An ordinary choice tests `yes` itself."""

    test: int
    yes: int
    no: int


_Node: TypeAlias = _Take | _Branch | Behind | None


class Nfa:
    """Between two characters a match stands at one of the `entries`: FAIL, ACCEPT, the root, or a node after a take."""

    ROOT = 2

    def __init__(self, expression: Expression) -> None:
        self._nodes: list[_Node] = [None, None]
        self._number_of: dict[_Node, int] = {}
        self._added = 0
        root = self._build(expression, ACCEPT)
        # One that is taken to ACCEPT has not ended before that character, so it needs an entry of its own.
        later = dict.fromkeys(node.then for node in self._nodes if isinstance(node, _Take))
        self.entries = [FAIL, ACCEPT, root, *later]
        self._entry_of = {node: entry for entry, node in enumerate(self.entries)}
        needs = {n: (b.test, b.yes, b.no) if isinstance(b, _Branch) else () for n, b in enumerate(self._nodes)}
        self._order = list(TopologicalSorter(needs).static_order())

    def __len__(self) -> int:
        return len(self._nodes)

    def tests(self, before: NDArray[np.int64], codes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[node, letter]: whether its set holds. A letter is a character and the one before; -1 stands for none."""
        passed = np.zeros((len(self), len(codes)), bool)
        for number, node in enumerate(self._nodes):
            if isinstance(node, _Take | Behind):
                passed[number] = node.chars.holds(codes) if isinstance(node, _Take) else node.body.holds(before)
        return passed

    def outcomes(self, tests: NDArray[np.bool_], later: NDArray[np.bool_]) -> NDArray[np.int16]:
        """[row, letter, entry]: the match fails, or ends before the letter, or takes it and stands at that entry.

        `later[row, letter, entry]` says whether a match from there succeeds on the text after the letter.
        """
        outcome = np.zeros((len(self), *later.shape[:2]), np.int16)
        outcome[ACCEPT] = ACCEPT
        for number in self._order:
            match self._nodes[number]:
                case _Take(then=then):
                    entry = self._entry_of[then]
                    outcome[number] = (tests[number] & later[..., entry]) * entry
                case _Branch(test, yes, no):
                    outcome[number] = np.where(outcome[test], outcome[yes], outcome[no])
                case Behind():
                    outcome[number] = tests[number]
        return np.moveaxis(outcome[self.entries], 0, -1)

    def _add(self, node: _Node) -> int:
        """Equal nodes are shared. None reserves a place for one that a loop leads back to."""
        self._added += 1
        if self._added > MAX_NODES:
            raise UnsupportedError(f"needs more states than can be explored: its NFA has over {MAX_NODES} nodes")
        if node is not None and node in self._number_of:
            return self._number_of[node]
        self._number_of[node] = len(self)
        self._nodes.append(node)
        return len(self) - 1

    def _build(self, expression: Expression, after: int) -> int:
        match expression:
            case CharSet():
                return self._add(_Take(expression, after))
            case Concat(items):
                return reduce(lambda rest, item: self._build(item, rest), reversed(items), after)
            case Choice(branches):
                nodes = [self._build(branch, after) for branch in reversed(branches)]
                return reduce(lambda rest, node: self._add(_Branch(node, node, rest)), nodes)
            case Repeat():
                return self._repeat(expression, after)
            case Atomic(body):
                return self._continued(self._build(body, ACCEPT), after)
            case Ahead(body, negated) | Behind(body, negated):
                test = self._build(body, ACCEPT) if isinstance(expression, Ahead) else self._add(expression)
                return self._add(_Branch(test, FAIL, after) if negated else _Branch(test, after, FAIL))

    def _repeat(self, repeat: Repeat, after: int) -> int:
        def optional(then: int) -> _Branch:
            again = self._build(repeat.body, then)
            return _Branch(after, after, again) if repeat.lazy else _Branch(again, again, after)

        if repeat.most is None:
            node = self._add(None)
            self._nodes[node] = optional(node)
        else:
            node = reduce(lambda rest, _: self._add(optional(rest)), range(repeat.most - repeat.least), after)
        return reduce(lambda rest, _: self._build(repeat.body, rest), range(repeat.least), node)

    def _continued(self, start: int, after: int) -> int:
        """A copy that leads on to `after`. It keeps the original's tests, so what follows sways none of its choices."""
        copies, waiting = {FAIL: FAIL, ACCEPT: after}, []

        def copy_of(number: int) -> int:
            if number not in copies:
                copies[number] = self._add(None)
                waiting.append(number)
            return copies[number]

        first = copy_of(start)
        for number in waiting:
            match self._nodes[number]:
                case _Take(chars, then):
                    self._nodes[copies[number]] = _Take(chars, copy_of(then))
                case _Branch(test, yes, no):
                    self._nodes[copies[number]] = _Branch(test, copy_of(yes), copy_of(no))
        return first
