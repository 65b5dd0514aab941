"""The subclass that `accelerate` makes of a tokenizer's class, and the methods that it replaces."""

import copy
import inspect
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, Self

from transformers import PreTrainedTokenizerBase, TokenizersBackend
from transformers.tokenization_utils_base import PaddingStrategy, TruncationStrategy

from kernelproof._utils.arrays import Device
from kernelproof.bpe.accelerated import backends, break_even, calls, restore
from kernelproof.bpe.accelerated.accelerator import Acceleration, Accelerator
from kernelproof.gpu.device import resolve_device

_encode_on_cpu = TokenizersBackend._encode_plus
_needs_encodings = ContextVar("needs_encodings", default=False)  # which only the CPU makes, so the GPU would only add


class Accelerated:
    """Comes before the original class. Its slot keeps `__dict__`, which is stored and hashed, as the original's."""

    __slots__ = ("_accelerator",)
    _accelerator: Accelerator

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        tokenizer = super().__new__(cls)
        tokenizer._accelerator = Accelerator(None)
        return tokenizer

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        # transformers reads the files differently for a class without an __init__ of its own.
        loader: Any = super() if _own_class(cls) is cls else _own_class(cls)
        return accelerated(loader.from_pretrained(*args, **kwargs), None)

    @property
    def acceleration(self) -> Acceleration:
        """The GPU that takes long inputs now, or the reason why none does, and how many calls it has taken."""
        if isinstance(self, GpuEncoding):
            return self._accelerator.status(self._tokenizer)
        return Acceleration(
            None, f"{type(self).__name__} does not encode as transformers 5.17's TokenizersBackend does", 0
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (_own_class(type(self)), self._accelerator.asked), _state(self)

    def __copy__(self) -> Self:
        return self._copied(lambda state: state, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copied(lambda state: copy.deepcopy(state, memo), memo)

    def _copied(self, copy_state: Any, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = blank(type(self), self._accelerator.asked)
        state = copy_state(_state(self))
        getattr(other, "__setstate__", vars(other).update)(state)
        if isinstance(self, GpuEncoding):
            other._accelerator.share(self._accelerator, self._tokenizer, other._tokenizer)
        return other


def _own_class(cls: type) -> Any:
    """The class that its name stands for: the original of one that we made, and any other itself."""
    return vars(cls).get("_original_class", cls)


def _state(tokenizer: Accelerated) -> Any:
    getstate: Any = type(tokenizer).__getstate__
    return vars(tokenizer) if getstate is object.__getstate__ else getstate(tokenizer)  # object's adds the slot


class GpuEncoding(TokenizersBackend):
    """Comes after the original class, so a model's own `_encode_plus` runs first and reaches this one by `super()`."""

    # A call for one token takes 20 µs, and passing its arguments on as **kwargs would add a tenth to that.
    def _encode_plus(
        self,
        text: Any,
        text_pair: Any = None,
        add_special_tokens: bool = True,
        padding_strategy: Any = PaddingStrategy.DO_NOT_PAD,
        truncation_strategy: Any = TruncationStrategy.DO_NOT_TRUNCATE,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_overflowing_tokens: bool = False,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        verbose: bool = True,
        split_special_tokens: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        arguments = (
            self, text, text_pair, add_special_tokens, padding_strategy, truncation_strategy, max_length, stride,
            is_split_into_words, pad_to_multiple_of, padding_side, return_tensors, return_token_type_ids,
            return_attention_mask, return_overflowing_tokens, return_special_tokens_mask, return_offsets_mapping,
            return_length, verbose, split_special_tokens,
        )  # fmt: skip
        if break_even.is_surely_short(text, text_pair):
            return _encode_on_cpu(*arguments, **kwargs)
        on_cpu = partial(_encode_on_cpu, *arguments, **kwargs)
        call = calls.Call(*arguments[3:])
        if _needs_encodings.get() or not calls.is_supported(call) or (rows := calls.long_rows(text, text_pair)) is None:
            return on_cpu()
        return self._accelerator.run(self._tokenizer, partial(calls.encode, self, call, rows), on_cpu)

    def tokenize(self, text: Any, pair: Any = None, add_special_tokens: bool = False, **kwargs: Any) -> list[str]:
        if type(self)._encode_plus is not GpuEncoding._encode_plus:
            return super().tokenize(text, pair, add_special_tokens, **kwargs)
        is_plain = type(text) is str and pair is None and add_special_tokens is False and not kwargs
        if is_plain and len(text) >= break_even.FIXED_COST and (rows := calls.long_rows(text, None)):
            on_cpu = partial(_tokenize_on_cpu, self, text)
            return self._accelerator.run(self._tokenizer, partial(calls.tokenize, self, rows), on_cpu)
        return _encode_on_cpu(self, text, pair, add_special_tokens, **kwargs).tokens()

    @wraps(TokenizersBackend.apply_chat_template)
    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("return_assistant_tokens_mask"):
            return super().apply_chat_template(*args, **kwargs)
        before = _needs_encodings.set(True)
        try:
            return super().apply_chat_template(*args, **kwargs)
        finally:
            _needs_encodings.reset(before)


def _tokenize_on_cpu(tokenizer: GpuEncoding, text: str) -> list[str]:
    return _encode_on_cpu(tokenizer, text, None, False).tokens()


def _defaults(function: Any) -> list[tuple[str, Any]]:
    return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]


def _has_the_known_method(original: Any) -> bool:
    """Another release of transformers could take other arguments, and a subclass could build its rows otherwise."""
    return (
        issubclass(original, TokenizersBackend)
        and original._convert_encoding is TokenizersBackend._convert_encoding
        and _defaults(_encode_on_cpu) == _defaults(GpuEncoding._encode_plus)
    )


@cache
def _subclass(original: Any) -> Any:
    """It has the original's name and module, which `save_pretrained` writes into its files."""
    bases: tuple[type, ...] = (Accelerated, original)
    if _has_the_known_method(original):
        bases = (Accelerated, GpuEncoding) if original is TokenizersBackend else (*bases, GpuEncoding)
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, bases, {**names, "_original_class": original})


def blank(original_class: Any, device: str | None) -> Any:
    subclass = original_class if issubclass(original_class, Accelerated) else _subclass(original_class)
    tokenizer = subclass.__new__(subclass)
    tokenizer._accelerator.asked = device
    return tokenizer


def accelerated(tokenizer: Any, device: Device) -> Any:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"tokenizer must be one of transformers' tokenizers, not {type(tokenizer).__name__}")
    asked = None if device is None else str(resolve_device(device))
    result = tokenizer
    if not isinstance(tokenizer, Accelerated) or asked not in (None, tokenizer._accelerator.asked):
        result = blank(type(tokenizer), asked)
        if isinstance(tokenizer, TokenizersBackend):
            memo = {id(tokenizer): result, id(tokenizer._tokenizer): backends.duplicate(tokenizer._tokenizer)}
            vars(result).update(copy.deepcopy(vars(tokenizer), memo))
        else:
            vars(result).update(vars(copy.deepcopy(tokenizer)))
    if isinstance(result, GpuEncoding):
        result._accelerator.update(result._tokenizer)
    return result
