"""Lays a batch's ids out as a model's input, on the device that they are on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from kernelproof.bpe.conventions import Part
from kernelproof.bpe.shaping import Counts, Shape


class ModelInput(dict[str, Any]):
    """Like transformers' BatchEncoding: its keys are attributes too, and `**` passes it to a model."""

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


class Layout:
    """The rows end to end, as runs: padding, the template's tokens, and stretches of the texts' ids.

    The host plans the runs, a few for each row, and the device expands them. With pairs, all first texts come first.
    """

    def __init__(
        self, ids: torch.Tensor, id_starts: Counts, template: Sequence[Part], shape: Shape, pad_id: int
    ) -> None:
        texts_a_row = 1 + max(part.text or 0 for part in template)
        sizes = np.diff(id_starts).reshape(texts_a_row, -1)
        kept = shape.kept(sizes, sum(part.text is None for part in template))
        self.first_tokens = id_starts[:-1].reshape(sizes.shape) + (sizes - kept) * shape.truncates_left
        padding = Part(token=pad_id)
        parts = [padding, *template] if shape.pads_left else [*template, padding]
        pad_column = 0 if shape.pads_left else -1

        plan = np.zeros((6, sizes.shape[1], len(parts)), np.int64)
        ends, is_text, sources, tokens, attended, type_ids = plan
        for column, part in enumerate(parts):
            if part.text is not None:
                ends[:, column], sources[:, column] = kept[part.text], self.first_tokens[part.text]
                is_text[:, column] = 1
            elif part is not padding:
                ends[:, column] = 1
        tokens[:], type_ids[:] = [part.token for part in parts], [part.type_id for part in parts]
        attended[:] = [part is not padding for part in parts]
        ends[:, pad_column] = shape.pads(ends.sum(axis=1))
        self.lengths: Counts = ends.sum(axis=1)
        sources += ends
        ends[:] = ends.cumsum().reshape(ends.shape)
        sources -= ends  # now what to add to a place in the run

        self._ids = ids
        self._plan = torch.from_numpy(plan.reshape(len(plan), -1)).to(ids.device)
        places = torch.arange(int(self.lengths.sum()), device=ids.device)
        self._runs = torch.searchsorted(self._plan[0], places, right=True)
        self._is_text = self._of_runs(1).bool()
        self._sources = places.add_(self._of_runs(2)).mul_(self._is_text)

    def input_ids(self) -> torch.Tensor:
        return self._from_texts(self._ids, self._of_runs(3))

    def attention_mask(self) -> torch.Tensor:
        return self._of_runs(4)

    def token_type_ids(self) -> torch.Tensor:
        return self._of_runs(5)

    def special_tokens_mask(self) -> torch.Tensor:
        return (~self._is_text).long()

    def offset_mapping(self, spans: torch.Tensor) -> torch.Tensor:
        return torch.stack([self._from_texts(side, torch.zeros_like(self._runs)) for side in spans.T], dim=1)

    def result(self, flat: dict[str, torch.Tensor], kind: str | None, is_batch: bool, with_length: bool) -> ModelInput:
        """`kind` is `return_tensors`."""
        rows = {name: self._as_rows(values, kind) for name, values in flat.items()}
        result = ModelInput(rows if is_batch or kind else {name: values[0] for name, values in rows.items()})
        if with_length:
            lengths = torch.from_numpy(self.lengths).to(self._ids.device) if kind == "pt" else self.lengths
            result["length"] = lengths if kind else lengths.tolist()
        return result

    def _from_texts(self, of_tokens: torch.Tensor, elsewhere: torch.Tensor) -> torch.Tensor:
        return torch.where(self._is_text, of_tokens[self._sources], elsewhere) if len(of_tokens) else elsewhere

    def _as_rows(self, flat: torch.Tensor, kind: str | None) -> Any:
        if kind is None:
            values = flat.tolist() if flat.ndim == 1 else list(map(tuple, flat.tolist()))
            return [values[start:end] for start, end in pairwise([0, *self.lengths.cumsum().tolist()])]
        width = int(self.lengths.max(initial=0))
        if len(flat) != len(self.lengths) * width:
            raise ValueError(
                f"the rows have from {self.lengths.min():,} to {width:,} tokens, so they make no tensor: "
                "pass padding=True, or truncation=True too if they are padded to max_length"
            )
        rows = flat.view(len(self.lengths), width, *flat.shape[1:])
        return rows if kind == "pt" else rows.cpu().numpy()

    def _of_runs(self, field: int) -> torch.Tensor:
        return self._plan[field].index_select(0, self._runs)
