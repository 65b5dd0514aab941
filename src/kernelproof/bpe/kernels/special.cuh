// Finds added tokens, special or not, with a trie in global memory.
//
// No two can overlap (vocab/added_tokens.py), so each thread searches its own span. It marks its matches in the window's
// bitmaps with shared-memory atomics, and the caller supplies the barrier.
#pragma once
#include "window.cuh"

// For each of the vocabulary's added tokens, its Rule in this call (program.py). Null if none has one.
using SpecialRules = const u8*;

struct Special {
  int index, size;  // size 0 if there is none
};

// The one that these bytes start with. It must end within `room` of them.
__device__ inline Special special_at(const Tables& tables, const u8* bytes, int room) {
  u32 node = 0;
  for (int size = 1; size <= room; ++size) {
    node = __ldg(tables.text.trie() + 256 * node + bytes[size - 1]);
    if (node >= TOKEN_ENDS) return {int(node - TOKEN_ENDS), size};
    if (!node) break;
  }
  return {0, 0};
}

// The one that starts at `at` and lies within one text.
__device__ inline Special special_at(const Tables& tables, const Window& window, int at) {
  const Special special = special_at(tables, window.bytes() + at, WINDOW - at);
  for (int inside = 1; inside < special.size; inside += 32)
    if (window.text_edges.from(at + inside) & low_bits(special.size - inside)) return {0, 0};
  return special;
}

// Marks the allowed ones that start at one of this thread's `candidates`, and reports disallowed ones.
__device__ inline bool mark_specials(const Tables& tables, Window& window, const WindowBounds& bounds, u32 candidates,
                                     SpecialRules rules, Status* status) {
  bool marked = false;
  for (candidates = rules ? candidates : 0; candidates; candidates &= candidates - 1) {
    const int at = threadIdx.x * SPAN + lowest_bit(candidates);
    if (at < bounds.begin || at >= bounds.end) continue;
    const Special special = special_at(tables, window, at);
    const u32 rule = special.size ? __ldg(rules + special.index) : 0;
    if (rule & DISALLOWED && in_tile(at)) atomicMax(&status->disallowed, ~(u64(bounds.origin + at) << 16 | special.index));
    if (!(rule & ALLOWED)) continue;
    window.special_edges.set(at);
    window.special_edges.set(at + special.size);
    for (int inside = at; inside < at + special.size; ++inside) window.in_special.set(inside);
    marked = true;
  }
  return marked;
}
