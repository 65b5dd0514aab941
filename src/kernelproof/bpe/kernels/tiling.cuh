// How the kernels divide the text, and the structs that they share.
//
//   tile     The TILE bytes, nearly 4 KB, that one block encodes.
//   window   A tile and a halo on each side, so that a block needs nothing from other blocks.
//   span     The 16 bytes of the window that one thread loads, as one uint4.
//   piece    One match of the pre-tokenizer's pattern.
//   segment  A run of bytes that no merge crosses: a piece, or a part of one.
//   code     A token's number on the GPU. The merge with the lowest code goes first.
//   slot     One per byte. A token's code is in the slot of its first byte, and its other slots hold NO_TOKEN.
#pragma once
#include "../../gpu/include/block.cuh"

constexpr int SPAN = 16;                    // bytes per thread
constexpr int WINDOW = TILE_THREADS * SPAN;  // a tile and its halos
constexpr int SHORT_SEGMENT = LONG_SEGMENT - 1;
constexpr int HALO = (WINDOW - TILE) / 2;

// A short segment that reaches the tile can follow a special token, and a piece's start depends on a few bytes more.
static_assert(HALO % SPAN == 0 && HALO >= SHORT_SEGMENT + SPECIAL_BYTES + SPAN, "the halo is too narrow");
static_assert(SHORT_SEGMENT == 32, "a short segment is one 32-bit mask");

#if WIDE_CODES
using Slot = u32;
#else
using Slot = u16;
#endif
constexpr int VECTOR_SLOTS = 16 / sizeof(Slot), SPAN_VECTORS = SPAN / VECTOR_SLOTS;
constexpr u32 EMPTY_SLOTS = WIDE_CODES ? NO_TOKEN : ~0u;  // as many as fill 32 bits
constexpr u32 DROPPED = NO_TOKEN - 1;                     // a segment starts here with no token: a dropped byte, or stripped space
constexpr bool HAS_DROPPED = DROPS_BYTES || STRIPS_SPACE;

// Starts as zeros. The errors are kept inverted, so that atomicMax leaves the first one and 0 means none.
struct Status {
  u64 not_utf8;    // ~offset
  u64 disallowed;  // ~(offset << 16 | the special token's index)
  u32 long_segments;
  u32 huge_segments;
  u32 unresolved;  // some tile could not be split from its own window
  u32 rewritten;  // rewrite.cuh would change the text
};

// The byte offsets at which a batch's texts start, followed by the end of the last. Empty for a single text.
struct Batch {
  const i64* starts;
  i64 size;

  __device__ i64 first_from(i64 offset) const {
    i64 low = 0, high = size;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (__ldg(starts + middle) < offset) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// Here and below, `index` must be known at compile time, or the vector leaves the registers.
__device__ inline u32 word_of(uint4 four, int index) {
  return index < 1 ? four.x : index < 2 ? four.y : index < 3 ? four.z : four.w;
}

// One of eight 16-bit values.
__device__ inline u32 element(uint4 eight, int index) {
  const u32 word = word_of(eight, index / 2);
  return index % 2 ? word >> 16 : word & 0xFFFF;
}

__device__ inline u32 slot_of(uint4 slots, int index) { return WIDE_CODES ? word_of(slots, index) : element(slots, index); }

__device__ inline bool is_token(u32 slot) { return HAS_DROPPED ? slot < DROPPED : slot != NO_TOKEN; }

// One bit for each slot of a vector: whether it holds a token.
__device__ inline u32 filled_slots(uint4 slots) {
  u32 filled = 0;
#pragma unroll
  for (int i = 0; i < VECTOR_SLOTS; ++i) filled |= u32(is_token(slot_of(slots, i))) << i;
  return filled;
}

// The same, counted. Narrow slots go two at a time.
__device__ inline u32 count_filled(uint4 slots) {
  if (WIDE_CODES) return __popc(filled_slots(slots));
  const auto two = [](u32 both) { return __vminu2(~both & (HAS_DROPPED ? 0xFFFEFFFE : ~0u), 0x10001); };
  const u32 halves = two(slots.x) + two(slots.y) + two(slots.z) + two(slots.w);
  return (halves & 0xFFFF) + (halves >> 16);
}
