"""Greedy k-means++ within a pool of rows: one block picks a whole round's centres, without returning to the host."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["size", "steps", "trials", "shrink"])
def pick_centres(
    costs: tl.tensor, offers: tl.tensor, draws: tl.tensor, picks: tl.tensor, counts: tl.tensor,
    size: tl.tensor, steps: tl.tensor, trials: tl.tensor, shrink: tl.tensor, POOL: tl.constexpr, TRIALS: tl.constexpr,
) -> None:  # fmt: skip
    """From costs [B, size], offers [B, size, size] and draws [B, steps, trials] to picks [B, steps] and counts [B]."""
    problem = tl.program_id(0).to(tl.int64)
    offers += problem * size * size
    draws += problem * steps * trials
    picks += problem * steps
    row, trial = tl.arange(0, POOL), tl.arange(0, TRIALS)
    in_pool, in_use = row < size, trial < trials

    cost = tl.load(costs + problem * size + row, in_pool, other=0)
    total = tl.sum(cost)
    floor = total // shrink
    step = 0
    while (step < steps) & (total > floor):
        draw = tl.load(draws + step * trials + trial, in_use, other=0)
        ticket = ((draw.to(tl.int64) * total) >> 31).to(tl.int32)  # below total, so the drawn row has a cost
        drawn = tl.sum((tl.cumsum(cost, 0)[None, :] <= ticket[:, None]).to(tl.int32), 1)
        # A spare trial is offered the largest cost everywhere, so it gains nothing.
        offer = tl.load(offers + drawn[:, None] * size + row[None, :], in_use[:, None] & in_pool[None, :], other=2**30)
        left = tl.sum(tl.minimum(offer, cost[None, :]), 1)
        # One reduction finds the least that is left, the first trial to leave it, and that trial's row.
        best = tl.min((left.to(tl.int64) << 32) | (trial * POOL + drawn))
        pick = (best % POOL).to(tl.int32)
        total = (best >> 32).to(tl.int32)
        cost = tl.minimum(cost, tl.load(offers + pick * size + row, in_pool, other=0))
        tl.store(picks + step, pick)
        step += 1
    tl.store(counts + problem, step)
