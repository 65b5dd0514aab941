"""Starting centres. All randomness comes from one NumPy generator on the host, so a seed fixes the result.

Greedy k-means++ passes over the data for every centre. Here a round draws a pool of rows in proportion to their cost,
weight × D², and lets it stand for the data: many centres are picked within the pool, and one pass then brings D² up to
date. Costs are whole numbers, because their sums do not depend on the order of addition.
"""

import math

import numpy as np
import torch

from kernelproof.kmeans import operations
from kernelproof.kmeans.measures import blocks, unit_rows
from kernelproof.kmeans.points import Points

MAX_POOL = 2048
MAX_TRIALS = 16
POOL_ROWS_PER_CENTRE = 128
POOL_COST = 2**30  # of a whole pool as a round begins, so that any sum fits int32
GROUP_ELEMENTS = 2**24  # in the pools of the problems that are seeded together


def random_rows(points: Points, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: K different rows of each problem, drawn in proportion to their weights."""
    batch, n, _ = points.values.shape
    if points.weights is None:
        rows = [rng.choice(n, k, replace=False) for _ in range(batch)]
    else:  # the first K to arrive, when each row comes at a rate equal to its weight
        rates = points.weights.cpu().numpy()
        rows = [np.argpartition(-rate / rng.standard_exponential(n), k - 1)[:k] for rate in rates]
    return _as_centres(points, torch.from_numpy(np.stack(rows)).to(points.values.device))


def kmeans_plus_plus(points: Points, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: rows that are all different, unless a problem has fewer than K different rows with weight."""
    batch, n, d = points.values.shape
    size = min(n, MAX_POOL, POOL_ROWS_PER_CENTRE * k)
    group = max(1, GROUP_ELEMENTS // (size * max(size, 8 * d)))
    chosen = [_choose(_problems(points, slice(b, b + group)), k, size, rng) for b in range(0, batch, group)]
    return _as_centres(points, torch.cat(chosen))


def pick_in_pool(
    costs: torch.Tensor, offers: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Greedy k-means++ within each pool. This is the CPU path, and defines what the kernel does.

    Row j costs `costs[b, j]` now, and `offers[b, i, j]` if row i serves it. Step s draws a row in proportion to its
    cost for each 31-bit `draws[b, s, :]`, and picks the one that leaves the least. A pool stops when it has no more than
    1/`shrink` of its cost left. Returns the picks [B, steps], zero after a stop, and how many were made [B]; all int32.
    """
    picks, counts = np.zeros(draws.shape[:2], np.int32), np.zeros(len(draws), np.int32)
    for problem, (cost, offer) in enumerate(zip(costs.numpy(), offers.numpy(), strict=True)):
        floor = cost.sum() // shrink
        for step, draw in enumerate(draws[problem].long().numpy()):
            ends = cost.cumsum()
            if ends[-1] <= floor:
                break
            trials = ends.searchsorted(draw * ends[-1] >> 31, side="right")
            outcomes = np.minimum(offer[trials], cost)
            best = outcomes.sum(1).argmin()
            cost, picks[problem, step], counts[problem] = outcomes[best], trials[best], step + 1
    return torch.from_numpy(picks), torch.from_numpy(counts)


def _choose(points: Points, k: int, size: int, rng: np.random.Generator) -> torch.Tensor:
    """The numbers of the chosen rows, [B, K]."""
    batch, n, _ = points.values.shape
    device = points.values.device
    pick = pick_in_pool
    if device.type == "cuda":
        from kernelproof.kmeans.kernels import seed  # the CPU path needs no Triton

        pick = seed.pick_in_pool
    # A sample stands for the data only while much of it is unserved. The whole data is limited by rounding alone.
    most_steps, shrink = (k, 1024) if size == n else (size // 8, 4)
    trials = min(MAX_TRIALS, 2 + int(math.log(k)))

    # The first centre, and stand-ins for the rest in case the different rows run out.
    if points.weights is None:
        chosen = torch.from_numpy(rng.integers(n, size=(batch, k))).to(device)
    else:
        chosen = _draw(points.weights.clone(), rng.random((batch, k)))
    nearest = torch.full((batch, n), torch.finfo(torch.float64).max, dtype=torch.float64, device=device)
    measured, done = 0, 1
    while done < k:
        _lower_to_nearest(nearest, points, chosen[:, measured:done])
        pool, costs = _pool(nearest, points.weights, size, rng)
        offers = _offers(points, pool, costs / nearest.gather(1, pool))
        steps = min(k - done, most_steps)
        draws = torch.from_numpy(rng.integers(2**31, size=(batch, steps, trials), dtype=np.int32)).to(device)
        picks, counts = pick(costs, offers, draws, shrink)
        del offers
        # The problems keep in step, apart from those with nothing left to pick.
        kept = min(filter(None, counts.tolist()), default=0)
        if not kept:
            break
        measured, done = done, done + kept
        fresh = pool.gather(1, picks[:, :kept].long())
        chosen[:, measured:done] = fresh.where(counts[:, None] > 0, chosen[:, measured:done])
    return chosen


def _lower_to_nearest(nearest: torch.Tensor, points: Points, rows: torch.Tensor) -> None:
    centres = _take(points.values, rows).to(points.centre_dtype)
    squares = operations.squared_distances(points, operations.assign(points, centres), centres)
    torch.fmin(nearest, squares, out=nearest)
    if points.cosine:  # rounding leaves a row just short of its own direction
        nearest.masked_fill_(nearest < 2.0**-90, 0)


def _pool(
    nearest: torch.Tensor, weights: torch.Tensor | None, size: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Row numbers [B, size], and the int32 part of the whole cost that each stands for."""
    batch, n = nearest.shape
    costs = (nearest / nearest.amax(1, keepdim=True)).nan_to_num_(nan=0)
    if weights is not None:
        costs *= weights
    if size == n:
        shares = (costs / costs.sum(1, keepdim=True)).nan_to_num_(nan=0)
        return torch.arange(n, device=nearest.device).expand(batch, n), shares.mul_(POOL_COST).int()
    unserved = costs.amax(1, keepdim=True) > 0
    pool = _draw(costs, (np.arange(size) + rng.random((batch, size))) / size)  # one from each stratum
    return pool, (unserved.int() * (POOL_COST // size)).expand(batch, size).contiguous()


def _draw(masses: torch.Tensor, quantiles: np.ndarray) -> torch.Tensor:
    """The rows at these quantiles of each problem's `masses`, which are overwritten."""
    batch, n = masses.shape
    masses.div_(masses.amax(1, keepdim=True)).nan_to_num_(nan=1).mul_(2.0 ** (62 - masses.numel().bit_length()))
    tickets = masses.long().flatten().cumsum_(0)  # one flat scan is far quicker on a GPU than a few long rows
    ends = tickets[n - 1 :: n, None]
    starts = torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])
    drawn = starts + (torch.from_numpy(quantiles).to(masses.device) * (ends - starts)).long()
    return torch.searchsorted(tickets, drawn.minimum(ends - 1), right=True) % n


def _offers(points: Points, pool: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
    """int32 [B, size, size]: |row i - row j|² × `rates[j]`, rounded down far enough to be 0 for equal rows."""
    batch, size = pool.shape
    rows = _take(points.values, pool).double()
    if points.inverse_norms is not None:
        rows *= points.inverse_norms.gather(1, pool)[..., None]
    rows -= rows[:, :1].clone()
    peak = rows.abs().amax((1, 2), keepdim=True)
    rows.div_(peak).nan_to_num_(nan=0)
    rates = (rates[..., None] * peak * peak).nan_to_num_(nan=0).clamp_(max=2.0**500)
    squares = rows.square().sum(2, keepdim=True) * (1 - (rows.shape[2] + 8) * 2.0**-50)
    ones = torch.ones_like(squares)
    servers = torch.cat([rows, squares, ones], 2)
    served = torch.cat([rows.mul_(-2), ones, squares], 2).mul_(rates)
    offers = torch.empty((batch, size, size), dtype=torch.int32, device=pool.device)
    for problems, span in blocks(batch, size, size):
        offers[problems, span] = (servers[problems, span] @ served[problems].mT).clamp_(0, POOL_COST)
    return offers


def _problems(points: Points, span: slice) -> Points:
    weights, inverse_norms = (None if part is None else part[span] for part in (points.weights, points.inverse_norms))
    return Points(points.values[span], weights, inverse_norms)


def _take(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None], rows].contiguous()


def _as_centres(points: Points, rows: torch.Tensor) -> torch.Tensor:
    centres = _take(points.values, rows)
    return (unit_rows(centres) if points.cosine else centres).to(points.centre_dtype)
