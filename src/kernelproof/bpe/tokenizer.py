"""The public tokenizer."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof._utils.arrays import Device
from kernelproof._utils.validation import check_flag
from kernelproof.bpe.conventions import checked, usual
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.decoding import Ids, UnknownTokenError
from kernelproof.bpe.pretokenize import special_rules
from kernelproof.bpe.pretokenize.special_rules import NOTHING, Numbered, Rules, Specials
from kernelproof.bpe.texts import TextLike, accept, accept_batch, accept_rows
from kernelproof.bpe.transformers.batch_encoding import Layout, ModelInput, chosen_outputs
from kernelproof.bpe.transformers.offsets import SpanFinder
from kernelproof.bpe.transformers.padding import resolve_shape
from kernelproof.bpe.transformers.settings import Settings, refuse_unknown
from kernelproof.bpe.vocab import hub, loading, pickles
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu.device import resolve_device, start_early

if TYPE_CHECKING:
    import tiktoken

__all__ = ["Device", "Ids", "Specials", "Tokenizer"]

_UNSET: Any = ...  # None is a value of tiktoken's
_FIELDS = ("vocabulary", "conventions", "name", "device")


class Tokenizer(Settings):
    """Byte-level BPE with the ids of the vocabulary's own library: tiktoken's methods, and transformers' call.

    A text is a `str`, or UTF-8 as `bytes` or a uint8 array on the host or the GPU. `encode` and `decode` are those of
    the library that the vocabulary was loaded from. `encode_ordinary` and the tensor calls never add a template.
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
        hub_options = {option: settings.pop(option) for option in hub.OPTIONS if option in settings}
        refuse_unknown(settings, TypeError)
        settings = {setting: checked(setting, value) for setting, value in settings.items()}
        start_early(device)
        vocabulary, conventions = loading.with_conventions(name, settings, **hub_options)
        tokenizer = cls(vocabulary, device)
        tokenizer.conventions, tokenizer.name = conventions, os.fspath(name)
        for setting, value in settings.items():
            setattr(tokenizer, setting, value)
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
        return type(self), (self.vocabulary, self.device), pickles.state_of(self.conventions, self.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.conventions, self.name = pickles.restore(state, self.vocabulary)

    def __setattr__(self, name: str, value: Any) -> None:
        """`tok.add_eos_token = True`, or a misspelt setting, would otherwise be kept and have no effect."""
        if type(self) is Tokenizer and not (name in _FIELDS or name.startswith("_") or hasattr(Tokenizer, name)):
            refuse_unknown([name], AttributeError)
        super().__setattr__(name, value)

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
        _rules: Rules | None = None,
    ) -> ModelInput:
        """As a transformers tokenizer is called. With `return_tensors="pt"` the int64 tensors are built on `device`."""
        conventions = self.conventions
        shape = resolve_shape(conventions, padding, truncation, max_length, pad_to_multiple_of, padding_side)
        if return_tensors not in (None, "pt", "np"):
            raise ValueError(f'return_tensors must be "pt", "np" or None, not {return_tensors!r}')
        check_flag("add_special_tokens", add_special_tokens)
        check_flag("return_length", return_length)
        wanted = True, return_token_type_ids, return_attention_mask, return_special_tokens_mask, return_offsets_mapping
        names = chosen_outputs(wanted, conventions.model_input_names)
        batch, is_batch, has_pairs = accept_rows(text, text_pair)
        template = conventions.template(has_pairs, add_special_tokens)
        rules = _rules or self._rules_of_transformers(split_special_tokens)

        if trace := self._encoder.trace(batch, *rules) if return_offsets_mapping else None:
            ids, id_starts = trace.ids, trace.id_starts.cpu().numpy()
        else:
            ids, id_starts = self._encoder.encode_rows(batch, *rules)
        layout = Layout(id_starts, template, shape, self.pad_token_id if shape.padding else 0)
        spans = self._span_finder.spans(trace, conventions, layout.firsts) if trace else None
        flat = dict(zip(names, self._encoder.lay_out(layout, ids, spans, names), strict=True))
        return layout.result(flat, return_tensors, is_batch, return_length)

    def encode_to_tensor(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> torch.Tensor:
        """int32 ids on `device`, ready on the current stream, with no template. Special tokens follow tiktoken."""
        accepted = accept(text)
        rules = special_rules.of_tiktoken(self._special_tokens, [(None, accepted)], allowed_special, disallowed_special)
        return self._encoder.encode(accepted, *rules)

    def encode_batch_to_tensor(
        self, texts: Iterable[TextLike], *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 ids and int64 offsets on `device`: text i has the ids `ids[offsets[i]:offsets[i + 1]]`."""
        batch = accept_batch(texts)
        rules = special_rules.of_tiktoken(self._special_tokens, enumerate(batch), allowed_special, disallowed_special)
        return self._encoder.encode_batch(batch, *rules)

    def encode(
        self,
        text: TextLike,
        text_pair: "TextLike | None" = None,
        add_special_tokens: bool = True,
        *,
        allowed_special: Specials = _UNSET,
        disallowed_special: Specials = _UNSET,
        split_special_tokens: bool | None = None,
        **call: Any,
    ) -> Any:
        """A list of ids, as the vocabulary's own library gives it.

        From transformers' files they have the model's template, and a special token in the text is one token. From
        tiktoken there is no template, and it raises. Each argument changes only what it names, and `call` takes
        those of `self(text, ...)`, such as `truncation` and `return_tensors`.
        """
        accepted, specials = accept(text), (allowed_special, disallowed_special, split_special_tokens)
        if text_pair is None and not call:
            before, after = self._template_ids(add_special_tokens)
            ids = self._encoder.encode_to_list(accepted, *self._own_rules([(None, accepted)], *specials))
            return before + ids + after if before or after else ids
        second = None if text_pair is None else accept(text_pair)
        rules = self._own_rules([(None, accepted)] if second is None else enumerate([accepted, second]), *specials)
        return self(accepted, second, add_special_tokens=add_special_tokens, _rules=rules, **call).input_ids

    def encode_to_numpy(
        self,
        text: TextLike,
        *,
        add_special_tokens: bool = True,
        allowed_special: Specials = _UNSET,
        disallowed_special: Specials = _UNSET,
        split_special_tokens: bool | None = None,
    ) -> NDArray[np.uint32]:
        """`encode(text)` as an array."""
        accepted, (before, after) = accept(text), self._template_ids(add_special_tokens)
        rules = self._own_rules([(None, accepted)], allowed_special, disallowed_special, split_special_tokens)
        ids = self._encoder.encode(accepted, *rules).cpu().numpy().view(np.uint32)
        return np.concatenate([before, ids, after], dtype=np.uint32, casting="unsafe") if before or after else ids

    def count_tokens(
        self,
        text: TextLike,
        *,
        add_special_tokens: bool = True,
        allowed_special: Specials = _UNSET,
        disallowed_special: Specials = _UNSET,
        split_special_tokens: bool | None = None,
    ) -> int:
        """`len(encode(text))`, without bringing the ids to the host."""
        accepted, (before, after) = accept(text), self._template_ids(add_special_tokens)
        rules = self._own_rules([(None, accepted)], allowed_special, disallowed_special, split_special_tokens)
        return len(before) + len(self._encoder.encode(accepted, *rules)) + len(after)

    def encode_batch(
        self,
        texts: Iterable[TextLike],
        *,
        num_threads: int | None = None,
        add_special_tokens: bool = True,
        allowed_special: Specials = _UNSET,
        disallowed_special: Specials = _UNSET,
        split_special_tokens: bool | None = None,
    ) -> list[list[int]]:
        """`encode` of each text. In every batch call, `num_threads` is for tiktoken's callers and has no effect."""
        batch, (before, after) = accept_batch(texts), self._template_ids(add_special_tokens)
        rules = self._own_rules(enumerate(batch), allowed_special, disallowed_special, split_special_tokens)
        ids, offsets = self._encoder.encode_batch(batch, *rules)
        flat = ids.tolist()
        rows = [flat[start:end] for start, end in pairwise(offsets.tolist())]
        return [before + row + after for row in rows] if before or after else rows

    def encode_ordinary(self, text: TextLike) -> list[int]:
        """With no template, and with special tokens read as ordinary text."""
        return self._encoder.encode_to_list(accept(text), NOTHING, NOTHING)

    def encode_ordinary_batch(self, texts: Iterable[TextLike], *, num_threads: int | None = None) -> list[list[int]]:
        return self.encode_batch(texts, add_special_tokens=False, split_special_tokens=True)

    @cached_property
    def _span_finder(self) -> SpanFinder:
        return SpanFinder(self.vocabulary, self.device)

    def _template_ids(self, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """Those before one text, and those after it."""
        if add_special_tokens is not True:
            check_flag("add_special_tokens", add_special_tokens)
        parts = self.conventions.single
        if len(parts) == 1 or not add_special_tokens:
            return [], []
        ids, place = [part.token for part in parts], [part.text for part in parts].index(0)
        return ids[:place], ids[place + 1 :]

    def _own_rules(self, texts: Numbered, allowed: Specials, disallowed: Specials, splits: bool | None) -> Rules:
        """By whichever library's arguments are given, and without any, as the vocabulary's own library has it."""
        if allowed is not _UNSET or disallowed is not _UNSET:
            if splits is not None:
                raise TypeError("split_special_tokens does not go with allowed_special or disallowed_special")
        elif splits is not None or self.conventions.library == "transformers":
            return self._rules_of_transformers(splits)
        allowed, disallowed = () if allowed is _UNSET else allowed, "all" if disallowed is _UNSET else disallowed
        return special_rules.of_tiktoken(self._special_tokens, texts, allowed, disallowed)

    def _rules_of_transformers(self, splits: bool | None) -> Rules:
        if splits is None:
            splits = self.conventions.split_special_tokens
        else:
            check_flag("split_special_tokens", splits)
        return NOTHING if splits else self._special_tokens, NOTHING
