// The whole assignment for up to 256 centroids, which stay in shared memory while the points stream past.
//
// Grid: persistent, with a block for each SM. A block prepares the centroids, and its warps then take tiles of ROWS
// points, with no barrier between them. A lone problem's tiles are handed out by a counter, because SMs get unequal
// shares of the memory's bandwidth. A batch's are cut into equal spans, so that a block prepares few problems.
// A warp loads a whole tile at once as the A operand of mma.sync, and ranks it against GROUP centroids at a time.
// Shared memory: the packed centroids, and each warp's candidates and anchors.
#include "open_rows.cuh"

struct Shared {
  ResidentCentroids centroids;
  CentroidSet candidates[WARPS][ROWS];
  alignas(8) u8 anchors[WARPS][MAX_CENTROIDS];
};
static_assert(sizeof(Shared) <= STATIC_SHARED_BYTES && sizeof(EightCentroids) == 8 * CENTROID_BYTES);

using Fragments = u32[SLICES][ROW_TILES][STEPS][4];

// Asks L2 for every `step`-th line, from the one numbered `first`.
template <class T>
__device__ inline void prefetch(const T* array, u32 size, u32 first, u32 step) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (u32 line = first; line * (128 / sizeof(T)) < size; line += step)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(array + line * (128 / sizeof(T))));
#endif
}

// A short row whose loads take whole sectors passes L1 by, which then keeps what `decide` reads.
__device__ inline Run stream_run(const RowReader& reader, int slice) {
  const bool may_overhang = (slice + 1) * SLICE > DIMS;
#ifdef __CUDA_ARCH__
  if (ROW_TILES == 2 && sizeof(Stored) == 2 && VECTOR == RUN && !may_overhang) {
    Run run;
    u32* words = run.stored_pairs;
    asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(computed_once(reader.row + first_in_slice(0)) + slice * SLICE));
    return run;
  }
#endif
  return load_run(reader, first_in_slice(slice), may_overhang);
}

// Adds up a quad's sums, so that each lane gets one. Of two, lanes 0 and 1 get the first.
__device__ inline float scatter_sums(float (&sums)[LANE_ROWS]) {
#pragma unroll
  for (int step = 2, half = LANE_ROWS / 2; step; step /= 2, half /= 2) {
    const bool upper = threadIdx.x & step;
    if (!half) sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], step);
#pragma unroll
    for (int i = 0; i < half; ++i)
      sums[i] = (upper ? sums[half + i] : sums[i]) + __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[half + i], step);
  }
  return sums[0];
}

// A warp's tile as it is stored. All of its loads are issued before any is waited for.
struct StoredPoints {
  RowReader readers[LANE_ROWS];
  Run runs[SLICES][LANE_ROWS];

  __device__ StoredPoints(const Problem& problem, const Map& map, u32 row) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) readers[r] = problem.reader(row + 8 * r, map.scale);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) runs[slice][r] = stream_run(readers[r], slice);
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
    const float length = scatter_sums(lengths), rounding = AS_STORED ? 0 : scatter_sums(roundings);
    const float margin = error_bound<false>(length, rounding, centroids.bounds, centroids.map.scale).margin;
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
    found[r].add(own, margins[r]);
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
  Candidates found[LANE_ROWS];
#pragma unroll 1
  for (int group = (problem.k - 1) / GROUP; group >= 0; --group)
    rank_group(found, points, margins, centroids.packed() + group * (GROUP / 8));

  const u64 usable = ~centroids.excluded.of_lane();
  u32 unbounded = 0;
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    candidates[quad + 8 * r].of_lane() = found[r].within(found[r].best_of_row() + margins[r]) & usable;
    unbounded |= u32(__float_as_int(margins[r]) == INFINITE_BITS) << r;
  }
  if (__ballot_sync(ALL_LANES, unbounded)) open_unbounded(candidates, problem, first_row, unbounded, usable);
}

// `tickets` is null for a batch. One is drawn for each tile, so that the counter wraps to zero again.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    assign_few_centroids(const Stored* values, i64 batch_stride, i64 row_stride, const double* inverse_norms,
                         const Centroid* centroids, int* labels, i64 n, i64 k, float* in_float, i64 tiles, i64 span,
                         u32* tickets) {
  __shared__ Shared shared;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 problem_tiles = (u32(n) + ROWS - 1) / ROWS, padded_k = (u32(k) + GROUP - 1) / GROUP * GROUP;
  const i64 start = blockIdx.x * (tickets ? WARPS : span);
  u32 index = start / problem_tiles, first = start % problem_tiles;
  for (u32 left = min(tickets ? tiles : span, tiles - start); left; ++index, first = 0) {
    const Problem problem(values, batch_stride, row_stride, inverse_norms, centroids, labels, n, k, index);
    const u32 end = min(first + left, problem_tiles);
    left -= end - first;

    // The first points arrive while the centroids are prepared. Those are asked for first, or they would wait behind.
    prefetch(problem.centroids, problem.k * DIMS, threadIdx.x, THREADS);
    prefetch(problem.reader((first + warp) * ROWS + lane % ROWS, 1).row, DIMS, lane / ROWS, 32 / ROWS);
    float* const own_in_float = in_float + u64(index) * padded_k * PADDED_DIMS;
    shared.centroids.prepare(problem, own_in_float);
#pragma unroll 1
    for (u32 tile = first + warp; tile < end;) {
      const u32 ticket = tickets && !lane ? atomicInc(tickets, end - 1) : 0;
      rank_tile(shared.candidates[warp], problem, shared.centroids, tile * ROWS);
      __syncwarp();
      decide({problem, shared.centroids.map, own_in_float, shared.candidates[warp], tile * ROWS}, shared.anchors[warp]);
      __syncwarp();
      tile = tickets ? gridDim.x * WARPS + __shfl_sync(ALL_LANES, ticket, 0) : tile + WARPS;
    }
    __syncthreads();
  }
}
