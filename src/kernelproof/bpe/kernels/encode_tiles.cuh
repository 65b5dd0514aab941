// The main kernel: pre-tokenizes a tile, looks up each segment whole, and merges the few that are not one token.
//
// Grid           One block per tile.
// Block          TILE_THREADS (256) threads, with __launch_bounds__ for as many blocks per SM as fit, up to 7.
// Shared memory  TileMemory: the window, its slots, and two work lists.
// Phases         Separated by __syncthreads:
//                1. Load and split, one span per thread. Warp-aggregated atomics append the segments to a list.
//                2. Look up, one segment per thread. Misses go to the second list, and long segments to merge_long.cuh.
//                3. Merge, one miss per thread.
//                4. Store the slots with coalesced 16-byte writes, and block-reduce the tile's token count.
#pragma once
#include "split_dfa.cuh"
#include "merge_short.cuh"

// A segment that needs merging has three bytes or more, so the rows from `start / 3` on are its own.
constexpr int MOST_MISSES = WINDOW / 3;

// For GPT-2, seven of these just fit in 200 KB. Any more would halve the L1 cache that the tables are read through.
struct TileMemory {
  Window window;
  Bitmap starts;
  union {
    uint4 slot_vectors[WINDOW / VECTOR_SLOTS];
    Slot slots[WINDOW];
  };
  union {
    struct {
      union {
        SpanClasses classes[TILE_THREADS];
        AutomatonMemory automaton;
      };
      u16 segments[WINDOW / 2];  // where those of two bytes or more start
      Bitmap cuts;               // the starts inside a piece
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

// Per SM. Asking for more than its shared memory holds would only cost registers. The system takes 1 KB per block.
constexpr int WANTED_BLOCKS = WIDE_CODES ? 4 : SPLIT_BY_AUTOMATON ? 6 : 7;
constexpr int FITTING_BLOCKS = SHARED_PER_SM / (sizeof(TileMemory) + 1024);
constexpr int RESIDENT_BLOCKS = FITTING_BLOCKS < WANTED_BLOCKS ? FITTING_BLOCKS : WANTED_BLOCKS;

// The positions where no token has these two bytes side by side. They cut most other scripts into single characters.
__device__ inline u32 free_cuts(const Tables& tables, const Window& window) {
  const uint4 span = window.own_span();
  const u32 byte_before = window.bytes()[int(threadIdx.x) * SPAN - 1];
  u32 joinable = 0;
#pragma unroll
  for (int i = 0; i < SPAN; ++i) joinable |= tables.can_join(i ? byte_of(span, i - 1) : byte_before, byte_of(span, i)) << i;
  return ~joinable & 0xFFFF;
}

// A large vocabulary joins nearly any two bytes of Chinese, but few of the ways that two characters can meet.
__device__ inline u32 cuts_between_characters(const Tables& tables, const Window& window, u32 starts) {
  const uint4 span = window.own_span();
  u32 leads = 0, cuts = 0;
#pragma unroll
  for (int i = 0; i < SPAN; ++i) leads |= u32(byte_of(span, i) >= 0xC0) << i;
  for (leads &= ~starts; leads; leads &= leads - 1) {
    const int i = lowest_bit(leads);
    const u32 around = window.four_bytes(int(threadIdx.x) * SPAN + i - 2);
    if (around & 0x8000 && !tables.characters_can_join(around)) cuts |= 1 << i;
  }
  return cuts;
}

// Starts this thread's slots: a token for each one-byte segment, and NO_TOKEN elsewhere.
__device__ inline void fill_single_bytes(const Tables& tables, TileMemory& tile, u32 singles) {
#pragma unroll
  for (int i = 0; i < SPAN_VECTORS; ++i)
    tile.slot_vectors[SPAN_VECTORS * threadIdx.x + i] = {EMPTY_SLOTS, EMPTY_SLOTS, EMPTY_SLOTS, EMPTY_SLOTS};
  for (; singles; singles &= singles - 1) {
    const int at = threadIdx.x * SPAN + lowest_bit(singles);
    tile.slots[at] = tables.byte_token(tile.window.bytes()[at]);
  }
}

// The token that a segment is, or NO_TOKEN.
__device__ inline u32 whole_token(const Tables& tables, const TileMemory& tile, int at, int size) {
  u32 token = NO_TOKEN;
  if (size <= WORD_BYTES) token = tables.word_token(tile.window.sixteen_bytes(at), size);
  else if (LONG_WORD_BITS && size < LONG_SEGMENT)
    token = tables.long_word_token(tile.window.sixteen_bytes(at), tile.window.sixteen_bytes(at + 16), size);
  const bool needs_whole_piece = WHOLE_ONLY_TOKENS && token >= __ldg(&tables.first_whole_only);
  return needs_whole_piece && (tile.lookup.cuts.from(at) | tile.lookup.cuts.from(at + size)) & 1 ? NO_TOKEN : token;
}

// Finishes a segment that is one token, and passes on the others: short ones to this block, long ones to merge_long.
__device__ inline void look_up(const Tables& tables, TileMemory& tile, const WindowBounds& bounds, int at, u32* long_starts,
                               Status* status) {
  const int size = tile.segment_size(at);
  const u8* bytes = tile.window.bytes() + at;
  const u32 token = whole_token(tables, tile, at, size);
  if (token != NO_TOKEN) {
    tile.slots[at] = token;
  } else if (size > 2 && size < LONG_SEGMENT) {
    tile.misses[atomicAdd(&tile.miss_count, 1)] = at;
  } else if (size <= 2) {
    const u32 first = tile.slots[at] = tables.byte_token(bytes[0]);
    if (size == 2) tile.slots[DROPS_BYTES && first == DROPPED ? at : at + 1] = tables.byte_token(bytes[1]);
  } else {
    tile.slots[at] = 0;  // any token will do, to mark the segment's start
    if (in_tile(at)) long_starts[atomicAdd(&status->long_segments, 1)] = bounds.origin + at;
  }
}

// With `exact_length`, which the transcoder leaves on the GPU, `length` is only a bound.
// With `entry_states`, this is the second launch, for the tiles that the first left unresolved.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT_BLOCKS)
encode_tiles(const Tables* __restrict__ vocabulary, const u8* text, i64 length, const u32* exact_length,
             const i64* batch_starts, i64 batch_size, const u8* rules, const Marks* marks, i64 may_cut, Slot* slots, u32* counts,
             u32* long_starts, Status* status, BoundaryStates* boundaries, const BoundaryStates* entry_states) {
  __shared__ TileMemory tile;
  const Tables& tables = *vocabulary;
  const int first = threadIdx.x * SPAN;
  if (SPLIT_BY_AUTOMATON && entry_states && !boundaries[blockIdx.x].unresolved) return;
  const WindowBounds bounds(exact_length ? *exact_length : length);
  if (bounds.end < HALO) {
    if (threadIdx.x == 0) counts[blockIdx.x] = 0;
    return;
  }
  if (threadIdx.x == 0) tile.segment_count = tile.miss_count = 0;
  const uint4 span = load_window(tile.window, bounds, text, {batch_starts, batch_size});
  const AddedTokens added{rules, marks};
  const Split split = UNSPLIT ? split_nowhere(tables, tile.window, bounds, span, added, status) : SPLIT_BY_AUTOMATON
                          ? split_by_automaton(tables, tile.window, bounds, span, added, tile.lookup.automaton,
                                               entry_states ? entry_states + blockIdx.x : nullptr,
                                               boundaries[blockIdx.x], status)
                          : split_window(tables, tile.window, bounds, span, added, tile.lookup.classes, status);
  if (split.unresolved) {
    if (threadIdx.x == 0) counts[blockIdx.x] = 0, status->unresolved = true;
    return;
  }

  // Cuts are optional, and ordinary English that has been split has none worth finding.
  u32 starts = split.starts;
  if ((UNSPLIT || split.beyond_ascii || !starts) && (may_cut || !DROPS_BYTES))
    starts |= free_cuts(tables, tile.window) & ~split.in_special;
  if (CUTS_CHARACTERS && split.beyond_ascii)
    starts |= cuts_between_characters(tables, tile.window, starts | split.in_special);
  tile.starts.own_span() = starts;
  if (WHOLE_ONLY_TOKENS) tile.lookup.cuts.own_span() = starts & ~split.starts;

  // A short segment that crosses into the tile is worked out here as well as by the block before.
  const u32 wanted = starts & own_bytes_between(max(bounds.begin, HALO - SHORT_SEGMENT), min(bounds.end, HALO + TILE));
  const u32 next_starts = __shfl_down_sync(ALL_LANES, starts, 1);
  const u32 singles = wanted & ~split.in_special & (starts | (threadIdx.x % 32 < 31 ? next_starts << SPAN : 0)) >> 1;
  fill_single_bytes(tables, tile, singles);
  u32 segments = wanted & ~singles & ~split.in_special;
  for (u32 index = reserve(&tile.segment_count, __popc(segments)); segments; segments &= segments - 1)
    tile.lookup.segments[index++] = first + lowest_bit(segments);
  for (u32 specials = wanted & split.in_special; specials; specials &= specials - 1) {
    const int at = first + lowest_bit(specials);
    tile.slots[at] = special_slot(tables, tile.window, bounds, at, added, slots);
  }
  __syncthreads();

#pragma unroll 1
  for (u32 index = threadIdx.x; index < tile.segment_count; index += TILE_THREADS)
    look_up(tables, tile, bounds, tile.lookup.segments[index], long_starts, status);
  __syncthreads();

  for (u32 index = threadIdx.x; index < tile.miss_count; index += TILE_THREADS) {
    const int at = tile.misses[index], size = tile.segment_size(at);
    u8* bytes = tile.window.bytes() + at;
    merge_short(tables, bytes, DROPS_BYTES ? drop_bytes(tables, bytes, size) : size, tile.slots + at, tile.pair_rows + at / 3);
  }
  __syncthreads();

  u32 tokens = 0;
  uint4* tile_slots = reinterpret_cast<uint4*>(slots + i64(blockIdx.x) * TILE);
#pragma unroll
  for (int part = 0; part < SPAN_VECTORS; ++part) {
    const int index = part * TILE_THREADS + threadIdx.x;
    if (index < TILE / VECTOR_SLOTS) tokens += count_filled(tile_slots[index] = tile.slot_vectors[HALO / VECTOR_SLOTS + index]);
  }
  tokens = block_sums<TILE_THREADS>(tokens).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = tokens;
}
