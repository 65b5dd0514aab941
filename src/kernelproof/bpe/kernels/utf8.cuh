// Device functions that decode, validate and encode UTF-8. Each thread works alone, with no barrier.
#pragma once
#include "window.cuh"

struct Character {
  u32 code_point;
  int size;  // 0 if the bytes are not UTF-8
};

// `bytes` starts with a byte of 0xC0 or more.
__device__ inline Character decode(u32 bytes) {
  const int size = min(__clz(~(bytes << 24)), 5);
  const u32 payload = (bytes & 0x7F >> size) << 18 | (bytes << 4 & 0x3F000) | (bytes >> 10 & 0xFC0) | (bytes >> 24 & 0x3F);
  const u32 code_point = payload >> 6 * (4 - min(size, 4));
  const bool complete = !((bytes ^ 0x80808000) & 0xC0C0C000 & low_bits(8 * size));
  const bool shortest = code_point >= (size == 2 ? 0x80 : size == 3 ? 0x800 : 0x10000);
  const bool valid = size <= 4 && complete && shortest && code_point < CODE_POINTS && code_point >> 11 != 0xD800 >> 11;
  return valid ? Character{code_point, size} : Character{0, 0};
}

// A text in global memory, from `at` on. Bad UTF-8, which encode_tiles reports, reads as one NUL for each byte.
struct Cursor {
  const u8* text;
  i64 at, end;

  __device__ Character peek() const {
    if (at >= end) return {0, 0};
    u32 bytes = text[at];
    if (bytes < 0x80) return {bytes, 1};
    for (int i = 1; i < 4 && at + i < end; ++i) bytes |= u32(text[at + i]) << 8 * i;
    const Character character = (bytes & 0xFF) >= 0xC0 ? decode(bytes) : Character{0, 0};
    return character.size ? character : Character{0, 1};
  }

  __device__ u32 next() {
    const Character character = peek();
    at += character.size;
    return character.code_point;
  }
};

__device__ inline int utf8_size(u32 code_point) {
  return 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
}

// Returns where the character's bytes end. A size of 0 writes nothing.
__device__ inline u8* write_character(u8* next, u32 code_point, int size) {
  if (size) *next++ = size == 1 ? code_point : 0xF00 >> size | code_point >> 6 * (size - 1);
  for (int left = size - 2; left >= 0; --left) *next++ = 0x80 | (code_point >> 6 * left & 0x3F);
  return next;
}

// Calls `visit(i, code_point)` for each longer character that starts at this thread's byte i, and reports bad UTF-8.
// The two masks are over those bytes.
template <class Visit>
__device__ inline void read_characters(const Window& window, const WindowBounds& bounds, u32 beyond_ascii, u32 continuation,
                                       Status* status, Visit visit) {
  const int first = threadIdx.x * SPAN;
  const u32 edges = window.text_edges.from(first);
  const u32 follows_beyond_ascii = beyond_ascii << 1 | window.bytes()[first - 1] >> 7;
  u32 errors = continuation & (~follows_beyond_ascii | edges);
  for (u32 leads = beyond_ascii & ~continuation; leads; leads &= leads - 1) {
    const int i = lowest_bit(leads);
    const Character character = decode(window.four_bytes(first + i));
    if (!character.size || edges >> i & low_bits(character.size) & ~1u) errors |= 1 << i;
    if (window.bytes()[first + i + character.size] >> 6 == 2) errors |= 1 << (i + character.size);
    visit(i, character.code_point);
  }
  if (errors && in_tile(first)) atomicMax(&status->not_utf8, ~u64(bounds.origin + first + lowest_bit(errors)));
}
