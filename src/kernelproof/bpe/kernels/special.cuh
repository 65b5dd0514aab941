// Puts the added tokens, special or not, into a window's bitmaps. The caller supplies the barrier.
//
// Where each occurrence stands on its own (cuda/variant.py), a thread searches its span, and marks its matches with
// shared-memory atomics. Otherwise find_added.cuh has left its marks in global memory, and the thread copies its span's.
#pragma once
#include "window.cuh"

// For 32 bytes of the text, a bit each. A token's code is in the slot of its first byte.
struct Marks {
  u32 taken[2];  // by a token of each Pass, with the white space that it strips
  u32 starts;
  u32 strips[2];  // leftwards from this byte and rightwards from this one, until strip_spaces has done so
};

struct AddedTokens {
  const u8* rules;  // each token's Rule in this call (program.py); null if none has one, or if there are `marks`
  const Marks* marks;
  bool as_given_only = false;  // leaves out the second Pass

  __device__ bool are_marked() const { return MARKS_TOKENS && marks; }
  __device__ u32 taken(i64 word) const {
    return marks[word].taken[AS_GIVEN] | (as_given_only ? 0 : marks[word].taken[AS_NORMALIZED]);
  }
  __device__ bool takes(i64 offset) const { return taken(offset / 32) >> offset % 32 & 1; }
  __device__ bool starts_at(i64 offset) const { return marks[offset / 32].starts >> offset % 32 & 1; }
};

__device__ inline void report_disallowed(Status* status, i64 offset, int index) {
  atomicMax(&status->disallowed, ~(u64(offset) << 16 | index));
}

// Calls `visit(index, size)` for each token that starts at `at` and lies within one text.
template <class Visit>
__device__ inline void visit_specials(const Tables& tables, const Window& window, int at, Visit visit) {
  tables.added.walk(AS_GIVEN, window.bytes() + at, WINDOW - at, [&](int index, int size) {
    for (int inside = 1; inside < size; inside += 32)
      if (window.text_edges.from(at + inside) & low_bits(size - inside)) return false;
    visit(index, size);
    return true;
  });
}

// The slot for a segment that starts inside the window's `in_special`.
__device__ inline u32 special_slot(const Tables& tables, const Window& window, const WindowBounds& bounds, int at,
                                   AddedTokens added, const Slot* slots) {
  if (added.are_marked())
    return in_tile(at) && added.starts_at(bounds.origin + at) ? slots[bounds.origin + at] : DROPPED;
  u32 code = 0;
  visit_specials(tables, window, at, [&](int index, int) { code = tables.added.codes[index]; });
  return code;
}

__device__ inline bool load_marks(Window& window, const WindowBounds& bounds, AddedTokens added) {
  const int first = threadIdx.x * SPAN;
  if (first < bounds.begin || first > bounds.end) return false;
  const i64 offset = bounds.origin + first;
  const u32 taken = added.taken(offset / 32) >> offset % 32,
            after_taken = taken << 1 | (offset && added.takes(offset - 1));
  window.in_special.own_span() = taken;
  window.special_edges.own_span() = (taken ^ after_taken) | (taken & added.marks[offset / 32].starts >> offset % 32);
  return (taken | after_taken) & 0xFFFF;
}

// Marks the allowed ones that start at one of this thread's `candidates`, and reports disallowed ones.
__device__ inline bool mark_specials(const Tables& tables, Window& window, const WindowBounds& bounds, u32 candidates,
                                     AddedTokens added, Status* status) {
  if (added.are_marked()) return load_marks(window, bounds, added);
  bool marked = false;
  for (candidates = added.rules ? candidates : 0; candidates; candidates &= candidates - 1) {
    const int at = threadIdx.x * SPAN + lowest_bit(candidates);
    if (at < bounds.begin || at >= bounds.end) continue;
    visit_specials(tables, window, at, [&](int index, int size) {
      const u32 rule = __ldg(added.rules + index);
      if (rule & DISALLOWED && in_tile(at)) report_disallowed(status, bounds.origin + at, index);
      if (!(rule & ALLOWED)) return;
      window.special_edges.set(at);
      window.special_edges.set(at + size);
      for (int inside = at; inside < at + size; ++inside) window.in_special.set(inside);
      marked = true;
    });
  }
  return marked;
}
