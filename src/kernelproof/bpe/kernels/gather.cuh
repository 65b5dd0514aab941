// Stream compaction from slots to ids.
//
// sum_tiles   An exclusive scan of the tiles' token counts. Grid: one block of SUM_THREADS (1,024), in which each warp
//             scans a contiguous range with shuffles.
// gather_ids  Grid: one block per tile. Block: one span of slots per thread. A block-wide scan compacts the codes into
//             shared memory, and after __syncthreads the block writes the ids with coalesced stores.
#pragma once
#include "tables.cuh"

// Pinned host memory, which the launcher reads after synchronizing the stream.
struct Summary {
  u64 total, length, long_segments, not_utf8, disallowed, unresolved, rewritten;
};

// One block. offsets[i] is the sum of the counts before i, for i up to and including `size`.
__device__ inline u32 sum_counts(const u32* counts, i64 size, u32* offsets) {
  const int lane = threadIdx.x % 32;
  const int each_warp = size / SUM_THREADS * 32 + 32, begin = threadIdx.x / 32 * each_warp + lane;
  u32 own = 0;
#pragma unroll 8
  for (int at = begin; at < begin + each_warp; at += 32) own += at < size ? counts[at] : 0;
  const Sums sums = block_sums<SUM_THREADS>(own);
  u32 carried = __shfl_sync(ALL_LANES, sums.before, 0);
#pragma unroll 4
  for (int step = 0; step < each_warp; step += 32) {
    const int at = begin + step;
    const u32 count = at < size ? __ldg(counts + at) : 0, inclusive = warp_inclusive_sum(count);
    if (at <= size) offsets[at] = carried + inclusive - count;
    carried += __shfl_sync(ALL_LANES, inclusive, 31);
  }
  return sums.total;
}

extern "C" __global__ void __launch_bounds__(SUM_THREADS)
sum_tiles(const u32* counts, i64 tiles, u32* offsets, i64 length, const u32* exact_length, const Status* status,
          Summary* summary) {
  const u32 total = sum_counts(counts, tiles, offsets);
  if (threadIdx.x == 0)
    *summary = {total, exact_length ? *exact_length : u64(length), status->long_segments, status->not_utf8,
               status->disallowed, status->unresolved, status->rewritten};
}

// Writes a tile's ids, and for each text that starts in the tile, where its ids do. `byte_starts`, if given, gets each
// token's offset in the text.
// The counts, not the slots, say how many: the launch can cover tiles past the text's end, and `ids` can be too short.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
gather_ids(const Tables* __restrict__ tables, const Slot* slots, const u32* offsets, const i64* batch_starts, i64 batch_size,
           i64* id_starts, int* ids, i64 capacity, i64* byte_starts) {
  __shared__ Slot packed[TILE];
  __shared__ u16 tokens_before[TILE_THREADS], filled_of[TILE_THREADS];
  const i64 origin = i64(blockIdx.x) * TILE;
  const u32 offset = offsets[blockIdx.x];
  const int count = max(min(i64(offsets[blockIdx.x + 1]), capacity) - offset, i64(0));
  uint4 own[SPAN_VECTORS];
  u32 filled = 0;
#pragma unroll
  for (int i = 0; i < SPAN_VECTORS; ++i) {
    own[i] = {EMPTY_SLOTS, EMPTY_SLOTS, EMPTY_SLOTS, EMPTY_SLOTS};
    if (threadIdx.x < TILE / SPAN) own[i] = __ldg(reinterpret_cast<const uint4*>(slots + origin) + SPAN_VECTORS * threadIdx.x + i);
  }
#pragma unroll
  for (int i = 0; i < SPAN_VECTORS; ++i) filled |= filled_slots(own[i]) << VECTOR_SLOTS * i;
  const Sums sums = block_sums<TILE_THREADS>(__popc(filled));
  Slot* next = packed + sums.before;
#pragma unroll
  for (int i = 0; i < SPAN; ++i)
    if (filled >> i & 1) *next++ = slot_of(own[i / VECTOR_SLOTS], i % VECTOR_SLOTS);
  tokens_before[threadIdx.x] = sums.before;
  filled_of[threadIdx.x] = filled;
  __syncthreads();

  int* tile_ids = ids + offset;
  for (int index = threadIdx.x; index < count; index += TILE_THREADS) tile_ids[index] = tables->id_of(packed[index]);
  if (byte_starts)
    for (u32 left = filled, index = sums.before; left && index < count; left &= left - 1)
      byte_starts[offset + index++] = origin + threadIdx.x * SPAN + lowest_bit(left);

  const Batch batch{batch_starts, batch_size};
  for (i64 index = batch.first_from(origin) + threadIdx.x; index < batch.size; index += TILE_THREADS) {
    const i64 at = batch.starts[index] - origin;
    if (at >= TILE) break;
    id_starts[index] = offset + tokens_before[at / SPAN] + __popc(filled_of[at / SPAN] & low_bits(at % SPAN));
  }
}
