"""How long one call takes, from a Python string. The other experiments build on `Encode`."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from kernelproof.lab import Benchmark, Clock, Contender, Entries, Mismatch, Row, Suite, style
from kernelproof.lab.bench.host import usable_cores
from kernelproof.lab.bench.timing import FEW_SAMPLES, MIN_SAMPLES
from kernelproof.studies.gputok import stress
from kernelproof.studies.gputok.providers import TokenizerProvider
from kernelproof.studies.gputok.reference import require
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import PAPER_TOKENS, Prompt, Text

UNSEEN, PAUSED = "unseen text", "after a pause"
PAUSE_SECONDS = 0.05

T = TypeVar("T", bound=Text)


def load_ahead(suite: Suite, sources: Sequence[Source]) -> None:
    """Side by side, since a peer can take seconds for each. A failure is met again, and reported, by the check."""
    peers = [provider for provider in suite.providers.values() if provider.loads_without_gil]
    with ThreadPoolExecutor(usable_cores()) as pool:
        for source, peer in product(sources, peers):
            _ = source.plain_file  # here, or two threads would convert it
            pool.submit(source.loaded, peer.make)


class Encode(Benchmark[T]):
    """A peer with other ids than the vocabulary's own library is left out, unless `strict` is off.

    Ours and the reader's are always checked.
    """

    def __init__(self, workload: T, device: torch.device, seed: int, strict: bool = True) -> None:
        super().__init__(workload, device, seed)
        self.source, self.strict = workload.source, strict

    @cached_property
    def expected(self) -> list[int]:
        return self.source.ids([self.workload.input(0)])[0]

    def tokenizer(self, provider: TokenizerProvider) -> Any:
        return self.source.loaded(provider.make)

    def prepare(self, provider: TokenizerProvider) -> Any:
        return partial(provider.encode, self.tokenizer(provider), self.workload.content)

    def check(self, provider: TokenizerProvider, call: Any) -> Row | None:
        if self.strict or provider.name.startswith(style.OURS) or style.is_yours(provider.name):
            ids = provider.ids(self.tokenizer(provider), text := self.workload.input(0))
            if provider.exact:
                require(ids == self.expected)
            elif not self.decodes(ids, text):
                raise Mismatch("its ids do not decode to the text")
        return None

    def decodes(self, ids: list[int], text: str) -> bool:
        return self.source.ours.decode_bytes(ids) == text.encode()

    def on_device(self, data: bytes) -> torch.Tensor:
        return torch.tensor(np.frombuffer(data, np.uint8), device=self.device)


class Latency(Encode[Prompt]):
    """Word caches have seen the text before, which is their best case. The judged length gets more samples."""

    operation = "encode"

    @cached_property
    def expected(self) -> list[int]:
        return self.workload.ids.tolist()

    def prepare(self, provider: TokenizerProvider) -> Any:
        return partial(provider.encode, self.tokenizer(provider))

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        options.setdefault("at_least", MIN_SAMPLES if self.workload.tokens == PAPER_TOKENS else FEW_SAMPLES)
        return super().time(entries, inputs=self.workload.input, **options)


class OtherVocabulary(Latency):
    """In a notebook where the reader's function is for GPT-2."""

    operation = ""


class Cold(Latency):
    """Each side's bad case, which is added to its name: for ours an idle machine, for a peer an empty word cache."""

    operation = ""  # a function's cache cannot be emptied from here

    def contender(self, provider: TokenizerProvider, call: Any, clock: Clock | None = None) -> Contender:
        other_text = (stress.source_code(4) * 2)[: len(self.workload.input(0))]

        def fresh() -> Any:
            new = provider.make(self.source)
            for _ in range(3):  # a text as long, so that threads and their tables are ready and only the words are new
                provider.encode(new, other_text)
            return new

        def rested() -> Any:
            time.sleep(PAUSE_SECONDS)
            return self.tokenizer(provider)

        return Contender(provider.encode, provider.clock, rested if provider.name == style.OURS else fresh)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        renamed = {f"{name}, {PAUSED if name == style.OURS else UNSEEN}": entry for name, entry in entries.items()}
        return super().time(renamed, **options)
