"""Each row's squared distance to its own centroid, on a GPU."""

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda import addressing
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.distances import assigned_distances


def squared_distances(
    points: Points, labels: torch.Tensor, centroids: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    stream = streams.current_stream(labels.device)
    batch, n, d = points.values.shape
    if out is None:
        out = stream.empty(batch * n, torch.float64)
    arguments, vector = addressing.describe(points)
    rows, dims = addressing.tile(d, elements=2048, widest=128)
    with stream.selected():
        assigned_distances[(batch * ceil_div(n, rows),)](
            *arguments, labels, centroids, out, n, centroids.shape[1], d, vector, rows, dims, points.cosine,
            enable_fp_fusion=True,
        )  # fmt: skip
    return out.view(batch, n)
