// Rounds the accumulators and stores them. A row block of each warp at a time goes through the staging buffer, which
// turns the fragments into whole cache lines.
#pragma once
#include "params.cuh"

// Bit i of `without_user` is for the warp's strip i.
__device__ inline void blank_strips(Accumulators& sums, u32 without_user) {
#pragma unroll
  for (int strip = 0; strip < WARP_STRIPS; ++strip)
#pragma unroll
    for (int i = 0; i < 4 * WARP_BLOCKS; ++i)
      if (without_user >> strip & 1) sums[i / 4][strip][i % 4] = JOB == GRADIENTS ? 0 : __uint_as_float(0x7FFFFFFF);
}

struct Epilogue {
  static constexpr int ROWS = 16 * WARPS_DOWN / (THREADS / PANEL_THREADS);  // of the buffer, that a thread stores

  const Params& params;
  Shared& shared;
  const u32 staged_row = threadIdx.x / PANEL_THREADS * ROWS;
  u16* targets[PANELS];
  int rows_left[PANELS];

  __device__ Epilogue(const Params& params, Shared& shared, WorkTile work) : params(params), shared(shared) {
    const u32 row = 16 * (work.row_tile * ROW_BLOCKS + staged_row / 16 * WARP_BLOCKS) + staged_row % 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const u32 number = work.first_strip + 8 * panel + own_column() / 8;
      const Strip strip(params, number);
      const u32 column = 8 * strip.place + own_column() % 8;
      targets[panel] = params.out + (u64(strip.item) * params.m + row) * params.n + column;
      rows_left[panel] = number < params.strips && column < params.n ? params.m - row : 0;
    }
  }

  __device__ void store_block(const float (&sums)[WARP_STRIPS][4], int block) const {
    if (block > 0) __syncthreads();  // the mainloop's barriers come before the first
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4* piece = &shared.staging[16 * warp_row() + 8 * half + own_lane() / 4][warp_first_strip() + strip];
        const float* pair = sums[strip] + 2 * half;
        reinterpret_cast<u32*>(piece)[own_lane() % 4] = round_pair<BFLOAT>(pair[0], pair[1]);
      }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const u16* staged = reinterpret_cast<const u16*>(shared.staging[staged_row + i]) + 64 * panel + own_column();
        u16* target = targets[panel] + u64(16 * block + i) * params.n;
        if (16 * block + i >= rows_left[panel]) continue;
        if (ALIGNED) __stcs(reinterpret_cast<uint4*>(target), *reinterpret_cast<const uint4*>(staged));
        else *target = *staged;
      }
  }
};
