"""Composes a pre-tokenizer's steps into one bimachine: two DFAs, whose states together say where pieces start.

For one regular expression, the DFA that reads leftwards knows from which nodes a match can still succeed. That settles
every choice that an engine would make by backtracking. The one that reads rightwards knows, for each state of the
first, at which node the match stands. A later step also reads the starts of those before it, which depend on both their
states. So its leftward DFA keeps a state for each state of their rightward one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize.charset import Partition, classes_of, firsts, numbered
from kernelproof.bpe.pretokenize.nfa import ACCEPT, FAIL, Nfa
from kernelproof.bpe.pretokenize.steps import BYTE_LETTERS, Step, sets_of
from kernelproof.bpe.pretokenize.syntax import UnsupportedError

Numbers: TypeAlias = NDArray[np.int64]
Transitions: TypeAlias = NDArray[np.int64]  # [state, class]

MAX_SYMBOLS = 255  # the classes of characters, before those that split alike are joined
_MAX_WORK = 60_000_000  # table cells: about a second
_ROW_WORK = 60  # a dictionary look-up takes as long as this many
_BATCH_WORK = 1 << 20

_EDGE = 0  # the state, and the context, at an end of a text or of a piece
_GAP = FAIL  # in place of an entry: the last character belongs to no match


class Bimachine(NamedTuple):
    left: Transitions  # its state is that before the symbol
    right: Transitions  # and its state includes the symbol
    starts: NDArray[np.bool_]  # [left state, right state]


class Alphabet(NamedTuple):
    """The machine reads one symbol for each byte."""

    leads: Partition  # for a character's first byte, by code point
    continuations: Numbers  # for the bytes from 0x80 to 0xBF


class Budget:
    """A short pattern can need exponentially many states, so the work is bounded."""

    def __init__(self) -> None:
        self._left = _MAX_WORK

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise UnsupportedError("needs more states than can be explored")


def compose(steps: Sequence[Step], budget: Budget) -> tuple[Alphabet, Bimachine]:
    """The smallest such machine, numbered so that steps which split alike give equal arrays."""
    characters = Partition.by(sets_of(steps, on_bytes=False))
    codes = _few(characters.examples())
    # At first, a piece starts only where the text does.
    machine = Bimachine(np.ones((2, len(codes)), int), np.zeros((1, len(codes)), int), np.array([[True], [False]]))
    for step in steps:
        if not step.on_bytes:
            machine = _then(machine, step, codes, budget)
    alphabet = Alphabet(characters, np.full(64, len(codes)))
    if any(step.on_bytes for step in steps):
        alphabet, machine, codes = _over_bytes(characters, machine, steps)
        for step in steps:
            if step.on_bytes:
                machine = _then(machine, step, codes, budget)
    else:  # a continuation byte leaves both states as they are
        left, right = (np.column_stack([table, np.arange(len(table))]) for table in (machine.left, machine.right))
        machine = Bimachine(left, right, machine.starts)
    return _canonical(alphabet, machine, budget)


def _few(symbols: Numbers) -> Numbers:
    if len(symbols) > MAX_SYMBOLS:
        raise UnsupportedError(f"tells more than {MAX_SYMBOLS} classes of characters apart")
    return symbols


def _over_bytes(
    characters: Partition, machine: Bimachine, steps: Sequence[Step]
) -> tuple[Alphabet, Bimachine, Numbers]:
    """The same machine over symbols that also tell bytes apart, and the letter that later steps see for each."""
    letters = np.array(BYTE_LETTERS)
    byte_class = classes_of(letters, sets_of(steps, on_bytes=True))
    new_leads = [*range(0x80), *range(0x80, 0x800, 0x40), 0x800, *range(0x1000, 0x110000, 0x1000)]
    starts = np.union1d(characters.starts, new_leads)
    leads = [chr(0xFFFD if 0xD800 <= code < 0xE000 else code).encode()[0] for code in starts.tolist()]
    first_bytes = np.array([*leads, *range(0x80, 0xC0)])
    inside = machine.left.shape[1]  # in place of a character's class, for a continuation byte
    character = np.append(characters.at(starts), [inside] * 64)
    symbols = numbered(np.column_stack([character, byte_class[first_bytes]]))
    examples = _few(firsts(symbols))

    # Each right state gets a twin that means "inside a character", where no earlier step starts a piece.
    twins = len(machine.right) + np.arange(len(machine.right))
    left = np.column_stack([machine.left, np.arange(len(machine.left))])[:, character[examples]]
    right = np.tile(np.column_stack([machine.right, twins]), (2, 1))[:, character[examples]]
    machine = Bimachine(left, right, np.hstack([machine.starts, np.zeros_like(machine.starts)]))
    return Alphabet(Partition(starts, symbols[:-64]), symbols[-64:]), machine, letters[first_bytes[examples]]


def _then(earlier: Bimachine, step: Step, codes: Numbers, budget: Budget) -> Bimachine:
    """The machine that splits as `earlier` and then as `step`. `codes` has a character for each symbol."""
    symbols = len(codes)
    # A symbol's context is the class of the one before, as far as look-behinds tell, or _EDGE where a piece starts.
    context_after = 1 + classes_of(codes, step.sets_behind())
    rows, left = explore(
        np.array([[0, _EDGE]]),
        lambda rows: np.stack(np.broadcast_arrays(earlier.left[rows[:, 0]], context_after), axis=-1),
        symbols * 2,
        budget,
    )
    context = np.where(earlier.starts[rows[:, 0]], _EDGE, rows[:, 1:])  # [left, earlier right]
    matcher = _Matcher(step, codes, context_after, budget)
    each_symbol = np.arange(symbols)

    # A right state is the earlier one, and the matcher's future for each earlier left state.
    def leftwards(rows: Numbers) -> Numbers:
        right = earlier.right[rows[:, 0]]
        futures = matcher.before[rows[:, 1:][:, left.T], each_symbol[:, None], context.T[right]]
        return np.concatenate([right[..., None], futures], axis=-1)

    rows, right = explore(np.zeros((1, 1 + len(left)), int), leftwards, symbols * (1 + len(left)), budget)
    future = matcher.acts_as[rows[:, 1:]]  # [right, earlier left]
    right, kept = _minimized(right, future, budget)
    future = future[kept].T

    # A left state is the earlier one, and the match's entry for each right state.
    def rightwards(rows: Numbers) -> Numbers:
        entries = matcher.entry_after[rows[:, 1:], future[rows[:, 0]]]
        return np.concatenate([left[rows[:, 0], :, None], entries[:, right.T]], axis=-1)

    rows, new_left = explore(np.zeros((1, 1 + len(right)), int), rightwards, symbols * (1 + len(right)), budget)
    places = rows[:, 1:], future[rows[:, 0]]
    if (removed := matcher.removes[places].any(0)[right].any(0)).any():
        raise UnsupportedError(f"can skip {chr(codes[removed.argmax()])!r}")
    starts = matcher.starts[places]
    (new_left, left_kept), (right, kept) = _minimized(new_left, starts, budget), _minimized(right, starts.T, budget)
    return Bimachine(new_left, right, starts[left_kept][:, kept])


class _Matcher:
    """One step alone. A future is each entry's outcome at some place in a text, and whether a piece starts there.

    `before[future, symbol, context]` is the future one symbol earlier, and future 0 is that at the end. The other
    tables go by [entry, acts_as[future]].
    """

    def __init__(self, step: Step, codes: Numbers, context_after: Numbers, budget: Budget) -> None:
        nfa, own_class = Nfa(step.expression), classes_of(codes, step.sets())
        examples, behind = firsts(own_class), np.append(-1, codes[firsts(context_after)])
        letters = np.repeat(codes[examples], len(behind))  # each class in each context
        tests = nfa.tests(np.tile(behind, len(examples)), letters)
        at_edge = np.tile(behind < 0, len(examples))
        nothing_later = np.zeros((1, len(letters), len(nfa.entries)), bool)
        at_end = nfa.outcomes(nfa.tests(letters, np.full_like(letters, -1)), nothing_later) != FAIL

        def leftwards(rows: NDArray[np.int16]) -> NDArray[np.int16]:
            budget.spend(200 * len(nfa))
            outcomes = nfa.outcomes(tests, np.where(rows[:, :1, None], at_end, rows[:, None, 1:] != FAIL))
            return np.concatenate([np.broadcast_to(at_edge[:, None], (*outcomes.shape[:2], 1)), outcomes], axis=-1)

        end = np.array([[1, *[FAIL] * len(nfa.entries)]], np.int16)
        rows, before = explore(end, leftwards, len(letters) * len(nfa), budget)
        self.before = before.reshape(len(rows), len(examples), len(behind))[:, own_class]

        edge, outcome = rows[:, 0] == 1, rows[:, 1:].T.astype(int)
        in_match = (np.arange(len(outcome)) != _GAP)[:, None]
        goes_on, opens = (outcome > ACCEPT) & ~edge, outcome[nfa.ROOT] > ACCEPT
        entry_after = np.where(goes_on, outcome, np.where(opens, outcome[nfa.ROOT], _GAP))
        separates = np.array([[step.separates(a, b) for b in (False, True)] for a in (False, True)])
        # Within a gap, only an empty match starts a piece. The libraries ignore one that directly follows a match.
        between = np.where(in_match | opens, separates[in_match * 1, opens * 1], outcome[nfa.ROOT] == ACCEPT)
        starts = edge | (~goes_on & between)
        removes = ((entry_after != _GAP) != step.invert) & (step.behavior == "Removed")
        self.acts_as = numbered(np.vstack([entry_after, starts]).T)
        kept = firsts(self.acts_as)
        self.entry_after, self.starts, self.removes = entry_after[:, kept], starts[:, kept], removes[:, kept]


def explore(
    first: NDArray[Any], step: Callable[[NDArray[Any]], NDArray[Any]], work: int, budget: Budget
) -> tuple[NDArray[Any], Transitions]:
    """Every state that can be reached, breadth first, and the transitions between them.

    A state is a row. `step` takes [state, column] to [state, symbol, column], at a cost of `work` for each state.
    """
    states, transitions = [row.tobytes() for row in first], []
    index_of = {state: states.index(state) for state in states}
    done, size = 0, first[0].nbytes

    def as_rows(some: list[bytes]) -> NDArray[Any]:
        return np.frombuffer(b"".join(some), first.dtype).reshape(len(some), -1)

    while batch := states[done : done + 1 + _BATCH_WORK // work]:
        budget.spend(len(batch) * work)
        following = step(as_rows(batch)).astype(first.dtype, copy=False).tobytes()
        budget.spend(len(following) // size * _ROW_WORK)
        for start in range(0, len(following), size):
            state = following[start : start + size]
            transitions.append(index_of.setdefault(state, len(states)))
            if transitions[-1] == len(states):
                states.append(state)
        done += len(batch)
    return as_rows(states), np.array(transitions).reshape(len(states), -1)


def _minimized(transitions: Transitions, outputs: NDArray[Any], budget: Budget) -> tuple[Transitions, Numbers]:
    """Joins the states that no text tells apart. Also returns one old state for each new one."""
    groups = numbered(outputs)
    while (finer := numbered(np.column_stack([groups, groups[transitions]]))).max() > groups.max():
        budget.spend(transitions.size + len(transitions) * _ROW_WORK)
        groups = finer
    kept = firsts(groups)
    return groups[transitions[kept]], kept


def _canonical(alphabet: Alphabet, machine: Bimachine, budget: Budget) -> tuple[Alphabet, Bimachine]:
    """Joins the symbols that act alike. They are in the order of their first code points, and states breadth first."""
    joined = numbered(np.vstack([machine.left, machine.right]).T)

    def renumbered(table: Transitions) -> tuple[Numbers, Transitions]:
        table = table[:, firsts(joined)]
        return explore(np.zeros((1, 1), int), lambda rows: table[rows[:, 0], :, None], table.shape[1], budget)

    (left_order, left), (right_order, right) = renumbered(machine.left), renumbered(machine.right)
    classes = joined[alphabet.leads.classes]
    changes = np.flatnonzero(np.diff(classes, prepend=-1))
    alphabet = Alphabet(Partition(alphabet.leads.starts[changes], classes[changes]), joined[alphabet.continuations])
    return alphabet, Bimachine(left, right, machine.starts[left_order, right_order.T])
