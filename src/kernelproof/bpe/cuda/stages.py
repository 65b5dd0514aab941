"""One text's workspace, and a method that launches each stage."""

from typing import NamedTuple

import torch

from kernelproof.bpe import texts
from kernelproof.bpe.cuda.program import (
    HUGE_SEGMENT,
    HUGE_THREADS,
    LONG_SEGMENT,
    STATUS_BYTES,
    SUM_THREADS,
    TILE_THREADS,
    PinnedSummary,
    Summary,
)
from kernelproof.bpe.cuda.upload import DeviceText, resident
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.gpu.streams import Stream


class Engine(NamedTuple):
    """What all calls with one vocabulary share."""

    kernels: Program
    tables: int
    tile: int
    slot_bytes: int
    summary: PinnedSummary


class TiledText:
    """`rules` is the address of a Rule for each added token, or 0. Without `may_cut`, offsets are as on the CPU."""

    def __init__(self, engine: Engine, stream: Stream, text: DeviceText, rules: int, may_cut: bool) -> None:
        self._engine, self._stream, self.text = engine, stream, text
        self._tiles = tiles = text.length // engine.tile + 1  # the text's end lies in a tile too, for a batch's last id
        slot_bytes = engine.slot_bytes * engine.tile * tiles
        self._workspace = stream.empty(slot_bytes + STATUS_BYTES + 4 * (3 * tiles + 1 + text.length // LONG_SEGMENT))
        self._slots = self._workspace.data_ptr()
        self._status = self._slots + slot_bytes
        self._counts = self._status + STATUS_BYTES
        self._offsets = self._counts + 4 * tiles
        self._boundaries = self._offsets + 4 * (tiles + 1)
        self._long_starts = self._boundaries + 4 * tiles
        self._source = engine.tables, text.address
        self._length = text.length, text.exact_length_address
        self._batch = (0, 0) if text.starts is None else (text.starts.data_ptr(), len(text.starts))
        self._options = rules, may_cut
        stream.zero(self._status, STATUS_BYTES)

    def encode(self, entry_states: int = 0) -> None:
        self._stream.launch(
            self._engine.kernels, "encode_tiles", self._tiles, TILE_THREADS, *self._source, *self._length, *self._batch,
            *self._options, self._slots, self._counts, self._long_starts, self._status, self._boundaries, entry_states,
        )  # fmt: skip

    def count(self) -> None:
        """Also writes the summary."""
        arguments = self._counts, self._tiles, self._offsets, *self._length, self._status, self._engine.summary.address
        self._stream.launch(self._engine.kernels, "sum_tiles", 1, SUM_THREADS, *arguments)

    def gather(self, ids: torch.Tensor, id_starts: int, byte_starts: int = 0) -> torch.Tensor:
        arguments = self._slots, self._offsets, *self._batch, id_starts, ids.data_ptr(), ids.numel(), byte_starts
        self._stream.launch(self._engine.kernels, "gather_ids", self._tiles, TILE_THREADS, self._source[0], *arguments)
        return ids

    def finish(self, found: Summary) -> Summary:
        """Does whatever `encode` has left undone."""
        if found.unresolved:
            self._resolve_states(found.length)
            found = self._recount()
        if found.long_segments:
            self._merge_long_segments(found)
            found = self._recount()
        return found

    def measure_rewrite(self, rules: int) -> torch.Tensor:
        """The size of each tile's new text."""
        sizes = self._stream.empty(self._tiles, torch.int32)
        arguments = *self._source, *self._length, *self._batch, rules, sizes.data_ptr(), self._status
        self._launch("measure_rewrite", self._tiles, TILE_THREADS, *arguments)
        return sizes

    def rewrite(self, rules: int, sizes: torch.Tensor, length: int, aligned: bool) -> tuple[DeviceText, torch.Tensor]:
        """The new text, and if `aligned`, the old offset of each of its bytes."""
        stream, tiles = self._stream, length // self._engine.tile + 1
        ends = sizes[:tiles].cumsum(0)
        texts.check_size(new_length := int(ends[-1]))
        text, starts = stream.empty(new_length), stream.empty(self._batch[1], torch.int64)
        origins = stream.empty(new_length if aligned else 0, torch.int64)
        outputs = text.data_ptr(), starts.data_ptr(), origins.data_ptr() if aligned else 0, self._status
        arguments = *self._source, length, *self._batch, rules, ends.data_ptr(), *outputs
        self._launch("write_rewrite", tiles, TILE_THREADS, *arguments)
        return resident(text, None if self.text.starts is None else starts), origins

    def _launch(self, name: str, blocks: int, threads: int, *arguments: int) -> None:
        self._stream.launch(self._engine.kernels, name, blocks, threads, *arguments)

    def _recount(self) -> Summary:
        self.count()
        return self._engine.summary.read(self._stream)

    def _resolve_states(self, length: int) -> None:
        tiles = length // self._engine.tile + 1
        scratch = self._stream.empty((TILE_THREADS + 4) * tiles)
        transitions, entry_states = scratch.data_ptr(), scratch.data_ptr() + TILE_THREADS * tiles
        self._stream.zero(entry_states, 4 * tiles)
        self._launch(
            "tile_transitions", tiles, TILE_THREADS, *self._source, length, self._boundaries, transitions, self._status
        )
        arguments = self._engine.tables, tiles, self._boundaries, transitions, entry_states
        self._launch("propagate_states", ceil_div(tiles, TILE_THREADS), TILE_THREADS, *arguments)
        self._tiles = tiles  # those past the exact length have no boundary states
        self.encode(entry_states)

    def _merge_long_segments(self, found: Summary) -> None:
        most_huge = min(found.long_segments, found.length // HUGE_SEGMENT)
        level_bytes = 16 * (found.length // 8 + 1)
        scratch = self._stream.empty(level_bytes + 4 * most_huge)
        common = *self._source, found.length, self._slots, scratch.data_ptr(), self._counts
        huge_starts = scratch.data_ptr() + level_bytes
        self._launch("merge_long", found.long_segments, 32, *common, self._long_starts, huge_starts, self._status)
        if most_huge:
            self._launch("merge_huge", most_huge, HUGE_THREADS, *common, huge_starts, self._status)
