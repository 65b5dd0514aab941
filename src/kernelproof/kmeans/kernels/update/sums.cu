// A segmented reduction: each cluster's Σ weight · x and Σ weight in float64, from rows sorted by label.
//
// A cluster's rows are cut into splits, counted from its own first row, and their sums are added up in a tree. So the
// order of additions depends on nothing but its members, and a cluster that kept them need not be summed again.
//
// Grid: a warp for each part, which is LANES pieces of a row, of each
//   window    a split's length of the sorted rows, from the second on. In each, at most one later split begins
//   cluster   for its first split
// The last warp to finish among the children of a tree's node adds them up.
#include "compensated.cuh"
#include "rows.cuh"

constexpr int PARTS = (PIECES + LANES - 1) / LANES;
constexpr int ROWS_AT_ONCE = 32 / LANES;
constexpr u32 CHILDREN = 32;

struct Params {
  Rows rows;
  const int* labels;                  // [B, N]
  const u32 *order, *offsets;         // [B, N] and [B, K + 1]: cluster c is order[offsets[c] : offsets[c + 1]]
  double *sums, *totals;              // [B, K, DIMS] and [B, K]
  double *split_sums, *split_totals;  // [B, windows, DIMS] and [B, windows]
  u32* arrivals;                      // [B, windows, PARTS], zero between launches
  u32 k, windows, split_bits;
  const u8* unchanged;  // [B, K]: clusters to skip, or null
};

struct PlainSum {
  struct Factor {
    double inverse_norm, weight;
  };

  double sum = 0;

  __device__ void add(Work x) { sum += widen(x); }
  __device__ void add(Work x, Factor factor) { sum += widen(x) * factor.inverse_norm * factor.weight; }
  __device__ double total() const { return sum; }
};

// A lane's piece of a sum of rows.
struct Partial {
  double sums[VECTOR] = {}, weight = 0;

  __device__ void add_up_lanes() {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] = lane_sum<LANES>(sums[i]);
    if (WEIGHTED) weight = lane_sum<LANES>(weight);
  }

  __device__ bool is_finite() const {
    bool finite = true;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) finite &= (__double_as_longlong(sums[i]) >> 52 & 0x7FF) != 0x7FF;
    return finite;
  }
};

template <class Sum, int LOADS>
__device__ inline Partial sum_rows(const Rows& rows, u32 problem, const u32* order, u32 count, int piece) {
  Sum sums[VECTOR];
  Partial partial;
  for (u32 first = threadIdx.x / LANES; first < count; first += LOADS * ROWS_AT_ONCE) {
    u32 numbers[LOADS];
    Piece pieces[LOADS];
    double weights[LOADS], inverse_norms[LOADS];
    // Beyond the end, the last row again: loads that need no branch are all in flight together.
#pragma unroll
    for (int load = 0; load < LOADS; ++load) numbers[load] = order[min(first + load * ROWS_AT_ONCE, count - 1)];
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      pieces[load] = rows.piece(problem, numbers[load], piece);
      weights[load] = WEIGHTED ? rows.weights[problem * rows.n + numbers[load]] : 1;
      inverse_norms[load] = COSINE ? rows.inverse_norms[problem * rows.n + numbers[load]] : 1;
    }
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      if (first + load * ROWS_AT_ONCE >= count) pieces[load] = {}, weights[load] = 0;
      if (WEIGHTED) partial.weight += weights[load];
      const typename Sum::Factor factor{inverse_norms[load], WEIGHTED ? weights[load] : 1};
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        if (WEIGHTED || COSINE) sums[i].add(Work(pieces[load].stored[i]), factor);
        else sums[i].add(Work(pieces[load].stored[i]));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) partial.sums[i] = sums[i].total();
  return partial;
}

// Left to itself, the compiler saves registers by keeping fewer loads in flight.
extern "C" __global__ void __launch_bounds__(32, 16) sum_clusters(const Params p) {
  const u32 part = blockIdx.x % PARTS, problem = blockIdx.x / PARTS / (p.windows + p.k);
  const u32 task = blockIdx.x / PARTS % (p.windows + p.k);
  const u32* order = p.order + problem * p.rows.n;
  const bool for_window = task < p.windows;
  const u32 label = for_window ? p.labels[problem * p.rows.n + order[(task + 1) << p.split_bits]] : task - p.windows;
  const i64 cluster = i64(problem) * p.k + label;
  if (label >= p.k || (p.unchanged && p.unchanged[cluster])) return;

  const u32 begin = p.offsets[cluster + problem], size = p.offsets[cluster + problem + 1] - begin;
  const u32 split_rows = 1u << p.split_bits, splits = (size + split_rows - 1) >> p.split_bits;
  u32 split = for_window ? task + 1 - (begin >> p.split_bits) : 0;
  if (for_window && (split == 0 || split >= splits)) return;

  // A node of the tree keeps its sum where its first split did.
  const i64 first_window = i64(problem) * p.windows + (begin >> p.split_bits) - 1;
  const bool has_piece = part * LANES + threadIdx.x % LANES < PIECES;
  const int piece = min(int(part * LANES + threadIdx.x % LANES), PIECES - 1);
  const auto sums_of = [&](u32 node) {
    return (node ? p.split_sums + (first_window + node) * DIMS : p.sums + cluster * DIMS) + piece * VECTOR;
  };
  const auto total_of = [&](u32 node) { return node ? p.split_totals + first_window + node : p.totals + cluster; };
  const auto store = [&](Partial partial) {
    partial.add_up_lanes();
    if (threadIdx.x < LANES && has_piece)
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) sums_of(split)[i] = partial.sums[i];
    if (WEIGHTED && part == 0 && threadIdx.x == 0) *total_of(split) = partial.weight;
  };
  if (!WEIGHTED && !for_window && part == 0 && threadIdx.x == 0) p.totals[cluster] = size;

  order += begin + split * split_rows;
  const u32 count = min(size - split * split_rows, split_rows);
#if COMPENSATED
  Partial partial = sum_rows<CompensatedSum, UNROLL / 2>(p.rows, problem, order, count, piece);
  if (__ballot_sync(ALL_LANES, !partial.is_finite()))
    partial = sum_rows<PlainSum, 1>(p.rows, problem, order, count, piece);
  store(partial);
#else
  store(sum_rows<PlainSum, UNROLL>(p.rows, problem, order, count, piece));
#endif

  for (u32 stride = 1; stride < splits; stride *= CHILDREN) {
    split &= ~(stride * CHILDREN - 1);
    const u32 children = min(CHILDREN, (splits - split + stride - 1) / stride);
    if (children == 1) continue;
    // No other node has the same second child, so that one's window holds the counter.
    if (!arrives_last(p.arrivals + (first_window + split + stride) * PARTS + part, children)) return;
    Partial node;
#pragma unroll 2
    for (u32 child = threadIdx.x / LANES; child < children; child += ROWS_AT_ONCE) {
      const double* sums = sums_of(split + child * stride);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) node.sums[i] += __ldcg(sums + i);
      if (WEIGHTED && part == 0) node.weight += __ldcg(total_of(split + child * stride));
    }
    __syncwarp();
    store(node);
  }
}
