// What each row of a k-means++ subsample costs now, and would with each other row as its centre.
// `init.greedy.subsample_costs` is the reference.
//
// The rows are moved to the first, and scaled into ±1 as float32. Direct differences then err in proportion to the
// distance, and give 0 for equal rows.
#include "../../../gpu/include/ieee.cuh"
#include "reduce.cuh"

constexpr int SIDE = TILE / 4, THREADS = SIDE * SIDE, DEPTH = 16;  // DEPTH dimensions are in shared memory at a time

struct alignas(16) Four {
  float at[4];
};

struct Subsample {
  const void* values;                  // [B, size, d], float32 or float64
  const double *importance, *nearest;  // [B, size]
  double* scratch;                     // [B, parts + size]: each part's peak, then each row's cost of a unit square
  float* rows;                         // [B, size, d]
  u32 *shares, *pair_costs;            // [B, size] and [B, size, stride]. The stride is a multiple of 4
  int size, stride, d, parts, in_double;

  __device__ double* peaks(i64 problem) const { return scratch + problem * (parts + size); }
  __device__ double* rates(i64 problem) const { return peaks(problem) + parts; }

  __device__ double value(i64 at) const {
    return in_double ? ((const double*)values)[at] : ieee::widen(((const float*)values)[at]);
  }

  __device__ double moved(i64 problem, int element) const {
    return value(problem * size * d + element) - value(problem * size * d + element % d);
  }
};

// This and the next have `parts` blocks for each problem.
extern "C" __global__ void __launch_bounds__(THREADS) find_peaks(const Subsample job) {
  const int problem = blockIdx.x / job.parts, part = blockIdx.x % job.parts;
  double peak = 0;
  for (int i = part * THREADS + threadIdx.x; i < job.size * job.d; i += job.parts * THREADS)
    peak = fmax(peak, fabs(job.moved(problem, i)));
  peak = block_largest<THREADS>(peak);
  if (threadIdx.x == 0) job.peaks(problem)[part] = peak;
}

extern "C" __global__ void __launch_bounds__(THREADS) scale_subsample(const Subsample job) {
  const int problem = blockIdx.x / job.parts, part = blockIdx.x % job.parts, first = part * THREADS + threadIdx.x;
  const i64 first_row = i64(problem) * job.size;
  const double peak = block_largest<THREADS>(threadIdx.x < job.parts ? job.peaks(problem)[threadIdx.x] : 0);
  for (int i = first; i < job.size * job.d; i += job.parts * THREADS)
    job.rows[first_row * job.d + i] = ratio(job.moved(problem, i), peak);

  if (part * THREADS >= job.size) return;
  double total = 0;
  for (int row = threadIdx.x; row < job.size; row += THREADS) total += job.importance[first_row + row];
  total = block_total<THREADS>(total);
  for (int row = first; row < job.size; row += job.parts * THREADS) {
    const double share = floor(ratio(job.importance[first_row + row], total) * SUBSAMPLE_COST);
    job.shares[first_row + row] = share;
    job.rates(problem)[row] = fmin(fmax(share / job.nearest[first_row + row] * peak * peak, 0.0), 1e38);  // NaN gives 0
  }
}

// Writes rows `first_centre` and the next three, from column `first_row` on.
template <bool MIRRORED>
__device__ inline void write_costs(const float (&squares)[4][4], const double* rates, u32* costs, int first_centre,
                                   int first_row, int size, int stride) {
  if (first_row >= size) return;
  float rate[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) rate[j] = first_row + j < size ? float(rates[first_row + j]) : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto cost = [&](int j) {
      return u32(fminf((MIRRORED ? squares[j][i] : squares[i][j]) * rate[j], SUBSAMPLE_COST));
    };
    if (first_centre + i < size)
      *(uint4*)(costs + (first_centre + i) * stride + first_row) = uint4{cost(0), cost(1), cost(2), cost(3)};
  }
}

// A block for each TILE × TILE pairs of a problem, and a thread for 4 × 4. Blocks above the diagonal also write their
// mirror image, and those below it end at once.
extern "C" __global__ void __launch_bounds__(THREADS) pair_costs(const Subsample job) {
  __shared__ Four staged[2][DEPTH][SIDE + 1];
  const int size = job.size, stride = job.stride, d = job.d;
  const u32 tiles = (size + TILE - 1) / TILE;
  const int first[2] = {int(blockIdx.x / tiles % tiles * TILE), int(blockIdx.x % tiles * TILE)};
  if (first[0] > first[1]) return;
  const i64 problem = blockIdx.x / (tiles * tiles);
  const float* rows = job.rows + problem * size * d;

  // A thread stages one dimension of four rows on each side, and fetches the next while it computes.
  static_assert(THREADS == DEPTH * SIDE);
  const int high = threadIdx.x / SIDE, low = threadIdx.x % SIDE;
  Four fetched[2];
  const auto fetch = [&](int dim) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first[side] + 4 * high + i;
        fetched[side].at[i] = row < size && dim < d ? rows[row * d + dim] : 0;
      }
  };
  fetch(low);
  float squares[4][4] = {};
  for (int done = 0; done < d; done += DEPTH) {
    staged[0][low][high] = fetched[0], staged[1][low][high] = fetched[1];
    __syncthreads();
    fetch(done + DEPTH + low);
#pragma unroll
    for (int dim = 0; dim < DEPTH; ++dim) {
      const Four left = staged[0][dim][high], right = staged[1][dim][low];
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float difference = left.at[i] - right.at[j];
          squares[i][j] += difference * difference;
        }
    }
    __syncthreads();
  }
  const double* rates = job.rates(problem);
  u32* costs = job.pair_costs + problem * size * stride;
  const int left = first[0] + 4 * high, right = first[1] + 4 * low;
  write_costs<false>(squares, rates, costs, left, right, size, stride);
  if (first[0] < first[1]) write_costs<true>(squares, rates, costs, right, left, size, stride);
}
