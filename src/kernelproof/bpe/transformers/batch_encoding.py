"""A batch's ids as a model's input. The host plans the rows, and an encoder fills them on its device."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from kernelproof._utils.validation import check_flag
from kernelproof.bpe.conventions import Part
from kernelproof.bpe.transformers.padding import Counts, PaddingRules

OUTPUTS = ("input_ids", "token_type_ids", "attention_mask", "special_tokens_mask", "offset_mapping")
_ARGUMENTS = [f"return_{name}".replace("offset_", "offsets_") for name in OUTPUTS]
ONE_TOKEN, PADDING = -1, -2  # in place of a part's text, as in `kernels/pad_rows.cuh`


class BatchEncoding(dict[str, Any]):
    """As in transformers, its keys are attributes too, and `**` passes it to a model."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device: str | int | torch.device, *, non_blocking: bool = False) -> Self:
        for name, value in self.items():
            if isinstance(value, torch.Tensor):
                self[name] = value.to(device=device, non_blocking=non_blocking)
        return self


def chosen_outputs(wanted: Sequence[bool | None], usual: Sequence[str]) -> list[str]:
    """`wanted` goes with OUTPUTS, and None leaves the choice to the model."""
    for argument, asked in zip(_ARGUMENTS, wanted, strict=True):
        if asked is not None and type(asked) is not bool:
            check_flag(argument, asked)
    return [name for name, asked in zip(OUTPUTS, wanted, strict=True) if (name in usual if asked is None else asked)]


class RowLayout:
    """`firsts` and `counts` say which ids are kept: a line for the first texts, and with pairs one for the second."""

    def __init__(self, id_starts: Counts, template: Sequence[Part], padding: PaddingRules, pad_id: int) -> None:
        parts = [(ONE_TOKEN if part.text is None else part.text, part.token, part.type_id) for part in template]
        template_tokens = sum(part.text is None for part in template)
        starts = id_starts[:-1].reshape(len(template) - template_tokens, -1)
        sizes = id_starts[1:].reshape(starts.shape) - starts
        self.counts = padding.kept(sizes, template_tokens)
        self.firsts = starts + sizes - self.counts if padding.truncates_left else starts
        self.lengths = padding.padded(self.counts.sum(axis=0) + template_tokens)
        self.row_starts = np.concatenate([[0], self.lengths.cumsum()])
        self.size = int(self.row_starts[-1])
        self.parts = [(PADDING, pad_id, 0), *parts] if padding.pads_left else [*parts, (PADDING, pad_id, 0)]

    def packed(self) -> Counts:
        return np.concatenate([self.row_starts, self.firsts, self.counts, self.parts], axis=None)

    def fill_on_cpu(
        self, ids: torch.Tensor, token_offsets: torch.Tensor | None, names: Sequence[str]
    ) -> list[torch.Tensor]:
        """The outputs with these names, their rows end to end."""
        texts, tokens, type_ids = np.array(self.parts).T
        sizes, firsts = (np.where(texts >= 0, table[texts.clip(0)].T, 1) for table in (self.counts, self.firsts))
        sizes[:, texts == PADDING] += (self.lengths - sizes.sum(axis=1))[:, None]
        sizes, firsts = sizes.ravel(), firsts.ravel()
        part = np.tile(np.arange(len(texts)), len(self.lengths)).repeat(sizes)
        is_text = texts[part] >= 0
        sources = (np.arange(self.size) + (firsts + sizes - sizes.cumsum()).repeat(sizes))[is_text]
        input_ids, offsets = tokens[part], np.zeros((self.size, 2), np.int64)
        input_ids[is_text] = ids.numpy()[sources]
        if token_offsets is not None:
            offsets[is_text] = token_offsets.numpy()[sources]
        outputs = dict(
            zip(OUTPUTS, (input_ids, type_ids[part], texts[part] != PADDING, ~is_text, offsets), strict=True)
        )
        return [torch.from_numpy(outputs[name]).long() for name in names]

    def result(
        self, flat: dict[str, torch.Tensor], kind: str | None, is_batch: bool, with_length: bool
    ) -> BatchEncoding:
        """`kind` is `return_tensors`."""
        if kind is None:
            rows = {name: self._as_lists(values) for name, values in flat.items()}
            result = BatchEncoding(rows if is_batch else {name: values[0] for name, values in rows.items()})
        else:
            shape = self._rectangle()
            result = BatchEncoding({name: values.view(*shape, *values.shape[1:]) for name, values in flat.items()})
        if with_length:
            lengths = torch.from_numpy(self.lengths)
            result["length"] = lengths.to(flat["input_ids"].device) if kind else lengths.tolist()
        return (
            BatchEncoding({name: values.cpu().numpy() for name, values in result.items()}) if kind == "np" else result
        )

    def _as_lists(self, flat: torch.Tensor) -> list[list[Any]]:
        values = flat.cpu().numpy()
        rows = [values[start:end].tolist() for start, end in pairwise(self.row_starts.tolist())]
        return rows if flat.ndim == 1 else [list(map(tuple, row)) for row in rows]

    def _rectangle(self) -> tuple[int, int]:
        width = int(self.lengths.max(initial=0))
        if self.size != len(self.lengths) * width:
            raise ValueError(
                f"the rows have from {self.lengths.min():,} to {width:,} tokens, so they make no tensor: "
                "pass padding=True, or truncation=True too if they are padded to max_length"
            )
        return len(self.lengths), width
