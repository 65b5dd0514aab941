"""Greedy k-means++ on an importance-weighted subsample.

Greedy k-means++ passes over the data for every centre. Here a round draws a subsample of rows in proportion to their
cost, weight × D², and lets it stand for the data: many centres are picked within it, and one pass then brings D² up to
date. For many centres among far more rows, a coreset stands for the data in those passes, for many rounds at a time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from kernelproof.kmeans.init import greedy
from kernelproof.kmeans.init.costs import Costs, coreset_costs, draw_by_weight, first_costs
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.points import MAX_SUBSAMPLE, MAX_TRIALS
from kernelproof.kmeans.reference import unit_rows

SUBSAMPLE_ROWS_PER_CENTRE = 128
MIN_ROWS_PER_CENTRE = 16  # with fewer, the subsample alone cannot tell a good pick from a poor one
ROWS_PER_PICK = 8  # of a subsample, in one round
GROUP_ELEMENTS = 2**25  # in the subsamples of the problems that are initialized together
CORESET_ROWS_PER_CENTRE = 32  # at least, since fewer give worse centres, and at most twice that
CORESET_ELEMENTS = 2**26
CORESET_SHRINK = 2  # it is spent when its cost has fallen by this factor, as too few rows then carry the rest


class Picks(NamedTuple):
    rows: torch.Tensor  # [B, steps]: their numbers
    places: torch.Tensor  # the same, within the subsample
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
    costs, done = first_costs(data, data.values_at(chosen[:, :1])), 1
    coreset_size = coreset_rows(batch, n, k, d)
    while True:
        if coreset_size and done * MIN_ROWS_PER_CENTRE > size:
            rows, counts = _rounds_on_coreset(costs, chosen[:, :done], coreset_size, size, k, rng)
        else:
            rows, _, counts = _Round(costs, size, done, k, rng).pick()
        # Ranks on unlike hardware could round the costs differently, so rank 0's picks count.
        rows, found = data.ranks.broadcast(rows), data.ranks.broadcast(counts).tolist()
        kept = _least(found)  # the problems keep in step
        picking = slice(None) if all(found) else np.flatnonzero(found)
        chosen[picking, done : done + kept] = rows[picking, :kept]
        if not kept or done + kept == k:
            return chosen
        costs.add_centres(data.values_at(chosen[:, done : done + kept]))
        done += kept


def _rounds_on_coreset(
    whole: Costs, chosen: torch.Tensor, coreset_size: int, size: int, k: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows [B, K - chosen], and how many of them were picked [B] before the coreset was spent.

    Ranks may part ways in here, so each works alone, with a new generator.
    """
    (batch, done), drawn = chosen.shape, whole.draw(coreset_size, rng)
    coreset, rng = coreset_costs(whole.data, drawn), np.random.default_rng(rng.integers(2**63, size=2))
    slots = torch.arange(size // ROWS_PER_PICK, device=whole.data.device)
    earlier = whole.data.values_at(chosen[:, slots.to(chosen.device) % done]).to(whole.data.centre_dtype)
    picked, made, counts = [], [], np.zeros(batch, np.int64)

    def read(picks: Picks) -> int:
        """Waits for a round, and returns the number of centres by now."""
        found = np.array(picks.counts.tolist())
        picked.append(picks.rows)
        made.append(np.arange(picks.rows.shape[1]) < found[:, None])
        counts[:] = np.minimum(counts + found, k - chosen.shape[1])
        return chosen.shape[1] + _least(counts.tolist())

    with whole.data.ranks.together():
        this = _Round(coreset, size, done, k, rng)
        while True:
            picks, values = this.pick(), this.values
            del this  # and its pair costs
            steps = picks.rows.shape[1]
            may_be_last = done + steps >= k
            if may_be_last and (done := read(picks)) == k:
                break
            # Other rounds are read once the next is queued, so that the GPU does not wait for the host. Earlier centres
            # change no distance, and take the places of any picks that were not made.
            centres = values.gather(1, picks.places[..., None].expand(-1, -1, values.shape[2]))
            coreset.add_centres(centres.where((slots < picks.counts[:, None])[:, :steps, None], earlier[:, :steps]))
            this = _Round(coreset, size, done, k, rng)
            if not may_be_last:
                done = read(picks)
            left = np.array(coreset.totals.tolist())[counts > 0]
            if not left.size or left.min() * CORESET_SHRINK < coreset_size:
                break

    places = np.zeros((batch, k - chosen.shape[1]), np.int64)
    for problem, is_made in enumerate(np.concatenate(made, 1)):
        places[problem, : counts[problem]] = np.flatnonzero(is_made)[: counts[problem]]
    rows = torch.cat(picked, 1).to(chosen.device).gather(1, torch.from_numpy(places).to(chosen.device))
    return drawn.rows.gather(1, rows), torch.from_numpy(counts)


def _least(counts: list[int]) -> int:
    """Of the problems that had something left to pick."""
    return min(filter(None, counts), default=0)


class _Round:
    """A subsample drawn by cost, when there are at least `done` of the K centres. Nothing here waits for the GPU."""

    def __init__(self, costs: Costs, size: int, done: int, k: int, rng: np.random.Generator) -> None:
        data, device = costs.data, costs.data.device
        batch, n, _ = data.shape
        subsample_costs, self._select_centres = greedy.subsample_costs, greedy.select_centres
        if device.type == "cuda":
            from kernelproof.kmeans.cuda.init import selection

            subsample_costs, self._select_centres = selection.subsample_costs, selection.select_centres
        # A subsample stands for the data only while much of its cost remains. The whole data is limited by rounding.
        if size == n:
            steps, self._shrink = k - done, 1024
            self._rows = torch.arange(n, device=data.row_device).expand(batch, n)
            nearest, importance = data.all_gather(costs.nearest), data.all_gather(costs.of_each_row())
        else:
            steps, self._shrink = min(k - done, size // ROWS_PER_PICK), 4
            self._rows, nearest, importance = costs.draw(size, rng)
        self.values = data.values_at(self._rows).to(data.centre_dtype)
        trials = min(MAX_TRIALS, 2 + int(math.log(k)))
        if size < n and done * MIN_ROWS_PER_CENTRE > size:
            importance = costs.savings(self.values)
            if costs.units is not None:  # a coreset judges by fewer points. Favouring its best rows offsets that
                importance, trials = importance.square_(), MAX_TRIALS
        compared = unit_rows(self.values) if data.cosine else self.values
        self._costs = subsample_costs(compared, importance.to(device), nearest.to(device))
        draws = rng.integers(2**31, size=(batch, steps, trials), dtype=np.int32)
        self._draws = torch.from_numpy(draws).to(device, non_blocking=True)

    def pick(self) -> Picks:
        places, counts = self._select_centres(*self._costs, self._draws, self._shrink)
        return Picks(self._rows.gather(1, places.to(self._rows.device)), places, counts)
