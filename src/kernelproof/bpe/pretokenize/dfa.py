"""Compiles a pattern into two small DFAs, so that the GPU can start splitting anywhere in a text.

One reads leftwards and knows from which nodes of the pattern a match can still succeed. That settles every choice that
an engine would make by backtracking. The other reads rightwards and knows, for each state of the first, at which node
the match stands. A table of the two states says whether a piece starts here. Such a pair is called a bimachine.

A DFA that starts in mid-text is in a set of states. Those sets are states too, and a few characters mostly shrink
them to one.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.nfa import END, Graph, Node
from kernelproof.bpe.pretokenize.patterns import Pattern
from kernelproof.bpe.pretokenize.unicode import ALPHABET

MAX_STATES = 128  # of each automaton, sets included
MAX_CLASSES = 32  # with the one for bytes that continue a character

State = TypeVar("State", bound=Hashable)
Transitions: TypeAlias = NDArray[np.int64]  # [state, class]


class Answer(IntEnum):
    NO = 0
    YES = 1
    UNKNOWN = 2


class Dfa(NamedTuple):
    """State 0 is that at a text's edge. The first `exact` states are single ones, and the next is "any of them"."""

    transitions: Transitions
    exact: int


class Automaton(NamedTuple):
    class_of: NDArray[np.int64]  # by symbol
    from_left: Dfa  # its state is that before the character
    from_right: Dfa  # and its state includes the character
    starts: NDArray[np.uint8]  # [left state, right state]: an Answer


class _Future(NamedTuple):
    succeeding: frozenset[Node]
    ending: frozenset[Node]  # of those, the nodes whose best move is to end the piece here


@cache
def compile_pattern(pattern: Pattern) -> Automaton:
    graph = Graph(pattern)
    class_of = _numbered([tuple(symbol in tested for tested in graph.classes) for symbol in ALPHABET])
    letters = [ALPHABET[index] for index in np.unique(class_of, return_index=True)[1]]
    left, right, starts = _bimachine(pattern, graph.root, letters)
    left, left_kept = _minimized(left, starts)
    right, right_kept = _minimized(right, starts.T)
    starts = starts[left_kept][:, right_kept]
    (left_sets, from_left), (right_sets, from_right) = _with_sets(left), _with_sets(right)
    if max(len(left_sets), len(right_sets)) > MAX_STATES or len(letters) >= MAX_CLASSES:
        raise ValueError(f"the pattern {pattern.name} needs more states or classes than the kernels hold")
    can_start, can_go_on = (left_sets @ table @ right_sets.T for table in (starts, ~starts))
    answers = np.where(can_start & can_go_on, Answer.UNKNOWN, can_start).astype(np.uint8)
    return Automaton(class_of, from_left, from_right, answers)


def _bimachine(pattern: Pattern, root: Node, letters: list[str]) -> tuple[Transitions, Transitions, NDArray[np.bool_]]:
    moves = cache(lambda node, symbol: list(node.moves(symbol)))
    nodes = [root]
    for node in nodes:
        nodes += {move: None for letter in letters for move in moves(node, letter) if move and move not in nodes}

    def viable(node: Node, symbol: str, later: _Future) -> list[Node | None]:
        return [move for move in moves(node, symbol) if move is None or move in later.succeeding]

    def step_back(later: _Future, symbol: str) -> _Future:
        best = {node: found[0] for node in nodes if (found := viable(node, symbol, later))}
        if symbol != END and best.get(root) is None:
            raise ValueError(f"the pattern {pattern.name} can skip {symbol!r}, which is not supported")
        return _Future(frozenset(best), frozenset(node for node, move in best.items() if move is None))

    futures, right = _explore([step_back(_Future(frozenset(), frozenset()), END)], step_back, letters)

    @cache
    def advance(node: Node | None, letter: int, later: int) -> Node | None:
        found = viable(node, letters[letter], futures[later]) if node else []
        return (found and found[0]) or viable(root, letters[letter], futures[later])[0]

    def step_on(node_by_future: tuple[Node | None, ...], letter: int) -> tuple[Node | None, ...]:
        return tuple(advance(node_by_future[now], letter, later) for later, now in enumerate(right[:, letter]))

    at_edge: tuple[Node | None, ...] = (None,) * len(futures)
    pasts, left = _explore([at_edge], step_on, range(len(letters)))
    starts = [[not node or node in future.ending for node, future in zip(past, futures, strict=True)] for past in pasts]
    return left, right, np.array(starts)


def _explore(
    first: list[State], step: Callable[..., State], letters: Sequence[object]
) -> tuple[list[State], Transitions]:
    """Every state that can be reached, and the transitions between them."""
    states, index_of, transitions = list(first), {state: index for index, state in enumerate(first)}, []
    for state in states:
        for letter in letters:
            following = step(state, letter)
            transitions.append(index_of.setdefault(following, len(states)))
            if transitions[-1] == len(states):
                states.append(following)
    return states, np.array(transitions).reshape(len(states), -1)


def _numbered(keys: Sequence[Hashable]) -> NDArray[np.int64]:
    """Equal keys get equal numbers, in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _minimized(transitions: Transitions, answers: NDArray[np.bool_]) -> tuple[Transitions, NDArray[np.int64]]:
    """Joins the states that no text tells apart. Also returns one old state for each new one."""
    groups = _numbered([row.tobytes() for row in answers])
    while (finer := _numbered(list(zip(groups, *groups[transitions].T, strict=True)))).max() > groups.max():
        groups = finer
    kept = np.unique(groups, return_index=True)[1]
    return groups[transitions[kept]], kept


def _with_sets(transitions: Transitions) -> tuple[NDArray[np.bool_], Dfa]:
    """Each state's members, and the DFA."""
    exact = len(transitions)
    first = [*(frozenset([state]) for state in range(exact)), frozenset(range(exact))]
    sets, set_transitions = _explore(
        first, lambda states, c: frozenset(transitions[list(states), c]), range(transitions.shape[1])
    )
    return np.array([[state in members for state in range(exact)] for members in sets]), Dfa(set_transitions, exact)
