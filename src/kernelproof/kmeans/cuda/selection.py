"""Launches one round of greedy k-means++."""

import torch

from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS
from kernelproof.kmeans.kernels.plusplus import select_centres

WARPS = 16


def select_greedily(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `init.plusplus.select_greedily`, bit for bit. The tensors are contiguous int32."""
    batch, steps, trials = draws.shape
    picks, counts = draws.new_zeros((batch, steps)), draws.new_empty(batch)
    with torch.cuda.device_of(costs):
        select_centres[(batch,)](
            costs, pair_costs, draws, picks, counts, costs.shape[1], steps, trials, shrink, MAX_SUBSAMPLE, MAX_TRIALS,
            num_warps=WARPS, enable_fp_fusion=True,
        )  # fmt: skip
    return picks, counts
