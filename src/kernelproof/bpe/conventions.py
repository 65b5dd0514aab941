"""What a model expects around its tokens, and the settings of transformers' call.

Pickled tokenizers name this module and its classes, so none of them can move.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelproof._utils.validation import check_choice, check_flag

UNLIMITED = int(1e30)  # transformers' value for a model without a longest input

# For vocabularies whose files do not say which token has which role.
_USUAL_NAMES = {
    "bos_token": (
        "<s>",
        "<|begin_of_text|>",
        "<|startoftext|>",
        "<|endoftext|>",
        "<bos>",
        "<\uff5cbegin▁of▁sentence\uff5c>",
    ),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>"),
    "pad_token": ("<pad>",),
    "unk_token": ("<unk>", "<|endoftext|>"),
    "cls_token": ("<s>",),
    "sep_token": ("</s>",),
    "mask_token": ("<mask>",),
}
ROLES = tuple(_USUAL_NAMES)
_SIDES = ("padding_side", "truncation_side")
CALL_SETTINGS = (*_SIDES, "model_max_length", "model_input_names", "split_special_tokens")
_MODEL_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "special_tokens_mask", "position_ids")


class Part(NamedTuple):
    """A stretch of a model's input: the ids of the first or second `text`, or else one `token`."""

    text: int | None = None
    token: int = 0
    type_id: int = 0


@dataclass
class Conventions:
    single: list[Part] = field(default_factory=lambda: [Part(0)])
    pair: list[Part] = field(default_factory=lambda: [Part(0), Part(1, type_id=1)])
    trims_offsets: bool = False
    keeps_first_space: bool = False  # in a trimmed offset
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    cls_token: str | None = None
    sep_token: str | None = None
    mask_token: str | None = None
    model_max_length: int = UNLIMITED
    padding_side: str = "right"
    truncation_side: str = "right"
    split_special_tokens: bool = False
    model_input_names: list[str] = field(default_factory=lambda: ["input_ids", "attention_mask"])
    library: Literal["tiktoken", "transformers"] = "tiktoken"  # whose `encode` and `decode` the tokenizer has

    def template(self, has_pairs: bool, with_tokens: bool) -> list[Part]:
        if has_pairs and _texts(self.pair) != [0, 1]:
            raise ValueError("this tokenizer's template for pairs does not hold each of the two texts once")
        return [part for part in (self.pair if has_pairs else self.single) if with_tokens or part.text is not None]

    def surround(self, first: int | None, last: int | None) -> None:
        """Each text of the template gets these ids around it."""
        before, after = ([] if id_ is None else [Part(token=id_)] for id_ in (first, last))
        self.single = [*before, Part(0), *after]
        self.pair = [*self.single, *(part._replace(type_id=1) for part in (*before, Part(1), *after))]

    def check_template(self, max_id: int) -> None:
        if _texts(self.single) != [0]:
            raise ValueError("its template does not hold the text once")
        for part in (*self.single, *self.pair):
            if type(part.token) is not int or type(part.type_id) is not int or not 0 <= part.token <= max_id:
                raise ValueError(f"its template has the id {part.token!r}, which is not a token")


def usual(special_tokens: Collection[str]) -> Conventions:
    conventions = Conventions()
    for role, names in _USUAL_NAMES.items():
        setattr(conventions, role, next((name for name in names if name in special_tokens), None))
    return conventions


def checked(name: str, value: Any) -> Any:
    """A setting's value as it is kept, whether it comes from a file, a keyword or an attribute."""
    if name in ROLES:
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a str or None, not {value!r}")
    elif name in _SIDES:
        check_choice(name, value, ("left", "right"))
    elif name == "split_special_tokens":
        check_flag(name, value)
    elif name == "model_input_names":
        if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
            raise TypeError(f"{name} must be a list of names, not {value!r}")
        for each in value:
            check_choice(f"each of {name}", each, _MODEL_INPUTS)
        return list(value)
    elif name == "model_max_length":
        if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating | None):
            raise TypeError(f"{name} must be a number of tokens, or None for no limit, not {value!r}")
        if value is None or value >= UNLIMITED:
            return UNLIMITED
        if value < 1 or not float(value).is_integer():
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        return int(value)
    return value


def _texts(template: list[Part]) -> list[int]:
    return sorted(part.text for part in template if part.text is not None)
