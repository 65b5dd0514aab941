"""The assignment in one launch, for few dimensions or few centroids. The kernels settle near-ties themselves."""

import math
from functools import cache, cached_property
from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.cuda import addressing, rank_programs
from kernelproof.kmeans.inputs.points import Points

MAX_CENTROIDS, MAX_DIMENSIONS = 256, 512  # of few_centroids.cu: a bit for each in a lane, and a tile in registers
# Bounds cost 12 bytes per row and a few microseconds, which must stay below a twentieth of reading the points.
LEAST_PRUNED_ROW_BYTES, LEAST_PRUNED_BYTES = 512, 2**29
_KERNELS = rank_programs.KERNELS / "one_launch"


class Operands(NamedTuple):
    """All that a kernel is compiled for."""

    points: rank_programs.Problem
    centroid_dtype: torch.dtype

    def program(self, source: str, shape: dict[str, int]) -> Program:
        constants = rank_programs.assignment_constants(self.points, self.centroid_dtype)
        return Program(_KERNELS / source, constants | shape, rank_programs.OPTIONS)


class OneLaunch:
    """Offers what `Assigner` does. The labels are always exact, and each run reads `centroids` afresh."""

    name: str  # of the kernel
    _program: Program
    _grid: tuple[int, int]  # blocks and threads
    _shared_bytes = 0

    def __init__(self, points: Points, centroids: torch.Tensor) -> None:
        values = points.values
        batch, n, d = values.shape
        self._points, self._centroids = points, centroids  # the arguments are only addresses
        self._stream = streams.current_stream(values.device)
        self.labels = self._stream.empty((batch, n), torch.int32)
        rows, vector = addressing.describe(points)
        self._operands = Operands(rank_programs.Problem(d, values.dtype, vector, points.cosine, True), centroids.dtype)
        self._arguments: tuple[int, ...] = (
            values.data_ptr(), rows.batch_stride * vector, rows.row_stride * vector,
            0 if rows.inverse_norms is None else rows.inverse_norms.data_ptr(),
            centroids.data_ptr(), self.labels.data_ptr(), n, centroids.shape[1],
        )  # fmt: skip

    @cached_property
    def spare(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An int32 and an int64 for each row, for the other steps of a fit."""
        rows = self.labels.numel()
        return self._stream.empty(rows, torch.int32), self._stream.empty(rows, torch.int64)

    def forget(self) -> None:
        """Call it after writing to `labels`."""

    def run(self) -> torch.Tensor:
        stream = streams.current_stream(self.labels.device)  # another one, while a graph is captured
        with stream.selected():
            self._launch(stream)
        return self.labels

    def _launch(self, stream: streams.Stream) -> None:
        stream.launch(self._program, self.name, *self._grid, *self._arguments, shared_bytes=self._shared_bytes)


class FewDimensions(OneLaunch):
    """For d up to 8, and any K."""

    name = "assign_few_dimensions"
    WARPS, ROWS, GROUP = 4, 4, 16

    def __init__(self, points: Points, centroids: torch.Tensor) -> None:
        super().__init__(points, centroids)
        batch, n = self.labels.shape
        self._program = self._compiled_for(self._operands)
        self._grid = batch * ceil_div(n, 32 * self.WARPS * self.ROWS), 32 * self.WARPS

    @classmethod
    @cache
    def _compiled_for(cls, operands: Operands) -> Program:
        return operands.program("few_dimensions.cu", {"WARPS": cls.WARPS, "ROWS": cls.ROWS, "GROUP": cls.GROUP})


class Layout(NamedTuple):
    """The shape of few_centroids.cu."""

    part: int  # consecutive dimensions that a lane takes
    slices: int
    row_tiles: int  # of 16 points, that a warp takes at a time
    warps: int
    group: int  # centroids that it ranks at a time
    prefetched_tiles: int
    load_hint: int = 4
    pack_unroll: int = 4

    @property
    def padded_d(self) -> int:
        return 4 * self.part * self.slices

    @property
    def centroid_bytes(self) -> int:
        return 2 * max(self.padded_d, 16) + 8

    @property
    def static_shared_bytes(self) -> int:
        """At most: each warp's candidates and lists, the shifts, each centroid's hash and drift, and a few words."""
        return (36 * 16 * self.row_tiles + 384) * self.warps + 8 * self.padded_d + 8 * MAX_CENTROIDS + 512

    def padded_k(self, k: int) -> int:
        return ceil_div(k, self.group) * self.group


@cache
def layout_for(d: int, dtype: torch.dtype) -> Layout:
    """As many warps as have registers for their points."""
    slices = ceil_div(d, rank_programs.SLICE)
    row_tiles = 2 if slices <= 4 else 1
    registers = 8 * slices * row_tiles
    warps = 16 if registers <= 32 else 12 if registers <= 96 else 8
    part, group = 2 if d <= 8 else 4 if d <= 16 else 8, 64 if d <= 16 else 32
    return Layout(part, slices, row_tiles, warps, group, 2 if row_tiles * d * dtype.itemsize <= 512 else 1)


@cache
def _tickets(stream: streams.Stream) -> torch.Tensor:
    """A counter that each launch leaves at zero, so all of a stream's can share it."""
    return stream.empty(1, torch.int32).zero_()


class FewCentroids(OneLaunch):
    """For centroids that fit in shared memory.

    With `prune`, a run reads only the rows whose label could have changed. It needs `labels` as it left them.
    """

    name = "assign_few_centroids"

    def __init__(self, points: Points, centroids: torch.Tensor, prune: bool = False) -> None:
        super().__init__(points, centroids)
        (batch, k, d), stream = centroids.shape, self._stream
        layout, size = layout_for(d, points.values.dtype), centroids.element_size()
        vector = math.gcd(16 // size, d, centroids.data_ptr() // size)
        self._program = self._compiled_for(self._operands, layout, vector, stream.capability < (8, 0), prune)
        self._in_float = stream.empty(batch * layout.padded_k(k) * layout.padded_d, torch.float32)
        self._shared_bytes = layout.padded_k(k) * layout.centroid_bytes
        problem_chunks = ceil_div(self.labels.shape[1], 32 if prune else 16 * layout.row_tiles)
        chunks = batch * problem_chunks
        span = max(ceil_div(chunks, stream.multiprocessors), min(layout.warps, problem_chunks))
        self._grid = ceil_div(chunks, span), 32 * layout.warps
        with stream.selected():  # the caller's graph may be replayed on any stream, so it gets a counter of its own
            self._tickets = stream.empty(1, torch.int32).zero_() if stream.is_capturing() else _tickets(stream)
        self._prune, for_pruning = prune, (0, 0)
        if prune:
            self._previous = stream.empty(centroids.numel(), centroids.dtype)
            self._leads = stream.empty(self.labels.numel(), torch.float32)
            for_pruning = self._previous.data_ptr(), self._leads.data_ptr()
            self.forget()
        tickets = self._tickets.data_ptr() if batch == 1 else 0
        self._arguments += self._in_float.data_ptr(), chunks, span, tickets, *for_pruning

    def forget(self) -> None:
        if self._prune:
            self._leads.zero_()

    def _launch(self, stream: streams.Stream) -> None:
        super()._launch(stream)
        if self._prune:  # no block can do this while another may still be reading
            stream.copy(self._previous.data_ptr(), self._centroids.data_ptr(), self._centroids.nbytes)

    @staticmethod
    def fits(points: Points, centroids: torch.Tensor) -> bool:
        _, k, d = centroids.shape
        if k > MAX_CENTROIDS or d > MAX_DIMENSIONS:
            return False
        layout = layout_for(d, points.values.dtype)
        needed = layout.static_shared_bytes + layout.padded_k(k) * layout.centroid_bytes
        return needed <= streams.current_stream(centroids.device).shared_limit

    @staticmethod
    @cache
    def _compiled_for(operands: Operands, layout: Layout, centroid_vector: int, turing: bool, prune: bool) -> Program:
        shape = {name.upper(): value for name, value in layout._asdict().items()}
        sizes = {"CENTROID_BYTES": layout.centroid_bytes, "STATIC_SHARED_BYTES": layout.static_shared_bytes}
        options = {"CENTROID_VECTOR": centroid_vector, "TURING": int(turing), "PRUNE": int(prune)}
        return operands.program("few_centroids.cu", shape | sizes | options)


def choose(points: Points, centroids: torch.Tensor, prune: bool = False) -> OneLaunch | None:
    """None where the general kernels are quicker."""
    values, (_, k, d) = points.values, centroids.shape
    if d <= 4 or (d <= 8 and k * d <= 320):
        return FewDimensions(points, centroids)
    if k * d > 2**15 or not FewCentroids.fits(points, centroids):
        return None
    pays = d * values.element_size() >= LEAST_PRUNED_ROW_BYTES and values.nbytes >= LEAST_PRUNED_BYTES
    return FewCentroids(points, centroids, prune and pays)
