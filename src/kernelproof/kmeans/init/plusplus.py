"""Greedy k-means++ on an importance-weighted subsample.

Greedy k-means++ passes over the data for every centre. Here a round draws a subsample of rows in proportion to their
cost, weight × D², and lets it stand for the data: many centres are picked within it, and one pass then brings D² up to
date. For many centres among far more rows, a coreset stands for the data in those passes, for many rounds at a time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans.init import greedy
from kernelproof.kmeans.init.costs import Coreset, Costs, draw_by_weight, quantize
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS, SUBSAMPLE_COST

SUBSAMPLE_ROWS_PER_CENTRE = 128
MIN_ROWS_PER_CENTRE = 16  # with fewer, the subsample alone cannot tell a good pick from a poor one
ROWS_PER_PICK = 8  # of a subsample, in one round
GROUP_ELEMENTS = 2**25  # in the subsamples of the problems that are initialized together
CORESET_ROWS_PER_CENTRE = 32  # at least, since fewer give worse centres, and at most twice that
CORESET_ELEMENTS = 2**26


class Picks(NamedTuple):
    rows: torch.Tensor  # [B, M] row numbers
    counts: torch.Tensor  # [B]: how many of them were picked. 0 only for a problem with nothing left to pick


def kmeans_plus_plus(data: Dataset, k: int, rng: np.random.Generator) -> torch.Tensor:
    """[B, K, d]: rows that are all different, unless a problem has fewer than K different rows with weight."""
    batch, n, d = data.shape
    size, group = subsample_shape(n, k, d)
    chosen = [_choose(data.problems(slice(b, b + group)), k, size, rng) for b in range(0, batch, group)]
    return data.centres_at(torch.cat(chosen))


def subsample_shape(n: int, k: int, d: int) -> tuple[int, int]:
    """The rows in a subsample, and the most problems that are initialized together."""
    size = min(n, MAX_SUBSAMPLE, SUBSAMPLE_ROWS_PER_CENTRE * k)
    return size, max(1, GROUP_ELEMENTS // (size * max(size, 16 * d)))


def coreset_rows(batch: int, n: int, k: int, d: int) -> int:
    """For each problem of a group. 0 if a coreset would save too little, or take too much memory."""
    least, most = CORESET_ROWS_PER_CENTRE * k, min(n // 2, CORESET_ELEMENTS // (batch * d))
    if least > most or k * MIN_ROWS_PER_CENTRE <= MAX_SUBSAMPLE:
        return 0
    return max(least, min(2 * least, n // 4, most))


def _choose(data: Dataset, k: int, size: int, rng: np.random.Generator) -> torch.Tensor:
    """The numbers of the chosen rows, [B, K]."""
    batch, n, d = data.shape
    # The first centre, and fallbacks for the rest in case the different rows run out.
    if data.weights is None:
        chosen = torch.from_numpy(rng.integers(n, size=(batch, k))).to(data.row_device)
    else:
        chosen = draw_by_weight(data, data.weights, rng.random((batch, k)))
    if k == 1:
        return chosen
    costs, done = Costs.from_first_centres(data, chosen[:, :1]), 1
    coreset_size = coreset_rows(batch, n, k, d)
    while True:
        thin = done * MIN_ROWS_PER_CENTRE > size
        if thin and coreset_size:
            picks = _rounds_on_coreset(costs, chosen[:, :done], coreset_size, size, k, rng)
        else:
            picks = _Subsample(costs, size, thin, rng).pick(k, k - done, rng)
        # Ranks on unlike hardware could round the costs differently, so rank 0's picks count.
        rows, counts = (data.ranks.broadcast(part) for part in picks)
        fresh = chosen[:, done : done + _least(counts)]  # the problems keep in step
        fresh.copy_(rows[:, : fresh.shape[1]].where(counts[:, None] > 0, fresh))
        done += fresh.shape[1]
        if done == k or not fresh.numel():
            return chosen
        costs.add_centres(data.values_at(fresh))


def _rounds_on_coreset(
    whole: Costs, chosen: torch.Tensor, coreset_size: int, size: int, k: int, rng: np.random.Generator
) -> Picks:
    """Until the coreset is spent. Ranks may part ways in here, so each works alone, with a new generator."""
    drawn, wanted = whole.draw(coreset_size, rng), k - chosen.shape[1]
    coreset, rng = Coreset(whole, drawn), np.random.default_rng(rng.integers(2**63, size=2))
    slots = torch.arange(size // ROWS_PER_PICK, device=coreset.data.row_device)
    rows, counts = slots.new_zeros((len(drawn), wanted + len(slots))), slots.new_zeros(len(drawn))
    earlier = whole.data.values_at(chosen[:, slots.to(chosen.device) % chosen.shape[1]])
    with whole.data.ranks.together():
        subsample, done = _Subsample(coreset, size, True, rng), 0
        while True:
            picks = subsample.pick(k, wanted - done, rng)
            del subsample
            used = slots[: picks.rows.shape[1]]
            rows.scatter_(1, counts[:, None] + used, picks.rows)
            counts.add_(picks.counts).clamp_(max=wanted)
            if done + len(used) == wanted and _least(counts) == wanted:
                break
            # The next subsample is queued before the counts are read, so that the GPU does not wait for the host.
            # Earlier centres change no distance, and take the places of any picks that were not made.
            made = (used < picks.counts[:, None])[..., None].to(earlier.device)
            coreset.add_centres(coreset.data.values_at(picks.rows).where(made, earlier[:, : len(used)]))
            subsample, spent = _Subsample(coreset, size, True, rng), coreset.is_spent()
            if not (done := _least(counts)) or spent:
                break
    return Picks(drawn.gather(1, rows.to(drawn.device)), counts.to(drawn.device))


def _least(counts: torch.Tensor) -> int:
    """Of the problems that had something left to pick."""
    return min(filter(None, counts.tolist()), default=0)


class _Subsample:
    """Rows drawn by cost. Each stands for a share of the cost, which falls in proportion to its D²."""

    def __init__(self, costs: Costs, size: int, thin: bool, rng: np.random.Generator) -> None:
        data = costs.data
        batch, n, _ = data.shape
        pair_costs, self._select_centres = greedy.pair_costs, greedy.select_centres
        if data.device.type == "cuda":
            from kernelproof.kmeans.cuda import selection

            pair_costs, self._select_centres = selection.pair_costs, selection.select_centres
        # A subsample stands for the data only while much of its cost remains. The whole data is limited by rounding.
        if size == n:
            self._most_steps, self._shrink = n, 1024
            self._rows = torch.arange(n, device=data.row_device).expand(batch, n)
            importance = data.all_gather(costs.relative(costs.nearest.clone()))
        else:
            self._most_steps, self._shrink = size // ROWS_PER_PICK, 4
            self._rows = costs.draw(size, rng)
            importance = costs.savings(self._rows) if thin else costs.has_cost(self._rows).double()
        shares = quantize(importance, SUBSAMPLE_COST, Ranks())
        self._shares = shares.int().to(data.device)

        rates = shares.div_(data.gather(costs.nearest, self._rows)).to(data.device)
        values = data.normalised_at(self._rows)
        values -= values[:, :1].clone()
        peak = values.abs().amax((1, 2))[:, None]
        values.div_(peak[..., None]).nan_to_num_(nan=0)
        self._pair_costs = pair_costs(values, rates.mul_(peak).mul_(peak).nan_to_num_(nan=0))

    def pick(self, k: int, wanted: int, rng: np.random.Generator) -> Picks:
        """At most `wanted` of the K centres."""
        shape = len(self._rows), min(wanted, self._most_steps), min(MAX_TRIALS, 2 + int(math.log(k)))
        draws = torch.from_numpy(rng.integers(2**31, size=shape, dtype=np.int32))
        picks, counts = self._select_centres(
            self._shares, self._pair_costs, draws.to(self._shares.device, non_blocking=True), self._shrink
        )
        return Picks(self._rows.gather(1, picks.to(self._rows.device, torch.int64)), counts.to(self._rows.device))
