// Lowers each point's threshold to what its best k entries prove, and drops the entries above it.
// A row that still has a crowd is given up, unless the search is patient.
//
// Grid: one warp per row.
#pragma once
#include "search.cuh"

// Floats as integers in the same order, and back.
__device__ inline int in_order(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

__device__ inline float halfway_in_bits(float low, float high) {
  const i64 sum = i64(in_order(__float_as_int(low))) + in_order(__float_as_int(high));
  return __uint_as_float(in_order(int(sum >> 1)));
}

// A lane's share of a shortlist's scores, of which it keeps the first few in registers. NaN fills those up.
struct OwnScores {
  static constexpr int HELD = 8;
  const Entry* entries;
  u32 count;
  float held[HELD];

  __device__ OwnScores(const Entry* entries, u32 count) : entries(entries), count(count) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = lane() + 32 * i < count ? entries[lane() + 32 * i].score : not_a_number();
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) visit(held[i]);
#pragma unroll 1
    for (u32 i = lane() + 32 * HELD; i < count; i += 32) visit(entries[i].score);
  }
};

// A score that k entries or a few more do not exceed, by bisection. Halving the bits as well copes with outliers.
__device__ inline float kth_score(const Entry* entries, u32 count, u32 k) {
  const OwnScores scores(entries, count);
  float low = infinity(), high = -infinity();
  scores.for_each([&](float score) { low = fminf(low, score), high = fmaxf(high, score); });
  low = -lane_max(-low), high = lane_max(high);
  for (u32 step = 0, within = count; within > k + k / 16; ++step) {
    const float middle = step < 8 ? (low + high) / 2 : halfway_in_bits(low, high);
    u32 below = 0;
    scores.for_each([&](float score) { below += score <= middle; });
    below = lane_sum(below);
    const bool last = !(low < middle && middle < high);
    if (below >= k) high = middle, within = below;
    else low = middle;
    if (last) break;
  }
  return high;
}

// A centroid whose true score is above this is farther than the entry's, even after float64's own rounding.
// `blur` is how far underflow may have moved a vector.
__device__ inline float beaten_above(float score, float point, float centroid, float blur) {
  if (!(point < 0x1p-4f * LONGEST && centroid < LONGEST)) return infinity();
  const float reach = point + centroid + 2 * blur;
  return score + 2.02f * PRODUCT_ERROR * point * centroid + 1.01f * NORM_ERROR * centroid * centroid +
         (DIMS + 4) * 0x1p-52f * reach * reach + 5 * blur * reach + 0x1p-120f;
}

extern "C" __global__ void __launch_bounds__(TIGHTEN_THREADS) tighten(const Params params) {
  const u32 row = blockIdx.x * (TIGHTEN_THREADS / 32) + threadIdx.x / 32, problem = row / params.rows;
  const u32 offered = params.counts[row], count = min(offered, params.capacity);
  if (count < params.k) return;
  Entry* entries = params.shortlist(row);

  const float kth = kth_score(entries, count, params.k), point = params.point_lengths[row];
  const float blur = float((sizeof(Stored) == 4 ? 0x1p-118 : 0x1p-1060) * params.scales[problem]) + 0x1p-120f;
  const float* lengths = params.centroid_lengths + u64(problem) * params.slots;
  float threshold = -infinity();
#pragma unroll 1
  for (u32 i = lane(); i < count; i += 32) {
    const Entry entry = entries[i];
    if (entry.score <= kth) threshold = fmaxf(threshold, beaten_above(entry.score, point, lengths[entry.slot], blur));
  }
  threshold = lane_max(fminf(threshold, params.thresholds[row]));

  u32 kept = 0, first_slot = ~0u;
#pragma unroll 1
  for (u32 first = 0; first < count; first += 32) {
    const bool present = first + lane() < count;
    const Entry entry = entries[present ? first + lane() : first];
    const bool keep = present && entry.score <= threshold;
    __syncwarp();
    const u32 keepers = __ballot_sync(ALL_LANES, keep);
    if (keep) entries[kept + __popc(keepers & low_bits(lane()))] = entry, first_slot = min(first_slot, entry.slot);
    kept += __popc(keepers);
  }

  if (offered > params.capacity || (kept > params.crowd_limit && !params.patient)) {
    first_slot = warp_min(first_slot);  // the same for all the rows that share a crowd
    const float size = float(kept + offered - count) * params.slots / (params.end_tile * TILE);  // by the last slab
    if (lane() == 0) params.crowds[2 * row] = first_slot, params.crowds[2 * row + 1] = size;
    kept = 0, threshold = -infinity();
  }
  if (lane() == 0) params.counts[row] = kept, params.thresholds[row] = threshold;
}
