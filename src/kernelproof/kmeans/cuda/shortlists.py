"""One search for the nearest k centroids on a GPU, in one frame. kernels/nearest/search.cuh explains the words."""

import math
import struct
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.inputs.points import Points

SCRATCH_BYTES = 2**28  # for a chunk of rows
TILE, SLICE = 128, 32
CAPACITY, PATIENT_CAPACITY = 512, 4096  # of a shortlist, at least
PACK_THREADS = TIGHTEN_THREADS = 128
LONGEST = 2.0**60
_FRAME, _CHUNK, _SLAB = map(struct.Struct, ("8q4I", "10q4I", "4I"))  # the parts of Params
_TYPES = {torch.float32: "float", torch.float64: "double"}


class Found(NamedTuple):
    indices: torch.Tensor  # int32 [B, N, k]
    distances: torch.Tensor  # [B, N, k]
    crowds: torch.Tensor  # int32 [B, N, 2]: zeros, or for a row that was given up a slot in its crowd and its size


class Plan(NamedTuple):
    """The sizes of a search."""

    centroids: int
    dims: int  # padded
    k: int
    stored: torch.dtype
    work: torch.dtype

    def capacity(self, patient: bool) -> int:
        """Of a shortlist."""
        return min(max(PATIENT_CAPACITY if patient else CAPACITY, 16 * self.k), self.centroids)

    @property
    def crowd_limit(self) -> int:
        """Beyond this many candidates, a second search costs less than their direct differences."""
        return 2 * self.k + min(32 + self.centroids // 256, 128)

    @property
    def room(self) -> int:
        """The candidates that are settled at a time."""
        return self.k + self.k // 4 + 64

    @property
    def split(self) -> bool:
        return self.work != self.stored

    def chunk_rows(self, patient: bool) -> int:
        vectors = self.dims * (self.stored.itemsize * (1 + self.split) + 2)
        row_bytes = vectors + 8 * self.capacity(patient) + self.k * (4 + self.work.itemsize)
        return max(SCRATCH_BYTES // row_bytes // TILE, 1) * TILE

    def slabs(self, patient: bool) -> Iterator[tuple[int, int]]:
        """In tiles. A slab that multiplies the slots seen so far by g adds about (g - 1) k entries to a shortlist.

        A patient search also takes no more slots at a time than a shortlist has room for.
        """
        tiles = ceil_div(self.centroids, TILE)
        first = min(ceil_div(4 * self.k, TILE), tiles)
        steps = math.ceil(math.log(tiles / first, 8 if self.k > 8 else 16))
        ends = {0, tiles, *(round(first * (tiles / first) ** (step / steps)) for step in range(steps))}
        if patient and self.capacity(patient) < self.centroids:
            ends.update(range(0, tiles, (self.capacity(patient) - self.crowd_limit) // TILE))
        return pairwise(sorted(ends))


@cache
def _program(dims: int, stored: torch.dtype, work: torch.dtype, turing: bool) -> Program:
    constants: dict[str, int | str] = {
        "DIMS": dims, "STORED": _TYPES[stored], "WORK": _TYPES[work], "TURING": int(turing), "STAGES": _stages(turing),
        "TILE": TILE, "PACK_THREADS": PACK_THREADS, "TIGHTEN_THREADS": TIGHTEN_THREADS,
    }  # fmt: skip
    return Program(Path(__file__).parents[1] / "kernels" / "nearest" / "nearest.cu", constants)


def _stages(turing: bool) -> int:
    return 2 if turing else 3


class Frame:
    """Centroids [B, K, dims], packed around origins [B, dims]. Any origin gives the same results, a near one sooner."""

    def __init__(self, plan: Plan, centroids: torch.Tensor, order: torch.Tensor, origins: torch.Tensor) -> None:
        self._stream = stream = streams.current_stream(centroids.device)
        self._plan, self._turing = plan, stream.capability < (8, 0)
        self._program = _program(plan.dims, plan.stored, plan.work, self._turing)
        batch, self._slots = len(centroids), ceil_div(plan.centroids, TILE) * TILE
        split = stream.empty(2 * centroids.numel() * plan.split, plan.work)
        packed = stream.empty((batch, self._slots, plan.dims), torch.float16)
        self._lengths = lengths = stream.empty((batch, self._slots), torch.float32)
        unscaled = stream.empty((batch, self._slots), torch.float64)
        scales = stream.empty(batch, torch.float64)
        self._buffers = centroids, split, order, origins.contiguous(), scales, packed, lengths, unscaled
        self._params = _FRAME.pack(
            *(buffer.data_ptr() for buffer in self._buffers),
            plan.centroids, self._slots, plan.k, plan.room,
        )  # fmt: skip
        self._launch("pack_centroids", batch * self._slots * 4 // PACK_THREADS, PACK_THREADS, self._params)
        # Scores have float32's range. This leaves 2⁹⁰ above the shortest centroid, and room for errors below.
        shortest = unscaled.where(unscaled > 0, torch.inf).amin(1)
        torch.clamp(2.0**-30 / shortest, 2.0**-1020, 2.0**1020, out=scales)
        lengths.copy_((unscaled * scales[:, None]).clamp_(max=LONGEST))

    def leave_out(self, slots: torch.Tensor) -> None:
        """Takes a mask [K]."""
        self._lengths[:, : len(slots)].masked_fill_(slots, torch.nan)

    def search(self, points: Points, rows: slice | torch.Tensor, patient: bool) -> Found:
        """For a chunk of the rows. Unless it is patient, those with a crowd of candidates are given up."""
        plan, stream = self._plan, self._stream
        values = points.values[:, rows]
        batch, n, d = values.shape
        shape = batch, ceil_div(n, TILE) * TILE
        total = math.prod(shape)
        stored = stream.empty((*shape, plan.dims), plan.stored)
        stored[..., d:] = 0
        if points.inverse_norms is None:
            stored[:, :n, :d] = values
        else:
            torch.mul(values, points.inverse_norms[:, rows, None], out=stored[:, :n, :d])
        found = Found(
            stream.empty((*shape, plan.k), torch.int32),
            stream.empty((*shape, plan.k), plan.work),
            stream.empty((*shape, 2), torch.int32),
        )
        split_points = stream.empty(2 * stored.numel() * plan.split, plan.work)
        packed = stream.empty(stored.numel(), torch.float16)
        shortlists = stream.empty(total * plan.capacity(patient), torch.int64)
        lengths, counts, thresholds = stream.empty((3, total), torch.int32)
        buffers = stored, split_points, packed, lengths, shortlists, counts, thresholds, *found
        chunk = self._params + _CHUNK.pack(
            *(buffer.data_ptr() for buffer in buffers), n, shape[1], plan.capacity(patient), plan.crowd_limit
        )
        self._launch("pack_points", total * 4 // PACK_THREADS, PACK_THREADS, chunk)
        for first, end in plan.slabs(patient):
            # Wide points are shared among more blocks, so that those in use stay in L2.
            spans = min(end - first, max(plan.dims // 64, ceil_div(8 * stream.multiprocessors * TILE, total)))
            params = chunk + _SLAB.pack(first, end, spans, patient)
            self._launch("score", total // TILE * spans, TILE, params, _stages(self._turing) * 4 * TILE * SLICE)
            self._launch("tighten", total * 32 // TIGHTEN_THREADS, TIGHTEN_THREADS, params)
            if patient or end * TILE == self._slots:
                self._launch("settle", total, 32, params, plan.room * (24 + plan.work.itemsize))
        return Found(*(part[:, :n] for part in found))

    def _launch(self, name: str, blocks: int, threads: int, params: bytes, shared_bytes: int = 0) -> None:
        params = params.ljust(_FRAME.size + _CHUNK.size + _SLAB.size, b"\0")
        with self._stream.selected():
            self._stream.launch_with_params(self._program, name, blocks, threads, params, shared_bytes)
