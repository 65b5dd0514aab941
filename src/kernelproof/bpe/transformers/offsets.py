"""Hugging Face's `offset_mapping`: the characters of its text that each token covers."""

from typing import AnyStr, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.pretokenize.unicode import white_space
from kernelproof.bpe.vocabulary import Vocabulary


class Alignment(NamedTuple):
    """A batch's ids, aligned with its texts. Bytes are those that were split, after any normalizing."""

    ids: torch.Tensor
    id_starts: torch.Tensor  # of each text, and the end of the last
    byte_starts: torch.Tensor  # of each token
    characters: torch.Tensor  # for each byte, the character of the joined original texts that it came from
    first_characters: torch.Tensor  # of each text
    text: torch.Tensor  # the bytes


def character_of_each_byte(text: torch.Tensor) -> torch.Tensor:
    return (text >> 6 != 2).cumsum(0).sub_(1)


class OffsetMapper:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        properties = np.zeros((5, vocabulary.max_id + 1), np.int32)
        measured = np.array([_measure(token, b" ") for token in vocabulary.ranks])
        properties[:3, list(vocabulary.ranks.values())] = measured.T
        for token in sorted(vocabulary.added, key=lambda token: len(token.content.encode())):
            spaces = _measure(token.content, white_space() + "Ġ")[1:]  # which is how those files spell a space
            properties[:, token.id] = len(token.content.encode()), *spaces, token.lstrip, True
        self._properties = torch.from_numpy(properties).to(device)
        self._drops_bytes = bool(vocabulary.dropped_bytes)
        self._is_kept = torch.tensor([byte not in vocabulary.dropped_bytes for byte in range(256)], device=device)

    def offset_mapping(
        self, alignment: Alignment, conventions: Conventions, first_tokens: NDArray[np.int64]
    ) -> torch.Tensor:
        """[token, start and end]. `first_tokens` start what truncation leaves of each text."""
        sizes, leading, trailing, strips, added = self._properties[:, alignment.ids]
        tokens = torch.arange(len(alignment.ids), device=alignment.ids.device)
        texts = torch.searchsorted(alignment.id_starts, tokens, right=True) - 1
        first_bytes, last_bytes = self._bytes_of_tokens(alignment, sizes, added > 0)
        own_starts = alignment.characters[first_bytes] - alignment.first_characters[texts]
        ends = alignment.characters[last_bytes] + 1 - alignment.first_characters[texts]

        # A token that strips starts where the text before it was cut off.
        before = alignment.characters[first_bytes - 1] + 1 - alignment.first_characters[texts]
        before = torch.where(first_bytes > 0, before.clamp(min=0), 0)
        starts = torch.where(strips > 0, before, own_starts)
        if conventions.trims_offsets:
            leading = leading + own_starts - starts
            if conventions.keeps_first_space:
                is_first = (starts == 0) | torch.isin(tokens, torch.from_numpy(first_tokens).to(tokens.device))
                leading = torch.where(is_first & (leading == 1), 0, leading)
            starts = torch.minimum(starts + leading, ends)
            ends = torch.where(ends >= trailing, torch.maximum(ends - trailing, starts), ends)
        return torch.stack([starts, ends], dim=1)

    def _bytes_of_tokens(
        self, alignment: Alignment, sizes: torch.Tensor, is_added: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each one's first and last."""
        starts = alignment.byte_starts
        if self._drops_bytes and not (is_kept := self._is_kept[alignment.text.int()]).all():
            # The encoders close a piece up over its dropped bytes, so the tokens are laid along those that are left.
            edges = starts.new_zeros(len(is_kept) + 1, dtype=torch.int8)  # of added tokens, which lose none
            edges[starts[is_added]] = 1
            edges[(starts + sizes)[is_added]] -= 1
            kept = (is_kept | (edges.cumsum(0, dtype=torch.int8)[:-1] > 0)).nonzero()[:, 0]
            ends = sizes.cumsum(0)
            return kept[ends - sizes], kept[ends - 1]
        next_starts = torch.nn.functional.pad(starts[1:], (0, 1), value=len(alignment.characters))
        return starts, torch.minimum(starts + sizes, next_starts[: len(starts)]) - 1


def _measure(token: AnyStr, spaces: AnyStr) -> tuple[int, int, int]:
    """Its size, and its leading and trailing spaces."""
    return len(token), len(token) - len(token.lstrip(spaces)), len(token) - len(token.rstrip(spaces))
