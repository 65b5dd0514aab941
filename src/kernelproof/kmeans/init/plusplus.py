"""Greedy k-means++ on an importance-weighted subsample.

Greedy k-means++ passes over the data for every centre. Here a round draws a subsample of rows in proportion to their
cost, weight × D², and lets it stand for the data: many centres are picked within it, and one pass then brings D² up to
date. Costs are rounded to whole numbers, so that no scan or atomic sum depends on the order of addition.
That is also why chunks and ranks draw the same rows as data held whole.
"""

import math

import numpy as np
import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS, Points
from kernelproof.kmeans.inputs.stats import blocks, one_cluster

SUBSAMPLE_ROWS_PER_CENTRE = 128
SUBSAMPLE_COST = 2**30  # of a whole subsample as a round begins, so that any sum fits int32
MIN_ROWS_PER_CENTRE = 16  # with fewer, the subsample alone cannot tell a good pick from a poor one
EXACT_SUM = 2**52  # float64 adds whole numbers exactly up to twice this
GROUP_ELEMENTS = 2**24  # in the subsamples of the problems that are initialized together


def kmeans_plus_plus(data: Dataset, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: rows that are all different, unless a problem has fewer than K different rows with weight."""
    batch, n, d = data.shape
    size, group = subsample_shape(n, k, d)
    chosen = [_choose(data.problems(slice(b, b + group)), k, size, rng) for b in range(0, batch, group)]
    return data.centres_at(torch.cat(chosen))


def subsample_shape(n: int, k: int, d: int) -> tuple[int, int]:
    """The rows in a subsample, and the most problems that are initialized together."""
    size = min(n, MAX_SUBSAMPLE, SUBSAMPLE_ROWS_PER_CENTRE * k)
    return size, max(1, GROUP_ELEMENTS // (size * max(size, 8 * d)))


def select_greedily(
    costs: torch.Tensor, pair_costs: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Greedy k-means++ within each subsample. This is the CPU path, and defines what the kernel does.

    Row j costs `costs[b, j]` now, and `pair_costs[b, i, j]` with row i as its centre. Step s draws a row in proportion
    to its cost for each 31-bit `draws[b, s, :]`, and picks the one that leaves the least. A problem stops once it is
    down to 1/`shrink` of its cost. Returns the picks [B, steps], zero after a stop, and their number [B]; all int32.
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


def _choose(data: Dataset, k: int, size: int, rng: np.random.Generator) -> torch.Tensor:
    """The numbers of the chosen rows, [B, K]."""
    batch, n, _ = data.shape
    device, row_device = data.device, data.row_device
    pick = select_greedily
    if device.type == "cuda":
        from kernelproof.kmeans.cuda import selection  # the CPU path needs no Triton

        pick = selection.select_greedily
    # A subsample stands for the data only while much of its cost remains. The whole data is limited by rounding alone.
    most_steps, shrink = (k, 1024) if size == n else (size // 8, 4)
    trials = min(MAX_TRIALS, 2 + int(math.log(k)))

    # The first centre, and fallbacks for the rest in case the different rows run out.
    if data.weights is None:
        chosen = torch.from_numpy(rng.integers(n, size=(batch, k))).to(row_device)
    else:
        chosen = _draw(data, data.weights.clone(), rng.random((batch, k)))
    nearest = torch.full(
        (batch, data.local_rows), torch.finfo(torch.float64).max, dtype=torch.float64, device=row_device
    )
    measured, done = 0, 1
    while done < k:
        torch.fmin(nearest, _measure(data, chosen[:, measured:done])[1], out=nearest)
        subsample, costs = _draw_subsample(data, nearest, size, done, rng)
        pair_costs = _pair_costs(data, subsample, (costs / data.gather(nearest, subsample)).to(device))
        steps = min(k - done, most_steps)
        draws = torch.from_numpy(rng.integers(2**31, size=(batch, steps, trials), dtype=np.int32)).to(device)
        # Ranks on unlike hardware could round the pair costs differently, so rank 0's picks count.
        picks, counts = (
            data.ranks.broadcast(part).to(row_device) for part in pick(costs.to(device), pair_costs, draws, shrink)
        )
        del pair_costs
        # The problems keep in step, apart from those with nothing left to pick.
        kept = min(filter(None, counts.tolist()), default=0)
        if not kept:
            break
        measured, done = done, done + kept
        fresh = subsample.gather(1, picks[:, :kept].long())
        chosen[:, measured:done] = fresh.where(counts[:, None] > 0, chosen[:, measured:done])
    return chosen


def _measure(data: Dataset, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Which of `rows` is nearest to each point, and its squared distance."""
    centres = data.values_at(rows).to(data.centre_dtype)

    def measure(points: Points) -> tuple[torch.Tensor, torch.Tensor]:
        labels = one_cluster(points.values) if rows.shape[1] == 1 else dispatch.assign(points, centres)
        squares = dispatch.squared_distances(points, labels, centres)
        if points.cosine:  # rounding leaves a row just short of its own direction
            squares.masked_fill_(squares < 2.0**-90, 0)
        return labels, squares

    return data.map_rows(measure, torch.int32, torch.float64)


def _draw_subsample(
    data: Dataset, nearest: torch.Tensor, size: int, centres: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Row numbers [B, size], and the int32 cost that each stands for, when `centres` have been chosen so far."""
    batch, n, _ = data.shape
    if size == n:
        subsample = torch.arange(n, device=nearest.device).expand(batch, n)
        importance = data.all_gather(_relative_costs(data, nearest.clone()))
    else:
        strata = (np.arange(size) + rng.random((batch, size))) / size
        subsample = _draw(data, _relative_costs(data, nearest.clone()), strata)
        if centres * MIN_ROWS_PER_CENTRE > size:
            importance = _savings(data, nearest, subsample)
        else:
            drawn = data.gather(nearest, subsample) > 0  # false only in a problem that has no cost left
            importance = (
                drawn if data.weights is None else drawn & (data.gather(data.weights, subsample) > 0)
            ).double()
    return subsample, _quantize(importance, SUBSAMPLE_COST, Ranks()).int()


def _savings(data: Dataset, nearest: torch.Tensor, subsample: torch.Tensor) -> torch.Tensor:
    """In proportion to what each subsample row would save the points that are nearer to it than to the others."""
    labels, squares = _measure(data, subsample)
    saved = _relative_costs(data, squares.neg_().add_(nearest).clamp_(min=0))
    savings = saved.new_zeros(subsample.shape)
    for problem, amounts in enumerate(_quantize(saved, EXACT_SUM, data.ranks)):
        savings[problem].index_add_(0, labels[problem], amounts)
    return data.ranks.sum(savings)


def _draw(data: Dataset, masses: torch.Tensor, quantiles: np.ndarray) -> torch.Tensor:
    """The rows at these quantiles of each problem's `masses`, which are overwritten. Any row if all are zero."""
    masses = _quantize(masses, EXACT_SUM // len(masses), data.ranks)
    return data.rows_at_quantiles(masses, torch.from_numpy(quantiles).to(masses.device))


def _relative_costs(data: Dataset, squares: torch.Tensor) -> torch.Tensor:
    """In place, and scaled so that a sum cannot overflow."""
    squares.div_(data.global_max(squares)).nan_to_num_(nan=0)
    return squares if data.weights is None else squares.mul_(data.weights)


def _quantize(masses: torch.Tensor, total: int, ranks: Ranks) -> torch.Tensor:
    """In place: whole numbers in proportion to each problem's `masses`, which add up to `total` less the fractions."""
    return masses.div_(ranks.sum(masses.sum(1, keepdim=True))).nan_to_num_(nan=0).mul_(total).floor_()


def _pair_costs(data: Dataset, subsample: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
    """int32 [B, size, size]: |row i - row j|² × `rates[j]`, rounded down far enough to be 0 for equal rows."""
    batch, size = subsample.shape
    rows = data.normalised_at(subsample)
    rows -= rows[:, :1].clone()
    peak = rows.abs().amax((1, 2), keepdim=True)
    rows.div_(peak).nan_to_num_(nan=0)
    rates = (rates[..., None] * peak * peak).nan_to_num_(nan=0).clamp_(max=2.0**500)
    squares = rows.square().sum(2, keepdim=True) * (1 - (rows.shape[2] + 8) * 2.0**-50)
    ones = torch.ones_like(squares)
    left = torch.cat([rows, squares, ones], 2)
    right = torch.cat([rows.mul_(-2), ones, squares], 2).mul_(rates)
    pair_costs = torch.empty((batch, size, size), dtype=torch.int32, device=rows.device)
    for problems, span in blocks(batch, size, size):
        pair_costs[problems, span] = (left[problems, span] @ right[problems].mT).clamp_(0, SUBSAMPLE_COST)
    return pair_costs
