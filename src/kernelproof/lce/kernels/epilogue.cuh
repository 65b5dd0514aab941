// The epilogue staging buffer: a consumer's finished accumulators, rounded, in shared memory. They are stored part by
// part during the next tile: TMA serves loads and stores in one queue, and a whole tile would starve the pipeline.
#pragma once
#include "params.cuh"

constexpr u32 TWO_NANS = 0x7FFF7FFF;  // in either 16-bit type

struct StagingBuffer {
  const Params& params;
  u8* buffer;
  WorkTile work{params.items, 0, 0};  // past the end: nothing waits yet

  __device__ static bool issues_stores() { return threadIdx.x % WARPGROUP == 0; }

  __device__ void store_part(int part) const {
    if (issues_stores() && work.item < params.items)
      tma_store(&params.out, work.item, work.row_tile * ROWS + part * PART_ROWS, work.col_block * BOX_COLUMNS,
                buffer + part * PART_ROWS * OPERAND_ROW_BYTES);
  }

  // Every part of the tile before must have been stored.
  __device__ void fill(const float (&sums)[SUMS], WorkTile finished, bool has_user) {
    if (issues_stores()) tma_store_wait();
    sync_warpgroup();
    const int lane = threadIdx.x % 32, warp = threadIdx.x % WARPGROUP / 32;
    u8* own_piece = buffer + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int row = 0; row < ROWS; row += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair<BFLOAT>(sums[row / 2 + 2 * i], sums[row / 2 + 2 * i + 1]);
      stmatrix_transposed(own_piece + row * OPERAND_ROW_BYTES, pairs);
    }
#pragma unroll 1  // unrolled, this rare case would become instructions that every tile runs through
    for (int row = 0; !has_user && row < ROWS; row += 16)
      stmatrix_transposed(own_piece + row * OPERAND_ROW_BYTES, {TWO_NANS, TWO_NANS, TWO_NANS, TWO_NANS});
    fence_proxy_async();
    sync_warpgroup();
    work = finished;
  }

  __device__ void flush() const {
    for (int part = 0; part < PARTS; ++part) store_part(part);
    if (issues_stores()) tma_store_wait();
  }
};
