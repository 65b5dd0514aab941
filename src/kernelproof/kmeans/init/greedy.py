"""Greedy k-means++ within each problem's subsample. This is the CPU path, and defines what the kernels do."""

import numpy as np
import torch

from kernelproof.kmeans.inputs.points import SUBSAMPLE_COST
from kernelproof.kmeans.inputs.stats import blocks


def pair_costs(rows: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
    """int32 [B, size, size]: |row i - row j|² × `rates[b, j]`, rounded down far enough to be 0 for equal rows.

    `rows` [B, size, d] lie within ±1, and are overwritten. Both arguments are float64.
    """
    batch, size, d = rows.shape
    squares = rows.square().sum(2, keepdim=True) * (1 - (d + 8) * 2.0**-50)
    ones = torch.ones_like(squares)
    left = torch.cat([rows, squares, ones], 2)
    right = torch.cat([rows.mul_(-2), ones, squares], 2).mul_(rates[..., None].clamp(max=2.0**500))
    costs = torch.empty((batch, size, size), dtype=torch.int32, device=rows.device)
    for problems, span in blocks(batch, size, size):
        costs[problems, span] = (left[problems, span] @ right[problems].mT).clamp_(0, SUBSAMPLE_COST)
    return costs


def select_centres(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Row j costs `costs[b, j]` now, and `pair_costs[b, i, j]` with row i as its centre.

    Step s draws a row in proportion to its cost for each 31-bit `draws[b, s, :]`, and picks the one that leaves the
    least. A problem stops once it is down to 1/`shrink` of its cost. Returns the picks [B, steps], zero after a stop,
    and their number [B]; all int32.
    """
    picks, counts = np.zeros(draws.shape[:2], np.int32), np.zeros(len(draws), np.int32)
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
