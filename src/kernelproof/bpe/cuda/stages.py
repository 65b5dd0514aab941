"""One text's workspace, and a method that launches each stage."""

from typing import NamedTuple

import torch

from kernelproof.bpe import texts
from kernelproof.bpe.cuda.plan import Find, Plan
from kernelproof.bpe.cuda.program import (
    HUGE_SEGMENT,
    HUGE_THREADS,
    LONG_SEGMENT,
    MARKS_WORDS,
    STATUS_BYTES,
    SUM_THREADS,
    TILE_THREADS,
    PinnedSummary,
    Step,
    Summary,
)
from kernelproof.bpe.cuda.upload import DeviceText, resident
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.gpu.streams import Stream

_MOST_GROWTH = 3  # of a text's bytes under NFC


class Engine(NamedTuple):
    """What all calls with one vocabulary share."""

    kernels: Program
    tables: int
    tile: int
    slot_bytes: int
    summary: PinnedSummary


class TiledText:
    """Of `plan`, it uses the rules and not the stages. Without `may_cut`, offsets are as on the CPU."""

    def __init__(self, engine: Engine, stream: Stream, text: DeviceText, plan: Plan, may_cut: bool) -> None:
        self._engine, self._stream, self.text, self._plan, self._may_cut = engine, stream, text, plan, may_cut
        self._tiles = tiles = text.length // engine.tile + 1  # the text's end lies in a tile too, for a batch's last id
        slot_bytes = engine.slot_bytes * engine.tile * tiles
        zeroed = STATUS_BYTES + (4 * MARKS_WORDS * (text.length // 32 + 1) if plan.has_marks else 0)
        self._workspace = stream.empty(slot_bytes + zeroed + 4 * (3 * tiles + 1 + text.length // LONG_SEGMENT))
        self._slots = self._workspace.data_ptr()
        self._status = self._slots + slot_bytes
        self._marks = self._status + STATUS_BYTES if plan.has_marks else 0
        self._counts = self._status + zeroed
        self._offsets = self._counts + 4 * tiles
        self._boundaries = self._offsets + 4 * (tiles + 1)
        self._long_starts = self._boundaries + 4 * tiles
        self._source = engine.tables, text.address
        self._length = text.length, text.exact_length_address
        self._batch = (0, 0) if text.starts is None else (text.starts.data_ptr(), len(text.starts))
        self._options = plan.rules, self._marks, may_cut
        stream.zero(self._status, zeroed)

    def find(self, stage: Find) -> None:
        text, blocks = (*self._source, *self._length, *self._batch), self.text.length // (16 * TILE_THREADS) + 1
        arguments = stage.rules, stage.normalized, self._marks, self._slots, self._status
        self._launch("find_added", blocks, TILE_THREADS, *text, *arguments)
        if stage.strips:
            options = stage.normalized, stage.keeps_spaces, self._marks
            self._launch("strip_spaces", ceil_div(blocks, 2), TILE_THREADS, *text, *options)

    def in_added(self) -> torch.Tensor | None:
        """Whether an added token takes each byte, if there are marks."""
        if not self._marks:
            return None
        marks = self._workspace[self._marks - self._slots : self._counts - self._slots].view(-1, MARKS_WORDS, 4)
        bits = torch.arange(8, dtype=torch.uint8, device=marks.device)
        return ((marks[:, 0] | marks[:, 1]).reshape(-1, 1) >> bits & 1).view(-1)[: self.text.length].bool()

    def encode(self, entry_states: int = 0) -> None:
        self._stream.launch(
            self._engine.kernels, "encode_tiles", self._tiles, TILE_THREADS, *self._source, *self._length, *self._batch,
            *self._options, self._slots, self._counts, self._long_starts, self._status, self._boundaries, entry_states,
        )  # fmt: skip

    def count(self) -> None:
        """Also writes the summary."""
        self._sum(self._counts, self._offsets)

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

    def measure_rewrite(self, steps: Step) -> torch.Tensor:
        """The size of each tile's new text, with room after them for `sum_sizes`."""
        sizes = self._stream.empty(2 * self._tiles + 1, torch.int32)
        arguments = *self._source, *self._length, *self._batch, self._plan.allowed_rules, self._marks, steps.value
        self._launch("measure_rewrite", self._tiles, TILE_THREADS, *arguments, sizes.data_ptr(), self._status)
        return sizes

    def sum_sizes(self, sizes: torch.Tensor) -> Summary:
        """Its `total` is the new text's length."""
        self._sum(sizes.data_ptr(), sizes.data_ptr() + 4 * self._tiles)
        if _MOST_GROWTH * self.text.length > texts.MAX_BYTES:  # that sum has 32 bits
            texts.check_size(int(sizes[: self._tiles].sum()))
        return self._engine.summary.read(self._stream)

    def rewrite(self, steps: Step, sizes: torch.Tensor, found: Summary) -> tuple["TiledText", torch.Tensor]:
        """The new text, and without `may_cut` the old offset of each of its bytes. This one cannot be used again."""
        stream, plan = self._stream, self._plan._replace(rules=self._plan.allowed_rules)
        if not self._marks:
            del self._workspace  # before more memory is taken
        text, starts = stream.empty(found.total), stream.empty(self._batch[1], torch.int64)
        new = TiledText(self._engine, stream, resident(text, starts if len(starts) else None), plan, self._may_cut)
        origins = stream.empty(0 if self._may_cut else found.total, torch.int64)
        old = *self._source, found.length, *self._batch, plan.rules, self._marks, self._slots
        outputs = text.data_ptr(), starts.data_ptr(), new._marks, new._slots, 0 if self._may_cut else origins.data_ptr()
        options = (steps & ~Step.VALIDATES).value, sizes.data_ptr() + 4 * self._tiles
        self._launch("write_rewrite", found.length // self._engine.tile + 1, TILE_THREADS, *old, *options, *outputs)
        return new, origins

    def _sum(self, counts: int, offsets: int) -> None:
        arguments = counts, self._tiles, offsets, *self._length, self._status, self._engine.summary.address
        self._launch("sum_tiles", 1, SUM_THREADS, *arguments)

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
