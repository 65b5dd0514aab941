// The whole assignment for up to 256 centroids, which stay in shared memory while the points stream past.
//
// Grid: persistent. The batch's tiles of ROWS points are cut into equal spans, one for each block. A block prepares the
// centroids of each problem in its span, and its warps then take tiles in turn, with no barrier between them.
// A warp loads a whole tile at once as the A operand of mma.sync, and ranks it against GROUP centroids at a time.
// With PRUNE, a block first lists the rows of its span whose label could change, and its tiles come from that list.
// Shared memory: the packed centroids, and each warp's candidates.
#include "../../../../gpu/include/mma.cuh"
#include "leads.cuh"
#include "open_rows.cuh"

struct Shared {
  ResidentCentroids centroids;
  CentroidSet candidates[WARPS][ROWS];
  Pruner pruner;
};
static_assert(sizeof(Shared) <= STATIC_SHARED_BYTES && sizeof(EightCentroids) == 8 * CENTROID_BYTES);

using Fragments = u32[SLICES][ROW_TILES][STEPS][4];

// Asks L2 for a tile that is wanted soon.
__device__ inline void prefetch(const Problem& problem, u32 first_row) {
#ifdef __CUDA_ARCH__
  constexpr int LINE = 128 / sizeof(Stored);
  const Stored* row = problem.values + min(first_row + threadIdx.x % ROWS, problem.n - 1) * problem.row_stride;
#pragma unroll
  for (int dim = threadIdx.x % 32 / ROWS * LINE; dim < DIMS; dim += 32 / ROWS * LINE)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + dim));
#endif
}

// A warp's tile as it is stored. All of its loads are issued before any is waited for.
struct StoredPoints {
  RowReader readers[LANE_ROWS];
  Run runs[SLICES][LANE_ROWS];
  float length_squared;  // of the row that this lane takes among its quad's

  __device__ StoredPoints(const Problem& problem, const Map& map, u32 row) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) readers[r] = problem.reader(row + 8 * r, map.scale);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r)
        runs[slice][r] = load_run(readers[r], first_in_slice(slice), (slice + 1) * SLICE > DIMS);
  }

  // `zero` is unknown to ptxas, which would otherwise gather a fragment's registers from two loads anew for every MMA.
  template <bool AS_STORED>
  __device__ void convert(Fragments& points, float (&margins)[LANE_ROWS], const ResidentCentroids& centroids,
                          u32 zero = 0) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const Work* shifts = centroids.map.shifts + first_in_slice(slice);
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        u32 pairs[RUN / 2];
        readers[r].convert<AS_STORED, true, PART>(runs[slice][r], shifts, pairs);
#pragma unroll
        for (int i = 0; i < 2 * STEPS; ++i)
          points[slice][r / 2][i / 2][2 * (i % 2) + r % 2] = pairs[SPLIT ? 0 : i] ^ zero;
      }
    }
    // A quad's lanes take a row each.
    float lengths[LANE_ROWS], roundings[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
      lengths[r] = readers[r].length_squared, roundings[r] = readers[r].rounding_squared;
    scatter_sums(lengths);
    length_squared = lengths[0];
    if (!AS_STORED) scatter_sums(roundings);
    const float margin = error_bound<false>(lengths[0], roundings[0], centroids.bounds, centroids.map.scale).margin;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
      margins[r] = __shfl_sync(ALL_LANES, margin, threadIdx.x & 28 | 4 * r / LANE_ROWS);
  }
};

// score = |w|²/2 - u·w
__device__ inline void rank_group(Candidates (&found)[LANE_ROWS], const Fragments& points,
                                  const float (&margins)[LANE_ROWS], const EightCentroids* group) {
  float scores[ROW_TILES][GROUP / 8][4];
#pragma unroll
  for (int i = 0; i < GROUP / 8; ++i) {
    const auto norms = group[i].half_norms[threadIdx.x % 4];
#pragma unroll
    for (int j = 0; j < 4 * ROW_TILES; ++j) scores[j / 4][i][j % 4] = norms.at[j % 4];
  }
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
    for (int i = 0; i < GROUP / 8; ++i) {
      const auto b = group[i].negated[slice][threadIdx.x % 32];
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m)
          mma(scores[m][i], points[slice][m][step], b.at[2 * step], b.at[2 * step + 1]);
    }
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    float own[GROUP / 4];
#pragma unroll
    for (int i = 0; i < GROUP / 4; ++i) own[i] = scores[r / 2][i / 2][r % 2 * 2 + i % 2];
    found[r].add(own, [&](float least) { return least + margins[r]; });
  }
}

// Where the error bound says nothing, every centroid is a candidate, or none if the row is not finite.
__device__ inline void open_unbounded(CentroidSet* candidates, const Problem& problem, u32 first_row, u32 unbounded,
                                      u64 usable) {
#pragma unroll 1
  for (u32 place = threadIdx.x % 32 / 4; place < ROWS; place += 8, unbounded /= 2) {
    u32 not_finite = 0;
#pragma unroll 4
    for (int dim = threadIdx.x % 4; unbounded % 2 && dim < DIMS; dim += 4)
      not_finite |= !is_finite(problem.coordinate(first_row + place, dim));
    not_finite = across<4>(not_finite, Sum());
    if (unbounded % 2) candidates[place].of_lane() = not_finite ? 0 : usable;
  }
}

__device__ inline void rank_tile(CentroidSet* candidates, const Problem& problem, ResidentCentroids& centroids,
                                 u32 first_row) {
  const u32 quad = threadIdx.x % 32 / 4;
  Fragments points;
  float margins[LANE_ROWS];
  StoredPoints stored(problem, centroids.map, first_row + quad);
  constexpr bool HALVES = STORED_AS_HALVES && !COSINE;
  if (HALVES && centroids.map.identity) stored.convert<HALVES>(points, margins, centroids, problem.n >> 31);
  else stored.convert<false>(points, margins, centroids);
  if (PREFETCH > 1 && !PRUNE) prefetch(problem, first_row + WARPS * ROWS);
  Candidates found[LANE_ROWS];
#pragma unroll 1
  for (int group = (problem.k - 1) / GROUP; group >= 0; --group)
    rank_group(found, points, margins, centroids.packed() + group * (GROUP / 8));

  const u64 usable = ~centroids.excluded.of_lane();
  u32 unbounded = 0;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const float best = found[r].best_of_row(), second = PRUNE ? found[r].second_of_row() : 0;
    const u32 place = first_row + quad + 8 * r;
    candidates[quad + 8 * r].of_lane() = found[r].within(best + margins[r]) & usable;
    if (PRUNE && threadIdx.x % 4 == 4 * r / LANE_ROWS && place < problem.n) {
      const Distances distances(stored.length_squared, margins[r], centroids.bounds, centroids.map.scale);
      problem.leads[problem.row_at(place)] = lead_of(distances, best, second, centroids.map.scale);
    }
    unbounded |= u32(__float_as_int(margins[r]) == INFINITE_BITS) << r;
  }
  if (__ballot_sync(ALL_LANES, unbounded)) open_unbounded(candidates, problem, first_row, unbounded, usable);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    assign_few_centroids(const Stored* values, i64 batch_stride, i64 row_stride, const double* inverse_norms,
                         const Centroid* centroids, int* labels, i64 n, i64 k, float* in_float, i64 tiles, i64 span,
                         const Centroid* previous, float* leads, u32* lists) {
  __shared__ Shared shared;
  CentroidSet* candidates = shared.candidates[threadIdx.x / 32];
  const u32 problem_tiles = (u32(n) + ROWS - 1) / ROWS, padded_k = (u32(k) + GROUP - 1) / GROUP * GROUP;
  u32 index = blockIdx.x * span / problem_tiles, first = blockIdx.x * span % problem_tiles;
  for (u32 left = min(span, tiles - blockIdx.x * span); left; ++index, first = 0) {
    Problem problem(values, batch_stride, row_stride, inverse_norms, centroids, labels, n, k, index);
    float* const own_in_float = in_float + u64(index) * padded_k * PADDED_DIMS;
    u32 end = min(first + left, problem_tiles);
    left -= end - first;
    if (PREFETCH && !PRUNE) prefetch(problem, (first + threadIdx.x / 32) * ROWS);
    shared.centroids.prepare(problem, own_in_float);
    if constexpr (PRUNE) {
      u32* const list = lists + index * n + first * ROWS;
      problem.leads = leads + index * n, problem.list = list;
      problem.n = shared.pruner.list_rows(problem, previous + index * k * DIMS, shared.centroids.map.scale, list,
                                          first * ROWS, min(end * ROWS, problem.n));
      first = 0, end = (problem.n + ROWS - 1) / ROWS;
    }
#pragma unroll 1
    for (u32 tile = first + threadIdx.x / 32; tile < end; tile += WARPS) {
      rank_tile(candidates, problem, shared.centroids, tile * ROWS);
      __syncwarp();
      OpenRows{problem, shared.centroids.map, own_in_float, candidates, tile * ROWS}.decide();
      __syncwarp();
    }
    __syncthreads();
  }
}
