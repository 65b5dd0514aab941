// The params struct of a launch, its shared memory and its tiles. hopper_tiles.py defines the constants in capitals.
//
// WGMMA fixes M at 64 and lets N be any multiple of 8, so the product is transposed: operand A is a column block of 64
// feature columns, and operand B is ROWS rows of the weights. Column blocks are counted through all items (users or
// candidates). A tile is CONSUMERS neighbouring column blocks by ROWS rows, a chunk is DEPTH of its K, and a part is
// PART_ROWS of its rows: a subtile of the epilogue.
#pragma once
#include "../../gpu/include/pipeline.cuh"
#include "../../gpu/include/tma.cuh"
#include "divisor.cuh"

using Index = INDEX_TYPE;

constexpr int WGMMA_K = 16;  // a step
constexpr int PARTS = ROWS / PART_ROWS;
constexpr int SUMS = ROWS / 2, PART_SUMS = PART_ROWS / 2;  // accumulators per thread
constexpr int STEP_BYTES = ROWS * WGMMA_K * 2;             // of the weights

enum Job {
  SUM_USERS,      // the items are users, and their float32 sums are kept
  ADD_USER_SUMS,  // the items are candidates, and those sums join theirs
  BOTH_PRODUCTS,  // the items are candidates, and each tile goes on through its user's K
};

struct Params {
  TensorMap features, user_features, out;
  const u8 *weights, *user_weights;  // as tile_weights leaves them
  float4* user_sums;                 // [user's column block][part][PART_SUMS / 4][thread], as the registers hold them
  const Index* cand_to_user;
  Divisor col_blocks_per_item, row_tiles;
  u32 items, users, parts, tiles, chunks, user_chunks;
};

struct Stage {
  u8 weights[DEPTH / WGMMA_K * STEP_BYTES];
  u8 boxes[CONSUMERS][DEPTH * OPERAND_ROW_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  u8 staging[CONSUMERS][ROWS * OPERAND_ROW_BYTES];
  Pipeline<STAGES> pipeline;
};
static_assert(sizeof(Shared) == SHARED_BYTES && sizeof(Stage) % 1024 == 0);

// One consumer's share of a tile. In the last tiles its item may lie past the end, where TMA touches no memory.
struct WorkTile {
  u32 item, col_block, row_tile;

  // Row tiles count fastest, so that the blocks which need the same features read them at the same time.
  __device__ static WorkTile of(const Params& params, u32 tile, u32 consumer) {
    const Divisor& col_blocks = params.col_blocks_per_item;
    const u32 blocks_before = params.row_tiles.quotient(tile) * CONSUMERS + consumer;
    return {col_blocks.quotient(blocks_before), col_blocks.remainder(blocks_before), params.row_tiles.remainder(tile)};
  }

  __device__ Index user(const Params& params) const {
    return __ldg(params.cand_to_user + min(item, params.items - 1));
  }
};

__device__ inline bool exists(const Params& params, Index user) { return u64(i64(user)) < params.users; }

template <Job JOB>
__device__ inline u32 chunks_in_a_tile(const Params& params) {
  return params.chunks + (JOB == BOTH_PRODUCTS ? params.user_chunks : 0);
}
