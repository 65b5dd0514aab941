// Plans a run that scores only what the last run's bounds leave open. docs/kmeans-kernels.md has the proof.
//
// Centroids take their slots in falling order of drift, so the ones that could have come near a row are a prefix.
// A row's level says how long a prefix it is ranked against: 0 is none, and LEVELS is every centroid.
//
//   measure_drifts    a warp per slot         how far each centroid has moved since it was packed
//   order_centroids   a block per problem     a counting sort by the drift's leading bits
//   choose_levels     blocks share the rows   loosens each row's bounds by the drifts, and picks its level
//   list_rows         blocks share the rows   a counting sort by level, so that a row tile has about one
#include "given_centroids.cuh"

constexpr int ORDER_THREADS = 1024, BUCKETS = 2 * ORDER_THREADS, ITEMS = 8;
constexpr float UP = 1 + 0x1p-22f, DOWN = 1 - 0x1p-22f;

__device__ inline u32 tiles_at(u32 level, u32 tiles) { return (level * tiles + LEVELS - 1) / LEVELS; }

// `pending` is idle until the ranking.
__device__ inline u8* levels_of(const Params& params, u32 problem) {
  return (u8*)(params.pending + i64(problem) * params.n);
}

// Zero only for a centroid that stands exactly still. No row's bound covers one that was dropped as a twin.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) measure_drifts(const Params params) {
  const Share share(params);
  const u32 problem = share.problem, slot = (share.block * BLOCK_THREADS + threadIdx.x) / 32;
  if (slot >= params.k || !params.histories[problem].plans()) return;
  const u32 label = params.label_at(problem, slot);
  const GivenCentroid now(params, problem, label);
  double square = 0;
#pragma unroll 4
  for (int dim = threadIdx.x % 32; dim < DIMS; dim += 32) {
    const double move = to_double(now[dim]) - to_double(params.centroid_at(problem, slot)[dim]);
    const double scaled = move * params.scale(problem);
    square += scaled * scaled + (move != 0 ? 0x1p-120 : 0);
  }
  square = across<32>(square, Sum());
  const bool known = square < 1e30 && params.half_norms[i64(problem) * params.tiles * TILE + slot] < INFINITE;
  if (threadIdx.x % 32 == 0) params.drifts[i64(problem) * params.k + label] = known ? 1.001f * sqrtf(square) : INFINITE;
}

extern "C" __global__ void __launch_bounds__(ORDER_THREADS) order_centroids(const Params params) {
  __shared__ u32 cursors[BUCKETS];
  __shared__ int farthest[LEVELS + 1];
  History& history = params.histories[blockIdx.x];
  const i64 base = i64(blockIdx.x) * params.k;
  if (!history.plans()) {
    for (u32 label = threadIdx.x; label < params.k; label += ORDER_THREADS)
      params.order[base + label] = params.slots[base + label] = label;
    return;
  }
  const auto drift_bits = [&](u32 label) { return __float_as_int(params.drifts[base + label]); };
  const auto bucket = [&](u32 label) { return BUCKETS - 1 - (drift_bits(label) >> 20); };
  u32* own = cursors + 2 * threadIdx.x;
  own[0] = own[1] = 0;
  if (threadIdx.x <= LEVELS) farthest[threadIdx.x] = 0;
  __syncthreads();
  for (u32 label = threadIdx.x; label < params.k; label += ORDER_THREADS) atomicAdd(&cursors[bucket(label)], 1u);
  __syncthreads();
  const u32 before = block_sums<ORDER_THREADS>(own[0] + own[1]).before;
  own[1] = before + own[0], own[0] = before;
  __syncthreads();
  for (u32 label = threadIdx.x; label < params.k; label += ORDER_THREADS) {
    const u32 slot = atomicAdd(&cursors[bucket(label)], 1u);
    params.order[base + slot] = label, params.slots[base + label] = slot;
    atomicMax(&farthest[slot / TILE * LEVELS / params.tiles], drift_bits(label));  // the last level to leave it out
  }
  __syncthreads();
  if (threadIdx.x > LEVELS) return;
  int beyond = 0;
  for (int level = threadIdx.x; level <= LEVELS; ++level) beyond = max(beyond, farthest[level]);
  history.drift_beyond[threadIdx.x] = __uint_as_float(beyond);
}

// The shortest prefix that leaves the row some slack for later runs. One that would be long gives way to a full
// ranking, which also renews the lower bound.
__device__ inline u32 level_for(float slack, bool own_stands_still, const float* drift_beyond) {
  u32 level = 0;
#pragma unroll
  for (u32 step = LEVELS / 2; step; step /= 2) {
    const float drift = drift_beyond[level + step - 1];
    if (!(SLACK_PER_DRIFT * drift < slack || (own_stands_still && drift == 0))) level += step;
  }
  return level <= LONGEST_PREFIX ? level : LEVELS;
}
static_assert(LONGEST_PREFIX < LEVELS - 1 && SLACK_PER_DRIFT > 1.01);

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) choose_levels(const Params params) {
  __shared__ float drift_beyond[LEVELS + 1];
  __shared__ u32 counts[LEVELS + 1];
  const Share share(params);
  const History& history = params.histories[share.problem];
  if (!history.plans()) return;
  if (threadIdx.x <= LEVELS) drift_beyond[threadIdx.x] = history.drift_beyond[threadIdx.x], counts[threadIdx.x] = 0;
  __syncthreads();
  const i64 base = i64(share.problem) * params.n;
#pragma unroll 2
  for (u32 row = share.block * BLOCK_THREADS + threadIdx.x; row < params.n; row += share.blocks * BLOCK_THREADS) {
    const int label = params.labels[base + row];
    const RowBounds known = params.row_bounds[base + row];
    RowBounds planned = {INFINITE, INFINITE};
    u32 level = LEVELS;
    if (label >= 0) {
      const float drift = params.drifts[i64(share.problem) * params.k + label];
      const u32 tile = params.slot_of(share.problem, label) / TILE;
      const float upper = (known.upper + drift) * UP;
      level = level_for(known.lower * DOWN - upper, drift == 0, drift_beyond);
      const u32 tiles = tiles_at(level, params.tiles);
      planned.upper = level && tile >= tiles ? -upper : upper;
      if (tiles < params.tiles) planned.lower = (known.lower - drift_beyond[level]) * DOWN;
    }
    params.row_bounds[base + row] = planned;
    levels_of(params, share.problem)[row] = level;
    if (level) atomicAdd(&counts[level], 1u);
  }
  __syncthreads();
  if (threadIdx.x <= LEVELS && counts[threadIdx.x])
    atomicAdd(&params.counters[share.problem].rows_at_level[threadIdx.x], counts[threadIdx.x]);
}

// The list goes in falling order of level, and a row tile is ranked as its first row must be.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) list_rows(const Params params) {
  __shared__ u32 ends[LEVELS + 1], cursors[LEVELS + 1];  // ends[level] counts the rows of that level or above
  const Share share(params);
  Counters& counters = params.counters[share.problem];
  u32 *list = params.list + i64(share.problem) * params.n;
  u32 *extents = params.extents + i64(share.problem) * params.row_tiles_per_problem;
  const u32 thread = share.block * BLOCK_THREADS + threadIdx.x, threads = share.blocks * BLOCK_THREADS;
  if (!params.histories[share.problem].plans() || counters.spare_little(params.n)) {  // rows in order load sooner
    const u32 flags = UNLISTED | (params.histories[share.problem].rest_runs > 1 ? UNBOUNDED : 0);
    for (u32 tile = thread; tile < params.row_tiles_per_problem; tile += threads) extents[tile] = params.tiles | flags;
    return;
  }
  static_assert(LEVELS == 32);
  if (threadIdx.x < 32) ends[LEVELS - threadIdx.x] = warp_inclusive_sum(counters.rows_at_level[LEVELS - threadIdx.x]);
  __syncthreads();
  for (u32 tile = thread; tile < params.row_tiles_per_problem; tile += threads) {
    u32 level = LEVELS;
    while (level && ends[level] <= tile * params.tile_rows) --level;
    extents[tile] = tiles_at(level, params.tiles);
  }
  if (thread < params.tile_rows && ends[1] + thread < params.n) list[ends[1] + thread] = params.n;  // no row

  for (u32 first = share.block * BLOCK_THREADS * ITEMS; first < params.n; first += threads * ITEMS) {
    if (threadIdx.x <= LEVELS) cursors[threadIdx.x] = 0;
    __syncthreads();
    u32 levels[ITEMS], places[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 row = first + i * BLOCK_THREADS + threadIdx.x;
      levels[i] = row < params.n ? levels_of(params, share.problem)[row] : 0;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) places[i] = levels[i] ? atomicAdd(&cursors[levels[i]], 1u) : 0;
    __syncthreads();
    if (const u32 level = threadIdx.x; level <= LEVELS && cursors[level])
      cursors[level] = (level < LEVELS ? ends[level + 1] : 0) + atomicAdd(&counters.rows_listed[level], cursors[level]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (levels[i]) list[cursors[levels[i]] + places[i]] = first + i * BLOCK_THREADS + threadIdx.x;
    __syncthreads();
  }
}
