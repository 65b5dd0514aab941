// Finds the rows whose label is not the one that they were last summed under, and either
//   mark_moves   marks the clusters that they left and joined, for sums.cu to sum again, or
//   apply_moves  subtracts them from the one and adds them to the other. That is only for points whose sums are exact,
//                since the order of its additions changes from run to run.
//
// Grid: a block per tile. That is runs of 32 rows from all over its problem, so that it has a fair share of the moves.
#include "marks.cuh"
#include "rows.cuh"

constexpr int ITEMS = TILE / BLOCK;
constexpr int GROUPS = BLOCK / LANES;  // each takes one row at a time
constexpr int PER_LANE = DIMS > 3 * LANES ? 4 : (DIMS + LANES - 1) / LANES;
constexpr int LOADS = sizeof(Stored) == 8 ? 2 : 4;  // rows in flight together
constexpr u32 BINS_PER_THREAD = 3, BINS = BINS_PER_THREAD * BLOCK;
constexpr u32 LEAVES = 1 << 15;  // an entry is a row's place in its tile, with this bit for the cluster that it leaves
static_assert(TILE <= LEAVES);

struct Params {
  Rows rows;
  const int* labels;      // [B, N]
  int* summed_labels;     // [B, N]
  u8* unchanged;          // [B, K]
  u32* moved;             // [B]: grows by the number of moves
  double *sums, *totals;  // [B, K, DIMS] and [B, K]
  u32 k, tiles;
  const u8* skipped;  // [B]: problems to leave alone
  u32 first;          // `summed_labels` holds nothing yet
};

// A thread has the places `item * BLOCK + threadIdx.x`.
struct Tile {
  const Params& p;
  u32 problem, number;

  __device__ u32 row(u32 place) const { return (place / 32 * p.tiles + number) * 32 + place % 32; }
  __device__ i64 index(u32 place) const { return problem * p.rows.n + row(place); }
  __device__ int label(u32 place) const { return p.labels[index(place)]; }
  __device__ int& summed_label(u32 place) const { return p.summed_labels[index(place)]; }

  // Gives -1 for no cluster. Returns a bit for each item whose summed label is out of date.
  __device__ u32 load(int (&from)[ITEMS], int (&to)[ITEMS]) const {
    u32 present = 0, differ = 0;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const u32 place = item * BLOCK + threadIdx.x, has_row = row(place) < u32(p.rows.n);
      from[item] = has_row && !p.first ? summed_label(place) : -1;
      to[item] = has_row ? label(place) : -1;
      present |= has_row << item;
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) differ |= u32(from[item] != to[item]) << item;
    return p.first ? present : differ;
  }
};

__device__ inline void count_moves(const Tile& tile, u32 stale) {
  const u32 moved = block_sums<BLOCK>(__popc(stale)).total;
  if (threadIdx.x == 0 && moved) atomicAdd(tile.p.moved + tile.problem, moved);
}

extern "C" __global__ void __launch_bounds__(BLOCK) mark_moves(const Params p) {
  const Tile tile{p, blockIdx.x / p.tiles, blockIdx.x % p.tiles};
  if (p.skipped[tile.problem]) return;
  int from[ITEMS], to[ITEMS];
  const u32 stale = tile.load(from, to);
  const Marks marks(p.unchanged + i64(tile.problem) * p.k, p.k, 0);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (stale >> item & 1) {
      marks.mark(from[item]), marks.mark(to[item]);
      tile.summed_label(item * BLOCK + threadIdx.x) = to[item];
    }
  marks.flush();
  count_moves(tile, stale);
}

// Calls `visit(bin, entry)` for each of this thread's entries.
template <class Visit>
__device__ inline void for_entries(const int (&from)[ITEMS], const int (&to)[ITEMS], Visit visit) {
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (from[item] == to[item]) continue;
    if (from[item] >= 0) visit(u32(from[item]) % BINS, item * BLOCK + threadIdx.x + LEAVES);
    if (to[item] >= 0) visit(u32(to[item]) % BINS, item * BLOCK + threadIdx.x);
  }
}

// A counting sort of the tile's entries by their clusters, modulo BINS. Returns their number.
__device__ inline u32 sort_entries(const int (&from)[ITEMS], const int (&to)[ITEMS], u16* entries) {
  __shared__ u32 bins[BINS];
  for (u32 bin = threadIdx.x; bin < BINS; bin += BLOCK) bins[bin] = 0;
  __syncthreads();
  for_entries(from, to, [&](u32 bin, u32) { atomicAdd(bins + bin, 1u); });
  __syncthreads();
  u32 count = 0;
  for (u32 bin = threadIdx.x; bin < BINS; bin += BLOCK) count += bins[bin];
  Sums places = block_sums<BLOCK>(count);
  for (u32 bin = threadIdx.x; bin < BINS; bin += BLOCK) {
    count = bins[bin];
    bins[bin] = places.before;
    places.before += count;
  }
  __syncthreads();
  for_entries(from, to, [&](u32 bin, u32 entry) { entries[atomicAdd(bins + bin, 1u)] = entry; });
  __syncthreads();
  return places.total;
}

// What consecutive entries of one cluster add to a lane's dimensions, which are LANES apart.
struct Change {
  int label = -1, members = 0;
  double sums[PER_LANE] = {};

  __device__ void apply(const Params& p, u32 problem, int first_dim) const {
    if (label < 0) return;
    const i64 cluster = i64(problem) * p.k + label;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (first_dim + i * LANES < DIMS) atomicAdd(p.sums + cluster * DIMS + first_dim + i * LANES, sums[i]);
    if (first_dim == 0 && members) atomicAdd(p.totals + cluster, double(members));
  }

  // With very few clusters, a warp's groups would all queue at the same addresses.
  __device__ void merge_groups() {
    if (__ballot_sync(ALL_LANES, label != __shfl_sync(ALL_LANES, label, 0))) return;
#pragma unroll
    for (double& sum : sums) sum = lane_sum<LANES>(sum);
    members = lane_sum<LANES>(members);
    if (threadIdx.x % 32 >= LANES) label = -1;
  }
};

// Each group takes an equal stretch of the entries, and needs atomics only where the cluster changes.
__device__ inline void apply_entries(const Tile& tile, const u16* entries, u32 count) {
  const u32 stretch = max((count + GROUPS - 1) / GROUPS, u32(LOADS));
  const u32 begin = threadIdx.x / LANES * stretch, end = min(begin + stretch, count);
#pragma unroll 1
  for (int part = 0; part < DIMS; part += PER_LANE * LANES) {
    const int first_dim = part + threadIdx.x % LANES;
    Change change;
    for (u32 first = begin; first < end; first += LOADS) {
      Stored stored[LOADS][PER_LANE];
      int labels[LOADS];
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        const u32 entry = entries[min(first + load, end - 1)], place = entry % LEAVES;
        const Stored* row = tile.p.rows.at(tile.problem, tile.row(place)) + first_dim;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) stored[load][i] = first_dim + i * LANES < DIMS ? row[i * LANES] : Stored{};
        labels[load] = (entry & LEAVES ? tile.p.summed_labels : tile.p.labels)[tile.index(place)];
      }
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        if (first + load >= end) break;
        if (labels[load] != change.label) {
          change.apply(tile.p, tile.problem, first_dim);
          change = {labels[load]};
        }
        const bool leaves = entries[first + load] & LEAVES;
        const double sign = leaves ? -1 : 1;
        change.members += leaves ? -1 : 1;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) change.sums[i] += sign * widen(Work(stored[load][i]));
      }
    }
    if constexpr (LANES < 32) change.merge_groups();
    change.apply(tile.p, tile.problem, first_dim);
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK, 1) apply_moves(const Params p) {
  __shared__ u16 entries[2 * TILE];
  const Tile tile{p, blockIdx.x / p.tiles, blockIdx.x % p.tiles};
  if (p.skipped[tile.problem]) return;
  int from[ITEMS], to[ITEMS];
  const u32 stale = tile.load(from, to);
  apply_entries(tile, entries, sort_entries(from, to, entries));
  __syncthreads();
  for (u32 items = stale; items; items &= items - 1) {
    const u32 place = lowest_bit(items) * BLOCK + threadIdx.x;
    tile.summed_label(place) = tile.label(place);
  }
  count_moves(tile, stale);
}
