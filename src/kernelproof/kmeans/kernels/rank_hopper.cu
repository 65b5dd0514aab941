// Ranks every centroid for every point in fp16, on Hopper. rank.py does the same on other cards.
//
// Blocks are persistent. One producer thread streams the packed centroids through a ring, and each of CONSUMERS warp
// groups holds 64 points: while one is reducing its scores or fetching new points, the others have the tensor cores.
#include "../../gpu/include/pipeline.cuh"
#include "contest.cuh"

constexpr int TILE = 128;  // centroids
constexpr int BLOCK_ROWS = 64 * CONSUMERS;
constexpr int CHUNKS = (SLICES + 1) / 2;  // of 64 dimensions; a slot holds one chunk of one tile
constexpr int SLOT_BYTES = TILE * OPERAND_ROW_BYTES, POINTS_CHUNK_BYTES = 64 * OPERAND_ROW_BYTES;
constexpr int SHARED_CHUNKS = (SLICES - REGISTER_SLICES + 1) / 2;  // the dimensions that do not fit in registers
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 240;
static_assert(!SHARED_CHUNKS || REGISTER_SLICES % 2 == 0);

struct Shared {
  u8 operands[SLOTS * SLOT_BYTES + CONSUMERS * SHARED_CHUNKS * POINTS_CHUNK_BYTES];
  Vector<float, 4> half_norms[SLOTS][TILE / 4];  // comes with a tile's first chunk
  Pipeline<SLOTS> pipeline;

  __device__ u8* centroids(u32 slot) { return operands + slot * SLOT_BYTES; }
  __device__ u8* points(int consumer) { return centroids(SLOTS) + consumer * SHARED_CHUNKS * POINTS_CHUNK_BYTES; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Held = u32[2 * REGISTER_SLICES][4];  // a warp group's points, as the left operand of each product

struct Job {
  const Stored* values;
  i64 batch_stride, row_stride;
  const double* inverse_norms;
  const Work* frames;
  const Extent* extents;
  const u8* packed;
  const float* half_norms;
  int* labels;
  u32 *pending_counts, *pending_rows;
  u64* pending_classes;
  u32 n, tiles, pieces_per_problem, pieces, blocks;  // a piece is BLOCK_ROWS rows

  __device__ const Stored* row(u32 problem, u32 index) const {
    return values + problem * batch_stride + min(index, n - 1) * row_stride;
  }
};

__device__ inline void produce(const Job& job, Shared& shared) {
  Pipeline<SLOTS>::State state;
  for (u32 piece = blockIdx.x; piece < job.pieces; piece += job.blocks) {
    const i64 first_tile = i64(piece / job.pieces_per_problem) * job.tiles;
    const u8* packed = job.packed + first_tile * CHUNKS * SLOT_BYTES;
    const float* half_norms = job.half_norms + first_tile * TILE;
#pragma unroll 1
    for (u32 chunk = 0; chunk < job.tiles * CHUNKS; ++chunk, packed += SLOT_BYTES, state.advance()) {
      const int norm_bytes = chunk % CHUNKS ? 0 : TILE * sizeof(float);
      u64* filled = shared.pipeline.producer_acquire(state, SLOT_BYTES + norm_bytes);
      tma_bulk_load(shared.centroids(state.stage), packed, SLOT_BYTES, filled);
      if (norm_bytes)
        tma_bulk_load(shared.half_norms[state.stage], half_norms + chunk / CHUNKS * TILE, norm_bytes, filled);
    }
  }
}

// A thread serves two rows, eight apart. This is the first, counted within the piece.
__device__ inline u32 own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// The instruction wants a lane's dimensions scattered over the slice. They stay consecutive, which loads faster,
// and `pack_centroids` permutes the centroids' dimensions to match.
template <bool AS_STORED>
__device__ inline void read_rows(RowReader (&readers)[2], const Work* frame, Held& held, u8* overflow) {
#pragma unroll
  for (int slice = SLICES - 1; slice >= 0; --slice)  // backwards, while registers are free to hold loads
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[RUN / 2];
      readers[half].read<AS_STORED>(slice * SLICE + threadIdx.x % 4 * RUN, (slice + 1) * SLICE > DIMS, frame, pairs);
#pragma unroll
      for (int i = 0; i < RUN / 2; ++i) {
        if (slice < REGISTER_SLICES) {
          held[2 * slice + i / 2][2 * (i % 2) + half] = pairs[i];
        } else {
          u8* chunk = overflow + (slice - REGISTER_SLICES) / 2 * POINTS_CHUNK_BYTES;
          ((u32*)(chunk + swizzled(own_row() % 64 + 8 * half, slice % 2 * 4 + i)))[threadIdx.x % 4] = pairs[i];
        }
      }
    }
}

__device__ inline void load_points(const Job& job, u32 problem, u32 row, Held& held, u8* overflow,
                                   Contest (&contests)[2]) {
  const Work* frame = job.frames + i64(problem) * FRAME_LENGTH;
  const Work scale = frame[64 * CHUNKS], is_identity = frame[64 * CHUNKS + 1];
  const Extent extent = job.extents[problem];
  const auto reader = [&](u32 index) {
    return RowReader(job.row(problem, index), scale, job.inverse_norms + i64(problem) * job.n + min(index, job.n - 1));
  };
  RowReader readers[2] = {reader(row), reader(row + 8)};
  if (SHARED_CHUNKS) sync_warpgroup();
  if (STORED_AS_HALVES && !COSINE && is_identity) read_rows<true>(readers, frame, held, overflow);
  else read_rows<false>(readers, frame, held, overflow);
  if (SHARED_CHUNKS) fence_proxy_async(), sync_warpgroup();
#pragma unroll
  for (int half = 0; half < 2; ++half) contests[half].open(readers[half], extent, scale);
}

// score = |w|²/2 + lift - u·w. The centroids are packed negated, so the tensor cores finish the whole sum.
__device__ inline void score_tile(Shared& shared, Pipeline<SLOTS>::State& state, const Held& held, const u8* overflow,
                                  const Contest (&contests)[2], float (&sums)[64]) {
  u32 previous_slot = 0;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    shared.pipeline.consumer_wait(state);
    if (chunk == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Vector<float, 4> norms = shared.half_norms[state.stage][4 * i + threadIdx.x % 4];
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[8 * i + j] = norms.at[j / 4 * 2 + j % 2] + contests[j / 2 % 2].lift;
      }
    }
    wgmma_fence(sums);
#pragma unroll
    for (int step = 4 * chunk; step < min(4 * chunk + 4, 2 * SLICES); ++step) {
      const u8* centroids = shared.centroids(state.stage) + step % 4 * 32;
      const int overflow_byte = (chunk - REGISTER_SLICES / 2) * POINTS_CHUNK_BYTES + step % 4 * 32;
      if (step < 2 * REGISTER_SLICES) wgmma_rs(sums, held[step], centroids);
      else wgmma_ss(sums, overflow + overflow_byte, centroids);
    }
    wgmma_commit();
    if (chunk > 0) wgmma_wait_previous(), shared.pipeline.consumer_release(previous_slot);
    previous_slot = state.stage;
    state.advance();
  }
  wgmma_wait_all(sums);
  shared.pipeline.consumer_release(previous_slot);
}

// An uncertain row joins the problem's pending list, and its label holds its groups until `refine` settles it.
__device__ inline void record(const Job& job, u32 problem, u32 row, const Contest& contest) {
  const i64 base = i64(problem) * job.n;
  const u32 lane = threadIdx.x % 32, close = contest.close_classes() & (row < job.n ? ~0u : 0);
  const u32 rivals = __ballot_sync(ALL_LANES, close) & 0xFu << lane / 4 * 4 & ~(1u << lane);
  const bool doubt = close && (rivals || close & (close - 1) || contest.close_groups & SEVERAL_GROUPS);
  if (close && !doubt) {
    const int t = highest_bit(close);
    job.labels[base + row] = 64 * contest.best_group + 16 * (t / 4) + 4 * (lane % 4) + t % 4;
  }
  const u32 doubters = __ballot_sync(ALL_LANES, doubt);
  if (!doubters) return;
  u64 all_classes = Contest::among_all(close);
  u32 groups = contest.unbounded() ? ALL_GROUPS : close ? contest.close_groups & ALL_GROUPS : 0;
#pragma unroll
  for (int step = 1; step < 4; step *= 2) {
    all_classes |= __shfl_xor_sync(ALL_LANES, all_classes, step);
    groups |= __shfl_xor_sync(ALL_LANES, groups, step);
  }
  if (lane % 4 || !(doubters >> lane & 0xF)) return;
  const i64 entry = base + atomicAdd(&job.pending_counts[problem], 1u);
  job.labels[base + row] = groups;
  job.pending_rows[entry] = row;
  job.pending_classes[entry] = all_classes;
}

__device__ inline void consume(const Job& job, Shared& shared) {
  u8* overflow = shared.points(__shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0));
  Pipeline<SLOTS>::State state;
  for (u32 piece = blockIdx.x; piece < job.pieces; piece += job.blocks) {
    const u32 problem = piece / job.pieces_per_problem, row = piece % job.pieces_per_problem * BLOCK_ROWS + own_row();
    Held held;
    Contest contests[2];
    load_points(job, problem, row, held, overflow, contests);
#pragma unroll 1
    for (u32 group = 0, bit = 1; group < 2 * job.tiles; group += 2) {
      float sums[64];
      score_tile(shared, state, held, overflow, contests, sums);
#pragma unroll
      for (int half = 0; half < 2; ++half) contests[half].take(sums, half, group, bit);
      bit = bit << 2 == SEVERAL_GROUPS ? 1 : bit << 2;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) record(job, problem, row + 8 * half, contests[half]);
  }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP * (CONSUMERS + 1), 1)
    rank(const Stored* values, i64 batch_stride, i64 row_stride, const double* inverse_norms, const Work* frames,
         const Extent* extents, const u8* packed, const float* half_norms, int* labels, u32* pending_counts,
         u32* pending_rows, u64* pending_classes, i64 n, i64 tiles, i64 pieces_per_problem, i64 pieces, i64 blocks) {
  const Job job{values, batch_stride, row_stride, inverse_norms, frames, extents, packed, half_norms, labels,
                pending_counts, pending_rows, pending_classes, u32(n), u32(tiles), u32(pieces_per_problem),
                u32(pieces), u32(blocks)};
  Shared& shared = *(Shared*)dynamic_shared();
  shared.pipeline.init(WARPGROUP * CONSUMERS);
  if (threadIdx.x / WARPGROUP == CONSUMERS) {
    if (CONSUMERS > 1) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (threadIdx.x % WARPGROUP == 0) produce(job, shared);
  } else {
    if (CONSUMERS > 1) setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(job, shared);
  }
}
