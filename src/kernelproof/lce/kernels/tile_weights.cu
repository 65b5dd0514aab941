// Pads both weight matrices with zeros and reorders them into 8 × 8 blocks, which WGMMA and ldmatrix both read, so that
// a chunk of a tile is contiguous: [row tile][step of 16 in K][8 rows][half of the step][row][8 in K].
// A thread writes 16 bytes. With PDL, the next kernel may start at once.
#include "../../gpu/include/block.cuh"
#if PDL
#include "../../gpu/include/hopper.cuh"
#endif

struct Matrix {
  const u16* source;
  uint4* tiled;
  i64 row_stride, k_stride, pieces;  // a piece is 16 bytes
  u32 rows, k, tile_rows, steps;
};

struct Matrices {
  Matrix user, cand;
};

__device__ inline void tile_piece(const Matrix& matrix, u64 piece) {
  const u32 blocks_before = piece / 16, blocks_in_a_step = matrix.tile_rows / 8;
  const u32 steps_before = blocks_before / blocks_in_a_step;
  const u32 row = steps_before / matrix.steps * matrix.tile_rows + blocks_before % blocks_in_a_step * 8 + piece % 8;
  const u32 first_k = steps_before % matrix.steps * 16 + piece / 8 % 2 * 8;
  u32 pairs[4] = {};
#pragma unroll
  for (u32 i = 0; i < 8; ++i)
    if (row < matrix.rows && first_k + i < matrix.k)
      pairs[i / 2] |= u32(matrix.source[row * matrix.row_stride + (first_k + i) * matrix.k_stride]) << i % 2 * 16;
  matrix.tiled[piece] = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

extern "C" __global__ void __launch_bounds__(TILING_THREADS) tile_weights(const __grid_constant__ Matrices both) {
#if PDL
  launch_dependent_grids();
#endif
  const i64 piece = i64(blockIdx.x) * TILING_THREADS + threadIdx.x;
  if (piece < both.user.pieces) tile_piece(both.user, piece);
  else if (piece - both.user.pieces < both.cand.pieces) tile_piece(both.cand, piece - both.user.pieces);
}
