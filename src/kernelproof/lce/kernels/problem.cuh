// What a launch works on, and how that is cut up. hopper_tiles.py supplies the constants in capitals.
//
// The product is transposed: a strip of 64 feature columns is the tensor cores' first operand, and ROWS rows of the
// weights their second, whose side may be any multiple of 8. Strips are counted through all items (users or
// candidates). A tile is CONSUMERS neighbouring strips by ROWS rows, and a chunk is DEPTH of its K.
#pragma once
#include "../../gpu/include/ring.cuh"
#include "../../gpu/include/tma.cuh"

using Index = INDEX_TYPE;

constexpr int STEP = 16;  // of K, in one matrix instruction
constexpr int PARTS = ROWS / PART_ROWS;
constexpr int SUMS = ROWS / 2, PART_SUMS = PART_ROWS / 2;  // that a thread holds
constexpr int STEP_BYTES = ROWS * STEP * 2;                // of the weights

enum Job {
  SUM_USERS,      // the items are users, and their float32 sums are kept
  ADD_USER_SUMS,  // the items are candidates, and those sums join theirs
  BOTH_PRODUCTS,  // the items are candidates, and each tile goes on through its user's K
};

// Divides numbers below 2³¹ by a multiplication. A real division would cost a consumer its turn.
struct Divisor {
  u32 value, multiplier, shift;

  __device__ u32 quotient(u32 number) const { return u64(number) * multiplier >> shift; }
  __device__ u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

struct Problem {
  TensorMap features, user_features, out;
  const u8 *weights, *user_weights;  // as tile_weights leaves them
  float4* user_sums;                 // [user's strip][part][PART_SUMS / 4][thread], as the registers hold them
  const Index* cand_to_user;
  Divisor strips_per_item, row_tiles;
  u32 items, users, parts, tiles, chunks, user_chunks;
};

struct Slot {
  u8 weights[DEPTH / STEP * STEP_BYTES];
  u8 strips[CONSUMERS][DEPTH * OPERAND_ROW_BYTES];
};

struct Shared {
  Slot slots[SLOTS];
  u8 staging[CONSUMERS][ROWS * OPERAND_ROW_BYTES];
  Ring<SLOTS> ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES && sizeof(Slot) % 1024 == 0);

// One consumer's share of a tile. In the last tiles its item may lie past the end, where the copy engine does nothing.
struct Share {
  u32 item, strip, row_tile;

  // Row tiles count fastest, so that the blocks which need the same features read them at the same time.
  __device__ static Share of(const Problem& problem, u32 tile, u32 consumer) {
    const Divisor& strips = problem.strips_per_item;
    const u32 strips_before = problem.row_tiles.quotient(tile) * CONSUMERS + consumer;
    return {strips.quotient(strips_before), strips.remainder(strips_before), problem.row_tiles.remainder(tile)};
  }

  __device__ Index user(const Problem& problem) const {
    return __ldg(problem.cand_to_user + min(item, problem.items - 1));
  }
};

__device__ inline bool exists(const Problem& problem, Index user) { return u64(i64(user)) < problem.users; }

template <Job JOB>
__device__ inline u32 chunks_in_a_tile(const Problem& problem) {
  return problem.chunks + (JOB == BOTH_PRODUCTS ? problem.user_chunks : 0);
}
