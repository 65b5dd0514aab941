"""The public tokenizer."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe import hub, loading, shaping
from kernelproof.bpe.conventions import usual
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.decoding import Ids, UnknownTokenError
from kernelproof.bpe.gpu_encoder import GpuEncoder
from kernelproof.bpe.model_input import Layout, ModelInput, chosen_outputs
from kernelproof.bpe.settings import Settings
from kernelproof.bpe.spans import SpanFinder
from kernelproof.bpe.texts import Text, TextLike, accept, accept_batch, accept_rows, on_host, refuse_any_of
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu.arrays import Device
from kernelproof.gpu.device import resolve_device, start_early

if TYPE_CHECKING:
    import tiktoken

__all__ = ["Device", "Ids", "Specials", "Tokenizer"]

Specials: TypeAlias = Literal["all"] | Collection[str] | None

_NOTHING: frozenset[str] = frozenset()


class Tokenizer(Settings):
    """Byte-level BPE with the ids of the vocabulary's own library: tiktoken's methods, and transformers' call.

    A text is a `str`, or UTF-8 as `bytes` or a uint8 array on the host or the GPU. In the methods, as in tiktoken, a
    special token in the text raises `ValueError`, unless `allowed_special` makes it one token or
    `disallowed_special=()` ordinary text.
    """

    def __init__(self, vocabulary: Vocabulary, device: Device = None) -> None:
        self.vocabulary = vocabulary
        self.name = ""
        self._special_tokens = frozenset(vocabulary.special_tokens)
        self.conventions = usual(self._special_tokens)
        self.device = resolve_device(device)
        self._encoder = GpuEncoder(vocabulary, self.device) if self.device.type == "cuda" else CpuEncoder(vocabulary)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], device: Device = None, **settings: Any) -> Self:
        """From a name on the Hugging Face hub, a folder, or a `tokenizer.json`.

        A setting is an attribute such as `padding_side`, or the hub's `revision`, `token`, `cache_dir` or
        `local_files_only`.
        """
        start_early(device)
        hub_options = {option: settings.pop(option) for option in hub.OPTIONS if option in settings}
        vocabulary, conventions = loading.with_conventions(name, **hub_options)
        tokenizer = cls(vocabulary, device)
        tokenizer.conventions, tokenizer.name = conventions, os.fspath(name)
        tokenizer._configure(settings)
        return tokenizer

    @classmethod
    def from_tiktoken(cls, encoding: "tiktoken.Encoding | str", device: Device = None) -> Self:
        """From a `tiktoken.Encoding` or its name."""
        start_early(device)
        tokenizer = cls(loading.from_tiktoken(encoding), device)
        tokenizer.name = encoding if isinstance(encoding, str) else encoding.name
        return tokenizer

    @classmethod
    def from_rank_file(
        cls,
        path: str | os.PathLike[str],
        pattern: str,
        special_tokens: Mapping[str, int] | None = None,
        *,
        nfc: bool = False,
        device: Device = None,
    ) -> Self:
        """From lines of base64 tokens with their ranks. `pattern` is the split's regular expression, or its name."""
        start_early(device)
        tokenizer = cls(loading.from_rank_file(path, pattern, special_tokens, nfc), device)
        tokenizer.name = os.fspath(path)
        return tokenizer

    def __reduce__(self) -> tuple[type[Self], tuple[Vocabulary, torch.device], dict[str, Any]]:
        state = {"conventions": dataclasses.replace(self.conventions), "name": self.name}  # a copy has its own
        return type(self), (self.vocabulary, self.device), state

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.n_vocab:,} tokens on {self.device}>"

    def __len__(self) -> int:
        return self.n_vocab

    @cached_property
    def n_vocab(self) -> int:
        return self.max_token_value + 1

    @property
    def max_token_value(self) -> int:
        return self.vocabulary.max_id

    @property
    def special_tokens_set(self) -> set[str]:
        return set(self._special_tokens)

    @property
    def eot_token(self) -> int:
        """The id of `<|endoftext|>`, or else of `eos_token`."""
        if (id_ := self.vocabulary.special_tokens.get("<|endoftext|>", self.eos_token_id)) is None:
            raise UnknownTokenError("this vocabulary has neither <|endoftext|> nor an eos_token")
        return int(id_)

    def token_byte_values(self) -> list[bytes]:
        return sorted(self.vocabulary.ranks)

    def __call__(
        self,
        text: "TextLike | Iterable[TextLike] | Iterable[Sequence[TextLike]]",
        text_pair: "TextLike | Iterable[TextLike] | None" = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        split_special_tokens: bool | None = None,
        verbose: bool = True,
    ) -> ModelInput:
        """As a transformers tokenizer is called. With `return_tensors="pt"` the int64 tensors are built on `device`."""
        conventions = self.conventions
        shape = shaping.resolve(conventions, padding, truncation, max_length, pad_to_multiple_of, padding_side)
        if return_tensors not in (None, "pt", "np"):
            raise ValueError(f'return_tensors must be "pt", "np" or None, not {return_tensors!r}')
        batch, is_batch, has_pairs = accept_rows(text, text_pair)
        template = conventions.template(has_pairs, add_special_tokens)
        splits = conventions.split_special_tokens if split_special_tokens is None else split_special_tokens
        rules = _NOTHING if splits else self._special_tokens, _NOTHING

        if trace := self._encoder.trace(batch, *rules) if return_offsets_mapping else None:
            ids, id_starts = trace.ids, trace.id_starts.cpu().numpy()
        else:
            ids, id_starts = self._encoder.encode_rows(batch, *rules)
        layout = Layout(id_starts, template, shape, self.pad_token_id if shape.padding else 0)
        spans = self._span_finder.spans(trace, conventions, layout.firsts) if trace else None
        wanted = True, return_token_type_ids, return_attention_mask, return_special_tokens_mask, return_offsets_mapping
        names = chosen_outputs(wanted, conventions.model_input_names)
        flat = dict(zip(names, self._encoder.lay_out(layout, ids, spans, names), strict=True))
        return layout.result(flat, return_tensors, is_batch, return_length)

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
        batch = accept_batch(texts)
        return self._encoder.encode_batch(batch, *self._rules(enumerate(batch), allowed_special, disallowed_special))

    @overload
    def encode(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> list[int]: ...

    @overload
    def encode(self, text: TextLike, **call: Any) -> Any: ...

    def encode(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all", **call: Any
    ) -> Any:
        """tiktoken's method. Given any argument of the call, it is transformers': `self(text, ...).input_ids`."""
        accepted = accept(text)
        if not call:
            rules = self._rules([(None, accepted)], allowed_special, disallowed_special)
            return self._encoder.encode_to_list(accepted, *rules)
        if (allowed_special, disallowed_special) != ((), "all"):
            raise TypeError(f"tiktoken's rules for special tokens do not go with transformers' {', '.join(call)}")
        return self(accepted, **call).input_ids

    def encode_to_numpy(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> NDArray[np.uint32]:
        ids = self.encode_to_tensor(text, allowed_special=allowed_special, disallowed_special=disallowed_special)
        return ids.cpu().numpy().view(np.uint32)

    def count_tokens(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> int:
        """`len(encode(text))`, without bringing the ids to the host."""
        return len(self.encode_to_tensor(text, allowed_special=allowed_special, disallowed_special=disallowed_special))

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

    @cached_property
    def _span_finder(self) -> SpanFinder:
        return SpanFinder(self.vocabulary, self.device)

    def _rules(
        self, texts: Iterable[tuple[int | None, Text]], allowed_special: Specials, disallowed_special: Specials
    ) -> tuple[frozenset[str], frozenset[str]]:
        """The special tokens to encode and to refuse. As in tiktoken, other strings can be disallowed too."""
        known = self._special_tokens
        if allowed_special == () and disallowed_special == "all":  # the defaults, where microseconds count
            return _NOTHING, known
        if allowed_special == "all" == disallowed_special:
            return known, _NOTHING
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
