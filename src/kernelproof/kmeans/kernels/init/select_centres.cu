// A round of greedy k-means++ within a subsample. `init.greedy.select_centres` is the reference, bit for bit.
//
// Grid: a block for each problem, with a thread for every four rows, whose costs stay in its registers. Each pick waits
// for the one before, so a step is kept to two barriers and one trip to L2: the sums that choose a trial are also the
// warps' totals, from which the next step draws.
#include "../../../gpu/include/mma.cuh"  // for computed_once

constexpr int MAX_THREADS = MAX_SUBSAMPLE / 4, MAX_WARPS = MAX_THREADS / 32;

struct Round {
  const u32* costs;         // [B, size]
  const uint4* pair_costs;  // [B, size, stride]
  const u32* draws;         // [B, steps, trials]
  i64* picks;               // [B, steps]
  u32* counts;              // [B]
  u32 size, stride, steps, trials, shrink;
};

__device__ inline u32 sum_of(uint4 four) { return four.x + four.y + four.z + four.w; }

__device__ inline uint4 least_of(uint4 a, uint4 b) {
  return {min(a.x, b.x), min(a.y, b.y), min(a.z, b.z), min(a.w, b.w)};
}

// The round has at most TRIALS trials. Spare ones try row 0, which stays in L1, and are never picked.
template <int TRIALS>
__device__ inline void run_round(const Round& round) {
  // What each trial would leave of each warp's cost. The padding spreads the trials over the banks.
  __shared__ struct alignas(16) { u32 of[MAX_WARPS + 4]; } left[TRIALS];
  __shared__ struct alignas(16) { u32 row[TRIALS]; } drawn;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = 4 * threadIdx.x, vectors = round.stride / 4;
  const bool has_trial = lane < round.trials;  // in every warp, lane t stands for trial t
  const u32 trial_of_lane = has_trial ? lane : 0;
  const i64 problem = blockIdx.x;
  const u32* draws = round.draws + problem * round.steps * round.trials + trial_of_lane;
  i64* picks = round.picks + problem * round.steps;
  // A spare thread has no cost, so it may read any column.
  const auto column = computed_once(round.pair_costs + problem * round.size * vectors + min(threadIdx.x, vectors - 1));
  const auto offer_of = [&](u32 row) { return __ldg((const uint4*)((const u8*)column + u64(row) * (16 * vectors))); };

  for (u32 i = threadIdx.x; i < TRIALS * MAX_WARPS; i += blockDim.x) left[i / MAX_WARPS].of[i % MAX_WARPS] = 0;
  if (threadIdx.x < TRIALS) drawn.row[threadIdx.x] = 0;
  __syncthreads();
  const auto cost_of = [&](u32 row) { return row < round.size ? round.costs[problem * round.size + row] : 0; };
  uint4 cost = {cost_of(first), cost_of(first + 1), cost_of(first + 2), cost_of(first + 3)};
  left[0].of[warp] = warp_sum(sum_of(cost));
  __syncthreads();
  u32 total = warp_sum(lane < MAX_WARPS ? left[0].of[lane] : 0), best = 0, step = 0, draw = *draws;

  for (const u32 floor = total / round.shrink; step < round.steps && total > floor; ++step) {
    // Draw. A threshold is below the total, so it falls within one row's cost.
    const u32 threshold = u64(draw) * total >> 31, own = sum_of(cost);
    if (step + 1 < round.steps) draw = *(draws += round.trials);
    const u32 warp_begin = warp_sum(lane < warp ? left[best].of[lane] : 0);
    const u32 begin = warp_begin + warp_inclusive_sum(own) - own;
    u32 here = __ballot_sync(ALL_LANES, has_trial && threshold - warp_begin < left[best].of[warp]);
    while (here) {
      const u32 trial = highest_bit(here), offset = __shfl_sync(ALL_LANES, threshold, trial) - begin;
      const u32 row = first + (offset >= cost.x) + (offset >= cost.x + cost.y) + (offset >= own - cost.w);
      if (offset < own) drawn.row[trial] = row;
      here ^= 1 << trial;
    }
    __syncthreads();

    // Try each drawn row. All the loads are in flight before the first is used.
    const auto all = drawn;
    const u32 row_of_lane = drawn.row[trial_of_lane];
    uint4 offers[TRIALS];
#pragma unroll
    for (int trial = 0; trial < TRIALS; ++trial) offers[trial] = offer_of(all.row[trial]);
#pragma unroll
    for (int trial = 0; trial < TRIALS; ++trial) left[trial].of[warp] = warp_sum(sum_of(least_of(cost, offers[trial])));
    __syncthreads();

    // Pick the first of those that leave the least. Its offers are still in L1.
    u32 outcome = 0;
#pragma unroll
    for (int i = 0; i < MAX_WARPS / 4; ++i) outcome += sum_of(((const uint4*)left[trial_of_lane].of)[i]);
    total = warp_min(outcome);
    best = warp_min(outcome == total ? trial_of_lane : TRIALS);
    const u32 pick = __shfl_sync(ALL_LANES, row_of_lane, best);
    cost = least_of(cost, offer_of(pick));
    if (threadIdx.x == 0) picks[step] = pick;
  }
  if (threadIdx.x == 0) round.counts[problem] = step;
  for (step += threadIdx.x; step < round.steps; step += blockDim.x) picks[step] = 0;
}

// Told that one block is enough for an SM, ptxas finds the registers for all the loads.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) select_centres(const Round round) {
  if (round.trials <= MAX_TRIALS / 2) run_round<MAX_TRIALS / 2>(round);
  else if (round.trials <= MAX_TRIALS * 3 / 4) run_round<MAX_TRIALS * 3 / 4>(round);
  else run_round<MAX_TRIALS>(round);
}
