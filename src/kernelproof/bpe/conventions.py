"""What a model expects around its tokens, as transformers reads it from a tokenizer's files."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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

    def template(self, has_pairs: bool, with_tokens: bool) -> list[Part]:
        if has_pairs and _texts(self.pair) != [0, 1]:
            raise ValueError("this tokenizer's template for pairs does not hold each of the two texts once")
        return [part for part in (self.pair if has_pairs else self.single) if with_tokens or part.text is not None]


def usual(special_tokens: Collection[str]) -> Conventions:
    conventions = Conventions()
    for role, names in _USUAL_NAMES.items():
        setattr(conventions, role, next((name for name in names if name in special_tokens), None))
    return conventions


def named_tokens(config: Mapping[str, Any]) -> Iterator[str]:
    """Those that `tokenizer_config.json` gives a role, which makes them special."""
    named = [config.get(role) for role in _USUAL_NAMES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    return filter(None, map(_content, named))


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _texts(template: list[Part]) -> list[int]:
    return sorted(part.text for part in template if part.text is not None)


def from_files(vocabulary: Vocabulary, pipeline: Mapping[str, Any], config: Mapping[str, Any]) -> Conventions:
    """`pipeline` is from `tokenizer.json`, and `config` is `tokenizer_config.json`."""
    special_tokens, kind = vocabulary.special_tokens, str(config.get("tokenizer_class"))
    conventions = usual(special_tokens.keys() & {"<|endoftext|>"} if kind.startswith("GPT2") else special_tokens)
    _apply_post_processor(conventions, pipeline.get("post_processor"))
    if _texts(conventions.single) != [0]:
        raise ValueError("its template does not hold the text once")
    for part in (*conventions.single, *conventions.pair):
        if type(part.token) is not int or type(part.type_id) is not int or not 0 <= part.token <= vocabulary.max_id:
            raise ValueError(f"its template has the id {part.token!r}, which is not a token")
    if padding := pipeline.get("padding"):
        conventions.pad_token, conventions.padding_side = padding["pad_token"], padding["direction"].lower()
    if truncation := pipeline.get("truncation"):
        conventions.truncation_side = truncation.get("direction", "Right").lower()
    if kind.startswith("Qwen2") and "<|endoftext|>" in special_tokens:
        conventions.bos_token, conventions.pad_token = None, conventions.pad_token or "<|endoftext|>"
    for role in _USUAL_NAMES.keys() & config.keys():
        setattr(conventions, role, _content(config[role]))
    for name in ("padding_side", "truncation_side", "split_special_tokens", "model_input_names"):
        if config.get(name) is not None:
            setattr(conventions, name, config[name])
    if not isinstance(longest := config.get("model_max_length") or UNLIMITED, int | float):
        raise ValueError(f"model_max_length is {longest!r}, which is not a number")
    conventions.model_max_length = int(min(longest, UNLIMITED))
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
