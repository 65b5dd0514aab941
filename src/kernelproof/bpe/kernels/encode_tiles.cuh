// The main kernel: split a tile, look its segments up whole, and merge the few that are not one token.
#pragma once
#include "split.cuh"

using PairRow = uint2;  // what four neighbouring pairs would become

// A segment that needs merging has three bytes or more, so the rows from `start / 3` on are its own.
constexpr int MOST_MISSES = WINDOW / 3;

struct TileMemory {
  Window window;
  Bitmap starts;
  union {
    uint4 slot_vectors[WINDOW / 8];
    u16 slots[WINDOW];
  };
  union {
    struct {
      SpanClasses classes[TILE_THREADS];
      u16 segments[WINDOW / 2];  // where those of two bytes or more start
    } lookup;
    PairRow pair_rows[MOST_MISSES];
  };
  u16 misses[MOST_MISSES];  // where the segments that need merging start
  u32 segment_count, miss_count;

  // LONG_SEGMENT stands for any greater size too.
  __device__ int segment_size(int at) const {
    const u32 later_starts = starts.from(at + 1);
    return later_starts ? __ffs(later_starts) : LONG_SEGMENT;
  }
};

// The places where no token has these two bytes side by side. They cut most other scripts into single characters.
__device__ inline u32 free_cuts(const Tables& tables, uint4 span, u32 byte_before) {
  u32 joinable = 0;
#pragma unroll
  for (int i = 0; i < SPAN; ++i) joinable |= tables.can_join(i ? byte_of(span, i - 1) : byte_before, byte_of(span, i)) << i;
  return ~joinable & 0xFFFF;
}

// Starts this thread's slots: a token for each one-byte segment, and NO_TOKEN elsewhere.
__device__ inline void fill_single_bytes(const Tables& tables, TileMemory& tile, u32 singles) {
  tile.slot_vectors[2 * threadIdx.x] = tile.slot_vectors[2 * threadIdx.x + 1] = {~0u, ~0u, ~0u, ~0u};
  for (; singles; singles &= singles - 1) {
    const int at = threadIdx.x * SPAN + lowest_bit(singles);
    tile.slots[at] = tables.byte_token(tile.window.bytes()[at]);
  }
}

// One thread merges one short segment. Ids are in merge order, so the lowest id that a pair can become goes first.
// `rows` holds those ids four to a load, since finding the lowest is most of the work.
__device__ inline void merge_short(const Tables& tables, const u8* bytes, int size, u16* slots, PairRow* rows) {
  const int pairs = size - 1;
  u16* pair_tokens = reinterpret_cast<u16*>(rows);
#pragma unroll 1
  for (int first = 0; first < pairs; first += 4) {
    u32 tokens[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = first + i;
      tokens[i] = at < pairs ? tables.byte_pair_token(bytes[at], bytes[at + 1]) : NO_TOKEN;
      if (at < pairs) slots[at] = tables.byte_token(bytes[at]);
    }
    rows[first / 4] = {tokens[0] | tokens[1] << 16, tokens[2] | tokens[3] << 16};
  }
  slots[pairs] = tables.byte_token(bytes[pairs]);

  for (u32 filled = low_bits(size);;) {
    u32 best = ~0u;  // token << 16 | place
#pragma unroll
    for (int first = 0; first < SHORT_SEGMENT; first += 4) {
      if (first >= pairs) break;
      const uint2 row = rows[first / 4];
      best = min(best, min(__byte_perm(row.x, first, 0x1054), __byte_perm(row.x, first + 1, 0x3254)));
      best = min(best, min(__byte_perm(row.y, first + 2, 0x1054), __byte_perm(row.y, first + 3, 0x3254)));
    }
    const u32 token = best >> 16, at = best & 31;
    if (token == NO_TOKEN) return;

    const u32 earlier = filled & ~(~0u << at), later = filled & ~1u << at, beyond = later & (later - 1);
    const int absorbed = lowest_bit(later), left = highest_bit(earlier);
    const PairSearch with_left = tables.start_search(earlier ? slots[left] : NO_TOKEN, token);
    const PairSearch with_right = tables.start_search(token, beyond ? slots[lowest_bit(beyond)] : NO_TOKEN);
    filled ^= 1u << absorbed;
    slots[at] = token;
    slots[absorbed] = NO_TOKEN;
    if (beyond) pair_tokens[absorbed] = NO_TOKEN;
    if (earlier) pair_tokens[left] = tables.finish(with_left).token();
    pair_tokens[at] = tables.finish(with_right).token();
  }
}

// Settles a segment that is one token, and passes on the others: short ones to this block, long ones to merge_long.
__device__ inline void look_up(const Tables& tables, TileMemory& tile, const Place& place, int at, u32* long_starts,
                               Status* status) {
  const int size = tile.segment_size(at);
  const u8* bytes = tile.window.bytes() + at;
  const u32 token = size <= WORD_BYTES ? tables.word_token(tile.window.sixteen_bytes(at), size) : NO_TOKEN;
  if (token != NO_TOKEN) {
    tile.slots[at] = token;
  } else if (size > 2 && size < LONG_SEGMENT) {
    tile.misses[atomicAdd(&tile.miss_count, 1)] = at;
  } else {
    tile.slots[at] = tables.byte_token(bytes[0]);
    if (size == 2) tile.slots[at + 1] = tables.byte_token(bytes[1]);
    if (size == LONG_SEGMENT && in_tile(at)) long_starts[atomicAdd(&status->long_segments, 1)] = place.origin + at;
  }
}

// With `exact_length`, which the transcoder leaves on the GPU, `length` is only a bound.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, 7)
encode_tiles(const Tables* __restrict__ vocabulary, const u8* text, i64 length, const u32* exact_length,
             const i64* batch_starts, i64 batch_size, i64 allowed, i64 disallowed, u16* slots, u32* counts,
             u32* long_starts, Status* status) {
  __shared__ TileMemory tile;
  const Tables& tables = *vocabulary;
  const int first = threadIdx.x * SPAN;
  const Place place(exact_length ? *exact_length : length);
  if (place.end < HALO) {
    if (threadIdx.x == 0) counts[blockIdx.x] = 0;
    return;
  }
  if (threadIdx.x == 0) tile.segment_count = tile.miss_count = 0;
  const uint4 span = load_window(tile.window, place, text, {batch_starts, batch_size});
  const Split split =
      split_window(tables, tile.window, place, span, {u32(allowed), u32(disallowed)}, tile.lookup.classes, status);

  // Cuts are optional, and ordinary English has none worth finding.
  u32 starts = split.starts;
  if (split.beyond_ascii || !starts) starts |= free_cuts(tables, span, tile.window.bytes()[first - 1]) & ~split.in_special;
  tile.starts.own_span() = starts;

  // A short segment that crosses into the tile is worked out here as well as by the block before.
  const u32 wanted = starts & ~low_bits(max(place.begin, HALO - SHORT_SEGMENT) - first) & low_bits(min(place.end, HALO + TILE) - first);
  const u32 next_starts = __shfl_down_sync(ALL_LANES, starts, 1);
  const u32 singles = wanted & ~split.in_special & (starts | (threadIdx.x % 32 < 31 ? next_starts << SPAN : 0)) >> 1;
  fill_single_bytes(tables, tile, singles);
  u32 segments = wanted & ~singles & ~split.in_special;
  for (u32 index = reserve(&tile.segment_count, __popc(segments)); segments; segments &= segments - 1)
    tile.lookup.segments[index++] = first + lowest_bit(segments);
  for (u32 specials = wanted & split.in_special; specials; specials &= specials - 1) {
    const int at = first + lowest_bit(specials);
    tile.slots[at] = tables.special_tokens[special_at(tables, tile.window, at, allowed)].id;
  }
  __syncthreads();

#pragma unroll 1
  for (u32 index = threadIdx.x; index < tile.segment_count; index += TILE_THREADS)
    look_up(tables, tile, place, tile.lookup.segments[index], long_starts, status);
  __syncthreads();

  for (u32 index = threadIdx.x; index < tile.miss_count; index += TILE_THREADS) {
    const int at = tile.misses[index];
    merge_short(tables, tile.window.bytes() + at, tile.segment_size(at), tile.slots + at, tile.pair_rows + at / 3);
  }
  __syncthreads();

  u32 tokens = 0;
  uint4* tile_slots = reinterpret_cast<uint4*>(slots + i64(blockIdx.x) * TILE);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int index = half * TILE_THREADS + threadIdx.x;
    if (index < TILE / 8) tokens += count_filled(tile_slots[index] = tile.slot_vectors[HALO / 8 + index]);
  }
  tokens = block_sums<TILE_THREADS>(tokens).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = tokens;
}
