// NFC of one cluster: a character and the joining ones after it. One thread streams it from global memory and keeps only
// registers, so it may be of any length.
#pragma once
#include "utf8.cuh"

// `weight` counts the original characters that have their first part in this one. Offsets are traced by it.
struct Part {
  u32 code_point, combining_class, weight;
};

// The cluster's characters, decomposed.
struct Parts {
  Cursor cursor;
  int index = 0;  // within the character at the cursor

  __device__ bool done() const { return cursor.at >= cursor.end; }

  __device__ Part next(const TextTables& tables) {
    const Character character = cursor.peek();
    const Properties properties = tables.properties(character.code_point);
    const u32 part = properties.parts() ? __ldg(tables.parts + properties.first_part() + index) : character.code_point;
    const u32 weight = index == 0;
    if (++index >= properties.parts()) index = 0, cursor.at += character.size;
    return {part, tables.properties(part).combining_class(), weight};
  }
};

// The character that two make, or 0.
__device__ inline u32 compose(const TextTables& tables, u32 first, u32 second) {
  constexpr u32 SYLLABLES = 0xAC00, LEADS = 19, VOWELS = 21, ENDINGS = 28;  // Hangul composes by arithmetic
  const u32 lead = first - 0x1100, vowel = second - 0x1161, syllable = first - SYLLABLES, ending = second - 0x11A7;
  if (lead < LEADS && vowel < VOWELS) return SYLLABLES + (lead * VOWELS + vowel) * ENDINGS;
  if (syllable < LEADS * VOWELS * ENDINGS && syllable % ENDINGS == 0 && ending - 1 < ENDINGS - 1) return first + ending;

  const u64 key = u64(first) << 21 | second;
  int low = 0;
  for (int step = MAX_COMPOSITIONS / 2; step; step /= 2)
    if (__ldg(tables.compositions + low + step) >> 21 <= key) low += step;
  const u64 entry = __ldg(tables.compositions + low);
  return entry >> 21 == key ? entry & low_bits(21) : 0;
}

// Takes the run of marks at `parts` in canonical order, a pass for each combining class in it. Each joins `starter` if it
// can, and goes to `left_over` if not. Returns where the run ends.
template <class LeftOver>
__device__ inline Parts absorb_marks(const TextTables& tables, Parts parts, Part& starter, LeftOver left_over) {
  for (u32 current = 0, blocked = 0;;) {
    u32 following = ~0u;
    Parts end = parts;
    for (Parts ahead = parts; !ahead.done(); end = ahead) {
      const Part mark = ahead.next(tables);
      if (!mark.combining_class) break;
      if (mark.combining_class > current) following = min(following, mark.combining_class);
      if (mark.combining_class != current) continue;
      const u32 composed = blocked == current ? 0 : compose(tables, starter.code_point, mark.code_point);
      if (composed) starter = {composed, 0, starter.weight + mark.weight};
      else blocked = current, left_over(mark);
    }
    if (following == ~0u) return end;
    current = following;
  }
}

// Calls `emit(part)` for each character of the result.
template <class Emit>
__device__ inline void normalize_cluster(const TextTables& tables, Cursor cluster, Emit emit) {
  constexpr u32 NO_STARTER = CODE_POINTS;
  Part starter{NO_STARTER, 0, 0};
  const auto flush = [&](Part last) {
    if (last.code_point != NO_STARTER) emit(last);
  };
  for (Parts parts{cluster}; !parts.done();) {
    Parts ahead = parts;
    const Part part = ahead.next(tables);
    if (part.combining_class) {
      // The starter goes out before the marks that stay, and is known only after all of them.
      Part finished = starter;
      bool any_stay = false;
      ahead = absorb_marks(tables, parts, finished, [&](Part) { any_stay = true; });
      if (any_stay) flush(finished), absorb_marks(tables, parts, starter, emit);
      starter = any_stay ? Part{NO_STARTER, 0, 0} : finished;
    } else if (const u32 composed = tables.properties(part.code_point).joining() ? compose(tables, starter.code_point, part.code_point) : 0) {
      starter = {composed, 0, starter.weight + part.weight};
    } else {
      flush(starter);
      starter = part;
    }
    parts = ahead;
  }
  flush(starter);
}
