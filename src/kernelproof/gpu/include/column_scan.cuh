// The middle step of a counting sort: from each block's counts to where its share of each bin starts.
#pragma once
#include "block.cuh"

// Turns each column of `counts`, which is [rows][bins], into its exclusive prefix sum, and writes its total.
// A block takes the 32 columns of `group`, and each of its warps a stretch of their rows.
template <int WARPS>
__device__ inline void scan_columns(u32* counts, u32 rows, i64 bins, u32 group, u32* totals) {
  __shared__ u32 stretch_totals[WARPS][32];
  constexpr int BATCH = 8;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 bin = group * 32 + lane, stretch = (rows + WARPS - 1) / WARPS;
  const u32 begin = warp * stretch, end = bin < bins ? min(begin + stretch, rows) : 0;
  u32* column = counts + bin;
  u32 sum = 0;
#pragma unroll 8
  for (u32 row = begin; row < end; ++row) sum += column[row * bins];
  stretch_totals[warp][lane] = sum;
  __syncthreads();
  sum = 0;
  for (u32 earlier = 0; earlier < warp; ++earlier) sum += stretch_totals[earlier][lane];
  for (u32 first = begin; first < end; first += BATCH) {
    u32 found[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) found[i] = first + i < end ? column[(first + i) * bins] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i < end) column[(first + i) * bins] = sum;
      sum += found[i];
    }
  }
  if (warp == WARPS - 1 && bin < bins) totals[bin] = sum;
}
