// Settles the rows of a warp's tile that the tensor cores left with several candidates.
//
// If they have few, teams of lanes take a row each and walk its candidates, in float32 and then if need be in float64.
// If they have many, the warp first measures the whole tile against every centroid in float32, which reuses each load.
#pragma once
#include "resident_centroids.cuh"

constexpr int ROWS = 16 * ROW_TILES, LANE_ROWS = 2 * ROW_TILES;  // a lane's rows are eight apart
constexpr int TEAM = SLICES > 8 ? 16 : SLICES > 4 ? 8 : SLICES > 2 ? 4 : SLICES;
constexpr int TEAM_PARTS = (4 * SLICES + TEAM - 1) / TEAM;  // of a row, for each lane

__device__ inline Run load_run(const RowReader& reader, int first, bool may_overhang = true) {
  if constexpr (PART == RUN) return reader.load(first, may_overhang);
  Run run = {};
  load_part<VECTOR>(run.stored, reader.row, first);
  return run;
}

// A lane's candidates for one row, a bit for each of its columns. Scores come in falling order of the centroids.
struct Candidates {
  float best = 3e38f, second = INFINITE;
  u32 low = 0, high = 0;

  // `limit_of` gives the highest score that the nearest centroid can have, from the least so far.
  template <int COUNT, class Limit>
  __device__ void add(const float (&scores)[COUNT], Limit limit_of) {
    float least = best;
#pragma unroll
    for (float score : scores) {
      if (PRUNE) second = fminf(second, fmaxf(least, score));
      least = fminf(least, score);
    }
    const float limit = limit_of(least);
    if (best > limit) low = high = 0;
    best = least;
    high = __funnelshift_l(low, high, COUNT);
#pragma unroll
    for (int i = COUNT - 1; i >= 0; --i) low = __funnelshift_l(__float_as_int(scores[i] - limit), low, 1);
  }

  __device__ float best_of_row() const { return across<4>(best, Least()); }

  __device__ float second_of_row() const {
    const float other = __shfl_xor_sync(ALL_LANES, best, 1), of_pair = fminf(best, other);
    const float loser = fminf(fmaxf(best, other), fmaxf(of_pair, __shfl_xor_sync(ALL_LANES, of_pair, 2)));
    return across<4>(fminf(second, loser), Least());
  }

  __device__ u64 within(float limit) const { return best > limit ? 0 : u64(high) << 32 | low; }
};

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

struct OpenRows {
  const Problem& problem;
  const Map& map;
  const float* in_float;
  CentroidSet* candidates;  // of each row, in shared memory
  u32 first_row;

  // Lane i has row i. Labels those with at most one candidate, and settles the others.
  __device__ void decide() const {
    int label;
    u32 count = count_candidates(label);
    if (is_crowded(count)) {
      __syncwarp();
      measure_tile();
      __syncwarp();
      count = count_candidates(label);
    }
    const u32 lane = threadIdx.x % 32, open = __ballot_sync(ALL_LANES, count > 1);
    if (count <= 1 && lane < ROWS && first_row + lane < problem.n)
      problem.labels[problem.row_at(first_row + lane)] = label;
#pragma unroll 1
    for (u32 rank = 0; rank < __popc(open); rank += 32 / TEAM) {
      const bool wanted = rank + lane / TEAM < __popc(open);
      walk(nth_bit(open, wanted ? rank + lane / TEAM : rank), wanted);
    }
  }

 private:
  __device__ u32 count_candidates(int& any) const {
    const u32 lane = threadIdx.x % 32;
    const CentroidSet set = candidates[lane % ROWS];
    u32 count = 0, bits = 0, word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      count += __popc(set.words[i]), bits |= set.words[i];
      if (set.words[i]) word = i;
    }
    any = count ? CentroidSet::member(word, highest_bit(bits)) : -1;
    return lane < ROWS && first_row + lane < problem.n ? count : 0;
  }

  // Whether walking would take longer than `measure_tile`, in rough instructions. A step waits for its centroids.
  __device__ bool is_crowded(u32 count) const {
    constexpr u32 step_cost = STEP_WEIGHT * (TEAM_PARTS * PART + 5), centroid_cost = ROWS * PADDED_DIMS / 12 + 25;
    if (!__ballot_sync(ALL_LANES, count > 3)) return false;
    const u32 steps = max(across<32>(count, Greatest()), across<32>(count > 1 ? count : 0, Sum()) * TEAM / 32);
    return steps * step_cost > problem.k * centroid_cost;
  }

  __device__ void load_point(float (&point)[PART], const RowReader& reader, int first) const {
    const Run run = load_run(reader, first, DIMS < PADDED_DIMS);
#pragma unroll
    for (int i = 0; i < PART; ++i) point[i] = point_in_float(map, reader, run.stored[i], first + i);
  }

  __device__ void load_centroid(Floats (&centroid)[PART_LOADS], u32 index, int first) const {
#pragma unroll
    for (int i = 0; i < PART_LOADS; ++i) centroid[i] = ((const Floats*)(in_float + index * PADDED_DIMS + first))[i];
  }

  __device__ static void add_squares(float& sum, const float (&point)[PART], const Floats (&centroid)[PART_LOADS]) {
#pragma unroll
    for (int i = 0; i < PART; ++i) {
      const float difference = point[i] - centroid[i / 4].at[i % 4];
      sum += difference * difference;
    }
  }

  __device__ void measure_tile() const {
    constexpr int TERMS = SLICES * PART + 2;
    const u32 quad = threadIdx.x % 32 / 4;
    RowReader readers[LANE_ROWS];
    DirectBound bounds[LANE_ROWS];
    Candidates found[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      readers[r] = problem.reader(first_row + quad + 8 * r, map.scale);
      float length_squared = 0;
#pragma unroll 1
      for (int first = threadIdx.x % 4 * PART; !EXACT_IN_FLOAT && first < PADDED_DIMS; first += 4 * PART) {
        float point[PART];
        load_point(point, readers[r], first);
        add_squares(length_squared, point, {});
      }
      bounds[r] = DirectBound(readers[r], map.scale, EXACT_IN_FLOAT ? 0 : row_sum(length_squared));
    }
#pragma unroll 1
    for (int eight = (problem.k - 1) / 8 * 8; eight >= 0; eight -= 8) {
      float sums[LANE_ROWS][8] = {};
#pragma unroll 1
      for (int slice = 0; slice < SLICES; ++slice) {
        const int first = first_in_slice(slice);
        float points[LANE_ROWS][PART];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) load_point(points[r], readers[r], first);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          Floats centroid[PART_LOADS];
          load_centroid(centroid, eight + i, first);
#pragma unroll
          for (int r = 0; r < LANE_ROWS; ++r) add_squares(sums[r][i], points[r], centroid);
        }
      }
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        scatter_sums(sums[r]);  // two for each lane, as from the tensor cores
        found[r].add({sums[r][0], sums[r][1]}, [&](float least) { return bounds[r].limit<TERMS>(least); });
      }
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float limit = bounds[r].limit<TERMS>(found[r].best_of_row());
      if (limit < LARGEST_LIMIT) candidates[quad + 8 * r].of_lane() &= found[r].within(limit);
    }
  }

  __device__ static int first_of_part(int part) { return (part * TEAM + threadIdx.x % TEAM) * PART; }
  __device__ static bool has_part(int part) { return (part + 1) * TEAM <= 4 * SLICES || first_of_part(part) < DIMS; }

  __device__ float square_to(const float (&point)[TEAM_PARTS][PART], int index) const {
    Floats centroid[TEAM_PARTS][PART_LOADS] = {};
    float sum = 0;
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part)
      if (has_part(part)) load_centroid(centroid[part], max(index, 0), first_of_part(part));
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part) add_squares(sum, point[part], centroid[part]);
    return across<TEAM>(sum, Sum());
  }

  // The whole warp calls it, each team for its own row.
  __device__ void walk(u32 place, bool wanted) const {
    const u32 row = first_row + place;
    const RowReader reader = problem.reader(row, map.scale);
    float point[TEAM_PARTS][PART] = {}, length_squared = 0;
#pragma unroll
    for (int part = 0; part < TEAM_PARTS; ++part) {
      if (has_part(part)) load_point(point[part], reader, first_of_part(part));
      add_squares(length_squared, point[part], {});
    }
    const DirectBound bound(reader, map.scale, EXACT_IN_FLOAT ? 0 : across<TEAM>(length_squared, Sum()));

    float best = INFINITE, second = best;
    int label = -1, index;
    for (Walk all(candidates[place], wanted); __ballot_sync(ALL_LANES, (index = all.next()) >= 0);) {
      const float square = square_to(point, index);
      if (index < 0) continue;
      second = fminf(second, fmaxf(best, square));
      if (square < best) best = square, label = index;
    }
    const float limit = bound.limit<TEAM_PARTS * PART + 4>(best);
    const bool bounded = limit < LARGEST_LIMIT, tied = wanted && !(bounded && second > limit);

    Nearest nearest;
    for (Walk all(candidates[place], tied); __ballot_sync(ALL_LANES, (index = all.next()) >= 0);) {
      const bool close = !(square_to(point, index) > limit && bounded) && index >= 0;
      if (__ballot_sync(ALL_LANES, close)) nearest.measure<TEAM>(problem, row, max(index, 0), close);
    }
    if (wanted && threadIdx.x % TEAM == 0) problem.labels[problem.row_at(row)] = tied ? nearest.index : label;
  }
};
