// A block's window in shared memory: its bytes, and bitmaps of the edges that no piece may cross.
//
// Each thread loads its span with one coalesced 16-byte streaming load, or byte by byte if it is unaligned or at an end
// of the text. load_window calls __syncthreads, so the whole block must call it.
#pragma once
#include "tiling.cuh"
#include "tables.cuh"

// One bit for each byte of the window, with a spare word at each end.
struct Bitmap {
  static constexpr int WORDS = WINDOW / 32 + 2;
  union {
    u32 words[WORDS];
    u16 spans[2 * WORDS];
  };

  __device__ u32 from(int at) const { return __funnelshift_r(words[at + 32 >> 5], words[at + 64 >> 5], at); }
  __device__ void set(int at) { atomicOr(words + (at + 32 >> 5), 1u << (at & 31)); }
  __device__ u16& own_span() { return spans[2 + threadIdx.x]; }
};

struct Window {
  union {
    uint4 spans[TILE_THREADS + 3];  // spare at the ends, where reads can run over
    u32 words[4 * (TILE_THREADS + 3)];
  };
  Bitmap text_edges;     // a text starts or ends here
  Bitmap special_edges;  // an allowed special token starts or ends here
  Bitmap in_special;

  __device__ const u8* bytes() const { return reinterpret_cast<const u8*>(spans + 1); }
  __device__ u8* bytes() { return reinterpret_cast<u8*>(spans + 1); }

  // Loading it again is cheaper than keeping it in registers through the split.
  __device__ uint4 own_span() const { return spans[threadIdx.x + 1]; }

  __device__ u32 four_bytes(int at) const { return __funnelshift_r(words[(at >> 2) + 4], words[(at >> 2) + 5], 8 * at); }

  __device__ uint4 sixteen_bytes(int at) const {
    const u32* word = words + (at >> 2) + 4;
    const auto shifted = [=](int i) { return __funnelshift_r(word[i], word[i + 1], 8 * at); };
    return {shifted(0), shifted(1), shifted(2), shifted(3)};
  }
};

// Where this block's window lies in the text.
struct WindowBounds {
  i64 origin;      // the offset of the window's first byte; negative for the first tile
  int begin, end;  // the part of the window that holds text

  __device__ explicit WindowBounds(i64 length) : origin(i64(blockIdx.x) * TILE - HALO) {
    begin = origin < 0 ? -origin : 0;
    end = min(length - origin, i64(WINDOW));
  }
};

__device__ inline bool in_tile(int at) { return at >= HALO && at < HALO + TILE; }

// A mask over this thread's bytes: those from `begin` up to `end` of the window.
__device__ inline u32 own_bytes_between(int begin, int end) {
  const int first = threadIdx.x * SPAN;
  return ~low_bits(begin - first) & low_bits(min(end - first, SPAN));
}

__device__ inline u32 byte_of(uint4 span, int index) { return __byte_perm(word_of(span, index / 4), 0, 0x4440 + index % 4); }

// The bytes from `begin` up to `end` of the 16 at `source`, and zeros around them.
__device__ inline uint4 load_span(const u8* source, int begin, int end) {
  if (begin <= 0 && end >= SPAN && reinterpret_cast<u64>(source) % 16 == 0) return __ldcs(reinterpret_cast<const uint4*>(source));
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < SPAN; ++i)
    if (i >= begin && i < end) words[i / 4] |= u32(source[i]) << 8 * (i % 4);
  return {words[0], words[1], words[2], words[3]};
}

// Fills the window and returns this thread's bytes. Whatever lies outside the text reads as zeros.
__device__ inline uint4 load_window(Window& window, const WindowBounds& bounds, const u8* text, Batch batch) {
  const int at = threadIdx.x * SPAN;
  const uint4 span = load_span(text + bounds.origin + at, bounds.begin - at, bounds.end - at);
  window.spans[threadIdx.x + 1] = span;

  if (threadIdx.x < Bitmap::WORDS) {
    const int first = 32 * threadIdx.x - 32;
    const auto bit = [first](int edge) { return u32(edge - first) < 32 ? 1u << (edge - first) : 0u; };
    window.text_edges.words[threadIdx.x] = bit(bounds.begin) | bit(bounds.end);
    window.special_edges.words[threadIdx.x] = window.in_special.words[threadIdx.x] = 0;
  }
  __syncthreads();
  if (batch.size) {
    for (i64 index = batch.first_from(bounds.origin) + threadIdx.x; index < batch.size; index += TILE_THREADS) {
      const i64 start = batch.starts[index] - bounds.origin;
      if (start >= WINDOW) break;
      window.text_edges.set(start);
    }
    __syncthreads();
  }
  return span;
}
