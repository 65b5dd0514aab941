// Ranks every centroid for every point in fp16 with mma.sync, for points too wide to stay in registers.
//
// Grid: one block of 2 × 4 warps per row tile of 32 × ROW_TILES points, multiplied by 256 centroids at a time.
// A warp has half the points (the A operand) and one group of 64 centroids (the B operand).
// Shared memory: a pipeline of STAGES stages, each one slice of both operands; and what each column of warps has found.
// Aligned fp16 points that need no mapping come by cp.async. Others are loaded, and mapped and stored a slice later.
// Barriers: one __syncthreads per slice.
#include "../../../gpu/include/mma.cuh"
#include "group_scores.cuh"

constexpr int THREADS = 256, COLUMNS = 4, BLOCK_ROWS = 32 * ROW_TILES;
constexpr int OWN_ROWS = BLOCK_ROWS * 4 / THREADS;  // that a thread brings a piece of, 64 apart
constexpr int OWN_PIECES = 2 * SLICE_PIECES / THREADS;

struct Stage {
  uint4 points[BLOCK_ROWS * 4], centroids[2 * SLICE_PIECES];
};

// One row's candidates among one column's groups.
struct Found {
  float best, second;
  int winner;
  u32 close_groups;
  u16 classes[4];  // by lane
};

struct Shared {
  Stage stages[STAGES];
  Found found[COLUMNS][BLOCK_ROWS];
  float margins[BLOCK_ROWS], lengths_squared[BLOCK_ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline Shared& shared() { return *(Shared*)dynamic_shared(); }
__device__ inline u32 own_column() { return threadIdx.x / 64; }
__device__ inline u32 warp_row() { return threadIdx.x / 32 % 2 * 16 * ROW_TILES; }

// One slice of one pair of tiles. Every other pair goes backwards, and so begins with points that are still cached.
struct Step {
  u32 pair = 0, index = 0, slot = 0;

  __device__ u32 slice() const { return pair % 2 ? SLICES - 1 - index : index; }
  __device__ int first_dimension() const { return slice() * SLICE + threadIdx.x % 4 * RUN; }
  __device__ Stage& stage() const { return shared().stages[slot]; }
  __device__ uint4* own_piece(int r) const {
    return stage().points + swizzled_piece(threadIdx.x / 4, threadIdx.x % 4) + THREADS * r;
  }
  __device__ void advance() {
    slot = slot + 1 < STAGES ? slot + 1 : 0;
    if (++index == SLICES) index = 0, ++pair;
  }
};

// Fills the stages, and measures the points on their first pass.
template <bool AS_STORED>
struct Loader {
  static constexpr bool ASYNC_POINTS = AS_STORED && VECTOR == RUN && !TURING;

  const uint4* packed;
  const Work* affine;
  u32 tiles;
  RowReader readers[OWN_ROWS];
  Step step;  // the next to start or, between `start` and `finish`, the one under way
  Run runs[OWN_ROWS];
  uint4 centroids[TURING ? OWN_PIECES : 1];

  __device__ Loader(const Params& params, const RowTile& tile)
      : affine(params.affine(tile.problem)), tiles(tile.tiles()) {
    packed = computed_once((const uint4*)params.packed + i64(tile.problem) * params.tiles * TILE_PIECES + threadIdx.x);
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      readers[r] = params.reader(tile.problem, tile.row(params, threadIdx.x / 4 + 64 * r), affine[64 * CHUNKS]);
      readers[r].row = computed_once(readers[r].row);
    }
  }

  // Past the last tile it reads that one again, which is cheaper than a branch.
  __device__ void start() {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const bool inside = DIMS % SLICE == 0 || step.first_dimension() < DIMS;
      const auto source = (const uint4*)(readers[r].row + (inside ? step.first_dimension() : 0));
      if (ASYNC_POINTS) cp_async_or_zero(step.own_piece(r), source, inside);
      else runs[r] = readers[r].load(step.first_dimension(), DIMS % SLICE);
    }
#pragma unroll
    for (int i = 0; i < OWN_PIECES; ++i) {
      const u32 tile = min(2 * step.pair + i * THREADS / SLICE_PIECES, tiles - 1);
      const uint4* source = packed + u64(tile * 2 * CHUNKS + step.slice()) * SLICE_PIECES + i * THREADS % SLICE_PIECES;
      if constexpr (TURING) centroids[i] = __ldcg(source);
      else cp_async(step.stage().centroids + threadIdx.x + i * THREADS, source);
    }
    cp_async_commit();
  }

  __device__ void finish() {
    if constexpr (TURING) {
#pragma unroll
      for (int i = 0; i < OWN_PIECES; ++i) step.stage().centroids[threadIdx.x + i * THREADS] = centroids[i];
    }
    if (!ASYNC_POINTS) step.pair ? store_points<false>() : store_points<true>();
    step.advance();
  }

  template <bool MEASURE>
  __device__ void store_points() {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      u32 pairs[RUN / 2];
      readers[r].template convert<AS_STORED, MEASURE>(runs[r], affine + step.first_dimension(), pairs);
      *step.own_piece(r) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // Waits until the whole block has the oldest step under way, and is done with the stage of the one before.
  __device__ void arrive() {
    finish();
    cp_async_wait<STAGES - 2>();
    __syncthreads();
  }

  __device__ void measure(const Step& arrived) {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      u32 pairs[RUN / 2];
      readers[r].template convert<true, true>({{*(const Loaded*)arrived.own_piece(r)}}, affine, pairs);
    }
  }

  // Once every slice has been measured.
  __device__ void bound(const Bounds& bounds) const {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const float margin = error_bound<false>(readers[r], bounds, affine[64 * CHUNKS]).margin;
      const float square = PRUNE ? row_sum(readers[r].length_squared) : 0;
      if (const u32 place = threadIdx.x / 4 + 64 * r; threadIdx.x % 4 == 0)
        shared().margins[place] = margin, shared().lengths_squared[place] = square;
    }
    __syncthreads();
  }
};

// A warp's operands for 16 dimensions.
struct Fragments {
  u32 points[ROW_TILES][4], centroids[4][4];

  __device__ void read(const Stage& stage, int half) {
    const u32 lane = threadIdx.x % 32;
    const uint4* a = stage.points + swizzled_piece(warp_row() + lane % 16, 2 * half + lane / 16);
    const u32 member = 64 * own_column() + lane / 16 * 8 + lane % 8;
    const uint4* b = stage.centroids + swizzled_piece(member, 2 * half + lane / 8 % 2);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) ldmatrix<false>(points[m], a + 64 * m);
#pragma unroll
    for (int i = 0; i < 4; ++i) ldmatrix<false>(centroids[i], b + 64 * i);
  }

  __device__ void multiply(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m)
        mma(scores[m][i], points[m], centroids[i / 2][i % 2 * 2], centroids[i / 2][i % 2 * 2 + 1]);
  }
};

// The four lanes of a row write the same values, but for their classes.
__device__ inline void update(Scores& scores, const float* half_norms, u32 group) {
  add_norms(scores, half_norms);
  const u32 row = warp_row() + threadIdx.x % 32 / 4, bit = 1u << group % GROUP_BITS;
  float behind[2 * ROW_TILES], best[2 * ROW_TILES];
#pragma unroll
  for (int r = 0; r < 2 * ROW_TILES; ++r) {
    const float least = RowScores(scores, r).least(), before = shared().found[own_column()][row + 8 * r].best;
    behind[r] = least - before, best[r] = fminf(least, before);
    if (!PRUNE) continue;
    const float other = fminf(fmaxf(least, before), across<4>(RowScores(scores, r).least_above(least), Least()));
    if (float& second = shared().found[own_column()][row + 8 * r].second; threadIdx.x % 4 == 0)
      second = fminf(second, other);
  }
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 2 * ROW_TILES; ++r) {
    Found& found = shared().found[own_column()][row + 8 * r];
    const float margin = shared().margins[row + 8 * r];
    const u32 classes = RowScores(scores, r).within(best[r] + margin);
    const bool leads = behind[r] < -margin;
    if (behind[r] <= margin) {
      found.classes[threadIdx.x % 4] = leads ? classes : found.classes[threadIdx.x % 4] | classes;
      if (const u32 leading = behind[r] < 0 ? RowScores(scores, r).within(best[r]) : 0)
        found.winner = slot_in(group, leading);  // on a tie, any lane's will do
      if (threadIdx.x % 4) continue;
      found.best = best[r];
      found.close_groups = leads ? bit : found.close_groups | bit | SEVERAL_GROUPS;
    }
  }
}

// A slice's second MMA step runs after the next slice's barrier, and so hides the first reads of that slice.
template <bool MEASURE>
__device__ inline void multiply_copied(Scores& scores, Loader<true>& loader, Step& step) {
  Fragments first, second;
  const auto take_slice = [&](bool follows_another) {
    loader.arrive();
    first.read(step.stage(), 0);
    loader.start();
    if (follows_another) second.multiply(scores);
    second.read(step.stage(), 1);
    if (MEASURE) loader.measure(step);
    first.multiply(scores);
    step.advance();
  };
  take_slice(false);
#pragma unroll 1
  for (u32 slice = 1; slice < SLICES; ++slice) take_slice(true);
  second.multiply(scores);
}

// Here the loader needs the registers of the second fragments. The branch keeps its loads ahead of the MMAs.
template <bool AS_STORED>
__device__ inline void multiply_loaded(Scores& scores, Loader<AS_STORED>& loader, Step& step, bool group_exists) {
#pragma unroll 1
  for (u32 slice = 0; slice < SLICES; ++slice, step.advance()) {
    Fragments fragments;
#pragma unroll
    for (int half = 0; half < 2 && group_exists; ++half) fragments.read(step.stage(), half), fragments.multiply(scores);
    loader.arrive();
    loader.start();
  }
}

template <bool AS_STORED>
__device__ inline void rank_rows(const Params& params, const RowTile& tile) {
  const u32 problem = tile.problem;
  Loader<AS_STORED> loader(params, tile);
  loader.start();
  for (int i = 2; i < STAGES; ++i) loader.finish(), loader.start();
  if (!loader.ASYNC_POINTS) loader.arrive(), loader.start();
  Step step;
#pragma unroll 1
  for (u32 pair = 0; 2 * pair < loader.tiles; ++pair) {
    const u32 group = COLUMNS * pair + own_column();
    Scores scores = {};
    if constexpr (!Loader<AS_STORED>::ASYNC_POINTS) multiply_loaded(scores, loader, step, group < 2 * loader.tiles);
    else if (pair == 0) multiply_copied<true>(scores, loader, step);
    else multiply_copied<false>(scores, loader, step);
    if (pair == 0) loader.bound(params.bounds[problem]);
    const float* half_norms = params.half_norms + (i64(problem) * 2 * params.tiles + group) * 64;
    if (group < 2 * loader.tiles) update(scores, half_norms, group);
  }
  cp_async_wait<0>();
}

// Joins what the columns found.
__device__ inline void store_row(const Params& params, const RowTile& tile, u32 place) {
  const float margin = shared().margins[place];
  float best = INFINITE, second = INFINITE;
  int winner = -1;
#pragma unroll
  for (const auto& column : shared().found) {
    const Found& found = column[place];
    if (found.best < best) winner = found.winner;
    second = fminf(fminf(second, found.second), fmaxf(best, found.best)), best = fminf(best, found.best);
  }
  u32 classes = 0, groups = 0;
#pragma unroll
  for (const auto& column : shared().found) {
    const Found& found = column[place];
    if (!(found.best - best <= margin)) continue;
    classes |= found.classes[threadIdx.x % 4];
    groups |= found.close_groups | (groups ? SEVERAL_GROUPS : 0);
  }
  const Ranked ranked = Ranked::joined(classes, groups, winner, best, second);
  store_result(params, tile, threadIdx.x % 4 ? params.n : tile.row(params, place), ranked, margin,
               shared().lengths_squared[place]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) rank(const Params params) {
  const RowTile tile(params, blockIdx.x, BLOCK_ROWS);
  if (!tile.tiles()) return;
  for (u32 i = threadIdx.x; i < COLUMNS * BLOCK_ROWS; i += THREADS)
    shared().found[i / BLOCK_ROWS][i % BLOCK_ROWS] = {INFINITE, INFINITE};
  if (params.as_stored(tile.problem)) rank_rows<true>(params, tile);
  else rank_rows<false>(params, tile);
  __syncthreads();
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) store_row(params, tile, threadIdx.x / 4 + 64 * r);
}
