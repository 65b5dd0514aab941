"""`TokenizersBackend._encode_plus` on the GPU. Whatever returns None here is left to that method, errors included."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import filterfalse
from operator import add
from typing import Any, NamedTuple

import tokenizers
import torch
from packaging.version import Version
from transformers import BatchEncoding
from transformers.tokenization_utils_base import PaddingStrategy, TruncationStrategy

from kernelproof.bpe import texts
from kernelproof.bpe.accelerated import backends, break_even
from kernelproof.bpe.accelerated.accelerator import Gpu
from kernelproof.bpe.accelerated.encodings import CallSettings, LazyEncodings
from kernelproof.bpe.accelerated.templates import template_of
from kernelproof.bpe.pretokenize.special_rules import NOTHING
from kernelproof.bpe.transformers.batch_encoding import RowLayout, chosen_outputs
from kernelproof.bpe.transformers.padding import PaddingRules

# Earlier releases stop encoding each text of a pair at max_length, which changes how the two share the room.
_TRUNCATES_PAIRS_ALIKE = Version(tokenizers.__version__) >= Version("0.23.3")


class Call(NamedTuple):
    """The arguments of `_encode_plus` after the texts."""

    add_special_tokens: bool = False
    padding_strategy: Any = PaddingStrategy.DO_NOT_PAD
    truncation_strategy: Any = TruncationStrategy.DO_NOT_TRUNCATE
    max_length: int | None = None
    stride: int = 0
    is_split_into_words: bool = False
    pad_to_multiple_of: int | None = None
    padding_side: str | None = None
    return_tensors: str | None = None
    return_token_type_ids: bool | None = None
    return_attention_mask: bool | None = None
    return_overflowing_tokens: bool = False
    return_special_tokens_mask: bool = False
    return_offsets_mapping: bool = False
    return_length: bool = False
    verbose: bool = True
    split_special_tokens: bool | None = None


def is_supported(call: Call) -> bool:
    return (
        not (call.stride or call.return_overflowing_tokens or call.return_offsets_mapping)
        and call.is_split_into_words is False
        and type(call.add_special_tokens) is bool
        and call.return_tensors in (None, "pt", "np")
    )


class Rows(NamedTuple):
    texts: list[str]  # all first ones, and then any second ones
    has_pairs: bool
    is_batch: bool


def long_rows(text: Any, text_pair: Any) -> Rows | None:
    """None for an input that is not worth the GPU, and for any but strings or pairs of them."""
    is_batch = isinstance(text, list | tuple)
    if not is_batch:
        text, text_pair = [text], None if text_pair is None or _is_empty(text_pair) else [text_pair]
    elif text_pair is None and text and type(text[0]) is not str:
        if not all(isinstance(row, list | tuple) and len(row) == 2 for row in text):
            return None
        text, text_pair = zip(*text, strict=True)
    if not text or not (text_pair is None or (isinstance(text_pair, list | tuple) and len(text_pair) == len(text))):
        return None
    try:
        sizes = [*map(str.__len__, text)]
        if text_pair is not None:
            sizes = [*map(add, sizes, map(str.__len__, text_pair))]
    except TypeError:
        return None
    if break_even.cpu_cost(sizes) < break_even.FIXED_COST:
        return None
    return Rows([*text, *(text_pair or ())], text_pair is not None, is_batch)


def _is_empty(text: Any) -> bool:
    return type(text) is str and not text


def encode(tokenizer: Any, call: Call, rows: Rows, gpu: Gpu) -> Any:
    backend = tokenizer._tokenizer
    splits = _configure(tokenizer, call)
    truncation, padding = backend.truncation, backend.padding
    template = template_of(backends.state_of(backend.post_processor), rows.has_pairs, call.add_special_tokens)
    if template is None or (padding and padding["pad_type_id"]):
        return None
    if truncation and rows.has_pairs and not _TRUNCATES_PAIRS_ALIKE:
        return None
    if (allowed := _allowed(backend, gpu, splits)) is None or (batch := _as_batch(rows.texts)) is None:
        return None

    wanted = True, call.return_token_type_ids, call.return_attention_mask, bool(call.return_special_tokens_mask), False
    names = chosen_outputs([None if asked is None else bool(asked) for asked in wanted], tokenizer.model_input_names)
    with gpu.on_own_stream():
        try:
            ids, id_starts = gpu.encoder.encode_rows(batch, allowed, NOTHING)
            rules = _padding_rules(truncation, padding)
            layout = RowLayout(id_starts, template.parts, rules, padding["pad_id"] if padding else 0)
        except ValueError:  # too much text for one call, or rows that cannot be truncated
            return None
        outputs = [values.cpu() for values in gpu.encoder.pad_rows(layout, ids, None, names)]

    lengths = dict.fromkeys(layout.lengths.tolist())
    for length in lengths:
        tokenizer._eventual_warn_about_too_long_sequence(range(length), call.max_length, call.verbose)
    # From ragged lists transformers makes arrays of objects, or its own error.
    kind, left_to_convert = (call.return_tensors, None) if len(lengths) == 1 else (None, call.return_tensors)
    data = layout.result(dict(zip(names, outputs, strict=True)), kind, rows.is_batch, bool(call.return_length))
    if kind == "pt":
        data.to(torch.get_default_device())
    settings = CallSettings(template.post_processor, truncation, padding, call.add_special_tokens, splits)
    encodings = LazyEncodings(partial(gpu.frozen.encode, rows.texts, rows.has_pairs, settings))
    return BatchEncoding(data, encodings, left_to_convert, n_sequences=template.n_sequences)


def tokenize(tokenizer: Any, rows: Rows, gpu: Gpu) -> list[str] | None:
    backend = tokenizer._tokenizer
    allowed, batch = _allowed(backend, gpu, _configure(tokenizer, Call())), _as_batch(rows.texts)
    if allowed is None or batch is None or not template_of(backends.state_of(backend.post_processor), False, False):
        return None
    with gpu.on_own_stream():
        ids = gpu.encoder.encode_to_list(batch[0], allowed, NOTHING)
    if not gpu.stripping_ids.isdisjoint(ids):  # such a token's name includes the white space that it took
        return None
    tokenizer._eventual_warn_about_too_long_sequence(ids, None, True)
    return list(map(backend.id_to_token, ids))


def _configure(tokenizer: Any, call: Call) -> bool:
    """Leaves the backend as transformers does, which checks the values and shows in a saved `tokenizer.json`.

    Returns whether special tokens are split.
    """
    tokenizer.set_truncation_and_padding(
        padding_strategy=call.padding_strategy,
        truncation_strategy=call.truncation_strategy,
        max_length=call.max_length,
        stride=call.stride,
        pad_to_multiple_of=call.pad_to_multiple_of,
        padding_side=call.padding_side,
    )
    splits = tokenizer.split_special_tokens if call.split_special_tokens is None else call.split_special_tokens
    if tokenizer._tokenizer.encode_special_tokens != splits:
        tokenizer._tokenizer.encode_special_tokens = splits
    return bool(splits)


def _allowed(backend: backends.Backend, gpu: Gpu, splits: bool) -> frozenset[str] | None:
    if not splits:
        return gpu.special_tokens
    return None if backends.skips_any(backend, gpu.plain_ids) else NOTHING


def _as_batch(strings: list[str]) -> Sequence[texts.Text] | None:
    """None if one has a surrogate, which the library refuses and our encoder would replace."""
    try:
        for string in filterfalse(str.isascii, strings):
            str.encode(string)
    except UnicodeEncodeError:
        return None
    return strings if len(strings) == 1 else texts.accept_batch(strings)


def _padding_rules(truncation: Mapping[str, Any] | None, padding: Mapping[str, Any] | None) -> PaddingRules:
    """From the backend's settings. With both, transformers gives them the same length."""
    rules = PaddingRules(None, None, 0, 1, False, False)
    if truncation:
        is_left = truncation["direction"] == "left"
        rules = PaddingRules(None, truncation["strategy"], truncation["max_length"], 1, False, is_left)
    if padding:
        length = padding["length"]
        rules = rules._replace(
            padding="longest" if length is None else "max_length",
            max_length=rules.max_length if length is None else length,
            multiple=padding["pad_to_multiple_of"] or 1,
            pads_left=padding["direction"] == "left",
        )
    return rules
