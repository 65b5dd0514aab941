"""The reference, behind the same calls as the GPU encoder."""

from collections.abc import Collection, Sequence
from itertools import accumulate, chain

import torch

from kernelproof.bpe import reference, texts
from kernelproof.bpe.texts import Text
from kernelproof.bpe.vocabulary import Vocabulary


class CpuEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> torch.Tensor:
        return torch.tensor(self.encode_to_list(text, allowed, disallowed), dtype=torch.int32, device="cpu")

    def encode_to_list(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> list[int]:
        return self._ids(text, None, allowed, disallowed)

    def encode_batch(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = [self._ids(text, index, allowed, disallowed) for index, text in enumerate(batch)]
        ids = torch.tensor(list(chain.from_iterable(rows)), dtype=torch.int32, device="cpu")
        return ids, torch.tensor([0, *accumulate(map(len, rows))], device="cpu")

    def _ids(self, text: Text, index: int | None, allowed: Collection[str], disallowed: Collection[str]) -> list[int]:
        data = texts.on_host(text)
        try:
            string = data.decode()
        except UnicodeDecodeError as error:
            raise texts.not_utf8(error.start, index) from None
        texts.refuse_any_of(disallowed, data, index)
        special_tokens = {token: self._vocabulary.special_tokens[token] for token in allowed}
        return reference.encode(string, self._vocabulary.ranks, special_tokens)
