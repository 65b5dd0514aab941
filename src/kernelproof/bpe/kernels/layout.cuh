// How the kernels divide the text, and what they hand to each other.
//
// A segment is a stretch of bytes that no merge leaves: a piece of GPT-2's split, or a part of one.
// Every byte has a 16-bit slot. A token sits in the slot of its first byte, and its other slots hold NO_TOKEN.
// A block fills the slots of one tile, and reads a halo on each side so that it needs nothing from other blocks.
#pragma once
#include "../../gpu/block.cuh"

constexpr int SPAN = 16;                    // bytes a thread
constexpr int WINDOW = TILE_THREADS * SPAN;  // a tile and its halos
constexpr int SHORT_SEGMENT = LONG_SEGMENT - 1;
constexpr int HALO = (WINDOW - TILE) / 2;

// A short segment that reaches the tile can follow a special token, and a piece's start depends on a few bytes more.
static_assert(HALO % SPAN == 0 && HALO >= SHORT_SEGMENT + MAX_SPECIAL_BYTES + SPAN, "the halo is too narrow");
static_assert(SHORT_SEGMENT == 32 && MAX_SPECIAL_BYTES <= SHORT_SEGMENT, "a short segment is one 32-bit mask");

static_assert(NO_TOKEN == 0xFFFF, "empty slots are all ones");

// Starts as zeros. The faults are kept inverted, so that atomicMax leaves the first one and 0 means none.
struct Status {
  u64 not_utf8;    // ~offset
  u64 disallowed;  // ~(offset << 8 | the special token's index)
  u32 long_segments;
  u32 huge_segments;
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

// One of eight 16-bit values. `index` must be known at compile time, or the vector leaves the registers.
__device__ inline u32 element(uint4 eight, int index) {
  const u32 word = index < 2 ? eight.x : index < 4 ? eight.y : index < 6 ? eight.z : eight.w;
  return index % 2 ? word >> 16 : word & 0xFFFF;
}

// One bit for each of eight slots: whether it holds a token.
__device__ inline u32 filled_slots(uint4 eight) {
  u32 filled = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) filled |= u32(element(eight, i) != NO_TOKEN) << i;
  return filled;
}

// The same, counted two slots at a time.
__device__ inline u32 count_filled(uint4 eight) {
  const auto two = [](u32 slots) { return __vminu2(~slots, 0x10001); };
  const u32 halves = two(eight.x) + two(eight.y) + two(eight.z) + two(eight.w);
  return (halves & 0xFFFF) + (halves >> 16);
}
