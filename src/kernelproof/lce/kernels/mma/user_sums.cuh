// The per-user fp32 results. They keep the accumulators' register layout, so loads and stores move whole cache lines.
#pragma once
#include "params.cuh"

__device__ inline u32 warp_first_block(WorkTile work) { return work.row_tile * ROW_BLOCKS + warp_row() * WARP_BLOCKS; }

// This thread's sums for the warp's first row block, in one of the users' strips.
__device__ inline float4* find_user_sums(const Params& params, u32 strip, WorkTile work) {
  return params.user_sums + (u64(strip) * params.row_blocks + warp_first_block(work)) * 32 + own_lane();
}

__device__ inline void store_user_sums(const Params& params, const Accumulators& sums, WorkTile work) {
#pragma unroll
  for (int i = 0; i < WARP_STRIPS; ++i) {
    const u32 strip = work.first_strip + warp_first_strip() + i;
    float4* first = find_user_sums(params, strip, work);
#pragma unroll
    for (int block = 0; block < WARP_BLOCKS; ++block)
      if (strip < params.strips && warp_first_block(work) + block < params.row_blocks)
        first[32 * block] = {sums[block][i][0], sums[block][i][1], sums[block][i][2], sums[block][i][3]};
  }
}

// Lane i's `user_strip` is the one for the warp's strip i.
__device__ inline void load_user_sums(const Params& params, Accumulators& sums, WorkTile work, u32 user_strip) {
#pragma unroll
  for (int i = 0; i < WARP_STRIPS; ++i) {
    const float4* first = find_user_sums(params, __shfl_sync(ALL_LANES, user_strip, i), work);
#pragma unroll
    for (int block = 0; block < WARP_BLOCKS; ++block) {
      const float4 four = __ldcg(first + 32 * block);
      sums[block][i][0] = four.x, sums[block][i][1] = four.y, sums[block][i][2] = four.z, sums[block][i][3] = four.w;
    }
  }
}
