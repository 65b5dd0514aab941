"""Every tokenizer that the notebooks compare, behind the calls that suit each best."""

import math
import os
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof._utils.arrays import as_tensor
from kernelproof.gpu.device import resolve_device
from kernelproof.lab import Clock, Process, Provider, style
from kernelproof.studies.gputok.design import released
from kernelproof.studies.gputok.design.rebuild import Allocation, Kernel, PaperTokenizer
from kernelproof.studies.gputok.experiments import streaming_process
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import PAPER_TOKENS, PLAIN, Prompt, Text

Inputs: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # input_ids and attention_mask
Flat: TypeAlias = tuple[NDArray[Any], NDArray[Any]]  # ids end to end, and the number for each text

PAD_ID = 0


class TokenizerProvider(Provider):
    """`make` and `encode` are enough for parity and latency. Timed calls return whatever the library does.

    `variant` follows the name, and tells a benchmark which of its inputs or conditions to use.
    """

    clock: Clock = "host"
    longest_prompt = math.inf  # in tokens, for a library that would take seconds per call
    bulk_bytes = math.inf  # the same in bulk, which still leaves a document or more for each core

    def __init__(self, name: str | None = None, *, variant: str = "", process: Process | None = None) -> None:
        super().__init__(", ".join(filter(None, [name or self.name, variant])), process=process)
        self.variant = variant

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


class Design(TokenizerProvider):
    """Our rebuild of the paper's kernels."""

    clock, needs_gpu = "wall", True
    departure = "the design is our rebuild, which adds GPT-2's split and runs the byte encoder on the GPU"

    def __init__(self, name: str = style.DESIGN, kernel: Kernel = "optimised", allocation: Allocation = "driver"):
        super().__init__(name)
        self.kernel, self.allocation = kernel, allocation

    @staticmethod
    def make(source: Source) -> Any:
        return PaperTokenizer(source.ours.vocabulary, resolve_device(source.device))

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text, self.kernel, self.allocation)


class Unsplit(TokenizerProvider):
    """A CPU model of the released code's first short cuts: no split, and a cut every so many bytes."""

    def __init__(self, cut_every: int | None = None) -> None:
        super().__init__(f"no split, cut every {cut_every:,} bytes" if cut_every else "no split")
        self.cut_every = cut_every

    make = staticmethod(Ours.make)

    def encode(self, tokenizer: Any, text: str) -> Any:
        return released.encode_unsplit(text, tokenizer.vocabulary, self.cut_every)


class ReleasedRule(TokenizerProvider):
    """A CPU model of all three short cuts."""

    name, make = "the released code's rule", staticmethod(Ours.make)

    def encode(self, tokenizer: Any, text: str) -> Any:
        return released.encode_as_released(text, tokenizer.vocabulary)


class Tiktoken(TokenizerProvider):
    name, bulk_bytes = style.TIKTOKEN, 16e6

    def supports(self, workload: Text) -> bool:
        return workload.source.encoding is not None

    @staticmethod
    def make(source: Source) -> Any:
        return source.encoding

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_ordinary(text)

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_ordinary_batch(texts, num_threads=os.cpu_count() or 1)


class TiktokenToArray(Tiktoken):
    """Its quickest calls, for where no list is wanted."""

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_to_numpy(text, disallowed_special=())

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        if len(texts) == 1:
            return (ids := self.encode(tokenizer, texts[0])), np.array([len(ids)])
        return self.flatten(tokenizer.encode_ordinary_batch(texts, num_threads=4))  # more only contend for the GIL


class Tokenizers(TokenizerProvider):
    """The quickest call of the Rust library beneath transformers, which works out no offsets."""

    name, longest_prompt, bulk_bytes = f"{style.HUGGING_FACE} (backend)", PAPER_TOKENS, 4e6

    @staticmethod
    def make(source: Source) -> Any:
        return source.load_backend()

    def encode(self, tokenizer: Any, text: str) -> Any:
        return self.encode_batch(tokenizer, [text])[0].ids

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    def flatten(self, output: Any) -> Flat:
        return super().flatten([row.ids for row in output])


class Gigatoken(TokenizerProvider):
    name, requires = style.GIGATOKEN, ("gigatoken",)

    @staticmethod
    def make(source: Source) -> Any:
        import gigatoken

        return gigatoken.Tokenizer(str(source.plain_file))

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text)

    def encode_batch(self, tokenizer: Any, texts: list[Any]) -> Any:
        return tokenizer.encode_batch(texts)

    def flatten(self, output: Any) -> Flat:
        layout = output.layout
        return layout.content.data, np.diff(layout.offsets.data)

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        if len(texts) == 1:
            return (ids := tokenizer.encode(texts[0])), np.array([len(ids)])
        return super().encode_flat(tokenizer, texts)


class GigatokenPadded(Gigatoken):
    name = f"{style.GIGATOKEN} (its own padding)"

    def supports(self, workload: Text) -> bool:
        return not isinstance(workload, Prompt)

    def model_input(self, tokenizer: Any, device: torch.device) -> Callable[[list[str]], Inputs]:
        def call(texts: list[str]) -> Inputs:
            ids, lengths = tokenizer.encode_batch_padded(texts, PAD_ID)
            return _upload(ids, device).long(), _mask(lengths, ids.shape[1], device).long()

        return call


class Fastokens(TokenizerProvider):
    name, requires, bulk_bytes = style.FASTOKENS, ("fastokens",), 64e6

    @staticmethod
    def make(source: Source) -> Any:
        import fastokens

        return fastokens.Tokenizer.from_file(str(source.plain_file))

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_batch_flat([text])

    def ids(self, tokenizer: Any, text: str) -> list[int]:
        return self.encode_flat(tokenizer, [text])[0].tolist()

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_batch_flat(texts)

    def flatten(self, output: Any) -> Flat:
        ids, offsets = output
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))


class ShardWriter(Provider):
    """Turns a file into shards. `program` runs in a fresh interpreter, so its module should import little."""

    program: Callable[..., Callable[[], object]]


class OursToShards(ShardWriter):
    name, program = style.OURS, staticmethod(streaming_process.ours)


class GigatokenWholeFile(ShardWriter):
    name, requires = f"{style.GIGATOKEN}, whole file", ("gigatoken",)
    program = staticmethod(streaming_process.gigatoken_whole)


class GigatokenInParts(ShardWriter):
    name, requires = f"{style.GIGATOKEN}, in parts", ("gigatoken",)
    program = staticmethod(streaming_process.gigatoken_in_parts)

    def supports(self, workload: Text) -> bool:
        return workload.kind == PLAIN


def _upload(ids: NDArray[Any], device: torch.device) -> torch.Tensor:
    return as_tensor(ids.view(np.int32), "ids").to(device)


def _mask(lengths: NDArray[Any], width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device) < torch.from_numpy(lengths).to(device)[:, None]


def _pad(ids: NDArray[Any], lengths: NDArray[Any], device: torch.device) -> Inputs:
    flat = _upload(ids, device).long()
    if len(lengths) == 1:
        return flat[None], torch.ones_like(flat)[None]
    mask = _mask(lengths, int(lengths.max()), device)
    return torch.full(mask.shape, PAD_ID, device=device).masked_scatter_(mask, flat), mask.long()
