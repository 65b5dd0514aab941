"""Copies of a `tokenizers.Tokenizer`, transformers' backend, and a quick way to tell that one has changed."""

import copy
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import tokenizers

Backend: TypeAlias = Any

_MODEL_OPTIONS = "dropout unk_token continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback ignore_merges"
_options_of = attrgetter(*_MODEL_OPTIONS.split())
_probing = threading.Lock()


def duplicate(backend: Backend) -> Backend:
    """A deep copy, with what `copy.deepcopy` refuses (steps written in Python) or forgets (the rest of this)."""
    other = _assemble(backend, _copy_of_step)
    other.post_processor, other.decoder = _copy_of_step(backend.post_processor), _copy_of_step(backend.decoder)
    if backend.truncation:
        other.enable_truncation(**backend.truncation)
    if backend.padding:
        other.enable_padding(**backend.padding)
    other.encode_special_tokens = backend.encode_special_tokens
    vars(other).update(vars(backend))
    for id_, token in backend.get_added_tokens_decoder().items():
        if not token.special and skips_any(backend, [id_]):
            other.add_special_tokens([token.content])
            other.add_tokens([token])
    return other


def skips_any(backend: Backend, ids: list[int]) -> bool:
    """Whether any is special. A token that was special once stays so, whatever its flag says now."""
    return bool(backend.decode(ids, skip_special_tokens=True) != backend.decode(ids, skip_special_tokens=False))


def description(backend: Backend) -> str:
    """The JSON of what decides a text's own ids, without the template, padding and truncation, which calls change."""
    bare = _assemble(backend, lambda step: step)
    if bare.get_added_tokens_decoder() != backend.get_added_tokens_decoder():
        raise ValueError("its added tokens were numbered for another model")
    return bare.to_str()


def _assemble(backend: Backend, take: Callable[[Any], Any]) -> Backend:
    other = tokenizers.Tokenizer(take(backend.model))
    other.normalizer, other.pre_tokenizer = take(backend.normalizer), take(backend.pre_tokenizer)
    other.add_tokens(list(backend.get_added_tokens_decoder().values()))
    return other


def _copy_of_step(step: Any) -> Any:
    return step if state_of(step) is NotImplemented else copy.deepcopy(step)


def state_of(step: Any) -> Any:
    """Its JSON; None for no step, and NotImplemented for one written in Python."""
    try:
        return None if step is None else step.__getstate__()
    except Exception:  # the library raises no narrower class
        return NotImplemented


class Version:
    """A backend as it is now. Its class cannot be subclassed and reports no changes, so each call has to look."""

    def __init__(self, backend: Backend) -> None:
        self._model = backend.model
        self.added_tokens = backend.get_added_tokens_decoder()
        with _probing:
            self._settings = _settings_of(backend)

    def is_current(self, backend: Backend) -> bool:
        with _probing:
            if _settings_of(backend) != self._settings or not _is_same_model(self._model, backend.model):
                return False
        return bool(backend.get_added_tokens_decoder() == self.added_tokens)

    def matches(self, other: "Version") -> bool:
        """In all but the model's tokens and merges."""
        return (self._settings, self.added_tokens) == (other._settings, other.added_tokens)


def _settings_of(backend: Backend) -> tuple[Any, ...]:
    model = backend.model
    options = _options_of(model) if isinstance(model, tokenizers.models.BPE) else None
    steps = state_of(backend.normalizer), state_of(backend.pre_tokenizer)
    return type(model), options, backend.get_vocab_size(with_added_tokens=False), steps


def _is_same_model(known: Any, model: Any) -> bool:
    """`backend.model` is a new handle each time, and comparing contents takes 10 ms or more.

    So this writes through one handle and reads through the other. A dropout of 0 means the same as None.
    """
    if not isinstance(model, tokenizers.models.BPE) or model.dropout:
        return True  # the GPU takes none of these
    dropout = model.dropout
    if known.dropout != dropout:
        return False
    known.dropout = 0.0 if dropout is None else None
    try:
        return bool(model.dropout != dropout)
    finally:
        known.dropout = dropout
