// Puts each shortlist's nearest k in order, by direct differences in Work, whose error is relative to the distance.
// Only those that Work cannot tell apart are measured in float64. Before the last slab, this just thins out crowds.
//
// Grid: one block of one warp per row.
// Shared memory: `room` candidates. A longer shortlist takes several rounds, each with the best k of the one before.
#pragma once
#include "search.cuh"

constexpr int TEAM = 8;  // lanes that measure one candidate
constexpr bool IN_FLOAT = sizeof(Work) == 4;
// Two estimates are in the order of float64's squares if they differ by more than this fraction.
constexpr Work CLOSE = (DIMS / (4 * TEAM) + 14) * (IN_FLOAT ? 2.1 * 0x1p-24 : 4.2 * 0x1p-53);
// Estimates are clamped to this range, outside which they know only their side.
constexpr Work LEAST = IN_FLOAT ? 0x1p-88 : 0x1p-900, MOST = IN_FLOAT ? 0x1p120 : 0x1p1000;

// A squared distance as float64 would give it if its exponent had no limits.
struct Square {
  double fraction;
  int exponent, index;

  __device__ bool precedes(const Square& other) const {
    const i64 own = __double_as_longlong(fraction), others = __double_as_longlong(other.fraction);
    return exponent != other.exponent ? exponent < other.exponent : own != others ? own < others : index < other.index;
  }

  __device__ double root() const {
    if (fraction == 0) return 0;
    const int half = exponent >> 1;
    return sqrt(fraction * (1 + (exponent & 1))) * power_of_two(half / 2) * power_of_two(half - half / 2);
  }
};

constexpr int UNMEASURED = -1;  // a fraction

__device__ inline float narrowed(double value, float) { return ieee::narrow(value); }
__device__ inline double narrowed(double value, double) { return value; }

// By a team. Vectors are Work, or with SPLIT two runs of it.
__device__ inline Work estimate(const Work* point, const Work* centroid) {
  using Four = Vector<Work, 4>;
  Work sums[4] = {};
#pragma unroll 4
  for (int first = lane() % TEAM * 4; first < DIMS; first += 4 * TEAM) {
    const Four x = *(const Four*)(point + first), c = *(const Four*)(centroid + first);
    Four x_low, c_low;
    if (SPLIT) x_low = *(const Four*)(point + DIMS + first), c_low = *(const Four*)(centroid + DIMS + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Work difference = x.at[i] - c.at[i];
      if (SPLIT) difference += x_low.at[i] - c_low.at[i];
      sums[i] += difference * difference;
    }
  }
  return lane_sum<1, TEAM>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// By the warp.
__device__ inline Square measure(const Stored* point, const Stored* centroid, int index) {
  int exponent = 0;
  double before = 1, after = 1;  // the subtraction
  if constexpr (sizeof(Stored) == 8) {
    double peak = 0;
    for (int i = lane(); i < DIMS; i += 32) peak = max(peak, fabs(point[i] - centroid[i]));
    peak = lane_max(peak), exponent = exponent_of(peak), after = power_of_two(-exponent);
    if (peak == infinity()) before = 0.5, ++exponent;
  }
  double sum = 0;
  for (int i = lane(); i < DIMS; i += 32) {
    const double difference = (widen(point[i]) * before - widen(centroid[i]) * before) * after;
    sum += difference * difference;
  }
  sum = lane_sum(sum);
  const int rest = exponent_of(sum);
  return {sum * power_of_two(-rest), sum > 0 ? 2 * exponent + rest : -(1 << 20), index};
}

// Two floats hold an element to 2⁻⁴⁸ of its size, which spoils the estimate of a distance much shorter than the point.
__device__ inline Work least_estimate(const Work* point) {
  if (!SPLIT) return LEAST;
  Work square = 0;
  for (int i = lane(); i < DIMS; i += 32) square += point[i] * point[i];
  return min(max(Work(0x1p-40) * lane_sum(square), LEAST), MOST);
}

extern "C" __global__ void __launch_bounds__(32) settle(const Params params) {
  const u32 row = blockIdx.x, problem = row / params.rows, k = params.k, count = params.counts[row];
  if (params.end_tile * TILE < params.slots && count <= params.crowd_limit) return;
  Square* squares = (Square*)dynamic_shared();
  Entry* entries = (Entry*)(squares + params.room);
  Work* estimates = (Work*)(entries + params.room);

  const u64 first_centroid = u64(problem) * params.centroid_count;
  const Stored* stored_point = params.points + u64(row) * DIMS;
  const Stored* stored_centroids = params.centroids + first_centroid * DIMS;
  const Work* point = SPLIT ? params.split_points + u64(row) * 2 * DIMS : (const Work*)stored_point;
  const Work* centroids = SPLIT ? params.split_centroids + first_centroid * 2 * DIMS : (const Work*)stored_centroids;
  const Work least = least_estimate(point);
  Entry* shortlist = params.shortlist(row);
  int* indices = params.indices + u64(row) * k;
  Work* distances = params.distances + u64(row) * k;

  u32 kept = 0;
  for (u32 taken = 0; taken < count;) {
    const u32 size = min(kept + count - taken, params.room);
    for (u32 i = lane(); i < size; i += 32) {
      entries[i] = shortlist[i < kept ? i : taken + i - kept];
      squares[i] = {UNMEASURED, 0, params.order[entries[i].slot]};
    }
    __syncwarp();
    for (u32 first = 0; first < size; first += 32 / TEAM) {
      const u32 i = min(first + lane() / TEAM, size - 1);
      const Work square = estimate(point, centroids + u64(squares[i].index) * (1 + SPLIT) * DIMS);
      if (lane() % TEAM == 0 && i == first + lane() / TEAM) estimates[i] = square < MOST ? max(square, least) : MOST;
    }
    __syncwarp();

    const auto place = [&](u32 i, u32 rank, Work distance) {
      if (rank < k) shortlist[rank] = entries[i], indices[rank] = squares[i].index, distances[rank] = distance;
    };
    // A candidate's rank is the number that precede it. Without a near tie, the estimates give that.
    bool any_measured = false;
    for (u32 first = 0; first < size; first += 32) {
      const u32 i = min(first + lane(), size - 1);
      const Work own = estimates[i], below = own * (1 - CLOSE), above = own * (1 + CLOSE);
      u32 ahead = 0, not_behind = 0;
#pragma unroll 4
      for (u32 j = 0; j < size; ++j) ahead += estimates[j] < below, not_behind += estimates[j] <= above;
      const bool matters = i == first + lane() && ahead < k;
      const bool sure = not_behind == ahead + 1 && least < own && own < MOST;
      if (matters && sure) place(i, ahead, sqrt(own));
      for (u32 unsure = __ballot_sync(ALL_LANES, matters && !sure); unsure; unsure &= unsure - 1) {
        Square& square = squares[first + lowest_bit(unsure)];
        const Square measured = measure(stored_point, stored_centroids + u64(square.index) * DIMS, square.index);
        if (lane() == 0) square.fraction = measured.fraction, square.exponent = measured.exponent;
        any_measured = true;
      }
    }
    __syncwarp();

    const auto is_measured = [&](u32 i) { return __double_as_longlong(squares[i].fraction) >= 0; };
    for (u32 first = 0; any_measured && first < size; first += 32) {
      u32 unsure = __ballot_sync(ALL_LANES, first + lane() < size && is_measured(first + lane()));
      for (; unsure; unsure &= unsure - 1) {
        const u32 i = first + lowest_bit(unsure);
        u32 rank = 0;
        Work highest = estimates[i];  // so that distances never fall
        for (u32 j = lane(); j < size; j += 32)
          if (is_measured(j) ? squares[j].precedes(squares[i]) : estimates[j] < estimates[i])
            ++rank, highest = max(highest, estimates[j]);
        rank = lane_sum(rank), highest = lane_max(highest);
        if (lane()) continue;
        Work distance = sqrt(highest);
        if (highest == least || highest == MOST) {
          const Work root = narrowed(squares[i].root(), Work());
          if (least == MOST || (highest == least ? root < distance : root > distance)) distance = root;
        }
        place(i, rank, distance);
      }
    }
    taken += size - kept, kept = min(size, k);
    __syncwarp();
  }
  for (u32 i = kept + lane(); i < k; i += 32) indices[i] = -1, distances[i] = not_a_number();
  __syncwarp();
  if (lane() == 0) params.counts[row] = kept;
}
