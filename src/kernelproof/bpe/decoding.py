"""Ids back to text, on the CPU."""

import operator
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch

from kernelproof.bpe.vocabulary import Vocabulary

Ids: TypeAlias = Iterable[int] | torch.Tensor


class UnknownTokenError(KeyError, ValueError):
    """tiktoken raises a KeyError."""

    __str__ = Exception.__str__


class Decoder:
    vocabulary: Vocabulary

    def decode_tokens_bytes(self, ids: Ids) -> list[bytes]:
        try:
            return list(map(self.vocabulary.bytes_of.__getitem__, _integers(ids)))
        except KeyError as error:
            raise UnknownTokenError(f"ids holds {error.args[0]}, which is not a token of this vocabulary") from None

    def decode_single_token_bytes(self, token: int) -> bytes:
        return self.decode_bytes([token])

    def decode_bytes(self, ids: Ids) -> bytes:
        return b"".join(self.decode_tokens_bytes(ids))

    def decode_bytes_batch(self, batch: Iterable[Ids], *, num_threads: int | None = None) -> list[bytes]:
        return [self.decode_bytes(ids) for ids in _rows(batch)]

    def decode(
        self,
        ids: Ids | int,
        errors: str = "replace",
        *,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        """A token can be part of a character: `errors` says what becomes of those, as in `bytes.decode`."""
        if clean_up_tokenization_spaces:
            raise ValueError("clean_up_tokenization_spaces is not supported: it would change the text")
        kept = _integers(_as_sequence(ids))
        if skip_special_tokens:
            kept = [id_ for id_ in kept if id_ not in self._special_ids]
        return self.decode_bytes(kept).decode("utf-8", errors)

    def decode_batch(
        self, batch: Iterable[Ids], *, errors: str = "replace", num_threads: int | None = None
    ) -> list[str]:
        return [self.decode(ids, errors) for ids in _rows(batch)]

    def batch_decode(
        self,
        sequences: Iterable[Ids | int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        """As in transformers, ids past the vocabulary are skipped: many models have spare rows for such ids."""
        known = self.vocabulary.bytes_of
        return [
            self.decode(
                [id_ for id_ in _integers(_as_sequence(ids)) if id_ in known or id_ < 0],
                skip_special_tokens=skip_special_tokens,
                clean_up_tokenization_spaces=clean_up_tokenization_spaces,
            )
            for ids in _rows(sequences)
        ]

    def decode_with_offsets(self, ids: Ids) -> tuple[str, list[int]]:
        """The text, and the index of the character in which each token starts. The bytes must be UTF-8."""
        tokens = self.decode_tokens_bytes(ids)
        begun = accumulate((sum(byte >> 6 != 2 for byte in token) for token in tokens), initial=0)
        offsets = [max(count - (token[0] >> 6 == 2), 0) for token, count in zip(tokens, begun, strict=False)]
        return b"".join(tokens).decode(), offsets

    def is_special_token(self, token: int) -> bool:
        return operator.index(token) in self._special_ids

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary.special_tokens.values())


def _as_sequence(ids: Any) -> Ids:
    return [ids] if type(ids) is int or getattr(ids, "ndim", None) == 0 else ids


def _rows(batch: Any) -> Iterable[Any]:
    """A tensor leaves the GPU in one copy."""
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def _integers(ids: Ids) -> list[int]:
    if isinstance(ids, torch.Tensor | np.ndarray):
        if ids.ndim != 1:
            raise ValueError(f"ids must have one dimension, not the shape {tuple(ids.shape)}: see decode_batch")
        ids = ids.tolist()
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise TypeError(f"ids must be a sequence of integers: {error}") from None
