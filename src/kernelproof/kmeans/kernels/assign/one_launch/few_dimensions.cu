// The whole assignment for points of a few dimensions, by direct differences on the ordinary cores.
//
// Grid: one block per THREADS × ROWS points of a problem. A thread keeps ROWS points in registers.
// Shared memory: the affine map, and a tile of centroids in float32.
// A row keeps only the least squared distance of each GROUP centroids, and after a tile looks again at its best group.
// If another centroid is within the error bound, the row is open, and its warp settles it in float64.
#include "differences.cuh"

constexpr int THREADS = 32 * WARPS, GROUPS = 4096 / DIMS / GROUP, TILE = GROUPS * GROUP;

using Map = AffineMap<DIMS>;
using Four = Vector<float, 4>;
using Tile = Four[DIMS][GROUP / 4][GROUPS | 2];  // neighbouring groups, and a group's fours, are in different banks

// Squared distances are compared as unsigned bits, which puts NaN last.
struct Row {
  float at[DIMS];
  DirectBound bound;
  u32 best = INFINITE_BITS, second = INFINITE_BITS;  // of the groups' minima
  int best_group;                                    // in this tile, or -1
  int label = -1;                                    // or -1 if the best group has several candidates

  __device__ void load(const Problem& problem, const Map& map, u32 row) {
    const RowReader reader = problem.reader(row, map.scale);
    const Run run = reader.load(0, true);
    float length_squared = 0;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      at[dim] = point_in_float(map, reader, run.stored[dim], dim);
      length_squared += at[dim] * at[dim];
    }
    bound = DirectBound(reader, map.scale, length_squared);
  }

  __device__ float limit() const { return bound.limit<DIMS>(__uint_as_float(best)); }

  __device__ u32 square(const Tile& tile, int group, int four, int place) const {
    float sum = 0;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      const Four values = tile[dim][four][group];
      const float difference = at[dim] - values.at[place];
      sum = dim ? difference * difference + sum : difference * difference;
    }
    return __float_as_uint(sum);
  }

  __device__ void rank(const Tile& tile, int group) {
    u32 least = square(tile, group, 0, 0);
#pragma unroll
    for (int i = 1; i < GROUP; ++i) least = min(least, square(tile, group, i / 4, i % 4));
    second = min(second, max(best, least));
    if (least < best) best_group = group;
    best = min(best, least);
  }

  __device__ void look_again(const Tile& tile, u32 first) {
    const u32 within = __float_as_uint(limit());
    u32 tally = 0;  // of candidates, with the sum of their places below it
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
      if (square(tile, best_group, i / 4, i % 4) <= within) tally += 1 << 16 | i;
    label = tally >> 16 == 1 ? int(first + best_group * GROUP + tally % GROUP) : -1;
  }

  __device__ bool is_open() const {
    return label < 0 || !(limit() < LARGEST_LIMIT) || __uint_as_float(second) <= limit();
  }
};

__device__ inline u32 groups_from(const Problem& problem, u32 first) {
  return min((problem.k - first + GROUP - 1) / GROUP, u32(GROUPS));
}

// For the whole block.
__device__ inline void load_tile(Tile& tile, const Problem& problem, const Map& map, u32 first) {
  __syncthreads();
#pragma unroll 4
  for (u32 i = threadIdx.x; i < groups_from(problem, first) * GROUP * DIMS; i += THREADS) {
    const u32 index = i / DIMS, dim = i % DIMS;
    const bool real = first + index < problem.k;
    const float value = centroid_in_float(map, problem.centroid(first)[real ? i : 0], dim);
    tile[dim][index % GROUP / 4][index / GROUP].at[index % 4] = real ? value : INFINITE;
  }
  __syncthreads();
}

// One lane's part in settling an open row. It gets its centroids in rising order.
struct Finalists {
  Nearest nearest;
  Centroid last[DIMS] = {};  // that was measured: a later copy of it cannot win

  __device__ void add(const Problem& problem, u32 row, u32 index) {
    bool copy = nearest.index >= 0;
#pragma unroll
    for (int dim = 0; dim < DIMS; ++dim) {
      copy &= bits_of(problem.centroid(index)[dim]) == bits_of(last[dim]);
      last[dim] = problem.centroid(index)[dim];
    }
    if (!copy) nearest.measure<1>(problem, row, index, true);
  }
};

// The warp splits into as many teams as it has open rows, rounded up to a power of two. A team's lanes take different
// centroids, and measure in float64 those within the row's limit. With several tiles, the whole block must call it.
__device__ inline void settle(Tile& tile, const Problem& problem, const Map& map, u32 first_row, u32 open,
                              float own_limit) {
  const u32 lane = threadIdx.x % 32, count = __popc(open), lanes = 32 >> (32 - __clz(max(count, 1u) - 1));
  const u32 team = lane >> highest_bit(lanes), member = lane & (lanes - 1);
  const u32 owner = nth_bit(open, team), row = first_row + owner;
  const float limit = __shfl_sync(ALL_LANES, own_limit, owner);
  const u32 within = limit < LARGEST_LIMIT ? __float_as_uint(limit) : ~0u;
  Row point;
  point.load(problem, map, row);
  bool wanted = team < count;
#pragma unroll
  for (int dim = 0; dim < DIMS; ++dim) wanted &= is_finite(problem.coordinate(row, dim));

  Finalists finalists;
  for (u32 first = 0; first < problem.k; first += TILE) {
    if (problem.k > TILE) load_tile(tile, problem, map, first);
    const u32 size = wanted ? min(problem.k - first, u32(TILE)) : 0;
    for (u32 place = 4 * member; place < size; place += 4 * lanes) {
      u32 close = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) close |= u32(point.square(tile, place / GROUP, place % GROUP / 4, i) <= within) << i;
      for (close &= low_bits(size - place); close; close &= close - 1)
        finalists.add(problem, row, first + place + lowest_bit(close));
    }
  }
  Nearest nearest = finalists.nearest;
  for (u32 step = 1; step < lanes; step *= 2) nearest.take(nearest.of_lane(step));
  if (team < count && !member) problem.labels[row] = nearest.index;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    assign_few_dimensions(const Stored* values, i64 batch_stride, i64 row_stride, const double* inverse_norms,
                          const Centroid* centroids, int* labels, i64 n, i64 k) {
  __shared__ Map map;
  __shared__ Tile tile;
  const u32 blocks = (u32(n) + THREADS * ROWS - 1) / (THREADS * ROWS);  // of a problem
  const Problem problem(values, batch_stride, row_stride, inverse_norms, centroids, labels, n, k, blockIdx.x / blocks);
  const u32 first_row = blockIdx.x % blocks * THREADS * ROWS + threadIdx.x;
  map.choose<THREADS, !EXACT_IN_FLOAT>(problem.centroids, problem.k);
  Row rows[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) rows[r].load(problem, map, first_row + r * THREADS);

  for (u32 first = 0; first < problem.k; first += TILE) {
    const int groups = groups_from(problem, first);
    load_tile(tile, problem, map, first);
#pragma unroll
    for (Row& row : rows) row.best_group = -1;
#pragma unroll 1
    for (int group = 0; group < groups; ++group)
#pragma unroll
      for (Row& row : rows) row.rank(tile, group);
#pragma unroll
    for (Row& row : rows)
      if (row.best_group >= 0) row.look_again(tile, first);
  }

  float limits[ROWS];
  u32 open = 0;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    limits[r] = rows[r].limit();
    if (first_row + r * THREADS >= problem.n) continue;
    if (rows[r].is_open()) open |= 1 << r;
    else problem.labels[first_row + r * THREADS] = rows[r].label;
  }
#pragma unroll 1
  for (int r = 0; r < ROWS; ++r) {
    const u32 open_lanes = __ballot_sync(ALL_LANES, open >> r & 1);
    if (problem.k > TILE ? __syncthreads_or(open_lanes) : open_lanes)
      settle(tile, problem, map, first_row / 32 * 32 + r * THREADS, open_lanes, limits[0]);
#pragma unroll
    for (int i = 1; i < ROWS; ++i) limits[i - 1] = limits[i];  // an index would move them to local memory
  }
}
