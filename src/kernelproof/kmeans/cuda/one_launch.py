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

    def run(self) -> torch.Tensor:
        stream = streams.current_stream(self.labels.device)  # another one, while a graph is captured
        with stream.selected():
            stream.launch(self._program, self.name, *self._grid, *self._arguments, shared_bytes=self._shared_bytes)
        return self.labels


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

    @property
    def padded_d(self) -> int:
        return 4 * self.part * self.slices

    @property
    def centroid_bytes(self) -> int:
        return 2 * max(self.padded_d, 16) + 8

    @property
    def static_shared_bytes(self) -> int:
        """At most: each warp's candidates and anchors, the map's shifts, the centroids' hashes, and a few words."""
        return (32 * 16 * self.row_tiles + MAX_CENTROIDS) * self.warps + 8 * self.padded_d + 4 * MAX_CENTROIDS + 512

    def padded_k(self, k: int) -> int:
        return ceil_div(k, self.group) * self.group


def layout_for(k: int, d: int) -> Layout:
    """As many warps as have registers for their points. K only chooses between two programs."""
    slices = ceil_div(d, rank_programs.SLICE)
    row_tiles = 2 if slices <= 4 else 1
    registers = 8 * slices * row_tiles
    warps = 16 if registers <= 32 else 12 if registers <= 96 else 8
    group = 16 if k <= 16 else 64 if d <= 16 else 32
    return Layout(2 if d <= 8 else 4 if d <= 16 else 8, slices, row_tiles, warps, group)


@cache
def _tickets(stream: streams.Stream) -> torch.Tensor:
    """A counter that each launch leaves at zero, so all of a stream's can share it."""
    return stream.empty(1, torch.int32).zero_()


class FewCentroids(OneLaunch):
    """For centroids that fit in shared memory."""

    name = "assign_few_centroids"

    def __init__(self, points: Points, centroids: torch.Tensor) -> None:
        super().__init__(points, centroids)
        (batch, k, d), stream = centroids.shape, self._stream
        layout, size = layout_for(k, d), centroids.element_size()
        vector = math.gcd(16 // size, d, centroids.data_ptr() // size)
        self._program = self._compiled_for(self._operands, layout, vector, stream.capability < (8, 0))
        self._in_float = stream.empty(batch * layout.padded_k(k) * layout.padded_d, torch.float32)
        self._shared_bytes = layout.padded_k(k) * layout.centroid_bytes
        problem_tiles = ceil_div(self.labels.shape[1], 16 * layout.row_tiles)
        tiles = batch * problem_tiles
        span = max(ceil_div(tiles, stream.multiprocessors), min(layout.warps, problem_tiles))
        self._grid = ceil_div(tiles, span), 32 * layout.warps
        with stream.selected():  # the caller's graph may be replayed on any stream, so it gets a counter of its own
            self._tickets = stream.empty(1, torch.int32).zero_() if stream.is_capturing() else _tickets(stream)
        self._arguments += self._in_float.data_ptr(), tiles, span, self._tickets.data_ptr() if batch == 1 else 0

    @staticmethod
    def fits(centroids: torch.Tensor) -> bool:
        _, k, d = centroids.shape
        if k > MAX_CENTROIDS or d > MAX_DIMENSIONS:
            return False
        layout = layout_for(k, d)
        needed = layout.static_shared_bytes + layout.padded_k(k) * layout.centroid_bytes
        return needed <= streams.current_stream(centroids.device).shared_limit

    @staticmethod
    @cache
    def _compiled_for(operands: Operands, layout: Layout, centroid_vector: int, turing: bool) -> Program:
        shape = {name.upper(): value for name, value in layout._asdict().items()}
        sizes = {"CENTROID_BYTES": layout.centroid_bytes, "STATIC_SHARED_BYTES": layout.static_shared_bytes}
        options = {"CENTROID_VECTOR": centroid_vector, "TURING": int(turing)}
        return operands.program("few_centroids.cu", shape | sizes | options)


def choose(points: Points, centroids: torch.Tensor) -> type[FewDimensions] | type[FewCentroids] | None:
    """None where the general kernels are quicker."""
    _, k, d = centroids.shape
    if d <= 4 or (d <= 8 and k * d <= 320):
        return FewDimensions
    # Tight clusters far apart cost it time in proportion to K × d. Beyond these sizes the general kernels are about as
    # quick on other data, and quicker on that.
    small = k <= 64 or k * d <= 2**13 or k * points.values.numel() <= 2**33
    return FewCentroids if small and FewCentroids.fits(centroids) else None
