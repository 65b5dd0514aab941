"""A pre-tokenizer's bimachine as the kernels run it, starting anywhere in a text.

A DFA that starts in mid-text is in a set of states. Those sets are states too, and a few characters mostly shrink
them to one.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.bimachine import Budget, Transitions, compose, explore
from kernelproof.bpe.pretokenize.charset import Partition
from kernelproof.bpe.pretokenize.steps import Step
from kernelproof.bpe.pretokenize.syntax import UnsupportedError
from kernelproof.bpe.vocab.disk_cache import Arrays

MAX_STATES = 128  # of each DFA, sets included
MAX_CLASSES = 32  # with those of the bytes that continue a character

_CONTINUATIONS = (0x10000, 12), (0x800, 6), (0x80, 0)  # the least code point with each such byte, and its bits' place
_NONE = -1  # in place of the class of a byte that a shorter character lacks


class Answer(IntEnum):
    NO = 0
    YES = 1
    UNKNOWN = 2


class Dfa(NamedTuple):
    """State 0 is that at a text's edge. The first `exact` states are single ones, and the next is "any of them"."""

    transitions: Transitions
    exact: int

    def read(self, classes: list[NDArray[np.int64]], from_edge: bool) -> list[NDArray[np.int64]]:
        """Many short texts at once, from the edge or from any state: before the first byte, and after each."""
        states = [np.full(len(classes[0]), 0 if from_edge else self.exact)]
        for each in classes:
            states.append(np.where(each == _NONE, states[-1], self.transitions[states[-1], each]))
        return states

    def states(self, classes: bytes) -> NDArray[np.uint8]:
        """From the edge: before the first byte, and after each."""
        rows = self.transitions.tolist()
        return np.frombuffer(bytes(accumulate(classes, lambda state, which: rows[state][which], initial=0)), np.uint8)


class Automaton:
    """It reads a class for each byte: a character's first byte has that of its code point."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.continuations: NDArray[np.int64] = arrays["continuations"]  # the classes of the bytes 0x80 to 0xBF
        self.splits_characters = bool(arrays["splits_characters"])  # if not, their answers do not count
        self.from_left = Dfa(arrays["left"], int(arrays["exact"][0]))  # its state is that before the byte
        self.from_right = Dfa(arrays["right"], int(arrays["exact"][1]))  # and its state includes the byte
        self.starts: NDArray[np.uint8] = arrays["starts"]  # [left state, right state]: an Answer

    @cached_property
    def class_of(self) -> NDArray[np.uint8]:
        """By code point."""
        return Partition(self._arrays["intervals"], self._arrays["classes"]).table()

    def splits_as(self, other: "Automaton") -> bool:
        return all(np.array_equal(array, other._arrays[name]) for name, array in self._arrays.items())

    def piece_starts(self, text: str) -> NDArray[np.int64]:
        """The byte offsets, in linear time."""
        data = np.frombuffer(text.encode(), np.uint8)
        continues = data >> 6 == 2
        classes = self.continuations.astype(np.uint8)[data & 63]
        classes[~continues] = self.class_of[np.frombuffer(text.encode("utf-32-le"), "<u4")]
        left, right = self.from_left.states(classes.tobytes()), self.from_right.states(classes[::-1].tobytes())
        return np.flatnonzero(self.starts[left[:-1], right[:0:-1]] & (~continues | self.splits_characters))

    def separates(self, codes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each two neighbouring code points, whether a cut between them leaves every piece as it is.

        In any context a piece must start there, and each DFA must forget the other half within one character.
        """
        spelt = [self.class_of[codes].astype(int)]
        if self.splits_characters:
            spelt += [
                np.where(codes < least, _NONE, self.continuations[codes >> at & 63]) for least, at in _CONTINUATIONS
            ]
        first, second, size = [each[:-1] for each in spelt], [each[1:] for each in spelt], len(spelt)
        both = first + second
        left, right = self.from_left.read(both, False), self.from_right.read(both[::-1], False)[::-1]
        cut_left = left[:size] + self.from_left.read(second, True)
        cut_right = self.from_right.read(first[::-1], True)[:0:-1] + right[size:]
        safe = (
            (self.starts[left[size], right[size]] == Answer.YES)
            & (left[-1] == cut_left[-1])
            & (right[0] == cut_right[0])
        )
        for inside in *range(1, size), *range(size + 1, 2 * size):
            answer, cut_answer = (
                self.starts[left[inside], right[inside]],
                self.starts[cut_left[inside], cut_right[inside]],
            )
            safe &= (both[inside] == _NONE) | ((answer == cut_answer) & (answer != Answer.UNKNOWN))
        return np.asarray(safe)


def compile_steps(steps: Sequence[Step]) -> Arrays:
    """What an `Automaton` is made from."""
    budget = Budget()
    alphabet, (left, right, starts) = compose(steps, budget)
    if left.shape[1] > MAX_CLASSES:
        raise UnsupportedError(f"needs more classes of characters than the {MAX_CLASSES} that the kernels hold")
    (left_sets, from_left), (right_sets, from_right) = _with_sets(left, budget), _with_sets(right, budget)
    can_start, can_go_on = (left_sets @ table @ right_sets.T for table in (starts, ~starts))
    return {
        "intervals": alphabet.leads.starts,
        "classes": alphabet.leads.classes,
        "continuations": alphabet.continuations,
        "splits_characters": np.array(any(step.on_bytes for step in steps)),
        "left": from_left,
        "right": from_right,
        "exact": np.array(starts.shape),
        "starts": np.where(can_start & can_go_on, Answer.UNKNOWN, can_start).astype(np.uint8),
    }


def _with_sets(transitions: Transitions, budget: Budget) -> tuple[NDArray[np.bool_], Transitions]:
    """Each state's members, and the transitions."""
    exact = len(transitions)
    if exact < MAX_STATES:
        singles = np.eye(exact, dtype=bool)
        targets = singles[transitions].reshape(exact, -1).astype(np.float32)
        first = np.vstack([singles, np.ones(exact, bool)])
        sets, set_transitions = explore(first, lambda sets: sets @ targets > 0, transitions.size, budget)
        if len(sets) <= MAX_STATES:
            return sets, set_transitions
    raise UnsupportedError(f"needs more states than the {MAX_STATES} that the kernels hold")
