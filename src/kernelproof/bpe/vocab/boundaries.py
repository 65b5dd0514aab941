"""Where two bytes can lie side by side in a token. Anywhere else no merge crosses, so a text can be cut."""

import numpy as np
from numpy.typing import NDArray

from kernelproof.bpe.vocabulary import Vocabulary

_NOTHING = -1


def joinable_bytes(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """[byte, next byte]"""
    joinable = np.zeros((256, 256), bool)
    _, last, first, _ = _around_boundaries(vocabulary)
    joinable[last, first] = True
    dropped = list(vocabulary.dropped_bytes)
    joinable[dropped, :] = joinable[:, dropped] = True  # their neighbours meet
    joinable[:, 0x80:0xC0] |= vocabulary.metaspace is not None  # merging starts from whole characters
    return joinable


def joinable_characters(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Where two longer characters meet, by the low six bits of two bytes on each side."""
    around = _around_boundaries(vocabulary)
    before, last, first, after = around[:, (around[1] >= 0x80) & (around[2] >= 0xC0)]
    joinable = np.zeros((65, 64, 64, 65), bool)
    joinable[np.where(before < 0, 64, before & 63), last & 63, first & 63, np.where(after < 0, 64, after & 63)] = True
    joinable = joinable[:64] | joinable[64:]  # any byte can lie beyond a lone one
    return joinable[..., :64] | joinable[..., 64:]


def _around_boundaries(vocabulary: Vocabulary) -> NDArray[np.int64]:
    """Four rows: the two bytes before, and the two after, each boundary that some token crosses."""
    arrays = vocabulary.arrays
    starts, sizes = np.zeros((2, vocabulary.max_id + 1), np.int64)
    starts[arrays["ids"]], sizes[arrays["ids"]] = arrays["sizes"].cumsum() - arrays["sizes"], arrays["sizes"]
    inside = [(id_, place) for id_ in vocabulary.whole_only.tolist() for place in range(1, sizes[id_])]
    left, _, merged = arrays["merges"].T
    ids, places = np.concatenate([np.stack([merged, sizes[left]], 1), np.array(inside, np.int64).reshape(-1, 2)]).T
    places = places + np.arange(-2, 2)[:, None]
    found = arrays["spellings"].take(starts[ids] + places, mode="clip").astype(np.int64)
    return np.where((places >= 0) & (places < sizes[ids]), found, _NOTHING)
