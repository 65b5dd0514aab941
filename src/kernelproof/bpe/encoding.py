"""Texts to ids, behind transformers' call and tiktoken's methods."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Never

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof._utils.validation import check_flag
from kernelproof.bpe.cpu_encoder import CpuEncoder
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.pretokenize import special_rules
from kernelproof.bpe.pretokenize.special_rules import NOTHING, Numbered, Rules, Specials
from kernelproof.bpe.texts import TextLike, accept, accept_batch, accept_rows
from kernelproof.bpe.transformers.batch_encoding import BatchEncoding, RowLayout, chosen_outputs
from kernelproof.bpe.transformers.lacking import refuse_arguments
from kernelproof.bpe.transformers.offsets import OffsetMapper
from kernelproof.bpe.transformers.padding import resolve_padding
from kernelproof.bpe.transformers.settings import Settings

_UNSET: Any = ...  # None is a value of tiktoken's


class Encoding(Settings):
    device: torch.device
    _encoder: GpuEncoder | CpuEncoder
    _special_tokens: frozenset[str]

    def __call__(
        self,
        text: "TextLike | Iterable[TextLike] | Iterable[Sequence[TextLike]] | None" = None,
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
        **lacking: Never,
    ) -> BatchEncoding:
        """Make a model's input, as calling a transformers tokenizer does.

        Parameters
        ----------
        text : text, or list of texts or of pairs
        text_pair : text or list of texts, optional
            The second text of each pair.
        add_special_tokens : bool, default True
            Whether to apply the model's template.
        padding : bool, "longest" or "max_length", default False
            True means "longest".
        truncation : bool, "longest_first", "only_first" or "only_second", optional
            True means "longest_first", which `max_length` without `padding` implies.
        max_length : int, optional
            By default `model_max_length`.
        pad_to_multiple_of : int, optional
        padding_side : "left" or "right", optional
            By default the attribute of that name.
        return_tensors : "pt" or "np", optional
            "pt" builds int64 tensors on `device`. By default the values are lists.
        return_attention_mask, return_token_type_ids : bool, optional
            By default, whether `model_input_names` lists them.
        return_special_tokens_mask, return_offsets_mapping, return_length : bool, default False
            Offsets count characters of the original text.
        split_special_tokens : bool, optional
            True reads special tokens as ordinary text, which is right for untrusted input.
        verbose : bool
            Has no effect.
        **lacking
            transformers' other arguments raise. `kernelproof.accelerate` has them.

        Returns
        -------
        BatchEncoding
            A dictionary of `input_ids` and the other outputs. Its keys are attributes too, and it has `to(device)`.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.pad_token = tok.eos_token
        >>> inputs = tok(["Hello world", "Hi"], padding=True, return_tensors="pt")
        >>> inputs.input_ids.tolist(), inputs.attention_mask.tolist()
        ([[15496, 995], [17250, 50256]], [[1, 1], [1, 0]])
        """
        if lacking:
            refuse_arguments(lacking)
        conventions = self.conventions
        padding_rules = resolve_padding(conventions, padding, truncation, max_length, pad_to_multiple_of, padding_side)
        if return_tensors not in (None, "pt", "np"):
            raise ValueError(f'return_tensors must be "pt", "np" or None, not {return_tensors!r}')
        check_flag("add_special_tokens", add_special_tokens)
        check_flag("return_length", return_length)
        wanted = True, return_token_type_ids, return_attention_mask, return_special_tokens_mask, return_offsets_mapping
        names = chosen_outputs(wanted, conventions.model_input_names)
        batch, is_batch, has_pairs = accept_rows(text, text_pair)
        template = conventions.template(has_pairs, add_special_tokens)
        rules = _rules or self._rules_of_transformers(split_special_tokens)

        if alignment := self._encoder.align(batch, *rules) if return_offsets_mapping else None:
            ids, id_starts = alignment.ids, alignment.id_starts.cpu().numpy()
        else:
            ids, id_starts = self._encoder.encode_rows(batch, *rules)
        layout = RowLayout(id_starts, template, padding_rules, self.pad_token_id if padding_rules.padding else 0)
        token_offsets = self._offset_mapper.offset_mapping(alignment, conventions, layout.firsts) if alignment else None
        flat = dict(zip(names, self._encoder.pad_rows(layout, ids, token_offsets, names), strict=True))
        return layout.result(flat, return_tensors, is_batch, return_length)

    def encode_to_tensor(
        self, text: TextLike, *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> torch.Tensor:
        """Encode one text, with no template, and leave its ids on `device`.

        Parameters
        ----------
        text : str, bytes or uint8 array
            A contiguous array on the GPU is read in place.
        allowed_special : "all" or collection of str, default ()
            The special tokens that are encoded as such.
        disallowed_special : "all" or collection of str, default "all"
            Those that raise ValueError, where "all" means all that are not allowed. The rest are ordinary text.

        Returns
        -------
        torch.Tensor
            int32 ids, ready on the current stream.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.encode_to_tensor("Hi<|endoftext|>", allowed_special="all").tolist()
        [17250, 50256]
        """
        accepted = accept(text)
        rules = special_rules.of_tiktoken(self._special_tokens, [(None, accepted)], allowed_special, disallowed_special)
        return self._encoder.encode(accepted, *rules)

    def encode_batch_to_tensor(
        self, texts: Iterable[TextLike], *, allowed_special: Specials = (), disallowed_special: Specials = "all"
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Encode many texts at once, with no template or padding, and leave their ids on `device`.

        Parameters
        ----------
        texts : iterable of texts
        allowed_special, disallowed_special
            As in `encode_to_tensor`.

        Returns
        -------
        ids : torch.Tensor
            The int32 ids of all the texts, concatenated.
        offsets : torch.Tensor
            int64, of length `len(texts) + 1`. Text i has `ids[offsets[i]:offsets[i + 1]]`.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> ids, offsets = tok.encode_batch_to_tensor(["Hello world", "", b"Hi"])
        >>> ids.tolist(), offsets.tolist()
        ([15496, 995, 17250], [0, 2, 2, 3])
        """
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
        """Encode one text, or a pair, as the vocabulary's own library does.

        After `from_pretrained`, the ids have the model's template, and a special token in the text is one token. After
        the other loaders there is no template, and a special token raises. Each argument changes only what it names.

        Parameters
        ----------
        text : str, bytes or uint8 array
        text_pair : text, optional
        add_special_tokens : bool, default True
            Whether to apply the template, if there is one.
        allowed_special, disallowed_special : "all" or collection of str, optional
            tiktoken's rule for special tokens, as in `encode_to_tensor`.
        split_special_tokens : bool, optional
            transformers' rule instead: True reads them as ordinary text, and False as tokens.
        **call
            Other arguments of `__call__`, such as `truncation` and `return_tensors`.

        Returns
        -------
        list of int
            Or with `return_tensors`, an array of one row.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.encode("Hi<|endoftext|>")
        [17250, 50256]
        >>> tok.encode("Hello world", truncation=True, max_length=1)
        [15496]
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
        """`encode(text)` as an array, which saves building a list.

        Parameters
        ----------
        text : str, bytes or uint8 array
        add_special_tokens, allowed_special, disallowed_special, split_special_tokens
            As in `encode`.

        Returns
        -------
        numpy.ndarray
            uint32 ids.

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.encode_to_numpy("Hi")
        array([17250], dtype=uint32)
        """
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
        """`len(encode(text))`, without copying the ids to the host.

        Parameters
        ----------
        text : str, bytes or uint8 array
        add_special_tokens, allowed_special, disallowed_special, split_special_tokens
            As in `encode`.

        Returns
        -------
        int

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.count_tokens("Hello world")
        2
        """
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
        """`encode` of each text, with all of them in one pass on the GPU.

        Parameters
        ----------
        texts : iterable of texts
        num_threads : int, optional
            For tiktoken's callers. It has no effect, here or in any other batch method.
        add_special_tokens, allowed_special, disallowed_special, split_special_tokens
            As in `encode`.

        Returns
        -------
        list of list of int

        Examples
        --------
        >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tok.encode_batch(["Hello world", "Hi"])
        [[15496, 995], [17250]]
        """
        batch, (before, after) = accept_batch(texts), self._template_ids(add_special_tokens)
        rules = self._own_rules(enumerate(batch), allowed_special, disallowed_special, split_special_tokens)
        ids, offsets = self._encoder.encode_batch(batch, *rules)
        flat = ids.tolist()
        rows = [flat[start:end] for start, end in pairwise(offsets.tolist())]
        return [before + row + after for row in rows] if before or after else rows

    def encode_ordinary(self, text: TextLike) -> list[int]:
        """The ids of `text` as a list, with no template, and with special tokens read as ordinary text.

        >>> Tokenizer.from_pretrained("openai-community/gpt2").encode_ordinary("<|endoftext|>")
        [27, 91, 437, 1659, 5239, 91, 29]
        """
        return self._encoder.encode_to_list(accept(text), NOTHING, NOTHING)

    def encode_ordinary_batch(self, texts: Iterable[TextLike], *, num_threads: int | None = None) -> list[list[int]]:
        """`encode_ordinary` of each text, with all of them in one pass on the GPU."""
        return self.encode_batch(texts, add_special_tokens=False, split_special_tokens=True)

    @cached_property
    def _offset_mapper(self) -> OffsetMapper:
        return OffsetMapper(self.vocabulary, self.device)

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
