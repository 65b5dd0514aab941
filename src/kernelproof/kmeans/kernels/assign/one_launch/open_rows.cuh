// Labels a warp's tile, and settles the rows that the tensor cores left with several candidates.
//
// Crowds are ranked again while that helps. Then teams of lanes take a row each and walk its candidates, with direct
// differences in float32 and then if need be in float64.
#pragma once
#include "crowd.cuh"

constexpr int TEAM = SLICES > 8 ? 16 : SLICES > 4 ? 8 : SLICES > 2 ? 4 : SLICES;
constexpr int TEAM_PARTS = (4 * SLICES + TEAM - 1) / TEAM;  // of a row, for each lane
constexpr u32 LEAST_CROWDED = 3;                            // candidates

// The members of a set, one at a time, then -1.
struct Walk {
  const CentroidSet& set;
  int word;
  u32 bits = 0;

  __device__ Walk(const CentroidSet& set, bool wanted) : set(set), word(wanted ? -1 : 7) {}

  __device__ int next() {
    while (!bits && word < 7) bits = set.words[++word];
    if (!bits) return -1;
    const int bit = highest_bit(bits);
    bits ^= 1u << bit;
    return CentroidSet::member(word, bit);
  }
};

// A team's row, in float32.
struct TeamRow {
  Part parts[TEAM_PARTS] = {};
  DirectBound bound;

  __device__ TeamRow(const Tile& tile, u32 place) {
    const RowReader reader = tile.reader(place);
    float length_squared = 0;
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part) {
      if (has(part)) parts[part] = tile.point(reader, first_of(part));
      add_squares(length_squared, parts[part], {});
    }
    bound = DirectBound(reader, tile.map.scale, EXACT_IN_FLOAT ? 0 : across<TEAM>(length_squared, Sum()));
  }

  __device__ float square_to(const Tile& tile, int index) const {
    Part centroid[TEAM_PARTS] = {};
    float sum = 0;
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part)
      if (has(part)) centroid[part] = tile.centroid(max(index, 0), first_of(part));
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part) add_squares(sum, parts[part], centroid[part]);
    return across<TEAM>(sum, Sum());
  }

  __device__ static int first_of(int part) { return (part * TEAM + threadIdx.x % TEAM) * PART; }
  __device__ static bool has(int part) { return (part + 1) * TEAM <= 4 * SLICES || first_of(part) < DIMS; }
};

// The whole warp calls it, each team for its own row.
__device__ inline void walk(const Tile& tile, u32 place, bool wanted) {
  const TeamRow row(tile, place);
  float best = INFINITE, second = INFINITE;
  int label = -1, index;
  for (Walk all(tile.candidates[place], wanted); __ballot_sync(ALL_LANES, (index = all.next()) >= 0);) {
    const float square = row.square_to(tile, index);
    if (index < 0) continue;
    second = fminf(second, fmaxf(best, square));
    if (square < best) best = square, label = index;
  }
  const float limit = row.bound.limit<TEAM_PARTS * PART + 4>(best);
  const bool bounded = limit < LARGEST_LIMIT, tied = wanted && !(bounded && second > limit);

  Nearest nearest;
  for (Walk all(tile.candidates[place], tied); __ballot_sync(ALL_LANES, (index = all.next()) >= 0);) {
    const bool close = !(row.square_to(tile, index) > limit && bounded) && index >= 0;
    if (__ballot_sync(ALL_LANES, close))
      nearest.measure<TEAM>(tile.problem, tile.first_row + place, max(index, 0), close);
  }
  if (wanted && threadIdx.x % TEAM == 0) tile.problem.labels[tile.first_row + place] = tied ? nearest.index : label;
}

// Of walking every lane's `count` candidates.
__device__ inline u32 walking_steps(u32 count) {
  return max(across<32>(count, Greatest()), across<32>(count, Sum()) * TEAM / 32);
}

// Lane i has row i.
__device__ inline void decide(const Tile& tile, u8* anchors) {
  const Problem& problem = tile.problem;
  int label;
  u32 count = tile.count_candidates(label);
  for (u32 before = ~0u; __ballot_sync(ALL_LANES, count >= LEAST_CROWDED);) {  // again for crowds within crowds
    const u32 steps = walking_steps(count >= LEAST_CROWDED ? count : 0);
    if (steps <= Crowds::cost(problem.k) || steps > before / 4 * 3) break;
    Crowds(tile, anchors, count >= LEAST_CROWDED, label).rank();
    count = tile.count_candidates(label), before = steps;
  }
  const u32 lane = threadIdx.x % 32, open = __ballot_sync(ALL_LANES, count > 1);
  if (count <= 1 && lane < ROWS && tile.first_row + lane < problem.n) problem.labels[tile.first_row + lane] = label;
#pragma unroll 1
  for (u32 rank = 0; rank < __popc(open); rank += 32 / TEAM) {
    const bool wanted = rank + lane / TEAM < __popc(open);
    walk(tile, nth_bit(open, wanted ? rank + lane / TEAM : rank), wanted);
  }
}
