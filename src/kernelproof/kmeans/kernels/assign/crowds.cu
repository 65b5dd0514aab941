// Ranks crowded rows again, in a frame whose origin is their anchor. fp16's error is then relative to their distance
// from it, and not to the size of the whole data set. docs/kmeans-kernels.md has the proof.
//
//   plan_crowds     a thread per anchor          cuts its crowd into tiles, if it is worth ranking
//   gather_crowds   blocks share the entries     lists each crowd's entries together
//   rank_crowds     blocks share the tiles       a warp multiplies 16 rows by 64 neighbours at a time, with mma.sync.
//                                                Both are moved to the frame and rounded as they are loaded
// Shared memory: the anchor's neighbours, and STAGE_SLICES slices of 64 of them.
#include "../../../gpu/include/mma.cuh"
#include "differences.cuh"

constexpr u32 NOT_RANKED = 1u << 31;
constexpr int WINDOW = 1024;  // slots that are screened between two looks at the list's length
constexpr int STAGES = (SLICES + 7) / 8, STAGE_SLICES = (SLICES + STAGES - 1) / STAGES;  // the last may end in zeros
constexpr float RADIUS_IN_FRAME = 4096;
// Rounding to fp16 and float32, and the sum of squares behind a half norm.
constexpr float RELATIVE_ROUNDING = 0x1p-11f + 0x1p-20f + (SLICES * SLICE) * 0x1p-25f;
static_assert(BLOCK_THREADS == 256 && CROWD_ROWS == 128);

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) plan_crowds(const Params params) {
  const Share share(params);
  const u32 anchor = share.block * BLOCK_THREADS + threadIdx.x;
  if (anchor >= params.k) return;
  const i64 index = i64(share.problem) * params.k + anchor;
  const u32 rows = u32(params.crowds[index]), pairings = params.crowds[index] >> 32;
  params.crowd_cursors[index] = NOT_RANKED;
  if (rows < CROWD_ROWS && pairings < LEAST_CROWD_PAIRINGS) return;  // only a large crowd's sum can have wrapped
  params.crowds[index] = 0;  // a crowd that was passed over stays counted, since its rows stay marked
  const u32 first = params.crowd_cursors[index] =
      atomicAdd(&params.counters[share.problem].crowded_rows[params.round], rows);
  CrowdTile* tile =
      params.crowd_tiles + atomicAdd(&params.counters->crowd_tiles[params.round], (rows + CROWD_ROWS - 1) / CROWD_ROWS);
  for (u32 done = 0; done < rows; done += CROWD_ROWS)
    *tile++ = {share.problem, anchor, first + done, min(rows - done, u32(CROWD_ROWS))};
}

// A few anchors often have most of the rows. A block counts those of one anchor for each bucket in shared memory.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) gather_crowds(const Params params) {
  constexpr int ITEMS = 8, BUCKETS = 1024;
  __shared__ u32 owners[BUCKETS], places[BUCKETS];
  const Share share(params);
  const Counters& counters = params.counters[share.problem];
  if (!counters.crowded_rows[params.round]) return;
  const i64 base = i64(share.problem) * params.n;
  u32* cursors = params.crowd_cursors + i64(share.problem) * params.k;
  for (u32 first = share.block * BLOCK_THREADS * ITEMS; first < counters.pending;
       first += share.blocks * BLOCK_THREADS * ITEMS) {
    const auto number = [&](int i) { return first + i * BLOCK_THREADS + threadIdx.x; };
    int anchors[ITEMS];
    u32 own_places[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const Pending entry = number(i) < counters.pending ? params.pending[base + number(i)] : Pending{};
      anchors[i] = entry.groups & CROWDED ? params.labels[base + entry.row] : -1;
    }
    for (int bucket = threadIdx.x; bucket < BUCKETS; bucket += BLOCK_THREADS) owners[bucket] = places[bucket] = 0;
    __syncthreads();
#pragma unroll
    for (int anchor : anchors)
      if (anchor >= 0) atomicMax(&owners[anchor % BUCKETS], u32(anchor));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (anchors[i] < 0) continue;
      const int bucket = anchors[i] % BUCKETS;
      own_places[i] =
          owners[bucket] == anchors[i] ? atomicAdd(&places[bucket], 1u) : atomicAdd(&cursors[anchors[i]], 1u);
    }
    __syncthreads();
    for (int bucket = threadIdx.x; bucket < BUCKETS; bucket += BLOCK_THREADS)
      if (places[bucket]) places[bucket] = atomicAdd(&cursors[owners[bucket]], places[bucket]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (anchors[i] < 0) continue;
      const int bucket = anchors[i] % BUCKETS;
      const u32 place = own_places[i] + (owners[bucket] == anchors[i] ? places[bucket] : 0);
      if (place < NOT_RANKED) params.list[base + place] = number(i);
    }
    __syncthreads();
  }
}

struct Shared {
  uint4 stage[STAGE_SLICES][BLOCK_THREADS];
  u32 neighbours[2 * WINDOW];
  float half_norms[64];
  u32 neighbour_count, groups, classes[2];
  int radius_squared, longest_squared;  // the bits of floats that are not negative
};

__device__ inline Shared& shared() {
  __shared__ Shared memory;
  return memory;
}

// Four neighbouring lanes share a vector, as in row_reader.cuh.
__device__ inline int first_dimension(int slice) { return slice * SLICE + threadIdx.x % 4 * RUN; }

struct Frame {
  const Centroid* origin;
  Operand scale;
  float factor, reach_squared;  // in the map's units, no centroid beyond this reach is as near to a row as the anchor

  __device__ void fit(float radius_squared) {
    const float radius = 1.001f * sqrtf(radius_squared) + 2 * underflow_error(scale);
    reach_squared = 4.04f * radius * radius;
    // The limits keep what underflowed before this factor within the error bound's `tiny`.
    const float most = sizeof(Operand) == 4 ? fminf(0x1p36f, 0x1p99f / float(scale)) : 0x1p36f;
    factor = __uint_as_float(__float_as_int(fminf(RADIUS_IN_FRAME / radius, most)) & INFINITE_BITS);
  }

  template <class T>
  __device__ Vector<float, RUN> offset(const T& vector, int slice) const {
    return difference(vector, origin, first_dimension(slice), scale);
  }

  __device__ uint4 rounded(const Vector<float, RUN>& run) const {
    const auto pair = [&](int i) { return pack_halves(run.at[i] * factor, run.at[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// One of a lane's two rows, and the candidates among that lane's scores.
struct Member {
  u32 number, row;
  Point point;
  float length_squared = 0;  // this lane's part
  float best = INFINITE;
  int winner = -1;
  u32 count = 0;
  Candidates candidates;

  __device__ void update(const float (&sums)[8][4], int half, const u32* slots, const Frame& frame) {
    RowReader measured;
    measured.length_squared = length_squared * frame.factor * frame.factor;
    measured.rounding_squared = measured.length_squared * 0x1p-22f;
    const float longest =
        1.001f * sqrtf(__uint_as_float(shared().longest_squared)) * frame.factor + 0x1p-24f * ROOT_DIMS;
    const float margin = error_bound<false>(measured, {longest, 0, RELATIVE_ROUNDING}, 0).margin;

    const auto column = [](int t) { return t / 2 * 8 + threadIdx.x % 4 * 2 + t % 2; };
    float scores[16], least = INFINITE;
#pragma unroll
    for (int t = 0; t < 16; ++t)
      least = fminf(least, scores[t] = shared().half_norms[column(t)] - sums[t / 2][2 * half + t % 2]);
    least = across<4>(least, Least());
    if (least < best - margin) count = 0, candidates = {};
    if (least < best) best = least, winner = -1;
    u32 close = 0, leading = 0;
#pragma unroll
    for (int t = 0; t < 16; ++t) close |= u32(scores[t] - best <= margin) << t, leading |= u32(scores[t] == best) << t;
    if (leading) winner = slots[column(lowest_bit(leading))];
    for (count += __popc(close); close; close &= close - 1) candidates.add(slots[column(lowest_bit(close))]);
  }

  // A row too far from its anchor for a float32 square keeps the candidates that it had.
  __device__ void store(const Params& params, u32 problem) const {
    const u32 total = across<4>(count, Sum()), slot = across<4>(winner, Greatest());
    Candidates all = {across<4>(candidates.groups, Union()), across<4>(candidates.classes, Union())};
    const bool too_far = !(row_sum(length_squared) < NO_DISTANCE);
    if (threadIdx.x % 4 || row == params.n) return;
    const i64 base = i64(problem) * params.n;
    Pending& entry = params.pending[base + number];
    if (PRUNE) params.row_bounds[base + row].lower = 0;  // nothing is known of those that it drops
    if (too_far) {
      entry.groups &= ~CROWDED;
    } else if (total == 1) {
      params.labels[base + row] = params.label_at(problem, slot), entry.groups = 0;
    } else {
      all.groups &= entry.groups, all.classes &= entry.classes;
      store_pending(params, problem, number, row, slot, all, params.round + 1 < CROWD_ROUNDS);
    }
  }
};

// Finds how far the rows lie from the anchor, and which slots any of them has as a candidate.
__device__ inline void measure(const Params& params, const CrowdTile& tile, const Frame& frame, Member (&members)[2]) {
  const i64 base = i64(tile.problem) * params.n;
  Candidates any;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Member& member = members[half];
    const u32 place = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    member.number = params.list[base + tile.first + min(place, tile.rows - 1)];
    const Pending entry = params.pending[base + member.number];
    member.row = place < tile.rows ? entry.row : params.n;
    member.point = Point(params, tile.problem, entry.row);
    any.groups |= entry.groups, any.classes |= entry.classes;
  }
#pragma unroll 4
  for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
    for (Member& member : members)
      member.length_squared = add_squares(member.length_squared, frame.offset(member.point, slice));
  float farthest = 0;
#pragma unroll
  for (const Member& member : members)
    if (const float square = row_sum(member.length_squared); square < NO_DISTANCE) farthest = fmaxf(farthest, square);
  farthest = across<32>(farthest, Greatest());
  any = {across<32>(any.groups, Union()), across<32>(any.classes, Union())};
  if (threadIdx.x % 32) return;
  atomicMax(&shared().radius_squared, __float_as_int(farthest));
  atomicOr(&shared().groups, any.groups);
  atomicOr(&shared().classes[0], u32(any.classes)), atomicOr(&shared().classes[1], u32(any.classes >> 32));
}

// Lists the window's candidates that are within reach in their first slice. An infinite norm marks a twin.
__device__ inline void screen(const Params& params, u32 problem, const Frame& frame, u32 first_slot) {
  const u32 own_class = threadIdx.x / 4;
  const bool has_class = shared().classes[own_class / 32] >> own_class % 32 & 1;
  u32 near = 0;
#pragma unroll 4
  for (int i = 0; i < WINDOW / 64; ++i) {
    const u32 slot = first_slot + 64 * i + own_class;
    const bool wanted = has_class && slot < params.k && shared().groups >> slot / 64 % GROUP_BITS & 1;
    const Centroid* centroid = wanted ? params.centroid_at(problem, slot) : frame.origin;
    near |= u32(row_sum(add_squares(0, frame.offset(centroid, 0))) <= frame.reach_squared && wanted) << i;
  }
  for (near &= 0x1111u << threadIdx.x % 4; near; near &= near - 1) {
    const u32 slot = first_slot + 64 * lowest_bit(near) + own_class;
    if (params.half_norms[i64(problem) * params.tiles * TILE + slot] < INFINITE)
      shared().neighbours[atomicAdd(&shared().neighbour_count, 1u)] = slot;
  }
}

// Against up to 64 neighbours. Those out of reach may overflow fp16, so they get zeros and an infinite norm.
__device__ inline void rank_batch(const Params& params, const CrowdTile& tile, const Frame& frame, Member (&members)[2],
                                  const u32* slots, u32 count) {
  const bool has_rows = threadIdx.x / 32 * 16 < tile.rows;
  const Centroid* centroid =
      threadIdx.x / 4 < count ? params.centroid_at(tile.problem, slots[threadIdx.x / 4]) : frame.origin;
  float sums[8][4] = {}, square = 0;
#pragma unroll 1
  for (int first = 0; first < SLICES; first += STAGE_SLICES) {
    const bool is_last = first + STAGE_SLICES >= SLICES;
#pragma unroll
    for (int i = 0; i < STAGE_SLICES; ++i) {
      const Vector<float, RUN> run = frame.offset(centroid, first + i);
      square = add_squares(square, run);
      shared().stage[i][threadIdx.x] = square <= frame.reach_squared ? frame.rounded(run) : uint4{};
    }
    if (is_last) {
      square = row_sum(square);
      const bool near = threadIdx.x / 4 < count && square <= frame.reach_squared;
      if (threadIdx.x % 4 == 0)
        shared().half_norms[threadIdx.x / 4] = near ? square * frame.factor * frame.factor / 2 : INFINITE;
      const float longest = across<32>(near ? square : 0, Greatest());
      if (threadIdx.x % 32 == 0) atomicMax(&shared().longest_squared, __float_as_int(longest));
    }
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < STAGE_SLICES && has_rows; ++i) {
      const uint4 upper = frame.rounded(frame.offset(members[0].point, first + i));
      const uint4 lower = frame.rounded(frame.offset(members[1].point, first + i));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const uint4 b = shared().stage[i][32 * j + threadIdx.x % 32];
        mma(sums[j], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma(sums[j], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
    if (is_last && has_rows)
      members[0].update(sums, 0, slots, frame), members[1].update(sums, 1, slots, frame);
    __syncthreads();
  }
}

__device__ inline void rank_tile(const Params& params, const CrowdTile& tile) {
  Shared& state = shared();
  if (threadIdx.x == 0)
    state.neighbour_count = state.groups = state.classes[0] = state.classes[1] = state.radius_squared =
        state.longest_squared = 0;
  __syncthreads();
  Frame frame = {params.centroid_at(tile.problem, tile.anchor), params.scale(tile.problem)};
  Member members[2];
  measure(params, tile, frame, members);
  __syncthreads();
  frame.fit(__uint_as_float(state.radius_squared));
#pragma unroll 1
  for (u32 first_slot = 0; first_slot < params.k; first_slot += WINDOW) {
    screen(params, tile.problem, frame, first_slot);
    __syncthreads();
    const u32 count = state.neighbour_count;
    __syncthreads();
    if (count < WINDOW && first_slot + WINDOW < params.k) continue;
    if (threadIdx.x == 0) state.neighbour_count = 0;
#pragma unroll 1
    for (u32 first = 0; first < count; first += 64)
      rank_batch(params, tile, frame, members, state.neighbours + first, count - first);
  }
  members[0].store(params, tile.problem), members[1].store(params, tile.problem);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 2) rank_crowds(const Params params) {
  const u32 count = params.counters->crowd_tiles[params.round];
  for (u32 number = blockIdx.x; number < count; number += gridDim.x)
    rank_tile(params, CrowdTile(params.crowd_tiles[number]));
}
