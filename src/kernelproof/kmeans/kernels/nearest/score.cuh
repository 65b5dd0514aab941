// Scores a slab of centroids with mma.sync, and adds to each point's shortlist those that pass its threshold.
//
// Grid: `spans` blocks per tile of points, which take the slab's tiles in turn. Each of a block's 2 × 2 warps multiplies
// 64 points by 64 centroids. Two blocks share an SM, so one fills shortlists while the other has the tensor cores.
// Shared memory: a cp.async pipeline of STAGES stages, each one slice of both operands.
// Barriers: one __syncthreads per slice.
#pragma once
#include "../../../gpu/include/mma.cuh"
#include "search.cuh"

constexpr int SLICE_PIECES = SLICE / PIECE * TILE;

struct Stage {
  uint4 points[SLICE_PIECES], centroids[SLICE_PIECES];
};

// Of a warp's 4 × 8 MMAs. A thread has 8 rows, 8 apart, and of each 8 pairs of slots, 8 apart.
using Cosines = float[4][8][4];

__device__ inline Stage& stage(u32 step) { return ((Stage*)dynamic_shared())[step % STAGES]; }
__device__ inline u32 warp_row() { return threadIdx.x / 64 * 64; }
__device__ inline u32 warp_slot() { return threadIdx.x / 32 % 2 * 64; }

__device__ inline void multiply(Cosines& cosines, const Stage& from) {
  const uint4* points = from.points + lane() / 16 * TILE + warp_row() + lane() % 16;
  const uint4* centroids = from.centroids + lane() / 8 % 2 * TILE + warp_slot() + lane() / 16 * 8 + lane() % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 a[4][4], b[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ldmatrix<false>(a[i], points + 2 * half * TILE + 16 * i);
      ldmatrix<false>(b[i], centroids + 2 * half * TILE + 16 * i);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j)
#pragma unroll
      for (int i = 0; i < 4; ++i) mma(cosines[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

// values[index], as a tree of selections, since registers have no addresses.
template <int COUNT, class Values>
__device__ inline float register_at(const Values& values, int index, int first = 0) {
  if constexpr (COUNT == 1) return values(first);
  else {
    const float low = register_at<COUNT / 2>(values, index, first);
    const float high = register_at<COUNT / 2>(values, index, first + COUNT / 2);
    return index & COUNT / 2 ? high : low;
  }
}

// The four lanes of a row reserve its places with one atomic, and write side by side.
// The order of a shortlist varies, and decides nothing.
__device__ inline void shortlist(const Params& params, Cosines& cosines, u32 first_row, u32 problem, u32 first_slot) {
  const auto value = [&](int r, int c) -> float& { return cosines[r / 2][c / 2][r % 2 * 2 + c % 2]; };
  const auto offset = [](u32 c) { return c / 2 * 8 + c % 2; };
  const float* own_lengths = params.centroid_lengths + u64(problem) * params.slots + first_slot;
  float lengths[16];
  u32 usable = 0, passed[8];
#pragma unroll
  for (int c = 0; c < 16; ++c) lengths[c] = __ldg(own_lengths + offset(c)), usable |= u32(lengths[c] >= 0) << c;
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const float length = __ldg(params.point_lengths + first_row + 8 * r);
    const float threshold = __ldg(params.thresholds + first_row + 8 * r);
    u32 signs = 0;
#pragma unroll
    for (int c = 15; c >= 0; --c) {
      value(r, c) = fmaf(-length, value(r, c), (1 - NORM_ERROR) / 2 * lengths[c]);  // the score, but for a factor |w|
      signs = __funnelshift_l(__float_as_uint(fmaf(value(r, c), lengths[c], -threshold)), signs, 1);
    }
    passed[r] = threshold > -infinity() ? signs & usable : 0;
  }
  const u32 member = lane() % 4, leader = lane() - member;
  u32 places[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 counts = 0;  // a byte for each row
#pragma unroll
    for (int r = 0; r < 4; ++r) counts |= __popc(passed[4 * half + r]) << 8 * r;
    const u32 count = lane_sum<1, 4>(counts) >> 8 * member & 0xFF;
    places[half] = count ? atomicAdd(params.counts + first_row + 8 * (4 * half + member), count) : 0;
  }
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    Entry* entries = params.shortlist(first_row + 8 * r);
    u32 bits = passed[r], next = __shfl_sync(ALL_LANES, places[r / 4], leader + r % 4);
#pragma unroll 1
    for (u32 writers; (writers = __ballot_sync(ALL_LANES, bits)); bits &= bits - 1) {
      const u32 beside = writers >> leader & 0xF, place = next + __popc(beside & low_bits(member));
      const u32 c = lowest_bit(bits) & 15;
      const float score = register_at<16>([&](int i) { return value(r, i); }, c) * __ldg(own_lengths + offset(c));
      if (bits && place < params.capacity) entries[place] = {score, first_slot + offset(c)};
      next += __popc(beside);
    }
  }
}

extern "C" __global__ void __launch_bounds__(TILE, 2) score(const Params params) {
  const u32 row_tile = blockIdx.x / params.spans, problem = row_tile * TILE / params.rows;
  if (!__syncthreads_or(params.thresholds[row_tile * TILE + threadIdx.x] > -infinity())) return;

  const u32 first_tile = params.first_tile + blockIdx.x % params.spans;
  const uint4* points = params.packed_points + u64(row_tile) * TILE_PIECES + threadIdx.x;
  const uint4* centroids = params.packed_centroids + u64(problem) * (params.slots / TILE) * TILE_PIECES + threadIdx.x;
  const auto load = [&](u32 step) {
    const u32 tile = first_tile + step / SLICES * params.spans, first = step % SLICES * SLICE_PIECES;
    if (tile < params.end_tile) {
#pragma unroll
      for (int i = 0; i < SLICE_PIECES; i += TILE) {
        cp_async(stage(step).points + threadIdx.x + i, points + first + i);
        cp_async(stage(step).centroids + threadIdx.x + i, centroids + u64(tile) * TILE_PIECES + first + i);
      }
    }
    cp_async_commit();
  };

  u32 step = 0;
  for (int i = 0; i < STAGES - 1; ++i) load(i);
#pragma unroll 1
  for (u32 tile = first_tile; tile < params.end_tile; tile += params.spans) {
    Cosines cosines;
#pragma unroll
    for (int i = 0; i < 128; ++i) cosines[i / 32][i / 4 % 8][i % 4] = PRODUCT_ERROR;  // which makes them upper bounds
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice, ++step) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      load(step + STAGES - 1);
      multiply(cosines, stage(step));
    }
    const u32 first_row = row_tile * TILE + warp_row() + lane() / 4;
    shortlist(params, cosines, first_row, problem, tile * TILE + warp_slot() + lane() % 4 * 2);
  }
  cp_async_wait<0>();
}
