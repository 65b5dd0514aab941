"""Uploads texts to the GPU as one contiguous buffer of UTF-8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelproof.bpe import texts
from kernelproof.bpe.cuda.program import SUM_THREADS, TILE_THREADS, TRANSCODE_CHARACTERS, PinnedSummary
from kernelproof.bpe.cuda.string_memory import Strings, code_points
from kernelproof.bpe.texts import Bytes, Packed, Text
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.upload import ROW_BYTES, Span, Uploader

HOST_ENCODED_CHARACTERS = 32_768  # up to here `str.encode` takes less time than the transcoder's launches
SHORT_BYTES = 2 << 20  # a text that surely fits goes into a persistent buffer, with no allocation or synchronization
JOINED_BYTES = 16_384  # texts this short on average are quicker joined than staged one by one
ROW_CHARACTERS = 32  # strings shorter on average would leave their rows mostly empty


class DeviceText(NamedTuple):
    memory: torch.Tensor  # starts with the text
    address: int
    length: int
    exact_length_address: int = 0  # if set, `length` is only a bound
    starts: torch.Tensor | None = None  # of a batch's texts, and the end of the last


class TextUploader:
    def __init__(self, stream: Stream, summary: PinnedSummary, kernels: Program) -> None:
        self._uploader = Uploader(stream)
        self._summary = summary
        self._kernels = kernels
        # Safe on any stream: a call has waited for every kernel that reads these before it returns.
        self._persistent = [stream.empty(size) for size in (SHORT_BYTES, SHORT_BYTES, SHORT_BYTES // 256)]
        self._short_text, self._short_string, self._short_counts = (buffer.data_ptr() for buffer in self._persistent)

    def single(self, stream: Stream, text: Text) -> DeviceText:
        if isinstance(text, torch.Tensor):
            return resident(text.to(stream.device))
        if isinstance(text, str):
            texts.check_size(len(text))
            if len(text) > HOST_ENCODED_CHARACTERS and (found := code_points(text)):
                span, width = found
                if text.isascii():
                    return self._utf8(stream, span)
                bound = len(text) * min(width + 1, 4)
                if bound <= SHORT_BYTES:
                    return self._transcode_short(stream, span, width, bound)
                if bound <= texts.MAX_BYTES:
                    return self._transcode(stream, span, width)
            text = texts.utf8(text)
        texts.check_size(len(text))
        array = np.frombuffer(text, np.uint8)
        return self._utf8(stream, _span(array))

    def batch(self, stream: Stream, batch: Sequence[Text]) -> DeviceText:
        if isinstance(batch, Strings) and _worth_transcoding(batch):
            return self._transcode_batch(stream, batch)
        if isinstance(batch, Packed):
            parts: list[Any] = [batch.data]
            starts = batch.starts
        else:
            parts = [texts.utf8(text) if isinstance(text, str) else text for text in batch]
            starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        length = int(starts[-1])
        texts.check_size(length)
        table = np.resize(starts.view(np.uint8), ceil_div(starts.nbytes, 16) * 16)  # keeps a text after it aligned
        if any(isinstance(part, torch.Tensor) for part in parts):
            joined = torch.cat([_as_tensor(part).to(stream.device) for part in parts])
            return resident(joined, self._upload(stream, _span(table)).view(torch.int64)[: len(starts)])
        if length < JOINED_BYTES * len(parts):
            parts = [b"".join(parts)]
        arrays = [table, *(np.frombuffer(part, np.uint8) for part in parts)]
        memory = self._upload(stream, *map(_span, arrays))
        return resident(memory[len(table) :], memory[: starts.nbytes].view(torch.int64))

    def _upload(self, stream: Stream, *spans: Span) -> torch.Tensor:
        memory = stream.empty(sum([span.size for span in spans]))
        self._uploader.upload(stream, memory.data_ptr(), spans)
        return memory

    def _utf8(self, stream: Stream, span: Span) -> DeviceText:
        if span.size > SHORT_BYTES:
            return resident(self._upload(stream, span))
        self._uploader.upload(stream, self._short_text, [span])
        return DeviceText(self._persistent[0], self._short_text, span.size)

    def _transcode_short(self, stream: Stream, array: Span, width: int, bound: int) -> DeviceText:
        self._uploader.upload(stream, self._short_string, [array])
        size = array.size // width
        blocks = ceil_div(size, TRANSCODE_CHARACTERS)
        arguments, length = (self._short_string, size, width, self._short_counts), self._short_counts + 4 * blocks
        stream.launch(self._kernels, "count_utf8", blocks, TILE_THREADS, *arguments)
        stream.launch(self._kernels, "write_short_utf8", blocks, TILE_THREADS, *arguments, self._short_text, length)
        return DeviceText(self._persistent[0], self._short_text, bound, length)

    def _transcode(self, stream: Stream, array: Span, width: int) -> DeviceText:
        size = array.size // width
        source = self._upload(stream, array)
        return resident(self._count_and_write(stream, "utf8", size, (source.data_ptr(), size, width)))

    def _transcode_batch(self, stream: Stream, strings: Strings) -> DeviceText:
        """Uploads the rows of host memory that the strings lie in, so Python touches none of their characters."""
        addresses, sizes, widths = strings.addresses, strings.sizes, strings.widths
        first_rows = addresses // ROW_BYTES
        row_counts = (addresses + sizes * widths) // ROW_BYTES + 1 - first_rows  # an empty one too: its NUL's
        row_ends = row_counts.cumsum()
        table = np.concatenate([addresses + (row_ends - row_counts - first_rows) * ROW_BYTES, sizes, widths])
        row_bytes = int(row_ends[-1]) * ROW_BYTES
        memory, starts = stream.empty(row_bytes + table.nbytes), stream.empty(len(sizes) + 1, torch.int64)
        rows = memory.data_ptr()
        stream.copy(rows + row_bytes, table.ctypes.data, table.nbytes)
        self._uploader.upload_rows(stream, rows, first_rows, row_counts)
        source = rows, rows + row_bytes, len(sizes)
        return resident(self._count_and_write(stream, "batch_utf8", row_bytes, source, starts.data_ptr()), starts)

    def _count_and_write(
        self, stream: Stream, kernel: str, units: int, source: tuple[int, int, int], *outputs: int
    ) -> torch.Tensor:
        blocks = ceil_div(units, TRANSCODE_CHARACTERS)
        sums = stream.empty(2 * blocks + 1, torch.int32)
        counts = sums.data_ptr()
        offsets = counts + 4 * blocks
        stream.launch(self._kernels, f"count_{kernel}", blocks, TILE_THREADS, *source, counts)
        stream.launch(self._kernels, "sum_utf8", 1, SUM_THREADS, counts, blocks, offsets, self._summary.address)
        text = stream.empty(self._summary.read(stream).length)
        stream.launch(
            self._kernels, f"write_{kernel}", blocks, TILE_THREADS, *source, offsets, text.data_ptr(), *outputs
        )
        return text


def resident(text: torch.Tensor, starts: torch.Tensor | None = None) -> DeviceText:
    return DeviceText(text, text.data_ptr(), len(text), 0, starts)


def _worth_transcoding(strings: Strings) -> bool:
    characters = int(strings.sizes.sum())
    texts.check_size(characters)
    if characters <= max(HOST_ENCODED_CHARACTERS, ROW_CHARACTERS * len(strings)):
        return False
    return characters + int(strings.sizes @ strings.widths) <= texts.MAX_BYTES  # UTF-8 is at most a byte longer


def _span(array: Bytes) -> Span:
    return Span(array.ctypes.data, len(array))


def _as_tensor(part: bytes | Bytes | torch.Tensor) -> torch.Tensor:
    return part if isinstance(part, torch.Tensor) else torch.tensor(np.frombuffer(part, np.uint8))
