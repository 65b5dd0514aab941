"""The reference, behind the same calls as the GPU encoder."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe import reference, texts
from kernelproof.bpe.texts import Text
from kernelproof.bpe.transformers.batch_encoding import RowLayout
from kernelproof.bpe.transformers.offsets import Alignment, character_of_each_byte
from kernelproof.bpe.vocabulary import Vocabulary


class _Encoded(NamedTuple):
    ids: list[int]
    byte_starts: list[int]  # in `text`
    text: str  # as it was split
    origins: Sequence[int]  # of its characters in the original
    original_size: int


class CpuEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> torch.Tensor:
        return _tensor(self.encode_to_list(text, allowed, disallowed), torch.int32)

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
        first_bytes = [0, *accumulate(len(row.text.encode()) for row in rows)]
        byte_starts = [
            first + start for row, first in zip(rows, first_bytes, strict=False) for start in row.byte_starts
        ]
        origins = [first + origin for row, first in zip(rows, first_characters, strict=False) for origin in row.origins]
        text = torch.from_numpy(np.frombuffer("".join(row.text for row in rows).encode(), np.uint8).copy())
        characters = _tensor(origins)[character_of_each_byte(text)]
        ids, id_starts = _flat([row.ids for row in rows])
        return Alignment(ids, id_starts, _tensor(byte_starts), characters, _tensor(first_characters), text)

    def pad_rows(
        self, layout: RowLayout, ids: torch.Tensor, token_offsets: torch.Tensor | None, names: Sequence[str]
    ) -> list[torch.Tensor]:
        return layout.fill_on_cpu(ids, token_offsets, names)

    def _encode(self, text: Text, index: int | None, allowed: Collection[str], disallowed: Collection[str]) -> _Encoded:
        data, vocabulary = texts.on_host(text), self._vocabulary
        try:
            original = data.decode()
        except UnicodeDecodeError as error:
            raise texts.not_utf8(error.start, index) from None
        texts.refuse_any_of(disallowed, data, index)
        added = [token for token in vocabulary.added if not token.special or token.content in allowed]
        stripping = {token.content for token in added if token.lstrip}
        string, origins = original, range(len(original))
        if vocabulary.nfc or stripping:
            raw = [token.content for token in added if not (vocabulary.nfc and token.normalized)]
            string, origins = reference.rewrite(original, raw, stripping, vocabulary.nfc)  # type: ignore[assignment]
        added_ids, ranks = {token.content: token.id for token in added}, vocabulary.ranks
        ids, byte_starts = [], []
        for token, start in reference.locate(string, self._tokens_of, added_ids, vocabulary.pattern):
            ids.append(added_ids[token] if isinstance(token, str) else ranks[token])
            byte_starts.append(start)
        return _Encoded(ids, byte_starts, string, origins, len(original))

    def _tokens_of(self, piece: bytes) -> list[bytes]:
        vocabulary = self._vocabulary
        if piece in (vocabulary.ranks if vocabulary.whole_pieces else self._priorities):
            return [piece]
        return reference.merge(piece.translate(None, vocabulary.dropped_bytes), self._priorities)

    @cached_property
    def _priorities(self) -> dict[bytes, int]:
        return {self._vocabulary.bytes_of[merge.merged]: place for place, merge in enumerate(self._vocabulary.merges)}


def _tensor(values: list[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _flat(rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return _tensor(list(chain.from_iterable(rows)), torch.int32), _tensor([0, *accumulate(map(len, rows))])
