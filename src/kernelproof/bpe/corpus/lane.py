"""One thread's way through the tokenizer, from the bytes that it reads to the ids that it writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe.corpus.plan import Settings
from kernelproof.bpe.corpus.records import Batch
from kernelproof.bpe.texts import Bytes
from kernelproof.bpe.tokenizer import Specials, Tokenizer
from kernelproof.gpu import cuda


class Lane:
    """A block is read into its buffer, and the ids then take the block's place there."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, buffer: torch.Tensor) -> None:
        self._tokenizer, self._buffer = tokenizer, buffer.numpy()
        self._dtype, self._end_token = np.dtype(settings.dtype), settings.end_token
        self._specials: dict[str, Specials] = {
            "allowed_special": "all" if settings.allow_special else (),
            "disallowed_special": (),
        }

    def room(self, size: int) -> Bytes:
        """Valid until the next call. What outgrows the buffer is rare, and gets ordinary memory."""
        return self._buffer[:size] if size <= len(self._buffer) else np.empty(size, np.uint8)

    def encode(self, batch: Batch) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The ids as they are stored, and where each document ends among them."""
        if isinstance(batch.texts, np.ndarray):
            # Uploaded here, since the tokenizer serves one thread at a time.
            text = torch.from_numpy(batch.texts).to(self._tokenizer.device)
            ids = self._tokenizer.encode_to_tensor(text, **self._specials)
            ends = np.full(int(batch.ends_documents), len(ids), np.int64)
        else:
            ids, offsets = self._tokenizer.encode_batch_to_tensor(batch.texts, **self._specials)
            ends = offsets[1:].cpu().numpy()
        stored = self.room(len(ids) * self._dtype.itemsize).view(f"<i{self._dtype.itemsize}")
        landing = torch.from_numpy(stored)
        landing.copy_(ids.to(landing.dtype))  # narrowed on the device, which halves the copy
        stored = stored.view(self._dtype)
        if self._end_token is None or not len(ends):
            return stored, ends
        return np.insert(stored, ends, self._end_token), ends + np.arange(1, len(ends) + 1)


@contextmanager
def opened_lane(tokenizer: Tokenizer, settings: Settings) -> Iterator[Lane]:
    """On a GPU its buffer is pinned and it has its own stream, so its copies overlap other threads' kernels."""
    size = 2 * settings.block_bytes  # a block, with what the one before left over
    if tokenizer.device.type != "cuda":
        yield Lane(tokenizer, settings, torch.empty(size, dtype=torch.uint8, device="cpu"))
        return
    stream = cuda.current_stream(tokenizer.device)
    with stream.selected(), stream.fork().as_current():
        yield Lane(tokenizer, settings, stream.pinned(size))
