// Special tokens. No two can overlap (vocabulary.py), so every thread looks for them on its own.
#pragma once
#include "window.cuh"

// Bit masks over the vocabulary's special tokens.
struct SpecialRules {
  u32 allowed, disallowed;
};

// The index of the one among `wanted` that starts at `at` and lies within one text, or -1.
__device__ inline int special_at(const Tables& tables, const Window& window, int at, u32 wanted) {
  for (; wanted; wanted &= wanted - 1) {
    const SpecialToken& special = tables.special_tokens[lowest_bit(wanted)];
    const int size = special.size;
    if (at + size > WINDOW || window.text_edges.from(at) & low_bits(size) & ~1u) continue;
    int same = 0;
    while (same < size && window.bytes()[at + same] == special.bytes[same]) ++same;
    if (same == size) return lowest_bit(wanted);
  }
  return -1;
}

// Marks the allowed special tokens that start at one of this thread's `candidates`, and reports disallowed ones.
__device__ inline bool mark_specials(const Tables& tables, Window& window, const Place& place, u32 candidates,
                                     SpecialRules rules, Status* status) {
  bool marked = false;
  for (; candidates; candidates &= candidates - 1) {
    const int at = threadIdx.x * SPAN + lowest_bit(candidates);
    if (at < place.begin || at >= place.end) continue;
    const int index = special_at(tables, window, at, rules.allowed | rules.disallowed);
    if (index < 0) continue;
    if (rules.disallowed >> index & 1) {
      if (in_tile(at)) atomicMax(&status->disallowed, ~(u64(place.origin + at) << 8 | index));
      continue;
    }
    const int end = at + tables.special_tokens[index].size;
    window.special_edges.set(at);
    window.special_edges.set(end);
    for (int inside = at; inside < end; ++inside) window.in_special.set(inside);
    marked = true;
  }
  return marked;
}
