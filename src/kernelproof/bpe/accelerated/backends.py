"""Copies of a `tokenizers.Tokenizer`, transformers' backend, and a quick way to tell that one has changed."""

import copy
import json
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import tokenizers

Backend: TypeAlias = Any

_MODEL_OPTIONS = "dropout unk_token continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback ignore_merges"
_options_of = attrgetter(*_MODEL_OPTIONS.split())
_probing = threading.Lock()
_CALLS = "_kernelproof_calls"
_COUNTED = {
    "add_tokens": "adding",
    "add_special_tokens": "adding",
    "train": "training",
    "train_from_iterator": "training",
}


def duplicate(backend: Backend) -> Backend:
    """A deep copy. `copy.deepcopy` refuses steps written in Python, renumbers added tokens and forgets settings."""
    added = backend.get_added_tokens_decoder()
    other = tokenizers.Tokenizer(tokenizers.models.WordLevel({token.content: id_ for id_, token in added.items()}))
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        state = state_of(step := getattr(backend, name))
        setattr(other, name, step if state is NotImplemented else getattr(with_only(name, state), name))
    other.add_tokens(list(added.values()))  # each takes its id from the first model
    other.model = copy.deepcopy(backend.model)
    if backend.truncation:
        other.enable_truncation(**backend.truncation)
    if backend.padding:
        other.enable_padding(**backend.padding)
    other.encode_special_tokens = backend.encode_special_tokens
    vars(other).update({name: value for name, value in vars(backend).items() if name not in (_CALLS, *_COUNTED)})
    for id_, token in added.items():
        if not token.special and skips_any(backend, [id_]):
            other.add_special_tokens([token.content])
            other.add_tokens([token])
    return other


def skips_any(backend: Backend, ids: list[int]) -> bool:
    """Whether any is special. A token that was special once stays so, whatever its flag says now."""
    return bool(backend.decode(ids, skip_special_tokens=True) != backend.decode(ids, skip_special_tokens=False))


def description(backend: Backend) -> str:
    """The JSON of what decides a text's own ids, without the template, padding and truncation, which calls change."""
    bare, added = tokenizers.Tokenizer(backend.model), backend.get_added_tokens_decoder()
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    bare.add_tokens(list(added.values()))
    if bare.get_added_tokens_decoder() != added:
        raise ValueError("its added tokens were numbered for another model")
    if any(bare.id_to_token(id_) != backend.id_to_token(id_) for id_ in added):  # as the library looks for them
        raise ValueError("its normalizer was changed in place, and its added tokens are still as the old one left them")
    return bare.to_str()


def with_only(step: str, state: bytes | None) -> Backend:
    """A backend with that step, in which "first" is 0 and "second" is 1. Some steps cannot be unpickled alone."""
    model = {"type": "WordLevel", "vocab": {"first": 0, "second": 1}, "unk_token": "first"}
    return tokenizers.Tokenizer.from_str(json.dumps({"model": model, step: json.loads(state or "null")}))


def state_of(step: Any) -> Any:
    """Its JSON; None for no step, and NotImplemented for one written in Python."""
    try:
        return None if step is None else step.__getstate__()
    except Exception:  # the library raises no narrower class
        return NotImplemented


class _Calls:
    """Counts the calls of a backend's methods that change it. Its attributes are neither saved nor pickled."""

    def __init__(self, backend: Backend) -> None:
        self.adding = self.training = 0
        for method, count in _COUNTED.items():
            setattr(backend, method, partial(self._call, count, getattr(backend, method)))

    def _call(self, count: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            vars(self)[count] += 1


class Version:
    """A backend as it is now. Its class cannot be subclassed, and its steps change in place, so each call looks."""

    def __init__(self, backend: Backend) -> None:
        with _probing:
            if _CALLS not in vars(backend):
                setattr(backend, _CALLS, _Calls(backend))
            self._calls: _Calls = getattr(backend, _CALLS)
            self._adding, self._training = self._calls.adding, self._calls.training
            self._model, self._settings = backend.model, _settings_of(backend)
            self._added_tokens = backend.get_added_tokens_decoder()

    def is_current(self, backend: Backend) -> bool:
        calls = self._calls
        if vars(backend).get(_CALLS) is not calls or calls.training != self._training:
            return False
        with _probing:
            if _settings_of(backend) != self._settings or not _is_same_model(self._model, backend.model):
                return False
        if (adding := calls.adding) != self._adding:  # only then, since Gemma 3's 6,415 take milliseconds to read
            if backend.get_added_tokens_decoder() != self._added_tokens:
                return False
            self._adding = adding
        return True

    def matches(self, other: "Version") -> bool:
        """In all but the model's tokens and merges."""
        return (self._settings, self._added_tokens) == (other._settings, other._added_tokens)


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
