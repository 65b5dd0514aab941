"""Greedy k-means++ within each problem's subsample. This is the CPU path, and defines what the kernels do."""

import numpy as np
import torch

from kernelproof.kmeans.inputs.points import SUBSAMPLE_COST
from kernelproof.kmeans.inputs.stats import blocks


def subsample_costs(
    values: torch.Tensor, importance: torch.Tensor, nearest: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first two arguments of `select_centres`, for rows [B, size, d] that are sqrt(`nearest`) from their centres.

    Each row stands for a share of SUBSAMPLE_COST by its `importance`. That falls in proportion to its squared
    distance. A pair's cost is rounded down far enough to be 0 for equal rows.
    """
    batch, size, d = values.shape
    shares = (importance / importance.sum(1, keepdim=True)).nan_to_num_(nan=0).mul_(SUBSAMPLE_COST).floor_()
    rows = values.double() - values[:, :1]
    peak = rows.abs().amax((1, 2), keepdim=True)
    rows.div_(peak).nan_to_num_(nan=0)
    rates = ((shares / nearest)[..., None] * peak * peak).nan_to_num_(nan=0).clamp_(max=2.0**500)
    squares = rows.square().sum(2, keepdim=True) * (1 - (d + 8) * 2.0**-50)
    ones = torch.ones_like(squares)
    left = torch.cat([rows, squares, ones], 2)
    right = torch.cat([rows.mul_(-2), ones, squares], 2).mul_(rates)
    pair_costs = torch.empty((batch, size, size), dtype=torch.int32, device=rows.device)
    for problems, span in blocks(batch, size, size):
        pair_costs[problems, span] = (left[problems, span] @ right[problems].mT).clamp_(0, SUBSAMPLE_COST)
    return shares.int(), pair_costs


def select_centres(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Row j costs `costs[b, j]` now, and `pair_costs[b, i, j]` with row i as its centre.

    Step s draws a row in proportion to its cost for each 31-bit `draws[b, s, :]`, and picks the one that leaves the
    least. A problem stops once it is down to 1/`shrink` of its cost. Returns the int64 picks [B, steps], zero after a
    stop, and their number [B]. All else is int32.
    """
    picks, counts = np.zeros(draws.shape[:2], np.int64), np.zeros(len(draws), np.int32)
    for problem, (cost, pair_cost) in enumerate(zip(costs.numpy(), pair_costs.numpy(), strict=True)):
        floor = cost.sum() // shrink
        for step, draw in enumerate(draws[problem].long().numpy()):
            ends = cost.cumsum()
            if ends[-1] <= floor:
                break
            trials = ends.searchsorted(draw * ends[-1] >> 31, side="right")
            outcomes = np.minimum(pair_cost[trials], cost)
            best = outcomes.sum(1).argmin()
            cost, picks[problem, step], counts[problem] = outcomes[best], trials[best], step + 1
    return torch.from_numpy(picks), torch.from_numpy(counts)
