"""A result's `encodings`, which hold words, offsets and token names. The CPU makes them when they are first read."""

import threading
from collections import UserList
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers


class CallSettings(NamedTuple):
    """What transformers sets on its backend for a call, or may change before the next."""

    post_processor: Any
    truncation: dict[str, Any] | None
    padding: dict[str, Any] | None
    add_special_tokens: bool
    split_special_tokens: bool


class FrozenBackend:
    """The backend as it was when its tables were built, since the live one may have changed by the time of reading."""

    def __init__(self, description: str) -> None:
        self._description, self._lock = description, threading.Lock()

    @cached_property
    def _backend(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._description)

    def encode(self, texts: list[str], has_pairs: bool, settings: CallSettings) -> list[Any]:
        half = len(texts) // 2
        rows = list(zip(texts[:half], texts[half:], strict=True)) if has_pairs else texts
        with self._lock:
            backend = self._backend
            backend.no_truncation()
            backend.no_padding()
            backend.post_processor, backend.encode_special_tokens = (
                settings.post_processor,
                settings.split_special_tokens,
            )
            if settings.truncation:
                backend.enable_truncation(**settings.truncation)
            if settings.padding:
                backend.enable_padding(**settings.padding)
            return backend.encode_batch(rows, add_special_tokens=settings.add_special_tokens)


class LazyEncodings(UserList[Any]):
    """Passes for a list: `isinstance` says so, and its slices, sums, copies and pickles are real ones."""

    __class__ = list  # type: ignore[assignment]

    def __init__(self, encode: Callable[[], list[Any]]) -> None:
        self._encode = encode

    def __getattr__(self, name: str) -> list[Any]:
        if name != "data":
            raise AttributeError(name)
        return vars(self).setdefault("data", self._encode())

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self.data,)
