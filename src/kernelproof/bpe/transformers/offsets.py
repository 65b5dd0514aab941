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
    in_added: torch.Tensor | None  # whether an added token takes each byte; None if the ids say so


def character_of_each_byte(text: torch.Tensor) -> torch.Tensor:
    return (text >> 6 != 2).cumsum(0).sub_(1)


class OffsetMapper:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        # Trimming knows the space by its name in those files, which is "Ġ" or else "▁", no white space.
        spaces = b"" if vocabulary.metaspace else b" "
        properties = np.zeros((2, 6, vocabulary.max_id + 1), np.int32)  # as a merged token, and as an added one
        measured = np.array([_measure(token, spaces) for token in vocabulary.ranks])
        properties[0][:3, list(vocabulary.ranks.values())] = measured.T
        for token in sorted(vocabulary.added, key=lambda token: len(token.content.encode())):
            spelling = vocabulary.preparation.spelling(token)
            trimmed = _measure(spelling, white_space() + "Ġ")[1:]
            flags = token.lstrip, token.rstrip, token.normalized
            properties[1, :, token.id] = len(spelling.encode()), *trimmed, *flags
        self._properties = torch.from_numpy(properties).to(device)
        self._strips = any(token.lstrip or token.rstrip for token in vocabulary.added)
        self._drops_bytes = bool(vocabulary.dropped_bytes)
        self._is_kept = torch.tensor([byte not in vocabulary.dropped_bytes for byte in range(256)], device=device)

    def offset_mapping(
        self, alignment: Alignment, conventions: Conventions, first_tokens: NDArray[np.int64]
    ) -> torch.Tensor:
        """[token, start and end]. `first_tokens` start what truncation leaves of each text."""
        ids, in_added = alignment.ids, alignment.in_added
        is_added = self._properties[1, 0, ids] > 0 if in_added is None else in_added[alignment.byte_starts]
        sizes, leading, trailing, *flags = self._properties[is_added.long(), :, ids].T
        tokens = torch.arange(len(ids), device=ids.device)
        texts = torch.searchsorted(alignment.id_starts, tokens, right=True) - 1
        text_starts, text_ends = alignment.first_characters[texts], alignment.first_characters[texts + 1]

        def characters(first_bytes: torch.Tensor, end_bytes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            starts, ends = alignment.characters[first_bytes], alignment.characters[end_bytes - 1] + 1
            return torch.maximum(starts, text_starts) - text_starts, torch.minimum(ends, text_ends) - text_starts

        own_bytes = self._bytes_of_tokens(alignment, sizes, is_added)
        starts, ends = own_starts, own_ends = characters(*own_bytes)
        if self._strips and in_added is not None:
            stripped = in_added & ~_covered(alignment, sizes, is_added)
            starts, ends = characters(*_widened(*own_bytes, stripped, texts, *(flag > 0 for flag in flags)))
        if conventions.trims_offsets:
            leading, trailing = leading + own_starts - starts, trailing + ends - own_ends
            if conventions.keeps_first_space:
                is_first = (starts == 0) | torch.isin(tokens, torch.from_numpy(first_tokens).to(tokens.device))
                leading = torch.where(is_first & (leading == 1), 0, leading)
            starts = torch.minimum(starts + leading, ends)
            ends = torch.where(ends >= trailing, torch.maximum(ends - trailing, starts), ends)
        return torch.stack([starts, ends], dim=1)

    def _bytes_of_tokens(
        self, alignment: Alignment, sizes: torch.Tensor, is_added: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each starts and ends, without the white space that it strips."""
        starts = alignment.byte_starts
        next_starts = torch.nn.functional.pad(starts[1:], (0, 1), value=len(alignment.characters))
        ends = torch.minimum(starts + sizes, next_starts[: len(starts)])  # of two added tokens with one id, the shorter
        if self._drops_bytes and not (is_kept := self._is_kept[alignment.text.int()]).all():
            # The encoders close a piece up over its dropped bytes, so its tokens are laid along those that are left.
            in_added = _covered(alignment, sizes, is_added) if alignment.in_added is None else alignment.in_added
            kept, merged = (is_kept & ~in_added).nonzero()[:, 0], ~is_added
            starts, sums = starts.clone(), sizes[merged].cumsum(0)
            starts[merged], ends[merged] = kept[sums - sizes[merged]], kept[sums - 1] + 1
        return starts, ends


def _covered(alignment: Alignment, sizes: torch.Tensor, is_added: torch.Tensor) -> torch.Tensor:
    """Which bytes spell an added token."""
    edges = sizes.new_zeros(len(alignment.text) + 1, dtype=torch.int8)
    edges[alignment.byte_starts[is_added]] = 1
    edges[(alignment.byte_starts + sizes)[is_added]] -= 1
    return edges.cumsum(0, dtype=torch.int8)[:-1] > 0


def _widened(
    starts: torch.Tensor,
    ends: torch.Tensor,
    stripped: torch.Tensor,
    texts: torch.Tensor,
    lstrip: torch.Tensor,
    rstrip: torch.Tensor,
    normalized: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """By the run of `stripped` bytes on each side that a token takes. Of two tokens, the one found first takes it."""
    places = stripped.nonzero()[:, 0]
    runs = places - torch.arange(len(places), device=places.device)  # the same along a run
    before, after = torch.searchsorted(places, starts.contiguous()), torch.searchsorted(places, ends.contiguous())
    left = (before - torch.searchsorted(runs, starts - before)) * lstrip
    right = (torch.searchsorted(runs, ends - after, right=True) - after) * rstrip
    contested = (starts[1:] - left[1:] < ends[:-1] + right[:-1]) & (texts[1:] == texts[:-1])
    later_wins = normalized[:-1] & ~normalized[1:]
    left[1:] *= ~(contested & ~later_wins)
    right[:-1] *= ~(contested & later_wins)
    return starts - left, ends + right


def _measure(token: AnyStr, spaces: AnyStr) -> tuple[int, int, int]:
    """Its size, and its leading and trailing spaces."""
    return len(token), len(token) - len(token.lstrip(spaces)), len(token) - len(token.rstrip(spaces))
