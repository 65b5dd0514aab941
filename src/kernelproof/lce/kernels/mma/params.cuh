// The params struct of a launch, its shared memory and its tiles. mma_tiles.py defines the constants in capitals.
//
// Operand A is a row block: 16 rows of the weights. Operand B is a strip: 8 columns of one item (a user or a candidate).
// Strips are counted through all items, so a tile may span several, and 8 strips are a panel. A chunk is DEPTH of K, a
// step is 16 of it, and a piece is the 16 bytes that a thread copies at once.
#pragma once
#include "../../../gpu/include/halves.cuh"
#include "../../../gpu/include/mma.cuh"
#include "../divisor.cuh"

using Index = INDEX_TYPE;

constexpr int WARPS = WARPS_DOWN * WARPS_ACROSS, THREADS = 32 * WARPS;
constexpr int ROW_BLOCKS = WARPS_DOWN * WARP_BLOCKS, STRIPS = WARPS_ACROSS * WARP_STRIPS;  // of a tile
constexpr int PANELS = STRIPS / 8, STEPS = DEPTH / 16;
constexpr int WEIGHT_PIECES = STEPS * ROW_BLOCKS * 32, PANEL_PIECES = DEPTH * 8;  // of a chunk
static_assert(STRIPS % 8 == 0 && WARP_STRIPS % 2 == 0 && PANEL_PIECES % THREADS == 0);

enum Job {
  SUM_USERS,      // the items are users, and their float32 sums are kept
  ADD_USER_SUMS,  // the items are candidates, and their accumulators start from those sums
  BOTH_PRODUCTS,  // the items are candidates, and each tile goes on through its user's K
  GRADIENTS,      // the items are candidates, with one product, and zeros for one that has no user
};

struct Product {
  const uint4* weights;  // as tile_weights leaves them
  const u16* features;
  i64 item_stride, row_stride, column_stride;
  int k, chunks;
};

struct Params {
  Product own, of_user;
  float4* user_sums;  // [user's strip][row block][lane], as the registers hold them
  const Index* cand_to_user;
  u16* out;
  u64 users;
  Divisor strips_per_item, row_tiles;
  u32 m, n, strips, row_blocks, tiles;
};

struct Stage {
  uint4 weights[WEIGHT_PIECES];  // [step][8 rows][half of the step][row]
  // ALIGNED: [k][strip ^ k % 8], a piece being 8 columns. Otherwise [k / 8][column], a piece being 8 of K.
  uint4 features[PANELS][PANEL_PIECES];
};

struct Shared {
  Stage stages[STAGES];
  uint4 staging[16 * WARPS_DOWN][STRIPS + 1];  // the odd pitch spreads a column over the banks
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A stage is named by its offset in bytes, which can then be part of an instruction's address.
constexpr int STAGE_BYTES = sizeof(Stage), LAST_STAGE = (STAGES - 1) * STAGE_BYTES;
__device__ inline uint4* in_stage(uint4* in_first, int stage) {
  return reinterpret_cast<uint4*>(reinterpret_cast<u8*>(in_first) + stage);
}

// Row tiles count fastest, so that the blocks which need the same features read them at the same time.
struct WorkTile {
  u32 first_strip, row_tile;

  __device__ WorkTile(const Params& params, u32 tile)
      : first_strip(params.row_tiles.quotient(tile) * STRIPS), row_tile(params.row_tiles.remainder(tile)) {}
};

// Any strip past the end stands for the last, so that it can be read without a test.
struct Strip {
  u32 item, place;

  __device__ Strip(const Params& params, u32 strip) {
    strip = min(strip, params.strips - 1);
    item = params.strips_per_item.quotient(strip), place = params.strips_per_item.remainder(strip);
  }

  __device__ Index user(const Params& params) const { return __ldg(params.cand_to_user + item); }
};

__device__ inline bool exists(const Params& params, Index user) { return u64(i64(user)) < params.users; }

__device__ inline int own_lane() { return threadIdx.x % 32; }
__device__ inline int warp_row() { return threadIdx.x / 32 / WARPS_ACROSS; }
__device__ inline int warp_first_strip() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_STRIPS; }

// A thread moves WIDTH neighbours at a time between global and shared memory, from this column of each panel.
constexpr int WIDTH = ALIGNED ? 8 : 1, PANEL_THREADS = 64 / WIDTH;
__device__ inline int own_column() { return threadIdx.x % PANEL_THREADS * WIDTH; }

// The same value, but hidden from the compiler, which would work it out anew for every chunk.
__device__ inline u32 kept_in_register(u32 value) { return __shfl_sync(ALL_LANES, value, own_lane()); }
__device__ inline uint4* kept_in_register(uint4* pointer) {
#ifdef __CUDA_ARCH__
  return static_cast<uint4*>(__cvta_shared_to_generic(kept_in_register(shared_address(pointer))));
#else
  return pointer;
#endif
}

using Accumulators = float[WARP_BLOCKS][WARP_STRIPS][4];
