"""A pattern as an NFA whose choices are in the order that a backtracking engine tries them.

It takes what the patterns use: classes, groups, `(?i:…)`, greedy and possessive repeats, a look at one character, `$`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

from kernelproof.bpe.pretokenize.patterns import BRACKETS, Pattern
from kernelproof.bpe.pretokenize.unicode import ALPHABET

END = ""  # in place of a symbol: the text is over
_ANYTHING = frozenset([*ALPHABET, END])
_REPEAT = re.compile(r"(?:[?*+]|\{\d+,\d+\})\+?")
_TOKEN = re.compile(rf"{BRACKETS}|\((?:\?(?:i?:|!))?|{_REPEAT.pattern}|\\.|.", re.DOTALL)


@dataclass(eq=False)
class Node:
    """Passed if the next symbol is one of `symbols`, which a node that `takes` also consumes."""

    choices: list["Node"] = field(default_factory=list)
    symbols: frozenset[str] = _ANYTHING
    takes: bool = False

    def moves(self, symbol: str) -> Iterator["Node | None"]:
        """Where the match can be after `symbol`, best first. None means that it ends before it."""
        if symbol not in self.symbols:
            return
        if self.takes:
            yield self.choices[0]
        elif not self.choices:
            yield None
        else:
            for choice in self.choices:
                yield from choice.moves(symbol)


Fragment: TypeAlias = Callable[[Node], Node]  # given what follows it, builds its own nodes


class Graph:
    def __init__(self, pattern: Pattern) -> None:
        self._name = pattern.name
        self._tokens = _TOKEN.findall(pattern.over_representatives.pattern + ")")[::-1]
        self.classes: set[frozenset[str]] = set()  # every set of symbols that the pattern tests for
        self.root = self._alternatives(re.NOFLAG)(Node())

    def _alternatives(self, flags: re.RegexFlag) -> Fragment:
        branches: list[list[Fragment]] = [[]]
        while (token := self._tokens.pop()) != ")":
            if token == "|":
                branches.append([])
            else:
                branches[-1].append(self._item(token, flags))
        return lambda after: Node([reduce(lambda rest, item: item(rest), items[::-1], after) for items in branches])

    def _item(self, token: str, flags: re.RegexFlag) -> Fragment:
        if token == r"\Z":
            return lambda after: Node([after], frozenset([END]))
        if token == "(?!":
            allowed = _ANYTHING - self._symbols(self._tokens.pop(), flags)
            self._require(self._tokens.pop() == ")", "a look ahead of more than one character")
            return lambda after: Node([after], allowed)
        if token.startswith("("):
            return self._repeated(self._alternatives(re.IGNORECASE if token == "(?i:" else flags), None)
        symbols = self._symbols(token, flags)
        return self._repeated(lambda after: Node([after], symbols, takes=True), symbols)

    def _symbols(self, token: str, flags: re.RegexFlag) -> frozenset[str]:
        self._require(token[0] not in "?*+{^(", f"{token} in this place")
        self.classes.add(symbols := frozenset(filter(re.compile(token, flags).fullmatch, ALPHABET)))
        return symbols

    def _repeated(self, once: Fragment, symbols: frozenset[str] | None) -> Fragment:
        if not _REPEAT.fullmatch(self._tokens[-1]):
            return once
        token = self._tokens.pop()
        self._require(symbols is not None or token == "?", f"{token} after a group")
        possessive = len(token) > 1 and token.endswith("+")
        least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}.get(token[0]) or map(int, re.findall(r"\d+", token))

        def build(after: Node) -> Node:
            stop = Node([after], _ANYTHING - symbols) if possessive and symbols else after
            if most is None:
                node = Node()
                node.choices += [once(node), stop]
            else:
                node = reduce(lambda rest, _: Node([once(rest), stop]), range(most - (least or 0)), after)
            return reduce(lambda rest, _: once(rest), range(least or 0), node)

        return build

    def _require(self, supported: bool, feature: str) -> None:
        if not supported:
            raise ValueError(f"the pattern {self._name} uses {feature}, which is not supported")
