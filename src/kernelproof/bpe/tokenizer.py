"""The public tokenizer."""

import operator
import os
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

import numpy as np
import torch

from kernelproof.bpe import loading
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.gpu_encoder import GpuEncoder
from kernelproof.bpe.texts import Text, TextLike, accept, on_host, refuse_any_of
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu.device import resolve_device

if TYPE_CHECKING:
    import tiktoken

Device: TypeAlias = str | int | torch.device | None
Specials: TypeAlias = Literal["all"] | Collection[str] | None
Ids: TypeAlias = Iterable[int] | torch.Tensor


class Tokenizer:
    """GPT-2's byte-level BPE, with the same ids as tiktoken for every input.

    A text is a `str`, or UTF-8 as `bytes` or a uint8 array on the host or the GPU. As in tiktoken, a special token in
    the text raises `ValueError`, unless `allowed_special` makes it one token or `disallowed_special=()` ordinary text.
    """

    def __init__(self, vocabulary: Vocabulary, device: Device = None) -> None:
        self.vocabulary = vocabulary
        self._special_tokens = frozenset(vocabulary.special_tokens)
        self.device = resolve_device(device)
        self._encoder = GpuEncoder(vocabulary, self.device) if self.device.type == "cuda" else CpuEncoder(vocabulary)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], device: Device = None) -> Self:
        """From a name on the Hugging Face hub, a folder, or a `tokenizer.json`."""
        return cls(loading.from_pretrained(name), device)

    @classmethod
    def from_tiktoken(cls, encoding: "tiktoken.Encoding | str", device: Device = None) -> Self:
        """From a `tiktoken.Encoding` or its name."""
        return cls(loading.from_tiktoken(encoding), device)

    def __reduce__(self) -> tuple[type[Self], tuple[Vocabulary, torch.device]]:
        return type(self), (self.vocabulary, self.device)

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.n_vocab:,} tokens on {self.device}>"

    @cached_property
    def n_vocab(self) -> int:
        return max(self.vocabulary.bytes_of) + 1

    def encode_to_tensor(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> torch.Tensor:
        """int32 ids on `device`, ready on the current stream."""
        accepted = accept(text)
        return self._encoder.encode(accepted, *self._rules([(None, accepted)], allowed_special, disallowed_special))

    def encode_batch_to_tensor(
        self, texts: Iterable[TextLike], *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 ids and int64 offsets on `device`: text i has the ids `ids[offsets[i]:offsets[i + 1]]`."""
        if isinstance(texts, str | bytes | bytearray) or not isinstance(texts, Iterable):
            raise TypeError(f"texts must be a list of texts, not {type(texts).__name__}")
        batch = [accept(text, index) for index, text in enumerate(texts)]
        return self._encoder.encode_batch(batch, *self._rules(enumerate(batch), allowed_special, disallowed_special))

    def encode(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> list[int]:
        accepted = accept(text)
        rules = self._rules([(None, accepted)], allowed_special, disallowed_special)
        return self._encoder.encode_to_list(accepted, *rules)

    def encode_batch(
        self,
        texts: Iterable[TextLike],
        *,
        num_threads: int | None = None,
        allowed_special: Specials = (),
        disallowed_special: Specials = "all",
    ) -> list[list[int]]:
        """Here and in the other batch calls, `num_threads` is accepted for tiktoken's callers and has no effect."""
        ids, offsets = self.encode_batch_to_tensor(
            texts, allowed_special=allowed_special, disallowed_special=disallowed_special
        )
        flat = ids.tolist()
        return [flat[start:end] for start, end in pairwise(offsets.tolist())]

    def encode_ordinary(self, text: TextLike) -> list[int]:
        """Special tokens are encoded as ordinary text."""
        return self.encode(text, disallowed_special=())

    def encode_ordinary_batch(self, texts: Iterable[TextLike], *, num_threads: int | None = None) -> list[list[int]]:
        return self.encode_batch(texts, disallowed_special=())

    def decode_bytes(self, ids: Ids) -> bytes:
        if isinstance(ids, torch.Tensor | np.ndarray):
            if ids.ndim != 1:
                raise ValueError(f"ids must have one dimension, not the shape {tuple(ids.shape)}: see decode_batch")
            ids = ids.tolist()
        try:
            return b"".join(map(self.vocabulary.bytes_of.__getitem__, map(operator.index, ids)))
        except KeyError as error:
            raise ValueError(f"ids holds {error.args[0]}, which is not a token of this vocabulary") from None
        except TypeError as error:
            raise TypeError(f"ids must be a sequence of integers: {error}") from None

    def decode(self, ids: Ids, errors: str = "replace") -> str:
        """A token can be part of a character: `errors` says what becomes of those, as in `bytes.decode`."""
        return self.decode_bytes(ids).decode("utf-8", errors)

    def decode_batch(
        self, batch: Iterable[Ids], *, errors: str = "replace", num_threads: int | None = None
    ) -> list[str]:
        return [self.decode(ids, errors) for ids in batch]

    def _rules(
        self, texts: Iterable[tuple[int | None, Text]], allowed_special: Specials, disallowed_special: Specials
    ) -> tuple[frozenset[str], frozenset[str]]:
        """The special tokens to encode and to refuse. As in tiktoken, other strings can be disallowed too."""
        known = self._special_tokens
        if allowed_special == () and disallowed_special == "all":  # the defaults, where microseconds count
            return frozenset(), known
        allowed = known & _named(allowed_special, "allowed_special", known)
        disallowed = _named(disallowed_special, "disallowed_special", known - allowed)
        if others := disallowed - known:
            for index, text in texts:
                refuse_any_of(others, on_host(text), index)
        return allowed, known & disallowed


def _named(specials: Specials, argument: str, everything: Iterable[str]) -> set[str]:
    if specials is None:
        return set()
    if isinstance(specials, str):
        if specials == "all":
            return set(everything)
    elif isinstance(specials, Iterable):
        tokens = set(specials)
        if all(isinstance(token, str) for token in tokens):
            return tokens
    raise TypeError(f'{argument} must be "all" or a set of strings, not {specials!r}')
