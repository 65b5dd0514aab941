"""Launches the Triton ranking kernel on the general assignment's memory."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.addressing import Rows
from kernelproof.kmeans.cuda.rank_programs import Problem, triton_tile, work_dtype
from kernelproof.kmeans.cuda.workspace import Shape, Workspace
from kernelproof.kmeans.kernels.assign import layout
from kernelproof.kmeans.kernels.assign.rank import rank


def launch(problem: Problem, shape: Shape, rows: Rows, workspace: Workspace) -> None:
    d, part = problem.d, workspace.part
    tile, padded = triton_tile(d, problem.dtype, problem.vector), ceil_div(d, layout.CHUNK) * layout.CHUNK
    packed = TensorDescriptor.from_tensor(part("packed", torch.float16).view(-1, padded), [tile.centroids, tile.dims])
    rank[(shape.batch * ceil_div(shape.n, tile.rows),)](
        *rows, part("affine_maps", work_dtype(problem.dtype)), part("bounds", torch.float32), packed,
        part("half_norms", torch.float32), workspace.labels, part("counters", torch.int32), workspace.pending,
        part("crowds", torch.int64), shape.n, shape.k,
        d, padded, problem.vector, tile.rows, tile.centroids, tile.dims, problem.cosine, problem.exact,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
