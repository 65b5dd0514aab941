"""A transformers tokenizer as a script would load it, with and without `accelerate`."""

from typing import Any

import kernelproof
from kernelproof.lab import style
from kernelproof.studies.gputok.providers.base import TokenizerProvider
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import Call, Text


class Wrapped(TokenizerProvider):
    name, look = "transformers", style.LOOKS[style.HUGGING_FACE]

    def supports(self, workload: Text) -> bool:
        return isinstance(workload, Call)

    @staticmethod
    def make(source: Source) -> Any:
        from transformers import AutoTokenizer

        # Without the model's limit, or it would warn of the long texts.
        return AutoTokenizer.from_pretrained(source.pretrained, model_max_length=None)


class Accelerated(Wrapped):
    """It wraps a tokenizer of its own, so that neither warms the other's word cache."""

    name, look = f"{style.OURS} (accelerate)", style.LOOKS[style.OURS]

    @staticmethod
    def make(source: Source) -> Any:
        return kernelproof.accelerate(Wrapped.make(source), device=source.device)
