"""The added tokens' tables: `struct AddedTables` in `kernels/added_tables.cuh`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.pretokenize import unicode
from kernelproof.bpe.vocab.added_tokens import MAX_ADDED_BYTES, MAX_ADDED_TOKENS, MAX_TRIE_NODES
from kernelproof.bpe.vocabulary import Vocabulary

CONSTANTS = {"MAX_ADDED_TOKENS": MAX_ADDED_TOKENS, "MAX_ADDED_BYTES": MAX_ADDED_BYTES, "MAX_TRIE_NODES": MAX_TRIE_NODES}


def spellings(vocabulary: Vocabulary, variant: Variant) -> tuple[dict[bytes, int], dict[bytes, int]]:
    """Each token's index, for the two passes. Special tokens are all in the first, which finds the disallowed ones."""
    as_given, as_normalized = {}, {}
    for index, token in enumerate(vocabulary.added):
        is_second = token.normalized and variant.marks_tokens
        if token.special or not is_second:
            as_given[token.content.encode()] = index
        if is_second:
            as_normalized[vocabulary.preparation.spelling(token).encode()] = index
    return as_given, as_normalized


def build(vocabulary: Vocabulary, variant: Variant, code_of: NDArray[np.uint32]) -> list[NDArray[Any]]:
    codes = np.zeros(MAX_ADDED_TOKENS, np.uint32)
    codes[: len(vocabulary.added)] = code_of[[token.id for token in vocabulary.added]]
    byte_pairs, tokens = np.zeros((256, 256), bool), np.zeros(MAX_TRIE_NODES, np.uint16)
    nodes: dict[tuple[int, int], int] = {}  # by parent and byte, after the two roots
    for root, indices in enumerate(spellings(vocabulary, variant)):
        for spelling, index in indices.items():
            node = root
            for byte in spelling:
                node = nodes.setdefault((node, byte), len(nodes) + 2)
            tokens[node] = index + 1
            byte_pairs[list(spelling[:-1]), list(spelling[1:])] = True
    children = np.zeros((len(nodes) + 2, 256), np.uint16)
    children[tuple(np.array(list(nodes), np.int64).reshape(-1, 2).T)] = list(nodes.values())
    bitmaps = (np.packbits(bits, bitorder="little") for bits in (byte_pairs, unicode.members("word")))
    return [codes, *bitmaps, tokens, children]
