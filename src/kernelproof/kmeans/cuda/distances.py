"""Each row's squared distance to its own centroid, on a GPU."""

import struct

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.inputs.points import Points, centre_dtype_of

THREADS = 256
CACHE_LINE = 128  # bytes
_PARAMS = struct.Struct("3q2I")


def squared_distances(
    points: Points, labels: torch.Tensor, centroids: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    stream = streams.current_stream(labels.device)
    batch, n, _ = points.values.shape
    if out is None:
        out = stream.empty(batch * n, torch.float64)
    centroids = centroids.to(centre_dtype_of(centroids.dtype), copy=centroids.data_ptr() % 16 != 0)
    layout, rows = programs.describe(points)
    # Few lanes to a row, since adding up over lanes costs as much as their loads.
    whole_line = CACHE_LINE // (layout.vector * layout.dtype.itemsize)
    lanes = min(programs.power_of_two_above(ceil_div(layout.pieces, 3)), whole_line, 32)
    program = programs.program(
        "distances.cu", layout, BLOCK=THREADS, LANES=lanes, COSINE=points.cosine,
        CENTRES_IN_DOUBLE=centroids.dtype == torch.float64,
    )  # fmt: skip
    blocks = ceil_div(n, THREADS // lanes)
    params = rows + _PARAMS.pack(labels.data_ptr(), centroids.data_ptr(), out.data_ptr(), centroids.shape[1], blocks)
    with stream.selected():
        stream.launch_with_params(program, "assigned_distances", batch * blocks, THREADS, params)
    return out.view(batch, n)
