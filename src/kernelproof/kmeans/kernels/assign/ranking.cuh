// What the CUDA ranking kernels share: their arguments, and how a row's candidates are stored.
//
// Centroid j is in group j / 64 and class j % 64. Four neighbouring lanes share a row, and each has 16 of its classes:
// a lane's t-th is 16 * (t / 4) + 4 * (lane % 4) + t % 4.
#pragma once
#include "error_bound.cuh"

constexpr int TILE = 128;                 // centroids
constexpr int CHUNKS = (SLICES + 1) / 2;  // of 64 dimensions
constexpr int LANE_CLASSES = 16;
constexpr u32 ALL_GROUPS = (1u << GROUP_BITS) - 1, SEVERAL_GROUPS = 1u << GROUP_BITS;

// As cuda/assignment.py packs them.
struct Params {
  const Stored* values;
  i64 batch_stride, row_stride;
  const double* inverse_norms;
  const Work* affine_maps;
  const Bounds* bounds;
  const u8* packed;
  const float* half_norms;
  int* labels;
  u32 *pending_counts, *pending_rows;
  u64* pending_classes;
  u32 n, tiles, row_tiles_per_problem, row_tiles, blocks;  // a row tile is what a block takes at a time

  __device__ const Work* affine(u32 problem) const { return affine_maps + i64(problem) * AFFINE_LENGTH; }

  // Whether the points go to the tensor cores as they are.
  __device__ bool as_stored(u32 problem) const {
    return STORED_AS_HALVES && !COSINE && affine(problem)[64 * CHUNKS + 1];
  }

  // Past the end, the last row again.
  __device__ RowReader reader(u32 problem, u32 index, Work scale) const {
    return RowReader(values + problem * batch_stride + min(index, n - 1) * row_stride, scale,
                     inverse_norms + i64(problem) * n + min(index, n - 1));
  }
};

// Moves a lane's bits to the places of their classes among all 64.
__device__ inline u64 among_all(u32 classes) {
  const u32 low = (classes & 0xF) | (classes & 0xF0) << 12, high = (classes >> 8 & 0xF) | (classes & 0xF000) << 4;
  return (u64(high) << 32 | low) << 4 * (threadIdx.x % 4);
}

// An uncertain row joins the problem's pending list, and its label holds its groups until `refine` decides it.
__device__ inline void store_result(const Params& params, u32 problem, u32 row, u32 close_classes, u32 close_groups,
                                    u32 best_group, float margin) {
  const bool unbounded = __float_as_int(margin) == INFINITE_BITS;
  const i64 base = i64(problem) * params.n;
  const u32 lane = threadIdx.x % 32;
  const u32 close = (unbounded ? low_bits(LANE_CLASSES) : close_classes) & (row < params.n ? ~0u : 0);
  const u32 other_lanes = __ballot_sync(ALL_LANES, close) & 0xFu << lane / 4 * 4 & ~(1u << lane);
  const bool ambiguous = close && (other_lanes || close & (close - 1) || close_groups & SEVERAL_GROUPS);
  if (close && !ambiguous) {
    const int t = highest_bit(close);
    params.labels[base + row] = 64 * best_group + 16 * (t / 4) + 4 * (lane % 4) + t % 4;
  }
  const u32 ambiguous_lanes = __ballot_sync(ALL_LANES, ambiguous);
  if (!ambiguous_lanes) return;
  u64 all_classes = among_all(close);
  u32 groups = unbounded ? ALL_GROUPS : close ? close_groups & ALL_GROUPS : 0;
#pragma unroll
  for (int step = 1; step < 4; step *= 2) {
    all_classes |= __shfl_xor_sync(ALL_LANES, all_classes, step);
    groups |= __shfl_xor_sync(ALL_LANES, groups, step);
  }
  if (lane % 4 || !(ambiguous_lanes >> lane & 0xF)) return;
  const i64 entry = base + atomicAdd(&params.pending_counts[problem], 1u);
  params.labels[base + row] = groups;
  params.pending_rows[entry] = row;
  params.pending_classes[entry] = all_classes;
}
