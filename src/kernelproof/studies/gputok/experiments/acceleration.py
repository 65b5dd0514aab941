"""`accelerate` beside the transformers tokenizer that it wraps."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from kernelproof.lab import Clock, Contender, Entries, Row, Run, speedups
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import Accelerated, TokenizerProvider, Wrapped
from kernelproof.studies.gputok.reference import require
from kernelproof.studies.gputok.vocabularies import SMOLLM, Source, available
from kernelproof.studies.gputok.workloads import CHAT, LISTS, TENSORS, Call

PROVIDERS = Accelerated.name, Wrapped.name

_CALLS: dict[str, Callable[[Any, Any, torch.device], Any]] = {
    LISTS: lambda tokenizer, text, _: tokenizer(text),
    TENSORS: lambda tokenizer, text, device: tokenizer(text, return_tensors="pt").to(device),
    CHAT: lambda tokenizer, messages, device: tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device),
}


def chat_model(run: Run, name: str | None) -> Sequence[Source]:
    """The one that is named or else SmolLM2, or none if that cannot be fetched."""
    try:
        sources = available(run, [name] if name else [], [SMOLLM], None, required=False)
    except ValueError as error:
        raise ValueError(str(error).replace("vocabularies:", "chat_model:", 1)) from None
    if name and not (sources[0].pretrained and sources[0].loaded(Wrapped.make).chat_template):
        raise ValueError(f"chat_model: {name} has no chat template")
    return sources


class SameCall(Encode[Call]):
    """Both get the same line of a script, and must return the same."""

    def prepare(self, provider: TokenizerProvider) -> Callable[[Any], Any]:
        call, tokenizer, device = _CALLS[self.workload.kind], self.tokenizer(provider), self.device
        return lambda given: call(tokenizer, given, device)

    @cached_property
    def _wanted(self) -> Any:
        return self.prepare(Wrapped())(self.workload.input(0))

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        if provider.name != Wrapped.name:
            require(_described(call(self.workload.input(0))) == _described(self._wanted))
        return {"ids": torch.as_tensor(self._wanted["input_ids"]).numel()}

    def contender(self, provider: TokenizerProvider, call: Any, clock: Clock | None = None) -> Contender:
        """Lists are complete when they are returned, and a wait for the GPU would only dilute the ratio."""
        return Contender(call, "host" if self.workload.kind == LISTS else "wall")

    def time(self, entries: Entries, **options: Any) -> pd.DataFrame:
        return super().time(entries, inputs=self.workload.input, **options)


def _described(encoding: Any) -> list[tuple[Any, ...]]:
    return [
        (key, value.dtype, value.device, value.tolist()) if isinstance(value, torch.Tensor) else (key, value)
        for key, value in encoding.items()
    ]


def relative_times(samples: pd.DataFrame) -> pd.DataFrame:
    """Our time over the wrapped tokenizer's, with its interval, for each call and length."""
    table = speedups(samples, Accelerated.name, ["call", "tokens"])  # the wrapped one's speed-up is just that
    return table.drop(columns="contender").rename(columns={"speedup": "ratio"})


def side_by_side(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each length. For each call, the wrapped tokenizer's milliseconds and our time relative to them."""
    wrapped = samples[samples["contender"] == Wrapped.name].groupby(["call", "tokens"])["seconds"].median()
    columns = {}
    for call, rows in relative_times(samples).set_index("tokens").groupby("call", sort=False):
        columns[f"{call}: {Wrapped.name}, ms"] = 1e3 * wrapped[call]
        columns[f"{call}: our time"] = rows.apply("{0.ratio:.3g}× [{0.low:.3g}, {0.high:.3g}]".format, axis=1)
    return pd.DataFrame(columns).rename_axis("tokens")
