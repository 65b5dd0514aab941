"""The pre-tokenizer's and normalizer's tables: `struct TextTables` in `kernels/text_tables.cuh`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.pretokenize import normalization, patterns, unicode
from kernelproof.bpe.pretokenize.dfa import MAX_CLASSES, MAX_STATES, Automaton
from kernelproof.bpe.pretokenize.unicode import CODE_POINTS, Kind
from kernelproof.bpe.vocabulary import Vocabulary

_REWRITTEN_CODE_POINTS = 0x30000  # no later one is white space or normalized
_MAX_PARTS = 4096
_MAX_COMPOSITIONS = 1024

CONSTANTS = {
    "CODE_POINTS": CODE_POINTS,
    "MAX_STATES": MAX_STATES,
    "MAX_CLASSES": MAX_CLASSES,
    "REWRITTEN_CODE_POINTS": _REWRITTEN_CODE_POINTS,
    "MAX_PARTS": _MAX_PARTS,
    "MAX_COMPOSITIONS": _MAX_COMPOSITIONS,
}


def build(vocabulary: Vocabulary, special_openers: list[int]) -> list[NDArray[Any]]:
    pattern = patterns.find(vocabulary.pattern or patterns.GPT2)
    byte = np.arange(256)
    continues, beyond_ascii = byte >> 6 == 2, byte >= 0x80
    opens_special = np.isin(byte, special_openers)
    kind = np.where(beyond_ascii, Kind.OTHER, unicode.kinds()[:256])
    flags = [kind == Kind.LETTER, kind == Kind.NUMBER, kind == Kind.SPACE, continues]  # as in `enum Class`
    flags += [byte == ord(" "), byte == ord("'"), beyond_ascii, opens_special]

    classes = pattern.automaton.class_of
    marked_classes = np.where(beyond_ascii, pattern.automaton.continuations[byte & 63], classes[:256])
    marked_classes = marked_classes | opens_special << 5 | continues << 6 | beyond_ascii << 7
    return [
        np.stack(flags, axis=1).astype(np.uint8),
        unicode.kinds() if pattern.name == patterns.GPT2 else classes,
        marked_classes.astype(np.uint8),
        *_automaton(pattern.automaton),
        *_rewriting(),
    ]


def _automaton(automaton: Automaton) -> list[NDArray[Any]]:
    dfas = automaton.from_left, automaton.from_right
    transitions = np.zeros((2, MAX_STATES, MAX_CLASSES), np.uint8)
    for table, dfa in zip(transitions, dfas, strict=True):
        table[: len(dfa.transitions), : dfa.transitions.shape[1]] = dfa.transitions
    starts = np.pad(automaton.starts, [(0, MAX_STATES - size) for size in automaton.starts.shape])
    return [transitions, starts, np.array([dfa.exact for dfa in dfas], np.uint32)]


def _rewriting() -> list[NDArray[Any]]:
    """Each character's `struct Properties`, the parts that characters decompose into, and the pairs that compose."""
    rules = normalization.rules()
    properties = unicode.members("space")[:_REWRITTEN_CODE_POINTS].astype(np.uint32) << 10
    properties[list(map(ord, rules.combining))] |= np.array(list(rules.combining.values()), np.uint32)
    properties[list(map(ord, rules.joining))] |= 1 << 8
    properties[list(map(ord, rules.unstable))] |= 1 << 9
    properties[[ord(pair[1]) for pair in rules.composed]] |= 1 << 11
    properties[[ord(char) for char in rules.joining if char not in rules.combining]] |= 1 << 11
    parts: list[int] = []
    for char, decomposed in rules.decomposed.items():
        properties[ord(char)] |= len(decomposed) << 12 | len(parts) << 16
        parts += map(ord, decomposed)
    pairs = sorted(ord(pair[0]) << 42 | ord(pair[1]) << 21 | ord(char) for pair, char in rules.composed.items())
    pairs += [(1 << 64) - 1] * (_MAX_COMPOSITIONS - len(pairs))
    return [properties, np.pad(np.array(parts, np.uint32), (0, _MAX_PARTS - len(parts))), np.array(pairs, np.uint64)]
