// The one argument of every kernel of the general assignment, and what they pass to each other.
//
// Centroids are ranked in the order of their slots, which is their own order unless the run is pruned. Slot j is in
// group j / 64 and class j % 64. Arrays have a leading dimension for the problems.
#pragma once
#include "error_bound.cuh"

constexpr int TILE = 128;                 // slots
constexpr int CHUNKS = (SLICES + 1) / 2;  // of 64 dimensions
constexpr int RUN_DIMS = (DIMS + RUN - 1) / RUN * RUN;
constexpr u32 ALL_GROUPS = (1u << GROUP_BITS) - 1, SEVERAL_GROUPS = 1u << GROUP_BITS, CROWDED = 2u << GROUP_BITS;
constexpr u32 UNLISTED = 1u << 31, UNBOUNDED = 1u << 30;  // all rows in their own order; no bounds are wanted

using Centroid = Pick<CENTROID_DTYPE == 6, float, double>::Type;

// Every pairing of these groups, modulo GROUP_BITS, and these classes is a candidate.
struct Candidates {
  u32 groups = 0;
  u64 classes = 0;

  __device__ void add(u32 slot) { groups |= 1u << slot / 64 % GROUP_BITS, classes |= 1ull << slot % 64; }
};

// A row that is not decided yet. Its label holds its anchor: the slot that scored best. Once decided, it has no groups.
struct alignas(16) Pending {
  u32 row, groups;
  u64 classes;
};

// Zero at the start of a run.
struct Counters {
  u32 pending, crowded_rows[CROWD_ROUNDS], crowd_tiles[CROWD_ROUNDS];  // the first problem counts everyone's tiles
  u32 rows_at_level[LEVELS + 1], rows_listed[LEVELS + 1];

  __device__ bool spare_little(u32 n) const { return rows_at_level[LEVELS] > n - n / 16; }
};
static_assert(sizeof(Counters) == COUNTERS_BYTES);

// Crowded rows that share an anchor.
struct alignas(16) CrowdTile {
  u32 problem, anchor, first, rows;
};

// What a pruned run keeps for the next. Zero when nothing is known.
struct History {
  u32 has_bounds, rest_runs, poor_plans;
  float drift_beyond[LEVELS + 1];  // the farthest move of a centroid that a level leaves out

  __device__ bool plans() const { return PRUNE && has_bounds && !rest_runs; }

  // Planning costs time too, so each plan that spares little is followed by a longer rest.
  __device__ void end_planning(const Counters& counters, u32 n) {
    if (plans()) poor_plans = counters.spare_little(n) ? poor_plans + 1 : 0;
    rest_runs = !plans() ? max(rest_runs, 1u) - 1 : poor_plans < 3 ? 0 : 1 << min(poor_plans - 2, 3u);
    has_bounds = 1;
  }
};
static_assert(sizeof(History) == HISTORY_BYTES);

// Distances after the affine map: at most `upper` to the row's centroid, and at least `lower` to any other.
// From planning to ranking, `lower` covers the unscored centroids alone, and `upper` is negated if the row's is one.
struct alignas(8) RowBounds {
  float upper, lower;
};

// As cuda/workspace.py packs them.
struct Params {
  const Stored* values;
  i64 batch_stride, row_stride;
  const double* inverse_norms;
  const void* centroids;
  int* labels;       // [n]
  Pending* pending;  // [n]
  u32* list;         // [n]: the rows to be ranked, and later the crowded entries of `pending`

  Counters* counters;  // this and the next three are cleared as one
  u64* crowds;         // [k]: by anchor, the crowded rows, and in the high word their candidates
  u32* twins;          // [2k]: a hash table of centroids
  float* half_norms;   // [tiles · TILE]

  Work* affine_maps;
  Bounds* bounds;
  u8* packed;
  Centroid* by_slot;   // [k, RUN_DIMS]: the centroids as given
  u32* crowd_cursors;  // [k]
  CrowdTile* crowd_tiles;

  History* histories;  // these six only if PRUNE
  int *order, *slots;  // [k]: the centroid in each slot, and the slot of each centroid
  float* drifts;       // [k]
  RowBounds* row_bounds;
  u32* extents;  // [row_tiles_per_problem]: how many tiles to rank, with the two flags above

  u32 problems, n, k, tiles;
  u32 tile_rows, row_tiles_per_problem, row_tiles;  // a row tile is what a ranking block takes at a time
  u32 layout, cleared_pieces, round;

  __device__ Work* affine(u32 problem) const { return affine_maps + i64(problem) * AFFINE_LENGTH; }
  __device__ Work scale(u32 problem) const { return affine(problem)[64 * CHUNKS]; }

  // Whether the points go to the tensor cores as they are.
  __device__ bool as_stored(u32 problem) const {
    return STORED_AS_HALVES && !COSINE && affine(problem)[64 * CHUNKS + 1];
  }

  // Past the end, the last row again.
  __device__ RowReader reader(u32 problem, u32 index, Work scale) const {
    return RowReader(values + problem * batch_stride + min(index, n - 1) * row_stride, scale,
                     inverse_norms + i64(problem) * n + min(index, n - 1));
  }

  __device__ Centroid* centroid_at(u32 problem, u32 slot) const {
    return by_slot + (i64(problem) * k + slot) * RUN_DIMS;
  }
  __device__ int label_at(u32 problem, u32 slot) const { return PRUNE ? order[i64(problem) * k + slot] : slot; }
  __device__ u32 slot_of(u32 problem, int label) const { return PRUNE ? slots[i64(problem) * k + label] : label; }
};

// Where the grid has the same number of blocks for each problem.
struct Share {
  u32 problem, block, blocks;

  __device__ Share(const Params& params) : blocks(gridDim.x / params.problems) {
    problem = blockIdx.x / blocks, block = blockIdx.x % blocks;
  }
};

__device__ inline int count_bits(u64 bits) { return __popc(u32(bits)) + __popc(u32(bits >> 32)); }

// With about four true candidates or more, a row is crowded, and counts towards its anchor's crowd.
__device__ inline void store_pending(const Params& params, u32 problem, u32 entry, u32 row, u32 anchor,
                                     Candidates candidates, bool may_crowd) {
  const int groups = __popc(candidates.groups), classes = count_bits(candidates.classes);
  const bool crowded = may_crowd && groups + classes >= CROWDED_BITS;
  const i64 base = i64(problem) * params.n;
  params.labels[base + row] = anchor;
  params.pending[base + entry] = {row, candidates.groups | (crowded ? CROWDED : 0), candidates.classes};
  if (crowded) atomicAdd(&params.crowds[i64(problem) * params.k + anchor], u64(groups * classes) << 32 | 1);
}
