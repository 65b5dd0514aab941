"""transformers' rules for padding and truncation: how many ids of each text are kept, and how wide the rows are."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof._utils.validation import check_integer
from kernelproof.bpe.conventions import Conventions

Counts: TypeAlias = NDArray[np.int64]

_LONGEST_LIMIT = 10**20  # a model_max_length above this means that there is none
_PADDINGS = {False: None, "do_not_pad": None, True: "longest", "longest": "longest", "max_length": "max_length"}
_TRUNCATIONS = {None: None, False: None, "do_not_truncate": None, True: "longest_first"}
_TRUNCATIONS |= {name: name for name in ("longest_first", "only_first", "only_second")}


class PaddingRules(NamedTuple):
    padding: str | None
    truncation: str | None
    max_length: int
    multiple: int
    pads_left: bool
    truncates_left: bool

    def kept(self, sizes: Counts, template_tokens: int) -> Counts:
        """`sizes` has a row for the first texts, and with pairs one for the second."""
        if self.truncation is None:
            return sizes
        room = self.max_length - template_tokens
        if room < 0:
            raise ValueError(
                f"max_length is {self.max_length}, but the model's template takes {template_tokens} tokens"
            )
        if self.truncation == "longest_first":
            return np.minimum(sizes, room) if len(sizes) == 1 else _longest_first(sizes, room)
        excess, which = np.maximum(sizes.sum(axis=0) - room, 0), int(self.truncation == "only_second")
        if not excess.any() or not room:
            return sizes * bool(room)
        if which == len(sizes):
            raise ValueError('truncation="only_second" needs text_pair')
        if (stuck := np.flatnonzero((excess > 0) & (excess >= sizes[which]))).size:
            raise ValueError(
                f"truncation={self.truncation!r} cannot cut row {stuck[0]} to max_length {self.max_length}"
            )
        return sizes - excess * (np.arange(len(sizes)) == which)[:, None]

    def padded(self, lengths: Counts) -> Counts:
        if self.padding is None:
            return lengths
        width = int(lengths.max(initial=0)) if self.padding == "longest" else self.max_length
        return np.maximum(width + -width % self.multiple, lengths)


def _longest_first(sizes: Counts, room: int) -> Counts:
    """The shorter text stays whole if it needs at most half. An odd token goes to the longer, or else the second."""
    shorter = np.minimum(sizes.min(axis=0), room // 2)
    longer = np.minimum(sizes.max(axis=0), room - shorter)
    return np.where(sizes[0] > sizes[1], [longer, shorter], [shorter, longer])


def resolve_padding(
    conventions: Conventions,
    padding: bool | str,
    truncation: bool | str | None,
    max_length: int | None,
    pad_to_multiple_of: int | None,
    padding_side: str | None,
) -> PaddingRules:
    if max_length is not None and padding is False and truncation is None:
        truncation = True
    pads, truncates = _choice("padding", padding, _PADDINGS), _choice("truncation", truncation, _TRUNCATIONS)
    if max_length is None and conventions.model_max_length > _LONGEST_LIMIT:
        if pads == "max_length":
            raise ValueError('padding="max_length" needs max_length, since the model has no longest input')
        truncates, max_length = None, 0
    length = count("max_length", int(conventions.model_max_length) if max_length is None else max_length, 0)
    multiple = count("pad_to_multiple_of", 1 if pad_to_multiple_of is None else pad_to_multiple_of, 1)
    if pads and conventions.pad_token is None:
        raise ValueError("padding needs a pad_token, and this tokenizer has none: set tok.pad_token = tok.eos_token")
    if pads and truncates and length % multiple:
        raise ValueError(f"max_length {length} is not a multiple of pad_to_multiple_of {multiple}")
    sides = {"left": "left", "right": None}
    pads_left = _choice("padding_side", conventions.padding_side if padding_side is None else padding_side, sides)
    truncates_left = _choice("truncation_side", conventions.truncation_side, sides)
    return PaddingRules(pads, truncates, length, multiple, bool(pads_left), bool(truncates_left))


def _choice(argument: str, value: object, meanings: Mapping[Any, str | None]) -> str | None:
    value = getattr(value, "value", value)  # transformers' enums
    if not isinstance(value, str | bool | None) or value not in meanings:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, meanings))}, not {value!r}")
    return meanings[value]


def count(argument: str, value: Any, least: int) -> int:
    """An integer, or a tensor or array that holds one, as `lengths.max()` does."""
    number = value.item() if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1 else value
    check_integer(argument, number, least)
    return int(number)
