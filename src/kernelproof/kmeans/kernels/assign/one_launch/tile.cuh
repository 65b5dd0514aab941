// A warp's tile of rows, and their candidates: the centroids that could still be their nearest.
#pragma once
#include "../../../../gpu/include/mma.cuh"
#include "resident_centroids.cuh"

constexpr int ROWS = 16 * ROW_TILES, LANE_ROWS = 2 * ROW_TILES;  // a lane's rows are eight apart

__device__ inline Run load_run(const RowReader& reader, int first, bool may_overhang) {
  if constexpr (PART == RUN) return reader.load(first, may_overhang);
  Run run = {};
  load_part<VECTOR>(run.stored, reader.row, first);
  return run;
}

// A lane's candidates for one row, a bit for each of its columns. Scores come in falling order of the centroids.
struct Candidates {
  float best = 3e38f;
  u32 low = 0, high = 0;

  template <int COUNT>
  __device__ void add(const float (&scores)[COUNT], float margin) {
    float least = best;
#pragma unroll
    for (float score : scores) least = fminf(least, score);
    const float limit = least + margin;
    if (best > limit) low = high = 0;
    best = least;
    high = __funnelshift_l(low, high, COUNT);
#pragma unroll
    for (int i = COUNT - 1; i >= 0; --i) low = __funnelshift_l(__float_as_int(scores[i] - limit), low, 1);
  }

  __device__ float best_of_row() const { return across<4>(best, Least()); }

  __device__ u64 within(float limit) const { return best > limit ? 0 : u64(high) << 32 | low; }
};

__device__ inline void add_squares(float& sum, const Part& a, const Part& b) {
#pragma unroll
  for (int i = 0; i < PART; ++i) sum += (a.at[i] - b.at[i]) * (a.at[i] - b.at[i]);
}

struct Tile {
  const Problem& problem;
  const Map& map;
  const float* in_float;
  CentroidSet* candidates;  // of each row, in shared memory
  u32 first_row;

  __device__ RowReader reader(u32 place) const { return problem.reader(first_row + place, map.scale); }

  // The operands of direct differences, from dimension `first` on.
  __device__ Part point(const RowReader& reader, int first) const {
    const Run run = load_run(reader, first, DIMS < PADDED_DIMS);
    Part part;
#pragma unroll
    for (int i = 0; i < PART; ++i) part.at[i] = point_in_float(map, reader, run.stored[i], first + i);
    return part;
  }

  __device__ Part centroid(u32 index, int first) const {
    return *(const Part*)(in_float + index * PADDED_DIMS + first);
  }

  // Lane i counts row i's candidates, and names one of them or -1.
  __device__ u32 count_candidates(int& any) const {
    const u32 lane = threadIdx.x % 32;
    const CentroidSet set = candidates[lane % ROWS];
    u32 count = 0, bits = 0, word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      count += __popc(set.words[i]);
      if (set.words[i]) word = i, bits = set.words[i];
    }
    any = count ? CentroidSet::member(word, highest_bit(bits)) : -1;
    return lane < ROWS && first_row + lane < problem.n ? count : 0;
  }
};
