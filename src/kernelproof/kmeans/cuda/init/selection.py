"""Launches one round of greedy k-means++. The functions are those of `init.greedy`, for contiguous tensors."""

import struct
from pathlib import Path

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS, SUBSAMPLE_COST

TILE = 64
THREADS = (TILE // 4) ** 2
_KERNELS = Path(__file__).parents[2] / "kernels" / "init"
SUBSAMPLE_COSTS = Program(_KERNELS / "subsample_costs.cu", {"TILE": TILE, "SUBSAMPLE_COST": SUBSAMPLE_COST})
SELECT_CENTRES = Program(_KERNELS / "select_centres.cu", {"MAX_SUBSAMPLE": MAX_SUBSAMPLE, "MAX_TRIALS": MAX_TRIALS})
_SUBSAMPLE, _ROUND = struct.Struct("7q5i4x"), struct.Struct("5q5I4x")  # the params of the two


def subsample_costs(
    values: torch.Tensor, importance: torch.Tensor, nearest: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """To float32's precision. Each row of the pair costs begins on 16 bytes, as `select_centres` needs."""
    stream, (batch, size, d) = streams.current_stream(values.device), values.shape
    tiles, stride = ceil_div(size, TILE), 4 * ceil_div(size, 4)
    parts = min(ceil_div(size * d, 4 * THREADS), THREADS)
    shares, pair_costs = stream.empty((batch, size), torch.int32), stream.empty((batch, size, stride), torch.int32)
    scratch = stream.empty(batch * (parts + size), torch.float64), stream.empty(batch * size * d, torch.float32)
    addresses = (tensor.data_ptr() for tensor in (values, importance, nearest, *scratch, shares, pair_costs))
    params = _SUBSAMPLE.pack(*addresses, size, stride, d, parts, values.dtype == torch.float64)
    with stream.selected():
        stream.launch_with_params(SUBSAMPLE_COSTS, "find_peaks", batch * parts, THREADS, params)
        stream.launch_with_params(SUBSAMPLE_COSTS, "scale_subsample", batch * parts, THREADS, params)
        stream.launch_with_params(SUBSAMPLE_COSTS, "pair_costs", batch * tiles * tiles, THREADS, params)
    return shares, pair_costs[..., :size]


def select_centres(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    stream, (batch, steps, trials), size = streams.current_stream(costs.device), draws.shape, costs.shape[1]
    picks, counts = stream.empty((batch, steps), torch.int64), stream.empty(batch, torch.int32)
    addresses = (tensor.data_ptr() for tensor in (costs, pair_costs, draws, picks, counts))
    params = _ROUND.pack(*addresses, size, pair_costs.stride(1), steps, trials, shrink)
    with stream.selected():
        stream.launch_with_params(SELECT_CENTRES, "select_centres", batch, 32 * ceil_div(size, 128), params)
    return picks, counts
