// Ranks every centroid for every point in fp16 with mma.sync, for points that fit in registers: up to 128 dimensions.
//
// Grid: one block of four warps per row tile of 64 × ROW_TILES points. Each warp loads its own points (the A operand)
// once, and multiplies them by one group of 64 centroids (the B operand) at a time.
// Shared memory: a cp.async pipeline of STAGES stages, each with STAGE_GROUPS groups and their norms; and each lane's
// candidates.
// Barriers: one __syncthreads per stage. Blocks share an SM, so one multiplies while another takes its minima.
#include "../../../gpu/include/mma.cuh"
#include "group_scores.cuh"

constexpr int THREADS = 128, BLOCK_ROWS = 64 * ROW_TILES, LANE_ROWS = 2 * ROW_TILES;  // a lane's rows are eight apart

constexpr int GROUP_PIECES = SLICE_PIECES / 2;

struct Stage {
  uint4 centroids[SLICES][STAGE_GROUPS * GROUP_PIECES];
  float half_norms[STAGE_GROUPS * 64];
};

// A lane's part of one row's ranking.
struct Found {
  float margin, second;
  int winner;
  u32 close_groups, classes;

  // Most groups leave at the first test.
  __device__ void update(float& best, const RowScores& scores, float least, u32 group) {
    const float behind = least - best;
    if (PRUNE) second = fminf(second, fmaxf(least, best));
    if (!(behind <= margin)) return;
    if (behind < 0) {
      best = least, winner = slot_in(group, scores.within(least));
      if (PRUNE) second = fminf(second, scores.least_above(least));
    }
    const u32 close = scores.within(best + margin), bit = 1u << group % GROUP_BITS;
    if (behind < -margin) close_groups = bit, classes = close;
    else close_groups |= bit | SEVERAL_GROUPS, classes |= close;
  }
};

struct Shared {
  Stage stages[STAGES];
  Found found[LANE_ROWS][THREADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline Shared& shared() { return *(Shared*)dynamic_shared(); }
__device__ inline Found& found(int r) { return shared().found[r][threadIdx.x]; }

using Fragments = u32[ROW_TILES][2][4];  // one slice of a warp's points

struct CentroidPipeline {
  const Params& params;
  u32 group, end, slot = 0;  // the next to be copied goes into `slot`

  __device__ CentroidPipeline(const Params& params, const RowTile& tile)
      : params(params), group(2 * tile.problem * params.tiles), end(group + 2 * tile.tiles()) {
    for (int i = 0; i < STAGES - 1; ++i) issue();
  }

  __device__ void issue() {
    if (group < end) {
      Stage& target = shared().stages[slot];
      const uint4* source = (const uint4*)params.packed + u64(group / 2) * TILE_PIECES + group % 2 * GROUP_PIECES;
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
        for (int i = 0; i < STAGE_GROUPS * GROUP_PIECES; i += THREADS)
          cp_async(target.centroids[slice] + threadIdx.x + i, source + threadIdx.x + slice * SLICE_PIECES + i);
      const uint4* norms = (const uint4*)params.half_norms + u64(group) * 16;
      if (threadIdx.x < STAGE_GROUPS * 16) cp_async((uint4*)target.half_norms + threadIdx.x, norms + threadIdx.x);
    }
    cp_async_commit();
    group += STAGE_GROUPS, slot = slot + 1 < STAGES ? slot + 1 : 0;
  }

  // The last stage is free after the barrier. If it is the only one, it is also the next.
  __device__ void advance() {
    if constexpr (STAGES > 1) cp_async_wait<STAGES - 2>();
    __syncthreads();
    issue();
    if constexpr (STAGES == 1) cp_async_wait<0>(), __syncthreads();
  }

  __device__ const Stage& stage() const { return shared().stages[slot]; }
};

// A lane has eight consecutive dimensions of both operands, not those that the instruction names. The sum is the same.
__device__ inline void multiply_slice(Scores& scores, const Fragments& points, const uint4* centroids) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint4 b = centroids[swizzled_piece(threadIdx.x % 32 / 4, threadIdx.x % 4) + 32 * i];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) mma(scores[m][i], points[m][0], b.x, b.y);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) mma(scores[m][i], points[m][1], b.z, b.w);
  }
}

__device__ inline u32 own_place(int r) { return threadIdx.x / 32 * 16 * ROW_TILES + threadIdx.x % 32 / 4 + 8 * r; }

// Of its row's four lanes, lane r % 4 will store row r, and keeps its squared length.
using Lengths = float[(LANE_ROWS + 3) / 4];

template <bool AS_STORED>
__device__ inline void load_points(const Params& params, const RowTile& tile, Fragments (&points)[SLICES],
                                   Lengths& lengths_squared) {
  const u32 problem = tile.problem;
  const Work* affine = params.affine(problem);
  // Unknown to ptxas, which would otherwise gather a fragment's four registers from two loads anew for every MMA.
  const u32 zero = AS_STORED ? params.n >> 31 : 0;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    RowReader reader = params.reader(problem, tile.row(params, own_place(r)), affine[64 * CHUNKS]);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const int first = slice * SLICE + threadIdx.x % 4 * RUN;
      u32 pairs[RUN / 2];
      reader.convert<AS_STORED>(reader.load(first, (slice + 1) * SLICE > DIMS), affine + first, pairs);
#pragma unroll
      for (int i = 0; i < RUN / 2; ++i) points[slice][r / 2][i / 2][2 * (i % 2) + r % 2] = pairs[i] ^ zero;
    }
    found(r) = {error_bound<false>(reader, params.bounds[problem], affine[64 * CHUNKS]).margin, INFINITE, -1};
    if (const float square = PRUNE ? row_sum(reader.length_squared) : 0; threadIdx.x % 4 == r % 4)
      lengths_squared[r / 4] = square;
  }
}

// All the minima come first, so that their shuffles overlap.
__device__ inline void update(float (&bests)[LANE_ROWS], const Scores& scores, u32 group) {
  float least[LANE_ROWS];
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) least[r] = RowScores(scores, r).least();
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) found(r).update(bests[r], {scores, r}, least[r], group);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) rank(const Params params) {
  const RowTile tile(params, blockIdx.x, BLOCK_ROWS);
  if (!tile.tiles()) return;
  CentroidPipeline pipeline(params, tile);
  Lengths lengths_squared = {};
  Fragments points[SLICES];
  if (params.as_stored(tile.problem)) load_points<true>(params, tile, points, lengths_squared);
  else load_points<false>(params, tile, points, lengths_squared);
  float bests[LANE_ROWS];
#pragma unroll
  for (float& best : bests) best = INFINITE;
#pragma unroll 1
  for (u32 group = 0; group < 2 * tile.tiles(); ++group) {
    const u32 within = group % STAGE_GROUPS;
    if (within == 0) pipeline.advance();
    Scores scores = {};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      multiply_slice(scores, points[slice], pipeline.stage().centroids[slice] + within * GROUP_PIECES);
    add_norms(scores, pipeline.stage().half_norms + within * 64);
    update(bests, scores, group);
  }
#pragma unroll
  for (int first = 0; first < LANE_ROWS; first += 4) {
    Ranked stored;
#pragma unroll
    for (int r = first; r < min(first + 4, LANE_ROWS); ++r) {
      const Found own = found(r);
      const Ranked ranked = Ranked::joined(own.classes, own.close_groups, own.winner, bests[r], own.second);
      if (r == first || threadIdx.x % 4 == r % 4) stored = ranked;
    }
    const int r = first + threadIdx.x % 4;
    store_result(params, tile, r < LANE_ROWS ? tile.row(params, own_place(r)) : params.n, stored,
                 found(min(r, LANE_ROWS - 1)).margin, lengths_squared[first / 4]);
  }
}
