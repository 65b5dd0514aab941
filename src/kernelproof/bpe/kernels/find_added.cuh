// Added tokens that depend on their surroundings, as in pretokenize/preparation.py: they can overlap, strip white space,
// or need a word of their own. Both kernels leave Marks in global memory with atomics, and need no shared memory or barrier.
//
// find_added    One thread per 16 bytes. Matches are leftmost, then longest, so overlapping occurrences form a chain, in
//               which each choice depends on the one before. The thread that holds a chain's first byte follows it.
// strip_spaces  One thread per 32 bytes. It extends the tokens there over white space, as far as the next token.
#pragma once
#include "special.cuh"
#include "utf8.cuh"

// Those of one word of the marks.
__device__ inline u32 bits_between(i64 word, i64 begin, i64 end) {
  return ~low_bits(int(max(begin - 32 * word, i64(0)))) & low_bits(int(min(end - 32 * word, i64(32))));
}

__device__ inline void mark_taken(Marks* marks, Pass pass, i64 begin, i64 end) {
  for (i64 word = begin >> 5; 32 * word < end; ++word)
    atomicOr(&marks[word].taken[pass], bits_between(word, begin, end));
}

// One text of a batch, in global memory.
struct OwnText {
  const u8* text;
  i64 begin, end;

  __device__ static OwnText around(i64 offset, const u8* text, i64 length, Batch batch) {
    if (!batch.size) return {text, 0, length};
    const i64 next = batch.first_from(offset + 1);
    return {text, batch.starts[next - 1], batch.starts[next]};
  }

  __device__ Character character_at(i64 at) const { return Cursor{text, at, end}.peek(); }

  // NUL at the text's start, and for bad UTF-8.
  __device__ Character character_before(i64 at) const {
    i64 start = at - 1;
    while (start > max(begin, at - 4) && text[start] >> 6 == 2) --start;
    const Character character = start < begin ? Character{0, 0} : character_at(start);
    return start + character.size == at ? character : Character{0, 0};
  }
};

struct Finder : OwnText {
  const AddedTables& tables;
  const u8* rules;
  Pass pass;
  Marks* marks;

  struct Match {
    int index, size;  // size 0 if there is none
  };

  // The second pass sees only the stretches that the first has left.
  __device__ bool is_free(i64 first, i64 last) const {
    if (first < begin || last > end) return false;
    for (i64 word = first >> 5; pass == AS_NORMALIZED && 32 * word < last; ++word)
      if (marks[word].taken[AS_GIVEN] & bits_between(word, first, last)) return false;
    return true;
  }

  __device__ int room(i64 at) const { return min(end - at, i64(MAX_ADDED_BYTES)); }

  // The longest, or the first that has `enough` bytes. The first trie also has normalized tokens, to be disallowed.
  __device__ Match match(i64 at, int enough = MAX_ADDED_BYTES) const {
    Match found{0, 0};
    tables.walk(pass, text + at, room(at), [&](int index, int size) {
      if (pass == AS_GIVEN && __ldg(rules + index) & NORMALIZED) return true;
      if (!is_free(at + found.size, at + size)) return false;
      found = {index, size};
      return size < enough;
    });
    return found;
  }

  // Whether an occurrence starts before `at` and ends after it.
  __device__ bool is_crossed(i64 at) const {
    for (int back = 1; at < end && back < MAX_ADDED_BYTES && at - back >= begin; ++back) {
      if (!tables.has_pair(text[at - back], text[at - back + 1])) break;
      if (match(at - back, back + 1).size > back) return true;
    }
    return false;
  }

  __device__ bool is_beside_word(i64 first, i64 last) const {
    return (is_free(first - 1, first) && tables.is_word(character_before(first).code_point)) ||
           (is_free(last, last + 1) && tables.is_word(character_at(last).code_point));
  }

  __device__ void take(i64 at, Match found, Slot* slots) const {
    const u32 rule = __ldg(rules + found.index);
    const i64 last = at + found.size - 1;
    if (!(rule & ALLOWED) || (rule & SINGLE_WORD && is_beside_word(at, last + 1))) return;
    slots[at] = tables.codes[found.index];
    mark_taken(marks, pass, at, last + 1);
    atomicOr(&marks[at / 32].starts, 1u << at % 32);
    if (rule & LSTRIP) atomicOr(&marks[at / 32].strips[0], 1u << at % 32);
    if (rule & RSTRIP) atomicOr(&marks[last / 32].strips[1], 1u << last % 32);
  }

  __device__ void follow_chain(i64 at, Match found, Slot* slots) const {
    for (;; found = match(at)) {
      if (found.size) take(at, found, slots);
      at += max(found.size, 1);
      if (!is_crossed(at)) return;
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    find_added(const Tables* __restrict__ tables, const u8* text, i64 length, const u32* exact_length,
               const i64* batch_starts, i64 batch_size, const u8* rules, i64 pass_number, Marks* marks, Slot* slots,
               Status* status) {
  if (!MARKS_TOKENS) return;
  if (exact_length) length = *exact_length;
  const AddedTables& added = tables->added;
  const Pass pass = Pass(pass_number);
  const i64 first = (i64(blockIdx.x) * TILE_THREADS + threadIdx.x) * SPAN;
  if (first >= length) return;
  const int size = min(length - first, i64(SPAN));
  const uint4 span = load_span(text + first, 0, size);
  u32 candidates = 0;
#pragma unroll
  for (int i = 0; i < SPAN; ++i) candidates |= u32(added.child(pass, byte_of(span, i)) != 0) << i;

  i64 crossed_until = 0;  // by this thread's last match
  for (candidates &= low_bits(size); candidates; candidates &= candidates - 1) {
    const i64 at = first + lowest_bit(candidates);
    if (at < crossed_until && pass == AS_NORMALIZED) continue;
    bool occurs = false;  // most do not, and need no search of the batch
    added.walk(pass, text + at, min(length - at, i64(MAX_ADDED_BYTES)), [&](int, int) { return !(occurs = true); });
    if (!occurs) continue;
    const Finder finder{OwnText::around(at, text, length, {batch_starts, batch_size}), added, rules, pass, marks};
    if (pass == AS_GIVEN) {
      added.walk(pass, text + at, finder.room(at), [&](int index, int) {
        if (__ldg(rules + index) & DISALLOWED) report_disallowed(status, at, index);
        return true;
      });
    }
    if (at < crossed_until) continue;
    const Finder::Match found = finder.match(at);
    crossed_until = at + found.size;
    if (found.size && !finder.is_crossed(at)) finder.follow_chain(at, found, slots);
  }
}

// Two tokens may strip one run. Each stops only at bytes that the other marks, so together they mark it all.
// Where the normalizer has turned each space into ▁, it `keeps_spaces`.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    strip_spaces(const Tables* __restrict__ tables, const u8* text, i64 length, const u32* exact_length,
                 const i64* batch_starts, i64 batch_size, i64 pass_number, i64 keeps_spaces, Marks* marks) {
  if (!MARKS_TOKENS) return;
  if (exact_length) length = *exact_length;
  const i64 word = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  if (32 * word >= length) return;
  const AddedTokens added{nullptr, marks};
  const auto is_space = [&](Character character) {
    return tables->text.properties(character.code_point).space() && !(keeps_spaces && character.code_point == ' ');
  };
  for (int rightwards = 0; rightwards < 2; ++rightwards) {
    u32 tokens = marks[word].strips[rightwards];
    if (tokens) marks[word].strips[rightwards] = 0;
    for (; tokens; tokens &= tokens - 1) {
      const i64 at = 32 * word + lowest_bit(tokens), edge = at + rightwards;
      const OwnText own = OwnText::around(at, text, length, {batch_starts, batch_size});
      i64 far = edge;
      for (;;) {
        const Character next = rightwards ? own.character_at(far) : own.character_before(far);
        if (!is_space(next) || added.takes(rightwards ? far : far - 1)) break;
        far += rightwards ? next.size : -next.size;
      }
      mark_taken(marks, Pass(pass_number), min(edge, far), max(edge, far));
    }
  }
}
