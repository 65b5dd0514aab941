// What the two mma.sync kernels share: the packed centroids' layout, and a row's scores in the accumulators.
//
// The least score of each class, as running_argmin.cuh keeps it, would leave a warp registers for half as many rows.
// These kernels keep a bit for each class that came close, in shared memory.
#pragma once
#include "ranking.cuh"

// In pieces of 16 bytes, a tile is [slices, TILE, 4]. The swizzle spreads eight rows' pieces over the banks.
constexpr int SLICE_PIECES = TILE * 4, TILE_PIECES = 2 * CHUNKS * SLICE_PIECES;
__device__ inline u32 swizzled_piece(u32 row, u32 piece) { return 4 * row + (piece ^ row / 2 % 4); }

using Scores = float[ROW_TILES][8][4];  // of a warp's points, for one group

// score = |w|²/2 - u·w, and the centroids are packed negated.
__device__ inline void add_norms(Scores& scores, const float* half_norms) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto norms = ((const Vector<float, 4>*)half_norms)[4 * i + threadIdx.x % 4];
#pragma unroll
    for (int j = 0; j < 8 * ROW_TILES; ++j) scores[j / 8][2 * i + j / 4 % 2][j % 4] += norms.at[j / 4 % 2 * 2 + j % 2];
  }
}

// A lane's scores for its r-th row.
struct RowScores {
  float at[LANE_CLASSES];

  __device__ RowScores(const Scores& scores, int r) {
#pragma unroll
    for (int t = 0; t < LANE_CLASSES; ++t) at[t] = scores[r / 2][t / 2][r % 2 * 2 + t % 2];
  }

  // Over the row's four lanes.
  __device__ float least() const {
    float found = at[0];
#pragma unroll
    for (int t = 1; t < LANE_CLASSES; ++t) found = fminf(found, at[t]);
    found = fminf(found, __shfl_xor_sync(ALL_LANES, found, 1));
    return fminf(found, __shfl_xor_sync(ALL_LANES, found, 2));
  }

  // Of this lane's scores alone.
  __device__ float least_above(float floor) const {
    float found = INFINITE;
#pragma unroll
    for (float score : at) found = score > floor ? fminf(found, score) : found;
    return found;
  }

  // Bit t is set if the t-th score is at most `limit`.
  __device__ u32 within(float limit) const {
    u32 beyond = 0;
#pragma unroll
    for (int t = LANE_CLASSES - 1; t >= 0; --t) beyond = __funnelshift_l(__float_as_int(limit - at[t]), beyond, 1);
    return beyond ^ low_bits(LANE_CLASSES);
  }
};
