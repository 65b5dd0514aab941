"""One thread's staging buffer, and its calls to the tokenizer."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe.corpus.plan import Settings
from kernelproof.bpe.pretokenize.special_rules import NOTHING
from kernelproof.bpe.texts import Bytes, Packed, accept, accept_batch
from kernelproof.bpe.tokenizer import Tokenizer
from kernelproof.gpu import streams
from kernelproof.readers.records import Batch, Column


class Worker:
    """A block is read into its buffer, which is pinned if there is a GPU. The ids then take the block's place."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer, self._dtype, self._end_token = tokenizer, np.dtype(settings.dtype), settings.end_token
        self._allowed = frozenset(tokenizer.special_tokens_set) if settings.allow_special else NOTHING
        size = 2 * settings.block_bytes  # a block, with what the one before left over
        if tokenizer.device.type == "cuda":
            stream = streams.current_stream(tokenizer.device)
            with stream.selected():
                self._buffer = stream.pinned(size).numpy()
        else:
            self._buffer = np.empty(size, np.uint8)

    def allocate(self, size: int) -> Bytes:
        """Valid until the next call. What outgrows the buffer is rare, and gets ordinary memory."""
        return self._buffer[:size] if size <= len(self._buffer) else np.empty(size, np.uint8)

    def encode(self, batch: Batch) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The ids as they are stored, and where each document ends among them."""
        ids, ends = self._on_device(batch)
        stored = self.allocate(len(ids) * self._dtype.itemsize).view(self._dtype)
        signed = torch.from_numpy(stored.view(f"i{stored.itemsize}"))
        signed.copy_(ids.to(signed.dtype))  # narrowed on the device, which halves the copy
        if self._end_token is None or not len(ends):
            return stored, ends
        return np.insert(stored, ends, self._end_token), ends + np.arange(1, len(ends) + 1)

    def _on_device(self, batch: Batch) -> tuple[torch.Tensor, NDArray[np.int64]]:
        """Bytes are uploaded here, since the tokenizer serves one thread at a time."""
        texts: list[str] | Bytes | Column | Packed = batch.texts
        tokenizer = self._tokenizer
        if isinstance(texts, np.ndarray):
            text = accept(torch.from_numpy(texts).to(tokenizer.device))
            ids = tokenizer._encoder.encode(text, self._allowed, NOTHING, batch.continues)
            return ids, np.array([len(ids)] if batch.ends_documents else [], np.int64)
        if isinstance(texts, Column):
            texts = Packed(torch.as_tensor(texts.data, device=tokenizer.device), texts.starts)
        ids, offsets = tokenizer._encoder.encode_batch(accept_batch(texts), self._allowed, NOTHING)
        return ids, offsets[1:].cpu().numpy()
