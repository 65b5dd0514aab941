// From the clusters' sums to their centres. A cluster without weight keeps its own.
//   divide_sums   for a single update. A thread per element
//   move_centres  for Lloyd's loop: in place, and with a report to the host. It has `blocks` for each problem, in which
//                 each LANES lanes take one cluster at a time
#include "warp.cuh"

#if CENTRES_IN_DOUBLE
using Centre = double;
__device__ inline Centre rounded(double value) { return value; }
#else
using Centre = float;
__device__ inline Centre rounded(double value) { return ieee::narrow(value); }
#endif

constexpr int CLUSTERS_AT_ONCE = BLOCK / LANES;
constexpr double LEAST_NORMAL = 0x1p-1022;

extern "C" __global__ void __launch_bounds__(BLOCK)
    divide_sums(const double* sums, const double* totals, const Centre* centroids, Centre* means, i64 count) {
  const i64 index = i64(blockIdx.x) * BLOCK + threadIdx.x;
  if (index >= count) return;
  const double total = totals[index / DIMS];
  means[index] = total > 0 ? rounded(sums[index] / total) : centroids[index];
}

struct Report {
  double shift, empty_clusters, moved_rows, moved_centres;
};

struct Movement {
  double shift;  // summed and squared
  u32 centres;

  __device__ void add(Movement other) { shift += other.shift, centres += other.centres; }
  __device__ Movement of_warp() const { return {lane_sum(shift), warp_sum(centres)}; }
};

struct Params {
  const double *sums, *totals;  // [B, K, DIMS] and [B, K]
  Centre* centroids;            // [B, K, DIMS]
  u8* unchanged;                // [B, K], and
  u32* moved;                   // [B]: of moves.cu. Both are reset for its next run
  Movement* block_movements;    // [B, blocks]
  u32* arrivals;                // [B], zero between launches
  Report* reports;              // [B], on the host
  u32 k, blocks;
  const u8* skipped;     // [B]: problems to leave alone
  u32 wait_for_empties;  // a problem with an empty cluster keeps its centres, so that the host can relocate it first
};

// A new centre is sums × scale / divisor. There is none if the divisor is not above zero.
struct Quotient {
  double scale, divisor;
};

// The cosine metric's. The scale is a power of two that keeps the squares in range; opposite points can cancel.
__device__ inline Quotient to_unit_length(const double* sums) {
  double peak = LEAST_NORMAL, square = 0;
  for (int dim = threadIdx.x % LANES; dim < DIMS; dim += LANES) peak = max(peak, fabs(sums[dim]));
  const double scale = 1 / __longlong_as_double(__double_as_longlong(lane_max<LANES>(peak)) >> 52 << 52);
  for (int dim = threadIdx.x % LANES; dim < DIMS; dim += LANES) square += sums[dim] * scale * (sums[dim] * scale);
  return {scale, sqrt(lane_sum<1, LANES>(square))};
}

// Returns this lane's share of the squared shift. A move counts even if its square underflows.
__device__ inline double move_centre(const double* sums, Quotient quotient, Centre* centre) {
  constexpr int LOADS = DIMS > 3 * LANES ? 4 : 1;
  double shift = 0;
  for (int first = threadIdx.x % LANES; first < DIMS; first += LOADS * LANES) {
    double found[LOADS];
    Centre old[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const int dim = min(first + load * LANES, DIMS - 1);
      found[load] = sums[dim];
      if (first + load * LANES < DIMS) old[load] = centre[dim];
    }
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      if (first + load * LANES >= DIMS) break;
      const Centre mean = rounded(found[load] * quotient.scale / quotient.divisor);
      const double step = widen(mean) - widen(old[load]), square = step * step;
      centre[first + load * LANES] = mean;
      if (step != 0) shift += square < LEAST_NORMAL ? LEAST_NORMAL : square;
    }
  }
  return shift;
}

extern "C" __global__ void __launch_bounds__(BLOCK, MEANS_BLOCKS_PER_SM) move_centres(const Params p) {
  __shared__ Movement warp_movements[BLOCK / 32];
  const u32 problem = blockIdx.x / p.blocks;
  if (p.skipped[problem]) return;
  const i64 base = i64(problem) * p.k;
  u32 empties = 0;
#pragma unroll 8
  for (u32 label = threadIdx.x; label < p.k; label += BLOCK) empties += !__double_as_longlong(p.totals[base + label]);
  empties = block_sums<BLOCK>(empties).total;

  Movement movement = {};
  for (u32 first = blockIdx.x % p.blocks * CLUSTERS_AT_ONCE; first < p.k; first += p.blocks * CLUSTERS_AT_ONCE) {
    const u32 label = first + threadIdx.x / LANES;
    const i64 cluster = base + min(label, p.k - 1);
    const double* sums = p.sums + cluster * DIMS;
    const Quotient quotient = COSINE ? to_unit_length(sums) : Quotient{1, p.totals[cluster]};
    const bool moves = label < p.k && quotient.divisor > 0 && !(empties && p.wait_for_empties);
    const double shift = lane_sum<1, LANES>(moves ? move_centre(sums, quotient, p.centroids + cluster * DIMS) : 0);
    if (label < p.k && threadIdx.x % LANES == 0) {
      movement.add({shift, shift != 0});
      p.unchanged[cluster] = 1;
    }
  }

  movement = movement.of_warp();
  if (threadIdx.x % 32 == 0) warp_movements[threadIdx.x / 32] = movement;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  movement = (threadIdx.x < BLOCK / 32 ? warp_movements[threadIdx.x] : Movement{}).of_warp();
  if (p.blocks > 1) {
    if (threadIdx.x == 0) p.block_movements[blockIdx.x] = movement;
    if (!arrives_last(p.arrivals + problem, p.blocks)) return;
    const Movement* blocks = p.block_movements + problem * p.blocks;
    movement = {};
#pragma unroll 8
    for (u32 block = threadIdx.x; block < p.blocks; block += 32)
      movement.add({__ldcg(&blocks[block].shift), __ldcg(&blocks[block].centres)});
    movement = movement.of_warp();
  }
  if (threadIdx.x == 0) {
    p.reports[problem] = {movement.shift, double(empties), double(p.moved[problem]), double(movement.centres)};
    p.moved[problem] = 0;
  }
}
