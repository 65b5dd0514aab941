"""Where the time of the paper's design goes: kernels, allocation, copies, and the host's own work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from kernelproof.bpe import reference
from kernelproof.lab import Clock, Contender, Entries, Estimate, Run, median, ratio, style
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.bench.worker import Worker
from kernelproof.studies.gputok.design.rebuild import SEQUENCE_BYTES
from kernelproof.studies.gputok.experiments import cold_start
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import TokenizerProvider
from kernelproof.studies.gputok.reference import require
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import Prompt, Text

API_PARTS = ["kernels", "allocation", "copies"]
FROM_STR, FROM_BYTES, ON_GPU = "from a str", "from bytes", "already on the GPU"


class ApiTime(Encode[Prompt]):
    """For the paper's design. Each sample also gets its milliseconds inside CUDA calls, by kind."""

    def prepare(self, provider: TokenizerProvider) -> list[dict[str, float]]:
        return []  # gets a row for each call

    def contender(self, provider: TokenizerProvider, api_ms: Any, clock: Clock | None = None) -> Contender:
        tokenizer = self.tokenizer(provider)

        def call(text: str) -> list[int]:
            ids = provider.encode(tokenizer, text)
            api_ms.append(dict(tokenizer.api_ms))
            return ids

        return Contender(call)

    def last_calls(self, provider: TokenizerProvider, api_ms: Any, count: int) -> pd.DataFrame:
        return pd.DataFrame(api_ms[-count:])

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        samples = super().time(entries, inputs=self.workload.input, **options)
        return join(
            rows.reset_index(drop=True).join(entries[str(name)].apply(ApiTime.last_calls, len(rows)))
            for name, rows in samples.groupby("contender", sort=False)
        )


class Stages(Encode[Text]):
    """For ours: the same text from further and further along its way, so the differences are each step's cost."""

    def prepare(self, provider: TokenizerProvider) -> Callable[[], Any]:
        data = self.workload.content.encode()  # and from it a new str, whose UTF-8 tiktoken has not cached
        forms = {FROM_STR: data.decode(), FROM_BYTES: data, ON_GPU: self.on_device(data)}
        return partial(provider.encode, self.tokenizer(provider), forms[provider.variant])

    def check(self, provider: TokenizerProvider, call: Any) -> None:
        require(call().tolist() == self.expected)

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        calls = {name: entry.contender() for name, entry in entries.items()}
        alone = Contender(self.workload.content.encode().decode().encode, "host")
        return self.measure(calls | {"str.encode alone, on the CPU": alone}, **options)


def work(source: Source, text: str) -> pd.DataFrame:
    """Merges that wait for each other, and table lookups, estimated on the CPU for an average stretch of the text."""
    pieces = [piece.encode() for piece in reference.split(text)]
    size, tokens = sum(map(len, pieces)), len(source.ids([text])[0])
    merges_in = {piece: len(piece) - len(reference.merge(piece, source.ours.vocabulary.ranks)) for piece in set(pieces)}
    misses = [piece for piece in pieces if piece not in source.ours.vocabulary.ranks]
    rounds = (size - tokens) / size * min(size, SEQUENCE_BYTES)
    # Each round looks up every pair inside a piece; their number falls evenly from the first round to the last.
    paper_lookups = rounds * ((size + tokens) / 2 - len(pieces)) / size
    our_lookups = (len(pieces) + sum(len(piece) - 1 + 2 * merges_in[piece] for piece in misses)) / size
    our_rounds = max((merges_in[piece] for piece in misses), default=0)
    rows = [(style.DESIGN, rounds, paper_lookups), (style.OURS, our_rounds, our_lookups)]
    return pd.DataFrame(rows, columns=["contender", "rounds in sequence", "look-ups per byte"])


def first_allocation_ms(run: Run) -> float:
    with Worker() as worker:
        return 1e3 * worker.call(cold_start.first_allocation, run.device.index)


def gain(samples: pd.DataFrame, slower: str, faster: str, of: str) -> Estimate:
    return ratio(*(samples.loc[samples["contender"] == name, of] for name in (slower, faster)))


def allocation_share(samples: pd.DataFrame) -> Estimate:
    calls = samples[samples["contender"] == style.DESIGN]
    return median(calls["allocation"] / calls[API_PARTS].sum(axis=1))
