// Ranks every centroid for every point in fp16, on Hopper (sm_90a). cuda/rank_programs.py chooses it.
//
// Grid: persistent, at most one block per SM, striding over row tiles of 64 × CONSUMERS points.
// Warp roles, with registers moved to the consumers by setmaxnreg:
//   producer   one thread of the last warpgroup; loads packed centroids (the B operand) with TMA bulk copies
//   consumers  CONSUMERS warpgroups; each loads 64 points (the A operand), issues WGMMA m64n128k16, and keeps a running
//              argmin over the accumulators. While one reduces or loads, the others have the tensor cores
// Barriers: an mbarrier pipeline of STAGES stages, each of which every consumer reads.
// Shared memory: per stage, 128 centroids × 64 dimensions in the 128-byte swizzle, and their norms; per consumer, the
// dimensions of its points that do not fit in registers.
#include "../../../gpu/include/pipeline.cuh"
#include "running_argmin.cuh"

constexpr int BLOCK_ROWS = 64 * CONSUMERS;
constexpr int STAGE_BYTES = TILE * OPERAND_ROW_BYTES, POINTS_CHUNK_BYTES = 64 * OPERAND_ROW_BYTES;
constexpr int SHARED_CHUNKS = (SLICES - REGISTER_SLICES + 1) / 2;  // the dimensions that do not fit in registers
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 240;
static_assert(!SHARED_CHUNKS || REGISTER_SLICES % 2 == 0);

struct Shared {
  u8 operands[STAGES * STAGE_BYTES + CONSUMERS * SHARED_CHUNKS * POINTS_CHUNK_BYTES];
  Vector<float, 4> half_norms[STAGES][TILE / 4];  // comes with a tile's first chunk
  Pipeline<STAGES> pipeline;

  __device__ u8* centroids(u32 stage) { return operands + stage * STAGE_BYTES; }
  __device__ u8* points(int consumer) { return centroids(STAGES) + consumer * SHARED_CHUNKS * POINTS_CHUNK_BYTES; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using AFragments = u32[2 * REGISTER_SLICES][4];  // a warpgroup's points, as the A operand of each WGMMA

__device__ inline void produce(const Params& params, Shared& shared) {
  Pipeline<STAGES>::State state;
  for (u32 number = blockIdx.x; number < params.row_tiles; number += gridDim.x) {
    const RowTile tile(params, number, BLOCK_ROWS);
    const i64 first_tile = i64(tile.problem) * params.tiles;
    const u8* packed = params.packed + first_tile * CHUNKS * STAGE_BYTES;
    const float* half_norms = params.half_norms + first_tile * TILE;
#pragma unroll 1
    for (u32 chunk = 0; chunk < tile.tiles() * CHUNKS; ++chunk, packed += STAGE_BYTES, state.advance()) {
      const int norm_bytes = chunk % CHUNKS ? 0 : TILE * sizeof(float);
      u64* full = shared.pipeline.producer_acquire(state, STAGE_BYTES + norm_bytes);
      tma_bulk_load(shared.centroids(state.stage), packed, STAGE_BYTES, full);
      if (norm_bytes)
        tma_bulk_load(shared.half_norms[state.stage], half_norms + chunk / CHUNKS * TILE, norm_bytes, full);
    }
  }
}

// A thread serves two rows, eight apart. This is the first, counted within the row tile.
__device__ inline u32 own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// WGMMA wants a lane's dimensions scattered over the slice. They stay consecutive, which loads faster,
// and `pack_centroids` permutes the centroids' dimensions to match.
template <bool AS_STORED>
__device__ inline void read_rows(RowReader (&readers)[2], const Work* affine, AFragments& fragments, u8* overflow) {
#pragma unroll
  for (int slice = SLICES - 1; slice >= 0; --slice)  // backwards, while registers are free to hold loads
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[RUN / 2];
      const int first = slice * SLICE + threadIdx.x % 4 * RUN;
      readers[half].convert<AS_STORED>(readers[half].load(first, (slice + 1) * SLICE > DIMS), affine + first, pairs);
#pragma unroll
      for (int i = 0; i < RUN / 2; ++i) {
        if (slice < REGISTER_SLICES) {
          fragments[2 * slice + i / 2][2 * (i % 2) + half] = pairs[i];
        } else {
          u8* chunk = overflow + (slice - REGISTER_SLICES) / 2 * POINTS_CHUNK_BYTES;
          ((u32*)(chunk + swizzled(own_row() % 64 + 8 * half, slice % 2 * 4 + i)))[threadIdx.x % 4] = pairs[i];
        }
      }
    }
}

// Returns the squared length of the row that this lane will store.
__device__ inline float load_points(const Params& params, u32 problem, const u32 (&rows)[2], AFragments& fragments,
                                    u8* overflow, RunningArgmin (&argmins)[2]) {
  const Work* affine = params.affine(problem);
  const Work scale = affine[64 * CHUNKS], is_identity = affine[64 * CHUNKS + 1];
  const Bounds bounds = params.bounds[problem];
  RowReader readers[2] = {params.reader(problem, rows[0], scale), params.reader(problem, rows[1], scale)};
  if (SHARED_CHUNKS) sync_warpgroup();
  if (STORED_AS_HALVES && !COSINE && is_identity) read_rows<true>(readers, affine, fragments, overflow);
  else read_rows<false>(readers, affine, fragments, overflow);
  if (SHARED_CHUNKS) fence_proxy_async(), sync_warpgroup();
#pragma unroll
  for (int half = 0; half < 2; ++half) argmins[half].init(readers[half], bounds, scale);
  if (!PRUNE) return 0;
  const float squares[2] = {row_sum(readers[0].length_squared), row_sum(readers[1].length_squared)};
  return threadIdx.x % 2 ? squares[1] : squares[0];
}

// score = |w|²/2 + bias - u·w. The centroids are packed negated, so the tensor cores finish the whole sum.
__device__ inline void score_tile(Shared& shared, Pipeline<STAGES>::State& state, const AFragments& fragments,
                                  const u8* overflow, const RunningArgmin (&argmins)[2], float (&sums)[64]) {
  u32 previous_stage = 0;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    shared.pipeline.consumer_wait(state);
    if (chunk == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Vector<float, 4> norms = shared.half_norms[state.stage][4 * i + threadIdx.x % 4];
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[8 * i + j] = norms.at[j / 4 * 2 + j % 2] + argmins[j / 2 % 2].bias;
      }
    }
    wgmma_fence(sums);
#pragma unroll
    for (int step = 4 * chunk; step < min(4 * chunk + 4, 2 * SLICES); ++step) {
      const u8* centroids = shared.centroids(state.stage) + step % 4 * 32;
      const int overflow_byte = (chunk - REGISTER_SLICES / 2) * POINTS_CHUNK_BYTES + step % 4 * 32;
      if (step < 2 * REGISTER_SLICES) wgmma_rs(sums, fragments[step], centroids);
      else wgmma_ss(sums, overflow + overflow_byte, centroids);
    }
    wgmma_commit();
    if (chunk > 0) wgmma_wait_previous(), shared.pipeline.consumer_release(previous_stage);
    previous_stage = state.stage;
    state.advance();
  }
  wgmma_wait_all(sums);
  shared.pipeline.consumer_release(previous_stage);
}

template <bool WITH_SECOND>
__device__ inline void rank_tiles(Shared& shared, Pipeline<STAGES>::State& state, const RowTile& tile,
                                  const AFragments& fragments, const u8* overflow, RunningArgmin (&argmins)[2]) {
#pragma unroll 1
  for (u32 group = 0, bit = 1; group < 2 * tile.tiles(); group += 2) {
    float sums[64];
    score_tile(shared, state, fragments, overflow, argmins, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) argmins[half].update<WITH_SECOND>(sums, half, group, bit);
    bit = bit << 2 == SEVERAL_GROUPS ? 1 : bit << 2;
  }
}

__device__ inline void consume(const Params& params, Shared& shared) {
  u8* overflow = shared.points(__shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0));
  Pipeline<STAGES>::State state;
  for (u32 number = blockIdx.x; number < params.row_tiles; number += gridDim.x) {
    RowTile tile(params, number, BLOCK_ROWS);
    const u32 rows[2] = {tile.row(params, own_row()), tile.row(params, own_row() + 8)};
    if (PRUNE) tile.extent = __shfl_sync(ALL_LANES, tile.extent, 0);  // so that the compiler knows it to be uniform
    if (!tile.tiles()) continue;
    // Of a row's four lanes, the first two each store one of the two rows.
    const u32 stored_row = threadIdx.x % 4 == 0 ? rows[0] : threadIdx.x % 4 == 1 ? rows[1] : params.n;
    AFragments fragments;
    RunningArgmin argmins[2];
    const float length_squared = load_points(params, tile.problem, rows, fragments, overflow, argmins);
    // Where rows are narrow the minima take as long as the products, so the second best is not kept for nothing.
    if (PRUNE && (SLICES > 4 || tile.wants_bounds()))
      rank_tiles<true>(shared, state, tile, fragments, overflow, argmins);
    else rank_tiles<false>(shared, state, tile, fragments, overflow, argmins);
    Ranked ranked = argmins[0].ranked(tile.wants_bounds());
    if (const Ranked other = argmins[1].ranked(tile.wants_bounds()); threadIdx.x % 2) ranked = other;
    store_result(params, tile, stored_row, ranked, threadIdx.x % 2 ? argmins[1].margin : argmins[0].margin,
                 length_squared);
  }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP * (CONSUMERS + 1), 1) rank(const Params params) {
  Shared& shared = *(Shared*)dynamic_shared();
  shared.pipeline.init(WARPGROUP * CONSUMERS);
  if (threadIdx.x / WARPGROUP == CONSUMERS) {
    if (CONSUMERS > 1) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x % WARPGROUP == 0) produce(params, shared);
  } else {
    if (CONSUMERS > 1) setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(params, shared);
  }
}
