// The per-user fp32 results. They keep the accumulators' register layout, so loads and stores move whole cache lines.
#pragma once
#include "params.cuh"

constexpr int PART_VECTORS = PART_SUMS / 4 * WARPGROUP;

// This thread's first four sums in a tile.
__device__ inline float4* find_user_sums(const Params& params, u32 user, WorkTile work) {
  const u32 blocks_before = user * params.col_blocks_per_item.value + work.col_block;
  const u64 parts_before = u64(blocks_before) * params.parts + work.row_tile * PARTS;
  return params.user_sums + parts_before * PART_VECTORS + threadIdx.x % WARPGROUP;
}

__device__ inline void store_user_sums(const Params& params, const float (&sums)[SUMS], WorkTile work) {
  float4* first = find_user_sums(params, work.item, work);
#pragma unroll
  for (int i = 0; i < SUMS; i += 4)
    if (work.item < params.items && work.row_tile * PARTS + i / PART_SUMS < params.parts)
      first[i / 4 * WARPGROUP] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}

// As much of a user's sums as there are registers to spare.
struct UserPart {
  float4 values[PART_SUMS / 4];

  __device__ void start_loading(const float4* first) {
#pragma unroll
    for (int i = 0; i < PART_SUMS / 4; ++i) values[i] = __ldcg(first + i * WARPGROUP);
  }

  // Registers cannot be indexed at run time, so each part has its own code. Halving finds it in few branches.
  template <int FIRST = 0, int END = PARTS>
  __device__ void add_to(float (&sums)[SUMS], int part) const {
    constexpr int MIDDLE = (FIRST + END) / 2;
    if constexpr (END - FIRST > 1) {
      part < MIDDLE ? add_to<FIRST, MIDDLE>(sums, part) : add_to<MIDDLE, END>(sums, part);
    } else {
#pragma unroll
      for (int i = 0; i < PART_SUMS / 4; ++i) {
        float* four = sums + FIRST * PART_SUMS + 4 * i;
        four[0] += values[i].x, four[1] += values[i].y, four[2] += values[i].z, four[3] += values[i].w;
      }
    }
  }
};
