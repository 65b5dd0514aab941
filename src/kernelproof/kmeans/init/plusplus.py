"""Starting centres. All randomness comes from one NumPy generator on the host, so a seed fixes the result.

Greedy k-means++ passes over the data for every centre. Here a round draws a pool of rows in proportion to their cost,
weight × D², and lets it stand for the data: many centres are picked within the pool, and one pass then brings D² up to
date. Costs are rounded to whole numbers, so that no scan or atomic sum depends on the order of addition.
That is also why chunks and ranks draw the same rows as data in one piece.
"""

import math

import numpy as np
import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.dataset import Data
from kernelproof.kmeans.inputs.points import MAX_POOL, MAX_TRIALS, Points
from kernelproof.kmeans.inputs.stats import blocks, one_cluster
from kernelproof.kmeans.reference import unit_rows

POOL_ROWS_PER_CENTRE = 128
POOL_COST = 2**30  # of a whole pool as a round begins, so that any sum fits int32
FAIR_SAMPLE = 16  # with fewer pool rows than this to a centre, the pool alone cannot tell a good pick from a poor one
EXACT_SUM = 2**52  # float64 adds whole numbers exactly up to twice this
GROUP_ELEMENTS = 2**24  # in the pools of the problems that are seeded together


def random_rows(data: Data, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: K different rows of each problem, drawn in proportion to their weights."""
    batch, n, _ = data.shape
    if data.weights is None:
        rows = [rng.choice(n, k, replace=False) for _ in range(batch)]
    else:  # the first K to arrive, when each row comes at a rate equal to its weight
        rates = data.joined(data.weights).cpu().numpy()
        if (fewest := np.count_nonzero(rates, axis=1).min()) < k:
            raise ValueError(f'init="random" needs n_clusters={k} rows with weight, but sample_weight leaves {fewest}')
        rows = [np.argpartition(-rate / rng.standard_exponential(n), k - 1)[:k] for rate in rates]
    return _as_centres(data, data.ranks.broadcast(torch.from_numpy(np.stack(rows)).to(data.home)))


def kmeans_plus_plus(data: Data, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: rows that are all different, unless a problem has fewer than K different rows with weight."""
    batch, n, d = data.shape
    size, group = pool_shape(n, k, d)
    chosen = [_choose(data.problems(slice(b, b + group)), k, size, rng) for b in range(0, batch, group)]
    return _as_centres(data, torch.cat(chosen))


def pool_shape(n: int, k: int, d: int) -> tuple[int, int]:
    """The rows in a pool, and the most problems that are seeded together."""
    size = min(n, MAX_POOL, POOL_ROWS_PER_CENTRE * k)
    return size, max(1, GROUP_ELEMENTS // (size * max(size, 8 * d)))


def pick_in_pool(
    costs: torch.Tensor, offers: torch.Tensor, draws: torch.Tensor, shrink: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Greedy k-means++ within each pool. This is the CPU path, and defines what the kernel does.

    Row j costs `costs[b, j]` now, and `offers[b, i, j]` if row i serves it. Step s draws a row in proportion to its
    cost for each 31-bit `draws[b, s, :]`, and picks the one that leaves the least. A pool stops once it is down to
    1/`shrink` of its cost. Returns the picks [B, steps], zero after a stop, and how many were made [B]; all int32.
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


def _choose(data: Data, k: int, size: int, rng: np.random.Generator) -> torch.Tensor:
    """The numbers of the chosen rows, [B, K]."""
    batch, n, _ = data.shape
    device, home = data.device, data.home
    pick = pick_in_pool
    if device.type == "cuda":
        from kernelproof.kmeans.cuda import selection  # the CPU path needs no Triton

        pick = selection.pick_in_pool
    # A sample stands for the data only while much of it is unserved. The whole data is limited by rounding alone.
    most_steps, shrink = (k, 1024) if size == n else (size // 8, 4)
    trials = min(MAX_TRIALS, 2 + int(math.log(k)))

    # The first centre, and stand-ins for the rest in case the different rows run out.
    if data.weights is None:
        chosen = torch.from_numpy(rng.integers(n, size=(batch, k))).to(home)
    else:
        chosen = _draw(data, data.weights.clone(), rng.random((batch, k)))
    nearest = torch.full((batch, data.own_rows), torch.finfo(torch.float64).max, dtype=torch.float64, device=home)
    measured, done = 0, 1
    while done < k:
        torch.fmin(nearest, _measure(data, chosen[:, measured:done])[1], out=nearest)
        pool, costs = _pool(data, nearest, size, done, rng)
        offers = _offers(data, pool, (costs / data.at(nearest, pool)).to(device))
        steps = min(k - done, most_steps)
        draws = torch.from_numpy(rng.integers(2**31, size=(batch, steps, trials), dtype=np.int32)).to(device)
        # Ranks on unlike hardware could round the offers differently, so the first rank's picks count.
        picks, counts = (data.ranks.broadcast(part).to(home) for part in pick(costs.to(device), offers, draws, shrink))
        del offers
        # The problems keep in step, apart from those with nothing left to pick.
        kept = min(filter(None, counts.tolist()), default=0)
        if not kept:
            break
        measured, done = done, done + kept
        fresh = pool.gather(1, picks[:, :kept].long())
        chosen[:, measured:done] = fresh.where(counts[:, None] > 0, chosen[:, measured:done])
    return chosen


def _measure(data: Data, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Which of `rows` is nearest to each point, and its squared distance."""
    centres = data.values_at(rows).to(data.centre_dtype)

    def measure(points: Points) -> tuple[torch.Tensor, torch.Tensor]:
        labels = one_cluster(points.values) if rows.shape[1] == 1 else dispatch.assign(points, centres)
        squares = dispatch.squared_distances(points, labels, centres)
        if points.cosine:  # rounding leaves a row just short of its own direction
            squares.masked_fill_(squares < 2.0**-90, 0)
        return labels, squares

    return data.per_row(measure, torch.int32, torch.float64)


def _pool(
    data: Data, nearest: torch.Tensor, size: int, centres: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Row numbers [B, size], and the int32 cost that each stands for, when `centres` have been chosen so far."""
    batch, n, _ = data.shape
    if size == n:
        pool = torch.arange(n, device=nearest.device).expand(batch, n)
        shares = data.joined(_relative_costs(data, nearest.clone()))
    else:
        strata = (np.arange(size) + rng.random((batch, size))) / size
        pool = _draw(data, _relative_costs(data, nearest.clone()), strata)
        if centres * FAIR_SAMPLE > size:
            shares = _savings(data, nearest, pool)
        else:
            drawn = data.at(nearest, pool) > 0  # false only in a problem that has no cost left
            shares = (drawn if data.weights is None else drawn & (data.at(data.weights, pool) > 0)).double()
    return pool, _share_out(shares, POOL_COST, Ranks()).int()


def _savings(data: Data, nearest: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
    """In proportion to what each row of the pool would save the points that are nearer to it than to the others."""
    labels, squares = _measure(data, pool)
    saved = _relative_costs(data, squares.neg_().add_(nearest).clamp_(min=0))
    savings = saved.new_zeros(pool.shape)
    for problem, amounts in enumerate(_share_out(saved, EXACT_SUM, data.ranks)):
        savings[problem].index_add_(0, labels[problem], amounts)
    return data.ranks.sum(savings)


def _draw(data: Data, masses: torch.Tensor, quantiles: np.ndarray) -> torch.Tensor:
    """The rows at these quantiles of each problem's `masses`, which are overwritten. Any row if all are zero."""
    tickets = _share_out(masses, EXACT_SUM // len(masses), data.ranks)
    return data.rows_at_quantiles(tickets, torch.from_numpy(quantiles).to(masses.device))


def _relative_costs(data: Data, squares: torch.Tensor) -> torch.Tensor:
    """In place, and scaled so that a sum cannot overflow."""
    squares.div_(data.largest(squares)).nan_to_num_(nan=0)
    return squares if data.weights is None else squares.mul_(data.weights)


def _share_out(masses: torch.Tensor, total: int, ranks: Ranks) -> torch.Tensor:
    """In place: whole numbers in proportion to each problem's `masses`, which add up to `total` less the fractions."""
    return masses.div_(ranks.sum(masses.sum(1, keepdim=True))).nan_to_num_(nan=0).mul_(total).floor_()


def _offers(data: Data, pool: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
    """int32 [B, size, size]: |row i - row j|² × `rates[j]`, rounded down far enough to be 0 for equal rows."""
    batch, size = pool.shape
    rows = data.compared_at(pool)
    rows -= rows[:, :1].clone()
    peak = rows.abs().amax((1, 2), keepdim=True)
    rows.div_(peak).nan_to_num_(nan=0)
    rates = (rates[..., None] * peak * peak).nan_to_num_(nan=0).clamp_(max=2.0**500)
    squares = rows.square().sum(2, keepdim=True) * (1 - (rows.shape[2] + 8) * 2.0**-50)
    ones = torch.ones_like(squares)
    servers = torch.cat([rows, squares, ones], 2)
    served = torch.cat([rows.mul_(-2), ones, squares], 2).mul_(rates)
    offers = torch.empty((batch, size, size), dtype=torch.int32, device=rows.device)
    for problems, span in blocks(batch, size, size):
        offers[problems, span] = (servers[problems, span] @ served[problems].mT).clamp_(0, POOL_COST)
    return offers


def _as_centres(data: Data, rows: torch.Tensor) -> torch.Tensor:
    centres = data.values_at(rows)
    return (unit_rows(centres) if data.cosine else centres).to(data.centre_dtype)
