"""Launches one round of greedy k-means++. The functions are those of `init.greedy`, for contiguous tensors."""

import struct
from pathlib import Path

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS, SUBSAMPLE_COST

TILE = 64
_KERNELS = Path(__file__).parents[1] / "kernels" / "init"
PAIR_COSTS = Program(_KERNELS / "pair_costs.cu", {"TILE": TILE, "MOST_COST": f"{SUBSAMPLE_COST}.f"})
SELECT_CENTRES = Program(_KERNELS / "select_centres.cu", {"MAX_SUBSAMPLE": MAX_SUBSAMPLE, "MAX_TRIALS": MAX_TRIALS})
_ROUND = struct.Struct("5q5I4x")  # of select_centres.cu


def pair_costs(rows: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
    """To float32's precision. Each row of the result begins on 16 bytes, as `select_centres` needs."""
    stream, (batch, size, d) = streams.current_stream(rows.device), rows.shape
    rows, stride = rows.float(), 4 * ceil_div(size, 4)
    costs = stream.empty((batch, size, stride), torch.int32)
    with stream.selected():
        stream.launch(
            PAIR_COSTS, "pair_costs", batch * ceil_div(size, TILE) ** 2, (TILE // 4) ** 2,
            rows.data_ptr(), rates.data_ptr(), costs.data_ptr(), size, stride, d,
        )  # fmt: skip
    return costs[..., :size]


def select_centres(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    stream, (batch, steps, trials), size = streams.current_stream(costs.device), draws.shape, costs.shape[1]
    picks, counts = stream.empty((batch, steps), torch.int32), stream.empty(batch, torch.int32)
    addresses = (tensor.data_ptr() for tensor in (costs, pair_costs, draws, picks, counts))
    params = _ROUND.pack(*addresses, size, pair_costs.stride(1), steps, trials, shrink)
    with stream.selected():
        stream.launch_with_params(SELECT_CENTRES, "select_centres", batch, 32 * ceil_div(size, 128), params)
    return picks, counts
