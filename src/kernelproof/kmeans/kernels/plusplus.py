"""Greedy k-means++ within a subsample of the rows.

Grid: one program per problem. It picks a whole round's centres without returning to the host, and keeps the rows'
costs in registers.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["size", "steps", "trials", "shrink"])
def select_centres(
    costs_ptr: tl.tensor, pair_costs_ptr: tl.tensor, draws_ptr: tl.tensor, picks_ptr: tl.tensor, counts_ptr: tl.tensor,
    size: tl.tensor, steps: tl.tensor, trials: tl.tensor, shrink: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_TRIALS: tl.constexpr,
) -> None:  # fmt: skip
    """Each step draws `trials` rows by cost, and picks the row i with the least Σ_j min(costs[j], pair_costs[i, j]).

    It reads costs [B, size], pair_costs [B, size, size] and draws [B, steps, trials], and writes picks [B, steps] and
    counts [B]. All are int32. `init.plusplus.select_greedily` is the reference.
    """
    problem = tl.program_id(0).to(tl.int64)
    pair_costs_ptr += problem * size * size
    draws_ptr += problem * steps * trials
    picks_ptr += problem * steps
    row, trial = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_TRIALS)
    in_sample, in_use = row < size, trial < trials

    cost = tl.load(costs_ptr + problem * size + row, in_sample, other=0)
    total = tl.sum(cost)
    floor = total // shrink
    step = 0
    while (step < steps) & (total > floor):
        draw = tl.load(draws_ptr + step * trials + trial, in_use, other=0)
        threshold = ((draw.to(tl.int64) * total) >> 31).to(tl.int32)  # below total, so the drawn row has a cost
        drawn = tl.sum((tl.cumsum(cost, 0)[None, :] <= threshold[:, None]).to(tl.int32), 1)
        # A spare trial gets the largest cost everywhere, so it gains nothing.
        pair_cost = tl.load(
            pair_costs_ptr + drawn[:, None] * size + row[None, :], in_use[:, None] & in_sample[None, :], other=2**30
        )
        left = tl.sum(tl.minimum(pair_cost, cost[None, :]), 1)
        # One reduction finds the least that is left, the first trial to leave it, and that trial's row.
        best = tl.min((left.to(tl.int64) << 32) | (trial * BLOCK_N + drawn))
        pick = (best % BLOCK_N).to(tl.int32)
        total = (best >> 32).to(tl.int32)
        cost = tl.minimum(cost, tl.load(pair_costs_ptr + pick * size + row, in_sample, other=0))
        tl.store(picks_ptr + step, pick)
        step += 1
    tl.store(counts_ptr + problem, step)
