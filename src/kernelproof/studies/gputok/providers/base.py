"""What a tokenizer's provider offers, with a reader's function and ours."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof._utils.arrays import as_tensor
from kernelproof.lab import Clock, Mismatch, Process, Provider, style
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import PAPER_TOKENS, Prompt, Text

Inputs: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # input_ids and attention_mask
Flat: TypeAlias = tuple[NDArray[Any], NDArray[Any]]  # ids end to end, and the number for each text

PAD_ID = 0


class TokenizerProvider(Provider):
    """`make` and `encode` are enough for parity and latency. Timed calls return whatever the library does.

    `variant` follows the name, and tells a benchmark which of its inputs or conditions to use.
    """

    clock: Clock = "host"
    exact = True  # or else its ids need only decode to the text
    loads_without_gil = False  # so several vocabularies can load at once
    longest_prompt = math.inf  # in tokens, for a library that would take seconds per call
    bulk_bytes = math.inf  # the same in bulk, which still leaves a document or more for each core

    def __init__(self, name: str | None = None, *, variant: str = "", process: Process | None = None) -> None:
        super().__init__(", ".join(filter(None, [name or self.name, variant])), process=process)
        self.variant = variant

    @staticmethod
    def from_functions(  # type: ignore[override]
        name: str, *, encode: Callable[[str], Any], encode_batch: Callable[[list[str]], Any] | None = None
    ) -> "Yours":
        return Yours(name, encode, encode_batch)

    def supports(self, workload: Text) -> bool:
        return not isinstance(workload, Prompt) or workload.tokens <= self.longest_prompt

    @staticmethod
    def make(source: Source) -> Any:
        """A new tokenizer, which the methods below are given."""
        raise NotImplementedError

    def encode(self, tokenizer: Any, text: Any) -> Any:
        raise NotImplementedError

    def ids(self, tokenizer: Any, text: str) -> list[int]:
        """For checking only."""
        ids = self.encode(tokenizer, text)
        return ids if isinstance(ids, list) else ids.tolist()

    def encode_batch(self, tokenizer: Any, texts: list[Any]) -> Any:
        """On all cores."""
        raise NotImplementedError

    def flatten(self, output: Any) -> Flat:
        """What `encode_batch` returned."""
        lengths = np.array(list(map(len, output)))
        return np.fromiter(chain.from_iterable(output), np.int32, lengths.sum()), lengths

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        return self.flatten(self.encode_batch(tokenizer, texts))

    def model_input(self, tokenizer: Any, device: torch.device) -> Callable[[list[str]], Inputs]:
        """The ids go up unpadded, and torch pads them there."""
        return lambda texts: _pad(*self.encode_flat(tokenizer, texts), device)


class Yours(TokenizerProvider):
    """A reader's `encode(text)`, which returns ids as a list, an array or a tensor on any device.

    `encode_batch(texts)` returns those for each text. Without it, the texts of a list are encoded one by one.
    """

    clock, bulk_bytes = "wall", 16e6

    def __init__(
        self, name: str, encode: Callable[[str], Any], encode_batch: Callable[[list[str]], Any] | None
    ) -> None:
        super().__init__(name)
        self._encode, self._encode_batch = encode, encode_batch or (lambda texts: list(map(encode, texts)))

    @staticmethod
    def make(source: Source) -> Any:
        return source.ours.vocabulary

    def encode(self, tokenizer: Any, text: str) -> Any:
        return self._encode(text)

    def ids(self, tokenizer: Any, text: str) -> list[int]:
        """They may be decoded or go to a model, so they must at least be tokens."""
        ids = _as_ids(self._encode(text)).tolist()
        if unknown := set(ids) - tokenizer.bytes_of.keys():
            raise Mismatch(f"it returned the id {min(unknown)}, which is no token")
        if text and not ids:
            raise Mismatch("it returned no ids")
        return ids

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return self._encode_batch(texts)

    def flatten(self, output: Any) -> Flat:
        ids, lengths = self._joined(output)
        return ids.cpu().numpy(), lengths

    def model_input(self, tokenizer: Any, device: torch.device) -> Callable[[list[str]], Inputs]:
        """Ids that are on the device stay there."""
        return lambda texts: _pad(*self._joined(self._encode_batch(texts)), device)

    @staticmethod
    def _joined(output: Any) -> tuple[torch.Tensor, NDArray[Any]]:
        rows = list(map(_as_ids, output))
        return torch.cat(rows), np.array(list(map(len, rows)))


class Transformers(TokenizerProvider):
    """transformers' call, which the paper times."""

    name = style.HUGGING_FACE
    longest_prompt: float = PAPER_TOKENS

    @staticmethod
    def make(source: Source) -> Any:
        return source.load_transformers()

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def model_input(self, tokenizer: Any, device: torch.device) -> Callable[[list[str]], Inputs]:
        def call(texts: list[str]) -> Inputs:
            options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "verbose": False}
            inputs = tokenizer(texts, return_tensors="pt", **options)
            return inputs["input_ids"].to(device), inputs["attention_mask"].to(device)

        tokenizer.pad_token_id = PAD_ID
        return call


class Ours(Transformers):
    """It has transformers' call too, and leaves its ids on the device."""

    name, clock, longest_prompt = style.OURS, "wall", math.inf

    @staticmethod
    def make(source: Source) -> Any:
        return source.ours

    def encode(self, tokenizer: Any, text: Any) -> Any:
        return tokenizer.encode_to_tensor(text)

    def encode_batch(self, tokenizer: Any, texts: list[Any]) -> Any:
        return tokenizer.encode_batch_to_tensor(texts)[0]


class OursToList(Ours):
    name, needs_gpu = f"{style.OURS} (to a list)", True

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text)


def _as_ids(output: Any) -> torch.Tensor:
    ids = torch.as_tensor(output) if hasattr(output, "__cuda_array_interface__") else output
    ids = ids if isinstance(ids, torch.Tensor) else np.asarray(ids)
    if isinstance(ids, np.ndarray) and (ids.dtype.kind in "iu" or not ids.size):
        ids = torch.from_numpy(ids.astype(np.int64))
    if not isinstance(ids, torch.Tensor) or ids.ndim != 1 or ids.is_floating_point():
        raise Mismatch("it must return a flat list, array or tensor of whole numbers for each text")
    return ids


def upload(ids: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor):
        ids = as_tensor(ids.view(np.int32) if ids.dtype == np.uint32 else ids, "ids")
    return ids.to(device)


def attention_mask(lengths: NDArray[Any], width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device) < torch.from_numpy(lengths).to(device)[:, None]


def _pad(ids: NDArray[Any] | torch.Tensor, lengths: NDArray[Any], device: torch.device) -> Inputs:
    flat = upload(ids, device).long()
    if len(lengths) == 1:
        return flat[None], torch.ones_like(flat)[None]
    mask = attention_mask(lengths, int(lengths.max()), device)
    return torch.full(mask.shape, PAD_ID, device=device).masked_scatter_(mask, flat), mask.long()
