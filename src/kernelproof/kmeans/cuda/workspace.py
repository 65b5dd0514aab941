"""The general assignment's memory, and the `Params` of kernels/assign/params.cuh that point into it."""

import struct
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.kmeans.cuda.addressing import Rows
from kernelproof.kmeans.cuda.rank_programs import Problem, work_dtype
from kernelproof.kmeans.kernels.assign import layout

LAYOUTS = ("triton", "mma", "wgmma")  # of the packed centroids
ALIGNMENT = 256
_PARAMS = struct.Struct("24q10I")


class Shape(NamedTuple):
    batch: int
    n: int
    k: int
    tile_rows: int  # that a ranking block takes at a time

    @property
    def tiles(self) -> int:
        return ceil_div(self.k, layout.TILE)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.n, self.tile_rows)

    @property
    def most_crowd_tiles(self) -> int:
        return min(self.k, self.n) + self.n // layout.CROWD_ROWS


class Workspace:
    """The small arrays are parts of one allocation, since a call's host time goes by their number."""

    def __init__(
        self, stream: Stream, problem: Problem, shape: Shape, rows: Rows, centroids: torch.Tensor, instruction: str
    ) -> None:
        batch, n, k, tile_rows = shape
        self._starts = starts = _starts(problem, shape, centroids.dtype)
        self.labels = stream.empty((batch, n), torch.int32)
        self.pending = stream.empty(2 * batch * n, torch.int64)
        self.list = stream.empty(batch * n, torch.int32)
        self._memory = stream.empty(starts["end"])
        first = self._memory.data_ptr()
        arguments = (
            rows.values.data_ptr(), rows.batch_stride * problem.vector, rows.row_stride * problem.vector,
            0 if rows.inverse_norms is None else rows.inverse_norms.data_ptr(), centroids.data_ptr(),
            self.labels.data_ptr(), self.pending.data_ptr(), self.list.data_ptr(),
            *(first + start for name, start in starts.items() if name != "end"),
            batch, n, k, shape.tiles, tile_rows, shape.row_tiles, batch * shape.row_tiles,
            LAYOUTS.index(instruction), self.cleared_bytes // 16,
        )  # fmt: skip
        self.params = [_PARAMS.pack(*arguments, crowd_round) for crowd_round in range(layout.CROWD_ROUNDS)]
        if problem.prune:
            with stream.selected():
                stream.zero(first + starts["histories"], batch * layout.HISTORY_BYTES)

    @property
    def cleared_bytes(self) -> int:
        return self._starts["affine_maps"]

    def part(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """With the padding that follows it."""
        names = list(self._starts)
        return self._memory[self._starts[name] : self._starts[names[names.index(name) + 1]]].view(dtype)


@lru_cache(maxsize=256)
def _starts(problem: Problem, shape: Shape, centroid_dtype: torch.dtype) -> dict[str, int]:
    k, slots = shape.k, shape.tiles * layout.TILE
    padded = ceil_div(problem.d, layout.CHUNK) * layout.CHUNK
    sizes = {  # of one problem, in the order of Params
        "counters": layout.COUNTERS_BYTES,
        "crowds": 8 * k,
        "twins": 8 * k,
        "half_norms": 4 * slots,
        "affine_maps": (padded + layout.AFFINE_TAIL) * work_dtype(problem.dtype).itemsize,
        "bounds": 16,
        "packed": 2 * slots * padded,
        "by_slot": k * ceil_div(problem.d, 8) * 8 * max(centroid_dtype.itemsize, 4),
        "crowd_cursors": 4 * k,
        "crowd_tiles": 16 * shape.most_crowd_tiles,
    }
    pruning = {"histories": layout.HISTORY_BYTES, "order": 4 * k, "slots": 4 * k, "drifts": 4 * k}
    pruning |= {"row_bounds": 8 * shape.n, "extents": 4 * shape.row_tiles}
    sizes |= {name: size * problem.prune for name, size in pruning.items()}
    aligned = (ceil_div(shape.batch * size, ALIGNMENT) * ALIGNMENT for size in sizes.values())
    return dict(zip([*sizes, "end"], accumulate(aligned, initial=0), strict=True))
