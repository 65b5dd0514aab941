"""The assignment on a GPU: rank in fp16, then refine in float64 whatever the error bound leaves open."""

import struct
import warnings

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda import addressing, one_launch, rank_programs
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.assign.pack import choose_affine, pack_centroids
from kernelproof.kmeans.kernels.assign.rank import rank
from kernelproof.kmeans.kernels.assign.refine import refine
from kernelproof.kmeans.kernels.common import AFFINE_TAIL, CHUNK, TILE

PACKED_AT_ONCE = 8  # centroids
REFINE_PROGRAMS_PER_SM = 32
_PARAMS = struct.Struct("12q5I4x")  # of kernels/ranking.cuh


class Assigner:
    """Owns its working memory, so that `run` allocates nothing. Each run reads `centroids` afresh."""

    def __init__(self, points: Points, centroids: torch.Tensor, exact: bool, prune: bool = False) -> None:
        self._stream = stream = streams.current_stream(points.values.device)
        self._rows, self._vector = addressing.describe(points)
        self._centroids, self._exact, self._cosine = centroids, exact, points.cosine
        batch, n, d = points.values.shape
        self._tiles = ceil_div(centroids.shape[1], TILE.value)
        self._padded = ceil_div(d, CHUNK.value) * CHUNK.value
        self._kernel = self._cuda_kernel()

        dtype = points.values.dtype
        self._affine = stream.empty(batch * (self._padded + AFFINE_TAIL.value), rank_programs.work_dtype(dtype))
        self._bounds = stream.empty(4 * batch, torch.float32)
        self._packed = stream.empty(batch * self._tiles * TILE.value * self._padded, torch.float16)
        self._half_norms = stream.empty(batch * self._tiles * TILE.value, torch.float32)
        self.labels = stream.empty(batch * n, torch.int32).view(batch, n)
        # The rows that the ranking could not decide. The last two are free for other uses between runs.
        self.pending_counts = stream.empty(batch, torch.int32)
        self.pending_rows = stream.empty(batch * n, torch.int32)
        self.pending_classes = stream.empty(batch * n, torch.int64)
        self.spare = self.pending_rows, self.pending_classes

    def forget(self) -> None:
        """Call it after writing to `labels`."""

    def run(self) -> torch.Tensor:
        with self._stream.selected():
            self._pack()
            if self._kernel:
                self._rank_in_cuda(self._kernel)
            else:
                self._rank_in_triton()
            self._refine()
        return self.labels

    def _cuda_kernel(self) -> rank_programs.Kernel | None:
        values = self._rows.values
        problem = rank_programs.Problem(values.shape[2], values.dtype, self._vector, self._cosine, self._exact)
        kernel = rank_programs.choose(problem, self._stream)
        if kernel is None or kernel.instruction != "wgmma":
            return kernel
        with self._stream.selected():
            error = self._stream.compile_error(kernel.program)
        if error:
            warnings.warn(
                f"k-means uses its slower portable kernel, as the Hopper one did not compile: {error}", stacklevel=1
            )
        return None if error else kernel

    def _pack(self) -> None:
        batch, k, d = self._centroids.shape
        # Narrow types reach fp16 without rounding unless they are centred, so centring them must gain more.
        narrow = self._rows.values.element_size() <= 2 and not self._cosine
        centre_above = (2.5 if narrow else 1.1) if self._exact else float("inf")
        choose_affine[(batch,)](
            self._centroids, k, self._affine, self._bounds, self.pending_counts, d, self._padded, 128, centre_above,
            enable_fp_fusion=True,
        )  # fmt: skip
        pack_centroids[(batch * self._tiles * TILE.value // PACKED_AT_ONCE,)](
            self._centroids, k, self._affine, self._bounds, self._packed, self._half_norms,
            d, self._padded, PACKED_AT_ONCE, self._kernel.instruction if self._kernel else "triton",
            enable_fp_fusion=True,
        )  # fmt: skip

    def _ranking_buffers(self) -> tuple[torch.Tensor, ...]:
        prepared = self._affine, self._bounds, self._packed, self._half_norms
        return *prepared, self.labels, self.pending_counts, self.pending_rows, self.pending_classes

    def _rank_in_cuda(self, kernel: rank_programs.Kernel) -> None:
        values, batch_stride, row_stride, inverse_norms = self._rows
        batch, n, _ = values.shape
        row_tiles = ceil_div(n, kernel.rows)
        blocks = batch * row_tiles
        if kernel.instruction == "wgmma":  # persistent
            blocks = min(blocks, self._stream.multiprocessors)
        params = _PARAMS.pack(
            values.data_ptr(), batch_stride * self._vector, row_stride * self._vector,
            0 if inverse_norms is None else inverse_norms.data_ptr(),
            *(buffer.data_ptr() for buffer in self._ranking_buffers()),
            n, self._tiles, row_tiles, batch * row_tiles, blocks,
        )  # fmt: skip
        stream = streams.current_stream(values.device)
        stream.launch_with_params(kernel.program, "rank", blocks, kernel.threads, params, kernel.shared_bytes)

    def _rank_in_triton(self) -> None:
        batch, n, d = self._rows.values.shape
        tile = rank_programs.triton_tile(d, self._rows.values.dtype, self._vector)
        affine, bounds, packed, *others = self._ranking_buffers()
        centroids = TensorDescriptor.from_tensor(packed.view(-1, self._padded), [tile.centroids, tile.dims])
        rank[(batch * ceil_div(n, tile.rows),)](
            *self._rows, affine, bounds, centroids, *others, n, self._tiles,
            d, self._padded, self._vector, tile.rows, tile.centroids, tile.dims, self._cosine, self._exact,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
        )  # fmt: skip

    def _refine(self) -> None:
        batch, n, d = self._rows.values.shape
        rows, dims = addressing.tile(d, elements=256, widest=256)
        rows = min(rows, 32)
        programs = min(ceil_div(n, rows), ceil_div(REFINE_PROGRAMS_PER_SM * self._stream.multiprocessors, batch))
        any_scale = torch.float64 in (self._rows.values.dtype, self._centroids.dtype)
        screen = self._stream.slow_float64 and self._rows.values.element_size() <= 4
        refine[(batch * programs,)](
            *self._rows, self._centroids, self.labels, self.pending_counts, self.pending_rows, self.pending_classes,
            n, self._centroids.shape[1], programs, d, self._vector, rows, dims, self._cosine, any_scale, screen,
            num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip


def make_assigner(
    points: Points, centroids: torch.Tensor, exact: bool, prune: bool = False
) -> Assigner | one_launch.OneLaunch:
    """With `prune`, a run may skip the scores that the runs before it rule out."""
    kind = one_launch.choose(points, centroids)
    return kind(points, centroids) if kind else Assigner(points, centroids, exact, prune)


def rechecked_share(points: Points, centroids: torch.Tensor) -> float:
    """The fraction of rows whose fp16 ranking was inside the error bound, and was done again in float64."""
    assigner = Assigner(points, centroids.contiguous(), exact=True)
    rows = assigner.run().numel()
    return int(assigner.pending_counts.sum()) / rows
