"""Ids back to text, and single tokens either way, on the CPU."""

import operator
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, AnyStr, TypeAlias

import numpy as np
import torch

from kernelproof._utils.validation import check_flag
from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.texts import utf8
from kernelproof.bpe.vocab import decoders
from kernelproof.bpe.vocabulary import Vocabulary

Ids: TypeAlias = Iterable[int] | torch.Tensor


class UnknownTokenError(KeyError, ValueError):
    """tiktoken raises a KeyError."""

    __str__ = Exception.__str__


class Decoder:
    vocabulary: Vocabulary
    conventions: Conventions

    def decode_tokens_bytes(self, tokens: Ids) -> list[bytes]:
        """The bytes of each token. An unknown id raises an error that is both KeyError and ValueError."""
        return _looked_up(self.vocabulary.bytes_of, _integers(tokens))

    def decode_single_token_bytes(self, token: int) -> bytes:
        """The bytes of the token with this id."""
        return self.decode_bytes([token])

    def decode_bytes(self, ids: Ids) -> bytes:
        """The bytes of all the tokens, joined. They need not be valid UTF-8, and keep a space that was put in front."""
        return b"".join(self.decode_tokens_bytes(ids))

    def decode_bytes_batch(self, batch: Iterable[Ids], *, num_threads: int | None = None) -> list[bytes]:
        """`decode_bytes` of each row."""
        return [self.decode_bytes(ids) for ids in _rows(batch)]

    def decode(
        self,
        ids: Ids | int | None = None,
        errors: str | bool = "replace",
        *,
        token_ids: Ids | int | None = None,
        tokens: Ids | None = None,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> Any:
        """Decode ids, as the vocabulary's own library does.

        After `from_pretrained`, an id past the vocabulary is skipped, since many models have spare rows, and rows of
        ids give a list of texts. After the other loaders, both raise.

        Parameters
        ----------
        ids : int, iterable of int or tensor
            Also taken as `token_ids` or `tokens`, which are transformers' and tiktoken's names.
        errors : str, default "replace"
            What becomes of bytes that are only part of a character, as in `bytes.decode`. A bool here is
            `skip_special_tokens`, which comes second in transformers.
        skip_special_tokens : bool, default False
        clean_up_tokenization_spaces : bool, optional
            Has no effect on BPE, as in transformers.

        Returns
        -------
        str or list of str

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.decode([17250, 50256], skip_special_tokens=True)
        'Hi'
        """
        if len(given := [each for each in (ids, token_ids, tokens) if each is not None]) != 1:
            raise TypeError("decode takes one of ids, token_ids and tokens")
        if isinstance(errors, bool):
            skip_special_tokens |= errors
            errors = "replace"
        is_lenient = self.conventions.library == "transformers"
        items = _items(given[0])
        if items and _is_row(items[0]):
            if not is_lenient:
                raise ValueError("ids must have one dimension: see decode_batch")
            return [self._text(row, errors, skip_special_tokens, True) for row in items]
        return self._text(items, errors, skip_special_tokens, is_lenient)

    def decode_batch(
        self, batch: Iterable[Ids], *, errors: str = "replace", num_threads: int | None = None
    ) -> list[str]:
        """`decode` of each row, as a list of texts."""
        return [self._text(ids, errors, False, self.conventions.library == "transformers") for ids in _rows(batch)]

    def batch_decode(
        self,
        sequences: Iterable[Ids | int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        """Decode rows of ids as transformers does, which skips ids past the vocabulary.

        Parameters
        ----------
        sequences : iterable of rows, or tensor
            A flat list of ids is one row.
        skip_special_tokens, clean_up_tokenization_spaces
            As in `decode`.

        Returns
        -------
        list of str

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.batch_decode([[15496, 995], [17250, 50256]], skip_special_tokens=True)
        ['Hello world', 'Hi']
        """
        rows = list(_rows(sequences))
        rows = [rows] if rows and _is_one_id(rows[0]) else rows
        return [self._text(ids, "replace", skip_special_tokens, True) for ids in rows]

    def _text(self, ids: Ids | int, errors: str, skip_special_tokens: bool, skips_unknown: bool) -> str:
        check_flag("skip_special_tokens", skip_special_tokens)
        kept, known = _integers([ids] if _is_one_id(ids) else ids), self.vocabulary.bytes_of
        if skip_special_tokens:
            kept = [id_ for id_ in kept if id_ not in self._special_ids]
        if skips_unknown:
            kept = [id_ for id_ in kept if id_ in known or id_ < 0]
        if self.vocabulary.decoder != decoders.BYTE_LEVEL:
            return decoders.decode(self.vocabulary.decoder, _looked_up(self._decoded_names, kept), errors)
        return self.decode_bytes(kept).decode("utf-8", errors)

    def decode_with_offsets(self, tokens: Ids) -> tuple[str, list[int]]:
        """The text, and the index of the character in which each token starts. The bytes must be UTF-8.

        >>> Tokenizer.from_pretrained("openai-community/gpt2").decode_with_offsets([15496, 995])
        ('Hello world', [0, 5])
        """
        parts = self.decode_tokens_bytes(tokens)
        begun = accumulate((sum(byte >> 6 != 2 for byte in part) for part in parts), initial=0)
        offsets = [max(count - (b"\x80" <= part < b"\xc0"), 0) for part, count in zip(parts, begun, strict=False)]
        return b"".join(parts).decode(), offsets

    def encode_single_token(self, text_or_bytes: str | bytes) -> int:
        """The id of the one token, special or not, that is spelt so."""
        if not isinstance(text_or_bytes, str | bytes):
            raise TypeError(f"a token is a str or bytes, not {type(text_or_bytes).__name__}")
        spelling = utf8(text_or_bytes) if isinstance(text_or_bytes, str) else text_or_bytes
        id_ = self.vocabulary.added_ids.get(spelling)  # `ranks` is built only if it is needed
        if id_ is None and (id_ := self.vocabulary.ranks.get(spelling, self._spare_ids.get(spelling))) is None:
            raise UnknownTokenError(f"{text_or_bytes!r} is not one token of this vocabulary")
        return id_

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int]:
        """Look up tokens by transformers' names for them.

        Parameters
        ----------
        tokens : str or iterable of str
            Such as "Ġthe", "▁the", "<0x0A>" and "<|eot_id|>". An unknown one raises.

        Returns
        -------
        int or list of int

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.convert_tokens_to_ids(["Hello", "Ġworld"])
        [15496, 995]
        """

        def id_of(name: str) -> int:
            if not isinstance(name, str):
                raise TypeError(f"a token's name is a str, not {type(name).__name__}")
            if (id_ := self.vocabulary.added_ids.get(utf8(name))) is None and (id_ := self._ids.get(name)) is None:
                raise UnknownTokenError(f"{name!r} is not one token of this vocabulary")
            return id_

        return id_of(tokens) if isinstance(tokens, str) else list(map(id_of, tokens))

    def convert_ids_to_tokens(self, ids: Ids | int) -> str | list[str]:
        """Give transformers' name for each token.

        Parameters
        ----------
        ids : int, iterable of int or tensor
            An unknown one raises.

        Returns
        -------
        str or list of str

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.convert_ids_to_tokens([15496, 995])
        ['Hello', 'Ġworld']
        """
        names = _looked_up(self._names, _integers([ids] if _is_one_id(ids) else ids))
        return names[0] if _is_one_id(ids) else names

    def is_special_token(self, token: int) -> bool:
        """Whether this id is a special token's."""
        return operator.index(token) in self._special_ids

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary.special_tokens.values())

    @cached_property
    def _spare_ids(self) -> dict[bytes, int]:
        return {token: id_ for id_, token in self.vocabulary.spare.items()}

    @cached_property
    def _names(self) -> dict[int, str]:
        return decoders.names(self.vocabulary)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: id_ for id_, name in self._names.items()}

    @cached_property
    def _decoded_names(self) -> dict[int, str]:
        """An added token decodes as it is looked for, which can be with a space in front."""
        spelling = self.vocabulary.preparation.spelling
        return self._names | {token.id: spelling(token) for token in self.vocabulary.added}


def _looked_up(table: Mapping[int, AnyStr], ids: list[int]) -> list[AnyStr]:
    try:
        return list(map(table.__getitem__, ids))
    except KeyError as error:
        raise UnknownTokenError(f"ids holds {error.args[0]}, which is not a token of this vocabulary") from None


def _is_one_id(ids: object) -> bool:
    return type(ids) is int or getattr(ids, "ndim", None) == 0


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _items(ids: Any) -> list[Any]:
    if _is_one_id(ids):
        return [ids]
    if not isinstance(ids, Iterable):
        raise TypeError(f"ids must be a sequence of integers, not {type(ids).__name__}")
    return ids.tolist() if isinstance(ids, torch.Tensor | np.ndarray) else list(ids)


def _rows(batch: Any) -> Iterable[Any]:
    """A tensor leaves the GPU in one copy."""
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def _integers(ids: Any) -> list[int]:
    if isinstance(ids, torch.Tensor | np.ndarray):
        if ids.ndim != 1:
            raise ValueError(f"ids must have one dimension, not the shape {tuple(ids.shape)}: see decode_batch")
        ids = ids.tolist()
    try:
        return list(map(operator.index, ids))
    except TypeError as error:
        raise TypeError(f"ids must be a sequence of integers: {error}") from None
