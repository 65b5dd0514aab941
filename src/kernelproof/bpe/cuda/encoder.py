"""Runs the stages that a text needs, with as few stream synchronizations as possible."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe import texts
from kernelproof.bpe.cuda import program, tables
from kernelproof.bpe.cuda.plan import Find, Plan, plan_for
from kernelproof.bpe.cuda.program import TILE_THREADS, PinnedSummary, Step, Summary
from kernelproof.bpe.cuda.stages import Engine, TiledText
from kernelproof.bpe.cuda.upload import DeviceText, TextUploader
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.bpe.texts import Text
from kernelproof.bpe.transformers.batch_encoding import OUTPUTS, RowLayout
from kernelproof.bpe.transformers.offsets import Alignment, character_of_each_byte
from kernelproof.bpe.vocab import disk_cache
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.gpu import streams
from kernelproof.gpu.device import refuse_forked_process
from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream

PINNED_IDS = 1 << 18  # up to here, ids meant for the host are written straight to it
GUESSED_BYTES = 8 << 20  # up to here, waiting for the number of ids before gathering them is a noticeable cost
KEPT_PLANS = 64


class _Encoded(NamedTuple):
    ids: torch.Tensor  # can be longer than `total`
    total: int
    byte_starts: torch.Tensor | None = None
    origins: torch.Tensor | None = None  # of each byte, if the text was rewritten
    text: torch.Tensor | None = None  # the bytes that were split
    in_added: torch.Tensor | None = None


class GpuEncoder:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._device = device
        self._vocabulary = vocabulary
        self._ids_per_byte = 0.0  # in the last call
        self._lock = threading.Lock()  # the pinned buffers serve one call at a time
        self._plans: dict[tuple[frozenset[str], frozenset[str], bool], Plan] = {}
        built = disk_cache.cached([b"tables", vocabulary.digest], lambda: _built(vocabulary))
        self._variant = variant = Variant(*built["variant"].tolist())
        stream = streams.current_stream(device)
        kernels = program.kernels_for(variant, stream.shared_per_multiprocessor)
        with stream.selected():
            self._tables = torch.from_numpy(built["tables"]).to(stream.device)
            self._summary = PinnedSummary(stream)
            self._pinned_ids = stream.pinned(PINNED_IDS, torch.int32)
            self._pinned_array = self._pinned_ids.numpy()
            self._uploader = TextUploader(stream, self._summary, kernels)
        sizes = program.tile_bytes(variant), variant.slot_bytes
        self._engine = Engine(kernels, self._tables.data_ptr(), *sizes, self._summary)

    def encode(
        self, text: Text, allowed: Collection[str], disallowed: Collection[str], continues: bool = False
    ) -> torch.Tensor:
        stream = self._stream()
        with self._lock, stream.selected():
            plan = self._plan(stream, allowed, disallowed, continues)
            return self._to_tensor(stream, self._uploader.single(stream, text), plan)

    def encode_to_list(self, text: Text, allowed: Collection[str], disallowed: Collection[str]) -> list[int]:
        stream = self._stream()
        with self._lock, stream.selected():
            plan = self._plan(stream, allowed, disallowed)
            ids, total, *_ = self._run(stream, self._uploader.single(stream, text), plan, 0, lambda: self._pinned_ids)
            return (self._pinned_array[:total] if ids is self._pinned_ids else ids.cpu().numpy()).tolist()

    def encode_batch(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stream = self._stream()
        with self._lock, stream.selected():
            plan = self._plan(stream, allowed, disallowed)
            offsets = stream.empty(len(batch) + 1, torch.int64)
            return self._to_tensor(stream, self._uploader.batch(stream, batch), plan, offsets.data_ptr()), offsets

    def encode_rows(
        self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]
    ) -> tuple[torch.Tensor, NDArray[np.int64]]:
        """As `encode_batch`, with the offsets on the host."""
        if len(batch) == 1 and isinstance(batch[0], str):
            return (ids := self.encode(batch[0], allowed, disallowed)), np.array([0, len(ids)])
        if 2 * len(batch) >= PINNED_IDS:
            ids, offsets = self.encode_batch(batch, allowed, disallowed)
            return ids, offsets.cpu().numpy()
        stream = self._stream()
        with self._lock, stream.selected():
            plan = self._plan(stream, allowed, disallowed)
            ids = self._to_tensor(stream, self._uploader.batch(stream, batch), plan, self._pinned_ids.data_ptr())
            stream.synchronize()
            return ids, self._pinned_array.view(np.int64)[: len(batch) + 1].copy()

    def align(self, batch: Sequence[Text], allowed: Collection[str], disallowed: Collection[str]) -> Alignment:
        stream = self._stream()
        with self._lock, stream.selected():
            plan = self._plan(stream, allowed, disallowed)
            offsets = stream.empty(len(batch) + 1, torch.int64)
            text = self._uploader.batch(stream, batch)
            ids, _, byte_starts, origins, split, in_added = self._run(stream, text, plan, offsets.data_ptr(), None)
        assert byte_starts is not None and split is not None
        characters = character_of_each_byte(torch.nn.functional.pad(text.memory, (0, 1)))  # the last text's end too
        by_byte = characters[:-1] if origins is None else characters[origins]
        return Alignment(ids, offsets, byte_starts, by_byte, characters[text.starts], split, in_added)

    def pad_rows(
        self, layout: RowLayout, ids: torch.Tensor, token_offsets: torch.Tensor | None, names: Sequence[str]
    ) -> list[torch.Tensor]:
        stream, plan = self._stream(), layout.packed()
        with stream.selected():
            shapes = {name: (layout.size, 2) if name == "offset_mapping" else layout.size for name in names}
            outputs = {name: stream.empty(shape, torch.int64) for name, shape in shapes.items()}
            if layout.size:
                on_device = stream.empty(plan.nbytes)
                stream.copy(on_device.data_ptr(), plan.ctypes.data, plan.nbytes)
                sizes = len(layout.lengths), len(layout.counts), len(layout.parts)
                arrays = [
                    0 if array is None else array.data_ptr()
                    for array in (ids, token_offsets, *map(outputs.get, OUTPUTS))
                ]
                grid = ceil_div(layout.size, TILE_THREADS), TILE_THREADS
                stream.launch(self._engine.kernels, "pad_rows", *grid, on_device.data_ptr(), *sizes, *arrays)
        return list(outputs.values())

    def _stream(self) -> Stream:
        refuse_forked_process()
        return streams.current_stream(self._device)

    def _plan(
        self, stream: Stream, allowed: Collection[str], disallowed: Collection[str], continues: bool = False
    ) -> Plan:
        key = frozenset(allowed), frozenset(disallowed), continues
        if key not in self._plans:
            if len(self._plans) == KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = plan_for(self._vocabulary, self._variant, stream.device, *key)
        return self._plans[key]

    def _to_tensor(self, stream: Stream, text: DeviceText, plan: Plan, id_starts: int = 0) -> torch.Tensor:
        """Guesses the output's size from the last call. The result never holds on to much more memory than it uses."""
        guess = int(1.25 * self._ids_per_byte * text.length) + 16
        ids, total, *_ = self._run(stream, text, plan, id_starts, lambda: stream.empty(guess, torch.int32))
        self._ids_per_byte = total / max(text.length, 1)
        return ids.resize_(total) if ids.numel() <= 2 * total + 16 else ids[:total].clone()

    def _run(
        self,
        stream: Stream,
        text: DeviceText,
        plan: Plan,
        id_starts: int,
        likely_output: Callable[[], torch.Tensor] | None,
    ) -> _Encoded:
        """Without `likely_output`, the result also says where each token lies.

        For a short text, the gather into `likely_output()` is launched before the ids are counted. It is repeated
        into a tensor of the exact size only if they do not fit, or a later stage was needed.
        """
        aligned, origins, stages = likely_output is None, None, plan.stages
        tiled = TiledText(self._engine, stream, text, plan, not aligned)
        while True:
            unlikely = None  # a rewrite that has been measured, in the hope that it changes nothing
            for place, stage in enumerate(stages):
                if isinstance(stage, Find):
                    tiled.find(stage)
                    continue
                sizes = tiled.measure_rewrite(stage)
                if Step.VALIDATES not in stage:
                    unlikely = stage, sizes, stages[place + 1 :]
                elif (found := self._checked(tiled.sum_sizes(sizes), text)).rewritten:
                    tiled, sources = tiled.rewrite(stage, sizes, found)
                    origins = sources if origins is None else origins[sources]
            tiled.encode()
            tiled.count()
            speculative = None
            if likely_output and tiled.text.length <= GUESSED_BYTES:
                speculative = tiled.gather(likely_output(), id_starts)
            found = self._checked(self._summary.read(stream), text)
            is_done = not (found.long_segments or found.unresolved or found.rewritten)
            if speculative is not None and is_done and found.total <= speculative.numel():
                return _Encoded(speculative, found.total)
            del speculative  # before more memory is taken
            if not (unlikely and found.rewritten):
                break
            steps, sizes, stages = unlikely
            tiled, origins = tiled.rewrite(steps, sizes, tiled.sum_sizes(sizes))

        total = tiled.finish(found).total
        ids, byte_starts = stream.empty(total, torch.int32), stream.empty(total, torch.int64) if aligned else None
        tiled.gather(ids, id_starts, 0 if byte_starts is None else byte_starts.data_ptr())
        stream.record_stream(self._tables)
        if not aligned:
            return _Encoded(ids, total)
        return _Encoded(ids, total, byte_starts, origins, tiled.text.memory, tiled.in_added())

    def _checked(self, found: Summary, text: DeviceText) -> Summary:
        if found.not_utf8 or found.disallowed:
            raise self._first_error(found, text)
        return found

    def _first_error(self, found: Summary, text: DeviceText) -> texts.TextError:
        """The earliest text's error, and within a text bad UTF-8 first: the order in which the CPU finds them."""

        def locate(offset: int) -> tuple[int, int | None]:
            if text.starts is None:
                return offset, None
            starts = text.starts.cpu().numpy()
            index = int(np.searchsorted(starts, offset, side="right")) - 1
            return offset - int(starts[index]), index

        errors = []
        if found.not_utf8:
            errors.append(texts.not_utf8(*locate(~found.not_utf8)))
        if found.disallowed:
            offset, token = divmod(~found.disallowed, 1 << 16)
            errors.append(texts.disallowed(self._vocabulary.added[token].content, *locate(offset)))
        return min(errors, key=lambda error: error.index or 0)


def _built(vocabulary: Vocabulary) -> disk_cache.Arrays:
    variant = Variant.of(vocabulary)
    return {"variant": np.array(variant, np.int64), "tables": tables.build(vocabulary, variant)}
