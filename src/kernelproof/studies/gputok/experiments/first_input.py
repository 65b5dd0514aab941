"""The time from Python strings to a model's `input_ids` and `attention_mask` on the device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import tiktoken
import torch

from kernelproof.bpe.vocab import hub
from kernelproof.lab import Clock, Contender, Entries, Process, break_even, speedup, style
from kernelproof.lab.bench.tidy import fastest
from kernelproof.lab.bench.worker import Worker
from kernelproof.studies.gputok.experiments import cold_start
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import PAD_ID, TokenizerProvider, Tokenizers
from kernelproof.studies.gputok.reference import require
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import Batch, Prompt

FIRST_LOAD = f"{style.OURS}, first load"
_CACHES = "KERNELPROOF_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"  # NVRTC keeps its own in the last


class ModelInput(Encode[Prompt | Batch]):
    """Each library's quickest way, for one prompt or a batch."""

    operation = "encode"

    def texts(self, call: int) -> list[str]:
        given = self.workload.input(call)
        return [given] if isinstance(given, str) else given

    @cached_property
    def _padded(self) -> list[torch.Tensor]:
        rows = [torch.tensor(ids, dtype=torch.int64) for ids in self.source.ids(self.texts(0))]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return [pad(rows, padding_value=PAD_ID), pad(list(map(torch.ones_like, rows)))]

    def prepare(self, provider: TokenizerProvider) -> Any:
        return provider.model_input(self.tokenizer(provider), self.device)

    def check(self, provider: TokenizerProvider, call: Any) -> None:
        require(all(map(torch.equal, (tensor.cpu() for tensor in call(self.texts(0))), self._padded)))

    def contender(self, provider: TokenizerProvider, call: Any, clock: Clock | None = None) -> Contender:
        return Contender(call)  # on the wall clock, since every provider ends on the device

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        return super().time(entries, inputs=self.texts, **options)


def leads(samples: pd.DataFrame) -> pd.DataFrame:
    """For each vocabulary, our speed-up over the fastest other library."""
    rows = []
    for name, group in samples.groupby("vocabulary", sort=False):
        peer = fastest(group[(group["contender"] != style.OURS) & ~group["contender"].map(style.is_yours)])
        rows.append((name, peer, *speedup(group, style.OURS, peer)))
    return pd.DataFrame(rows, columns=["vocabulary", "fastest peer", "speedup", "low", "high"])


def level_from(samples: pd.DataFrame) -> pd.DataFrame:
    """The length from which ours stays level with each peer, or ahead."""
    peers = samples.loc[samples["contender"] != style.OURS, "contender"].unique()
    rows = [(peer, *break_even(samples, style.OURS, peer, "tokens")) for peer in peers]
    return pd.DataFrame(rows, columns=["peer", "tokens", "low", "high"])


def starts(sources: Sequence[Source], samples: int) -> pd.DataFrame:
    """New processes, up to the first result: one with empty caches, and then `samples` with the caches that it left.

    Ours all import torch at once, untimed, and then take turns. Hugging Face's library needs no torch and no cache.
    """
    rows = []
    with ExitStack() as stack:
        workers = {}
        for source in sources:
            scratch = stack.enter_context(TemporaryDirectory())
            process = Process(env={name: str(Path(scratch, name)) for name in _CACHES})
            workers[source] = [stack.enter_context(Worker(process)) for _ in range(1 + samples)]
        with ThreadPoolExecutor(len(sources) * (1 + samples)) as pool:
            list(pool.map(lambda worker: worker.call(exec, "import torch"), chain(*workers.values())))
        for source in sources:
            (method, name), (expected,) = _way_to_load(source), source.ids([cold_start.GREETING])
            for contender, worker in zip([FIRST_LOAD, *[style.OURS] * samples], workers[source], strict=True):
                with worker:
                    seconds, ids = worker.call(cold_start.first_result, method, name, str(source.device))
                require(ids == expected)
                rows.append((source.name, contender, method, seconds))
            with Worker() as worker:
                seconds = worker.call(cold_start.first_result_of_tokenizers, str(source.file))
            rows.append((source.name, Tokenizers.name, "from_file", seconds))
    return pd.DataFrame(rows, columns=["vocabulary", "contender", "call", "seconds"])


def _way_to_load(source: Source) -> tuple[str, str]:
    """Tokenizer's method and its argument. A hub name gives way to its folder, so that no request is timed."""
    if source.pretrained is None and source.name in tiktoken.list_encoding_names():
        return "from_tiktoken", source.name
    return "from_pretrained", str(source.file.parent if source.file.name == hub.FILE_NAME else source.file)
