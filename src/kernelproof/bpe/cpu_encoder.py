"""The reference, behind the same calls as the GPU encoder."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe import reference, texts
from kernelproof.bpe.pretokenize.preparation import Preparer, Stretch
from kernelproof.bpe.texts import Text
from kernelproof.bpe.transformers.batch_encoding import RowLayout
from kernelproof.bpe.transformers.offsets import Alignment, character_of_each_byte
from kernelproof.bpe.vocab.boundaries import joinable_bytes
from kernelproof.bpe.vocabulary import Vocabulary


class _Encoded(NamedTuple):
    ids: list[int]
    byte_starts: list[int]  # in the joined `stretches`
    stretches: list[Stretch]
    size: int  # their bytes
    original_size: int  # in characters


class CpuEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(
        self, text: Text, allowed: Collection[str], disallowed: Collection[str], continues: bool = False
    ) -> torch.Tensor:
        """A text that `continues` another, from a cut, gets no space in front."""
        return _tensor(self._encode(text, None, allowed, disallowed, continues).ids, torch.int32)

    def encode_to_list(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> list[int]:
        return self._encode(text, None, allowed, disallowed).ids

    def encode_batch(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _flat([self._encode(text, index, allowed, disallowed).ids for index, text in enumerate(batch)])

    def encode_rows(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, NDArray[np.int64]]:
        ids, offsets = self.encode_batch(batch, allowed, disallowed)
        return ids, offsets.numpy()

    def align(self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]) -> Alignment:
        rows = [self._encode(text, index, allowed, disallowed) for index, text in enumerate(batch)]
        first_characters = [0, *accumulate(row.original_size for row in rows)]
        first_bytes = [0, *accumulate(row.size for row in rows)]
        byte_starts = [
            first + start for row, first in zip(rows, first_bytes, strict=False) for start in row.byte_starts
        ]
        placed = [(first, each) for row, first in zip(rows, first_characters, strict=False) for each in row.stretches]
        origins = _tensor([first + origin for first, each in placed for origin in each.origins])
        in_added = _tensor([bool(each.token) for _, each in placed for _ in each.text], torch.bool)
        text = torch.from_numpy(np.frombuffer("".join(each.text for _, each in placed).encode(), np.uint8).copy())
        by_byte = character_of_each_byte(text)
        ids, id_starts = _flat([row.ids for row in rows])
        characters = origins[by_byte], _tensor(first_characters)
        return Alignment(ids, id_starts, _tensor(byte_starts), *characters, text, in_added[by_byte])

    def pad_rows(
        self, layout: RowLayout, ids: torch.Tensor, token_offsets: torch.Tensor | None, names: Sequence[str]
    ) -> list[torch.Tensor]:
        return layout.fill_on_cpu(ids, token_offsets, names)

    def _encode(
        self,
        text: Text,
        index: int | None,
        allowed: Collection[str],
        disallowed: Collection[str],
        continues: bool = False,
    ) -> _Encoded:
        data, vocabulary = texts.on_host(text), self._vocabulary
        try:
            original = data.decode()
        except UnicodeDecodeError as error:
            raise texts.not_utf8(error.start, index) from None
        texts.refuse_any_of(disallowed, data, index)
        stretches = list(self._preparer.stretches(original, allowed, continues))
        ids, byte_starts, offset = [], [], 0
        for stretch in stretches:
            if stretch.token:
                ids.append(stretch.token.id)
                byte_starts.append(offset + len(stretch.text[: stretch.stripped].encode()))
                offset += len(stretch.text.encode())
                continue
            for piece in self._pieces(stretch.text):
                start, offset = offset, offset + len(piece)
                for token in self._tokens_of(piece):
                    ids.append(vocabulary.ranks[token])
                    byte_starts.append(start)
                    start += len(token)
        return _Encoded(ids, byte_starts, stretches, offset, len(original))

    def _pieces(self, text: str) -> Iterator[bytes]:
        """Without a pattern it is cut where no merge crosses, since merging takes 100 bytes of memory for each."""
        if self._vocabulary.pattern:
            return reference.pieces(text, self._vocabulary.pattern)
        codes = np.frombuffer(data := text.encode(), np.uint8)
        cuts = np.flatnonzero(~self._joinable[codes[:-1], codes[1:]]) + 1
        return (data[start:end] for start, end in pairwise(chain([0], cuts.data, [len(data)])))

    def _tokens_of(self, piece: bytes) -> list[bytes]:
        vocabulary = self._vocabulary
        if piece in (vocabulary.ranks if vocabulary.whole_pieces else self._priorities):
            return [piece]
        characters = vocabulary.ranks if vocabulary.metaspace else None
        return reference.merge(piece.translate(None, vocabulary.dropped_bytes), self._priorities, characters)

    @cached_property
    def _preparer(self) -> Preparer:
        return Preparer(self._vocabulary.preparation, self._vocabulary.added)

    @cached_property
    def _joinable(self) -> NDArray[np.bool_]:
        return joinable_bytes(self._vocabulary)

    @cached_property
    def _priorities(self) -> dict[bytes, int]:
        bytes_of, merged = self._vocabulary.bytes_of, self._vocabulary.arrays["merges"][:, 2].tolist()
        return {bytes_of[id_]: place for place, id_ in enumerate(merged)}


def _tensor(values: list[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _flat(rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return _tensor(list(chain.from_iterable(rows)), torch.int32), _tensor([0, *accumulate(map(len, rows))])
