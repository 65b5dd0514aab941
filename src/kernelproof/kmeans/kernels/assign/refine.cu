// Decides the pending rows by direct differences: in float32, and in float64 where that leaves a near tie.
//
// Grid: each problem's blocks stride over its pending list, whose length they read on the device. A warp takes one row
// at a time. It splits into teams, and each team measures a candidate of its own.
#include "differences.cuh"

constexpr int TEAM = DIMS <= 8 ? 1 : DIMS <= 16 ? 2 : DIMS <= 32 ? 4 : 8, TEAMS = 32 / TEAM;
constexpr int STEPS = (DIMS + TEAM * RUN - 1) / (TEAM * RUN);
constexpr float RELATIVE_ERROR = (STEPS * RUN + 16) * 0x1p-24f;
constexpr bool ANY_SCALE = DTYPE == 6 || sizeof(Centroid) == 8;

__device__ inline int first_dimension(int step) { return (step * TEAM + threadIdx.x % TEAM) * RUN; }

// Over a warp's teams.
template <class T, class Join>
__device__ inline T across_teams(T value, Join join) {
#pragma unroll
  for (int step = TEAM; step < 32; step *= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// Spells a row's pairings out, so that the teams can take them by number.
struct Pairings {
  u8 *groups, *classes;
  u32 group_count, class_count, count;

  __device__ Pairings(const Pending& entry, u32 k) {
    __shared__ u8 lists[BLOCK_THREADS / 32][32 + 64];
    const u32 lane = threadIdx.x % 32, bits = entry.groups & ALL_GROUPS, all_groups = (k + 63) / 64;
    groups = lists[threadIdx.x / 32], classes = groups + 32;
    __syncwarp();
    if (bits >> lane & 1) groups[__popc(bits & low_bits(lane))] = lane;
    for (u32 bit = lane; bit < 64; bit += 32)
      if (entry.classes >> bit & 1) classes[count_bits(entry.classes & (1ull << bit) - 1)] = bit;
    __syncwarp();
    group_count = __popc(bits), class_count = count_bits(entry.classes);
    count = class_count * (all_groups / GROUP_BITS * group_count + __popc(bits & low_bits(all_groups % GROUP_BITS)));
  }

  // This team's slot in the pass that begins at `first`. It may lie beyond the last centroid.
  __device__ u32 slot(u32 first) const {
    const u32 number = first + threadIdx.x % 32 / TEAM, group = number / class_count;
    return (group / group_count * GROUP_BITS + groups[group % group_count]) * 64 + classes[number % class_count];
  }
};

// Squares of float64 data can leave float64's range, so those in bands 0 and 2 are scaled. Band 3 is not finite.
struct Exact {
  int band = 3;
  double square = 0;
  int label = -1;

  __device__ void keep_nearer(const Exact& other) {
    if (other.band != band ? other.band < band : other.square != square ? other.square < square : other.label < label)
      *this = other;
  }
};

struct Row {
  const Params& params;
  u32 problem;
  Point point;
  Operand scale;

  __device__ const Centroid* centroid(u32 slot) const { return params.centroid_at(problem, min(slot, params.k - 1)); }

  __device__ float square_in_float(u32 slot) const {
    float sum = 0;
#pragma unroll 4
    for (int step = 0; step < STEPS; ++step)
      sum = add_squares(sum, difference(point, centroid(slot), first_dimension(step), scale));
    sum = across<TEAM>(sum, Sum());
    return slot < params.k ? fminf(sum, NO_DISTANCE) : INFINITE;
  }

  __device__ double square_in_double(u32 slot, double before, double after) const {
    double sum = 0;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      const auto x = run_of<double>(point, first_dimension(step)),
                 c = run_of<double>(centroid(slot), first_dimension(step));
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const double gap = (x.at[i] * before - c.at[i] * before) * after;
        sum += __dmul_rn(gap, gap);  // rounded first, as in the reference, so that mirror images tie
      }
    }
    return across<TEAM>(sum, Sum());
  }

  __device__ Exact exact(u32 slot) const {
    Exact found = {1, square_in_double(slot, 1, 1)};
    if (ANY_SCALE) found.band = found.square < 0x1p-900 ? 0 : is_finite(found.square) ? 1 : 2;
    if (ANY_SCALE && __ballot_sync(ALL_LANES, found.band != 1)) {
      const double scaled = square_in_double(slot, found.band ? 0x1p-600 : 1, found.band ? 1 : 0x1p600);
      if (found.band != 1) found.square = scaled;
    }
    if (!is_finite(found.square)) return {};
    found.label = params.label_at(problem, slot);
    return found;
  }

  __device__ bool finite() const {
    bool all = true;
    for (int first = threadIdx.x % 32 * RUN; first < DIMS; first += 32 * RUN)
      for (double value : run_of<double>(point, first).at) all &= is_finite(value);
    return !__ballot_sync(ALL_LANES, !all);
  }
};

// The candidates that float32 has not ruled out. They are gathered first, so that float64 keeps every team busy.
struct Shortlist {
  static constexpr int CAPACITY = 64;
  u32* slots;
  u32 count = 0;
  Exact nearest;  // of those that this team has measured

  __device__ Shortlist() {
    __shared__ u32 lists[BLOCK_THREADS / 32][CAPACITY];
    slots = lists[threadIdx.x / 32];
  }

  __device__ void add(const Row& row, u32 slot, bool wanted) {
    if (count + TEAMS > CAPACITY) measure(row);
    const u32 lanes = __ballot_sync(ALL_LANES, wanted && threadIdx.x % TEAM == 0), lane = threadIdx.x % 32;
    if (lanes >> lane & 1) slots[count + __popc(lanes & low_bits(lane))] = slot;
    count += __popc(lanes);
  }

  __device__ void measure(const Row& row) {
    __syncwarp();
    for (u32 first = 0; first < count; first += TEAMS) {
      const u32 place = first + threadIdx.x % 32 / TEAM;
      nearest.keep_nearer(row.exact(slots[min(place, count - 1)]));
    }
    count = 0;
    __syncwarp();
  }

  // The lowest on a tie, and -1 if none is finite.
  __device__ int label(const Row& row) {
    measure(row);
#pragma unroll
    for (int step = TEAM; step < 32; step *= 2)
      nearest.keep_nearer({__shfl_xor_sync(ALL_LANES, nearest.band, step),
                           __shfl_xor_sync(ALL_LANES, nearest.square, step),
                           __shfl_xor_sync(ALL_LANES, nearest.label, step)});
    return nearest.label;
  }
};

__device__ inline void decide(const Params& params, u32 problem, const Pending& entry) {
  const Row row = {params, problem, Point(params, problem, entry.row), params.scale(problem)};
  const i64 index = i64(problem) * params.n + entry.row;
  if (entry.classes == ~0ull && !row.finite()) {  // such a row has every class
    params.labels[index] = -1;
    return;
  }
  const float lower_of_others = PRUNE ? params.row_bounds[index].lower : 0;
  const Pairings pairings(entry, params.k);
  const float error = underflow_error(row.scale);
  Shortlist shortlist;
  float own_best = INFINITE, own_second = INFINITE, best = INFINITE, upper = INFINITE, limit = NO_DISTANCE;
  int own_label = -1;
  for (u32 first = 0; first < pairings.count; first += TEAMS) {
    const u32 slot = pairings.slot(first);
    const int label = params.label_at(problem, min(slot, params.k - 1));
    const float square = row.square_in_float(slot);
    if (square < own_best) own_label = label;
    own_second = fminf(own_second, fmaxf(own_best, square)), own_best = fminf(own_best, square);
    best = across_teams(own_best, Least());
    upper = best < NO_DISTANCE ? sqrtf(best) * (1 + RELATIVE_ERROR) + error : INFINITE;
    const float rival = (upper + error) * (1 + 2 * RELATIVE_ERROR);
    limit = fminf(rival * rival, NO_DISTANCE);
    shortlist.add(row, slot, square <= limit);
  }
  const u32 leader = lowest_bit(__ballot_sync(ALL_LANES, own_best == best));
  const float second = across_teams(threadIdx.x % 32 / TEAM == leader / TEAM ? own_second : own_best, Least());
  const bool leads = second > limit && best < NO_DISTANCE;
  const int label = leads ? __shfl_sync(ALL_LANES, own_label, leader) : shortlist.label(row);
  if (threadIdx.x % 32) return;
  params.labels[index] = label;
  if (!PRUNE) return;
  const float lower = leads ? sqrtf(second) * (1 - RELATIVE_ERROR) - error : 0;
  params.row_bounds[index] = {upper, fminf(lower_of_others, lower)};
}

// A warp's entries lie far apart, so that a short list is still spread over all the warps.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, sizeof(Operand) == 4 ? 3 : 2) refine(const Params params) {
  const Share share(params);
  const u32 count = params.counters[share.problem].pending, warps = share.blocks * (BLOCK_THREADS / 32);
  const Pending* pending = params.pending + i64(share.problem) * params.n;
  for (u32 first = (share.block * BLOCK_THREADS + threadIdx.x) / 32; first < count; first += 32 * warps) {
    const u32 number = first + threadIdx.x % 32 * warps;
    const Pending own = number < count ? pending[number] : Pending{};
    for (u32 lanes = __ballot_sync(ALL_LANES, own.groups); lanes; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      decide(params, share.problem,
             {__shfl_sync(ALL_LANES, own.row, lane), __shfl_sync(ALL_LANES, own.groups, lane),
              __shfl_sync(ALL_LANES, own.classes, lane)});
    }
  }
}
