"""What a model expects around its tokens, as transformers reads it from a tokenizer's files.

Pickled tokenizers name this module and its classes, so none of them can move.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelproof._utils.validation import check_choice, check_flag
from kernelproof.bpe.vocabulary import Vocabulary

UNLIMITED = int(1e30)  # transformers' value for a model without a longest input

# transformers' classes supply these names when the files do not.
_USUAL_NAMES = {
    "bos_token": ("<s>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>"),
    "pad_token": ("<pad>",),
    "unk_token": ("<unk>", "<|endoftext|>"),
    "cls_token": ("<s>",),
    "sep_token": ("</s>",),
    "mask_token": ("<mask>",),
}
_ROLES = tuple(_USUAL_NAMES)
_SIDES = ("padding_side", "truncation_side")
CALL_SETTINGS = (*_SIDES, "model_max_length", "model_input_names", "split_special_tokens")
_MODEL_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "special_tokens_mask", "position_ids")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # they add nothing to the files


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


def usual(special_tokens: Collection[str]) -> Conventions:
    conventions = Conventions()
    for role, names in _USUAL_NAMES.items():
        setattr(conventions, role, next((name for name in names if name in special_tokens), None))
    return conventions


def checked(name: str, value: Any) -> Any:
    """A setting's value as it is kept, whether it comes from a file, a keyword or an attribute."""
    if name in _ROLES:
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


def named_tokens(config: Mapping[str, Any]) -> Iterator[str]:
    """Those that `tokenizer_config.json` gives a role, such as `eos_token` or `image_token`: they are special."""
    named = [checked(role, _content(config.get(role))) for role in _ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        if not isinstance(more := config.get(key) or [], list | dict):
            raise TypeError(f"{key} must be a list of tokens, not {more!r}")
        named += more.values() if isinstance(more, dict) else more
    named += [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]
    return filter(None, map(_content, named))


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _texts(template: list[Part]) -> list[int]:
    return sorted(part.text for part in template if part.text is not None)


def with_defaults(pipeline: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, which is `tokenizer_config.json`, over the settings that `pipeline` has from `tokenizer.json`."""
    defaults = {"model_max_length": config.get("max_len")}
    if padding := pipeline.get("padding"):
        defaults |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"].lower()}
    if truncation := pipeline.get("truncation"):
        defaults["truncation_side"] = truncation.get("direction", "Right").lower()
    return defaults | dict(config)


def from_files(vocabulary: Vocabulary, pipeline: Mapping[str, Any], config: Mapping[str, Any]) -> Conventions:
    config, kind = with_defaults(pipeline, config), str(config.get("tokenizer_class"))
    conventions = _of_class(kind, vocabulary.special_tokens)
    conventions.library = "transformers"
    for name in (*_ROLES, *CALL_SETTINGS):
        if name in config and (name in _ROLES or config[name] is not None):
            setattr(conventions, name, checked(name, _content(config[name]) if name in _ROLES else config[name]))

    step = pipeline.get("post_processor")
    first, last = (vocabulary.special_tokens.get(str(name)) for name in (conventions.cls_token, conventions.sep_token))
    if kind.startswith(("Roberta", "Bart")) and None not in (first, last):  # these classes replace the file's
        step = {"type": "RobertaProcessing", "cls": ("", first), "sep": ("", last), "add_prefix_space": False}
    if step and step["type"] == "RobertaProcessing" and "trim_offsets" in config and kind not in _PLAIN_CLASSES:
        check_flag("trim_offsets", config["trim_offsets"])
        step = {**step, "trim_offsets": config["trim_offsets"]}
    _apply_post_processor(conventions, step)
    if _texts(conventions.single) != [0]:
        raise ValueError("its template does not hold the text once")
    for part in (*conventions.single, *conventions.pair):
        if type(part.token) is not int or type(part.type_id) is not int or not 0 <= part.token <= vocabulary.max_id:
            raise ValueError(f"its template has the id {part.token!r}, which is not a token")
    return conventions


def _of_class(kind: str, special_tokens: Collection[str]) -> Conventions:
    """The roles that a class of transformers' fills in when the files do not."""
    if kind in _PLAIN_CLASSES:
        return Conventions()
    conventions = usual({"<|endoftext|>"}.intersection(special_tokens) if kind.startswith("GPT2") else special_tokens)
    if kind.startswith("Qwen2") and "<|endoftext|>" in special_tokens:
        conventions.bos_token, conventions.pad_token = None, conventions.pad_token or "<|endoftext|>"
    return conventions


def _apply_post_processor(conventions: Conventions, step: Mapping[str, Any] | None) -> None:
    if step is None:
        return
    kind = step["type"]
    if kind == "Sequence":
        for inner in step["processors"]:
            _apply_post_processor(conventions, inner)
    elif kind == "TemplateProcessing":
        conventions.single, conventions.pair = (_template(step, form) for form in ("single", "pair"))
    elif kind == "RobertaProcessing":
        first, last = Part(token=step["cls"][1]), Part(token=step["sep"][1])
        conventions.single, conventions.pair = [first, Part(0), last], [first, Part(0), last, last, Part(1), last]
    elif kind == "BertProcessing":
        conventions.single = [Part(token=step["cls"][1]), Part(0), Part(token=step["sep"][1])]
        conventions.pair = [*conventions.single, Part(1, type_id=1), Part(None, step["sep"][1], 1)]
    elif kind != "ByteLevel":
        raise ValueError(f"it uses the post-processor {kind}, which is not supported")
    if kind in ("ByteLevel", "RobertaProcessing") and step.get("trim_offsets", True):
        conventions.trims_offsets, conventions.keeps_first_space = True, step.get("add_prefix_space", True)


def _template(step: Mapping[str, Any], form: str) -> list[Part]:
    parts = []
    for item in step[form]:
        if text := item.get("Sequence"):
            parts.append(Part("AB".index(text["id"]), type_id=text["type_id"]))
        else:
            token = item["SpecialToken"]
            parts += [Part(None, id_, token["type_id"]) for id_ in step["special_tokens"][token["id"]]["ids"]]
    return parts
