// What the CUDA ranking kernels share: which rows a block takes, and what becomes of a row's scores.
//
// Four neighbouring lanes share a row, and each has 16 of its classes: a lane's t-th is
// 16 * (t / 4) + 4 * (lane % 4) + t % 4.
#pragma once
#include "params.cuh"

constexpr int LANE_CLASSES = 16;

struct RowTile {
  u32 problem, first, extent;

  __device__ RowTile(const Params& params, u32 number, u32 rows)
      : problem(number / params.row_tiles_per_problem), first(number % params.row_tiles_per_problem * rows),
        extent(PRUNE ? __ldg(params.extents + number) : params.tiles | UNLISTED) {}

  __device__ u32 tiles() const { return extent & ~(UNLISTED | UNBOUNDED); }
  __device__ bool listed() const { return !(extent & UNLISTED); }
  __device__ bool wants_bounds() const { return PRUNE && !(extent & UNBOUNDED); }

  // At least n where there is none.
  __device__ u32 row(const Params& params, u32 place) const {
    if (!listed() || first + place >= params.n) return first + place;
    return __ldg(params.list + i64(problem) * params.n + first + place);
  }
};

// The slot of one of a lane's `classes`, or -1 if there is none.
__device__ inline int slot_in(u32 group, u32 classes) {
  const int t = highest_bit(classes);
  return classes ? 64 * group + 16 * (t / 4) + 4 * (threadIdx.x % 4) + t % 4 : -1;
}

// A row's ranking. `groups` has SEVERAL_GROUPS if more than one came close. Scores have no bias.
struct Ranked {
  Candidates close;
  int winner;
  float best, second;  // the second is right only where the row has one candidate

  // From each lane's part to the whole, in all four.
  __device__ static Ranked joined(u32 classes, u32 groups, int winner, float best, float second) {
    const u32 low = (classes & 0xF) | (classes & 0xF0) << 12, high = (classes >> 8 & 0xF) | (classes & 0xF000) << 4;
    const u64 among_all = (u64(high) << 32 | low) << 4 * (threadIdx.x % 4);
    return {{across<4>(classes ? groups : 0, Union()), across<4>(among_all, Union())},
            across<4>(winner, Greatest()), best, PRUNE ? across<4>(second, Least()) : 0};
  }
};

// A lane stores the row that it names, if that is below n. A row with several candidates joins the pending list.
__device__ inline void store_result(const Params& params, const RowTile& tile, u32 row, Ranked ranked, float margin,
                                    float length_squared) {
  const i64 index = i64(tile.problem) * params.n + row;
  Candidates& close = ranked.close;
  if (__float_as_int(margin) == INFINITE_BITS) close = {ALL_GROUPS, ~0ull};
  bool open = close.groups & SEVERAL_GROUPS || close.classes & close.classes - 1;
  close.groups &= ALL_GROUPS;
  const u32 winner = min(u32(ranked.winner), params.k - 1);
  if (row < params.n) {
    const int label = tile.wants_bounds() ? params.label_at(tile.problem, winner) : winner;  // else slots are labels
    bool stays = false;
    if (tile.wants_bounds()) {
      const RowBounds planned = tile.listed() ? params.row_bounds[index] : RowBounds{INFINITE, INFINITE};
      const Distances distances(length_squared, margin, params.bounds[tile.problem], params.scale(tile.problem));
      const bool own_unscored = __float_as_int(planned.upper) < 0;
      const float upper = fabsf(planned.upper);
      stays = own_unscored && distances.at_least(ranked.best) > upper;
      const float least_other = stays ? ranked.best : open ? ranked.best + margin : ranked.second;
      params.row_bounds[index] = {fminf(upper, distances.at_most(ranked.best)),
                                  fminf(planned.lower, distances.at_least(least_other))};
      if (own_unscored) open = !stays;
      if (own_unscored && open) close.add(params.slot_of(tile.problem, params.labels[index]));
    }
    if (!open && !stays) params.labels[index] = label;
  }

  const u32 lanes = __ballot_sync(ALL_LANES, open && row < params.n), lane = threadIdx.x % 32;
  if (!lanes) return;
  u32 entry = lane ? 0 : atomicAdd(&params.counters[tile.problem].pending, __popc(lanes));
  entry = __shfl_sync(ALL_LANES, entry, 0) + __popc(lanes & low_bits(lane));
  if (lanes >> lane & 1) store_pending(params, tile.problem, entry, row, winner, close, EXACT);
}
