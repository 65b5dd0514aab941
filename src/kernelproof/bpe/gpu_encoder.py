"""Launches the kernels: text on the GPU to slots, and slots to ids."""

import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from kernelproof.bpe import tables, texts
from kernelproof.bpe.gpu_input import DeviceText, TextUploader
from kernelproof.bpe.program import (
    HUGE_SEGMENT,
    HUGE_THREADS,
    KERNELS,
    LONG_SEGMENT,
    STATUS_BYTES,
    SUM_THREADS,
    TILE,
    TILE_THREADS,
    Findings,
    Report,
)
from kernelproof.bpe.texts import Text
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu import cuda
from kernelproof.gpu.cuda import Stream

PINNED_IDS = 1 << 18  # up to here, ids meant for the host are written straight to it
GUESSED_BYTES = 8 << 20  # up to here, waiting for the number of ids before gathering them is a noticeable cost


class GpuEncoder:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._device = device
        self._special_tokens = list(vocabulary.special_tokens)
        self._ids_per_byte = 0.0  # in the last call
        self._lock = threading.Lock()  # the pinned buffers serve one call at a time
        stream = cuda.current_stream(device)
        with stream.selected():
            self._tables = torch.from_numpy(tables.build(vocabulary)).to(stream.device)
            self._report = Report(stream)
            self._pinned_ids = stream.pinned(PINNED_IDS, torch.int32)
            self._pinned_array = self._pinned_ids.numpy()
            self._uploader = TextUploader(stream, self._report)

    def encode(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> torch.Tensor:
        stream = cuda.current_stream(self._device)
        with self._lock, stream.selected():
            return self._to_tensor(stream, self._uploader.single(stream, text), allowed, disallowed)

    def encode_to_list(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> list[int]:
        stream = cuda.current_stream(self._device)
        with self._lock, stream.selected():
            uploaded = self._uploader.single(stream, text)
            ids, total = self._run(stream, uploaded, allowed, disallowed, 0, lambda: self._pinned_ids)
            return (self._pinned_array[:total] if ids is self._pinned_ids else ids.cpu().numpy()).tolist()

    def encode_batch(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stream = cuda.current_stream(self._device)
        with self._lock, stream.selected():
            offsets = stream.empty(len(batch) + 1, torch.int64)
            uploaded = self._uploader.batch(stream, batch)
            return self._to_tensor(stream, uploaded, allowed, disallowed, offsets.data_ptr()), offsets

    def _to_tensor(
        self,
        stream: Stream,
        text: DeviceText,
        allowed: Collection[str],
        disallowed: Collection[str],
        id_starts: int = 0,
    ) -> torch.Tensor:
        """Guesses the output's size from the last call. The result never holds on to much more memory than it uses."""
        guess = int(1.25 * self._ids_per_byte * text.length) + 16
        ids, total = self._run(stream, text, allowed, disallowed, id_starts, lambda: stream.empty(guess, torch.int32))
        self._ids_per_byte = total / max(text.length, 1)
        return ids.resize_(total) if ids.numel() <= 2 * total + 16 else ids[:total].clone()

    def _run(
        self,
        stream: Stream,
        text: DeviceText,
        allowed: Collection[str],
        disallowed: Collection[str],
        id_starts: int,
        likely_output: Callable[[], torch.Tensor],
    ) -> tuple[torch.Tensor, int]:
        """A tensor that starts with the ids, and their number.

        For a short text, the gather into `likely_output()` is queued before that number is known. It is repeated into a
        tensor of the exact size only if they do not fit, or long segments were still to be merged.
        """
        tiles = text.length // TILE + 1  # the end of the text lies in a tile too, for a batch's last offset
        workspace = stream.empty(2 * TILE * tiles + STATUS_BYTES + 4 * (2 * tiles + 1 + text.length // LONG_SEGMENT))
        slots = workspace.data_ptr()
        status = slots + 2 * TILE * tiles
        counts = status + STATUS_BYTES
        offsets = counts + 4 * tiles
        long_starts = offsets + 4 * (tiles + 1)
        length = text.length, text.exact_length_address
        batch = text.starts_address, 0 if text.starts is None else len(text.starts)
        rules = self._mask(allowed), self._mask(disallowed)

        def count() -> None:
            arguments = counts, tiles, offsets, *length, status, self._report.address
            stream.launch(KERNELS, "sum_tiles", 1, SUM_THREADS, *arguments)

        def gather(ids: torch.Tensor) -> torch.Tensor:
            arguments = slots, offsets, *batch, id_starts, ids.data_ptr(), ids.numel()
            stream.launch(KERNELS, "gather_ids", tiles, TILE_THREADS, *arguments)
            return ids

        stream.zero(status, STATUS_BYTES)
        source = self._tables.data_ptr(), text.address
        arguments = *source, *length, *batch, *rules, slots, counts, long_starts, status
        stream.launch(KERNELS, "encode_tiles", tiles, TILE_THREADS, *arguments)
        count()
        early = gather(likely_output()) if text.length <= GUESSED_BYTES else None
        found = self._report.read(stream)
        if found.not_utf8 or found.disallowed:
            raise self._first_fault(found, text)
        if early is not None and found.total <= early.numel() and not found.long_segments:
            return early, found.total
        del early  # before more memory is taken
        if found.long_segments:
            _merge_long_segments(stream, source, found, slots, counts, long_starts, status)
            count()
            found = self._report.read(stream)
        return gather(stream.empty(found.total, torch.int32)), found.total

    def _mask(self, tokens: Collection[str]) -> int:
        return sum(1 << self._special_tokens.index(token) for token in tokens)

    def _first_fault(self, found: Findings, text: DeviceText) -> texts.TextError:
        """The earliest text's fault, and within a text bad UTF-8 first: the order in which the CPU finds them."""

        def locate(offset: int) -> tuple[int, int | None]:
            if text.starts is None:
                return offset, None
            index = int(np.searchsorted(text.starts, offset, side="right")) - 1
            return offset - int(text.starts[index]), index

        faults = []
        if found.not_utf8:
            faults.append(texts.not_utf8(*locate(~found.not_utf8)))
        if found.disallowed:
            offset, token = divmod(~found.disallowed, 256)
            faults.append(texts.disallowed(self._special_tokens[token], *locate(offset)))
        return min(faults, key=lambda fault: fault.index or 0)


def _merge_long_segments(
    stream: Stream, source: tuple[int, int], found: Findings, slots: int, counts: int, long_starts: int, status: int
) -> None:
    most_huge = min(found.long_segments, found.length // HUGE_SEGMENT)
    level_bytes = 16 * (found.length // 8 + 1)
    scratch = stream.empty(level_bytes + 4 * most_huge)
    common = *source, found.length, slots, scratch.data_ptr(), counts
    huge_starts = scratch.data_ptr() + level_bytes
    stream.launch(KERNELS, "merge_long", found.long_segments, 32, *common, long_starts, huge_starts, status)
    if most_huge:
        stream.launch(KERNELS, "merge_huge", most_huge, HUGE_THREADS, *common, huge_starts, status)
