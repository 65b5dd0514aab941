// The steps of pretokenize/preparation.py that change the text: NFC, or else ▁ as a space and a space before a stretch.
//
// measure_rewrite counts each tile's new bytes and flags a change. Only then does write_rewrite make the new text, which
// is encoded instead. Added tokens are copied as they are, with their marks.
//
// Grid           One block of TILE_THREADS per tile, with one span per thread. A thread follows a cluster that starts in
//                its span to its end, through global memory.
// Shared memory  The window, complete after a block barrier. A block-wide scan gives each thread its output offset.
#pragma once
#include "nfc.cuh"
#include "split.cuh"

constexpr bool REWRITES = APPLIES_NFC || BY_CHARACTERS || ADDS_PREFIX;

// Counts a thread's share of the new text.
struct CountingSink {
  u32 size = 0;
  bool changed = false;
  i64 plain_start = -1;  // of the share in the old text, if NFC has looked at it; see is_plain
  bool has_edges = false;

  __device__ void start_text(i64) { has_edges = true; }
  __device__ void start_character(i64 offset) { plain_start = size ? plain_start : offset; }
  __device__ void copy_span(i64, uint4) { size += SPAN; }
  __device__ void copy(i64, i64 bytes) { size += bytes; }
  __device__ void copy_taken(i64) { ++size, has_edges = true; }
  __device__ void put(u32 code_point, i64) { size += utf8_size(code_point); }

  // Whether the share can be copied without being normalized again.
  __device__ bool is_plain() const { return APPLIES_NFC && plain_start >= 0 && !changed && !has_edges; }
};

// Writes it, and for each byte, if asked, where in the old text its character came from.
struct WritingSink {
  const u8* old_text;
  Batch old_batch;
  AddedTokens old_added;
  const Slot* old_slots;
  u8* text;
  i64* starts;
  Marks* marks;
  Slot* slots;
  i64* origins;
  i64 size;
  bool changed = false;

  __device__ void start_text(i64 offset) {
    for (i64 index = old_batch.first_from(offset); index < old_batch.size && old_batch.starts[index] == offset; ++index)
      starts[index] = size;
  }

  __device__ void start_character(i64) {}

  // In words where the new text is aligned, since each store of a warp touches 16 sectors.
  __device__ void copy_span(i64 offset, uint4 span) {
    if (origins) return copy(offset, SPAN);
    u8* first = text + size;
    const int head = -size & 3;
#pragma unroll
    for (int i = 0; i < 3; ++i)
      reinterpret_cast<u32*>(first + head)[i] = __funnelshift_r(word_of(span, i), word_of(span, i + 1), 8 * head);
    if (!head) reinterpret_cast<u32*>(first)[3] = span.w;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (head) first[i < head ? i : 12 + i] = (i < head ? span.x : span.w) >> 8 * i;
    size += SPAN;
  }

  __device__ void copy(i64 offset, i64 bytes) {
    for (i64 i = 0; i < bytes; ++i, ++size) {
      text[size] = old_text[offset + i];
      if (origins) origins[size] = offset + i;
    }
  }

  __device__ void copy_taken(i64 offset) {
    if (old_added.are_marked()) {
      atomicOr(&marks[size / 32].taken[AS_GIVEN], 1u << size % 32);
      if (old_added.starts_at(offset))
        atomicOr(&marks[size / 32].starts, 1u << size % 32), slots[size] = old_slots[offset];
    }
    copy(offset, 1);
  }

  __device__ void put(u32 code_point, i64 origin) {
    const i64 end = write_character(text + size, code_point, utf8_size(code_point)) - text;
    for (; size < end; ++size)
      if (origins) origins[size] = origin;
  }
};

// A run belongs to the thread that holds its first character. `rest` is the text from there on.
template <class Sink>
__device__ inline void normalize_run(const TextTables& tables, Cursor rest, AddedTokens added, Sink& sink) {
  Cursor cluster = rest;
  bool may_change = false;  // Unicode's quick check
  for (Properties last = tables.properties(rest.next()), next;; last = next, rest.next()) {
    may_change |= last.unstable();
    next = tables.properties(rest.peek().code_point);
    if (!next.joining() || (added.are_marked() && added.takes(rest.at))) break;
    may_change |= next.composes() || next.combining_class() < last.combining_class();
  }
  cluster.end = rest.at;
  if (!may_change) return sink.copy(cluster.at, cluster.end - cluster.at);

  Cursor compared = cluster, traced = cluster;
  i64 last_traced = cluster.at;
  normalize_cluster(tables, cluster, [&](Part part) {
    sink.changed |= compared.next() != part.code_point;
    sink.put(part.code_point, part.weight ? traced.at : last_traced);
    for (u32 i = 0; i < part.weight; ++i) last_traced = traced.at, traced.next();
  });
}

// A block's window, ready for either sink.
struct Rewriter {
  const Tables& tables;
  Window& window;
  WindowBounds bounds;
  const u8* text;
  i64 length;
  Batch batch;
  AddedTokens added;
  u32 steps;  // a Step of program.py
  bool ascii;

  __device__ void load(Status* status) {
    const uint4 span = load_window(window, bounds, text, batch);
    added.as_given_only = steps & IN_NORMALIZER;
    ascii = !((span.x | span.y | span.z | span.w) & 0x80808080);
    SpanClasses classes{};
    const bool validates = (BY_CHARACTERS || ADDS_PREFIX) && steps & VALIDATES && !ascii;
    if (validates || added.rules) classes = classify_bytes(tables, span);
    if (validates)
      read_characters(window, bounds, classes[BEYOND_ASCII], classes[CONTINUATION], status, [](int, u32) {});
    mark_specials(tables, window, bounds, classes[OPENS_SPECIAL], added, status);
    __syncthreads();
  }

  __device__ Character character_at(int at) const {
    const u32 bytes = window.four_bytes(at);
    return (bytes & 0xFF) < 0xC0 ? Character{bytes & 0x7F, (bytes & 0xFF) < 0x80} : decode(bytes);
  }

  __device__ Cursor rest_of_text(int at) const {
    const i64 offset = bounds.origin + at;
    return {text, offset, batch.size ? batch.starts[batch.first_from(offset + 1)] : length};
  }

  template <class Sink>
  __device__ void rewrite_span(Sink& sink) const {
    const int first = threadIdx.x * SPAN;
    if (!in_tile(first) || first > bounds.end) return;
    if (APPLIES_NFC && steps & NFC) normalize_span(first, sink);
    else if (BY_CHARACTERS || ADDS_PREFIX) respace_span(first, sink);
  }

  // A thread has the characters that start in its span.
  template <class Sink>
  __device__ void normalize_span(int first, Sink& sink) const {
    const u32 text_edges = window.text_edges.from(first), edges = text_edges | window.special_edges.from(first);
    const u32 taken = added.are_marked() ? window.in_special.from(first) : 0;
    if (ascii && window.bytes()[first + SPAN] < 0x80 && !((text_edges | taken) & 0xFFFF))
      return sink.copy_span(bounds.origin + first, window.own_span());

    for (int i = 0, at = first; i < SPAN && at <= bounds.end; ++i, ++at) {
      if (text_edges >> i & 1) sink.start_text(bounds.origin + at);
      const Character character = character_at(at);
      if (at == bounds.end || !character.size) continue;
      if (taken >> i & 1) {
        for (int part = 0; part < character.size; ++part) sink.copy_taken(bounds.origin + at + part);
        continue;
      }
      const Properties properties = tables.text.properties(character.code_point);
      if (properties.joining() && !(edges >> i & 1)) continue;
      sink.start_character(bounds.origin + at);
      const bool before_edge = edges >> (i + character.size) & 1;
      if (properties.unstable() ||
          (!before_edge && tables.text.properties(character_at(at + character.size).code_point).joining()))
        normalize_run(tables.text, rest_of_text(at), added, sink);
      else sink.copy(bounds.origin + at, character.size);
    }
  }

  // A thread has the bytes of its span.
  template <class Sink>
  __device__ void respace_span(int first, Sink& sink) const {
    constexpr u32 METASPACE_BYTES = 0x8196E2;
    const u32 text_edges = window.text_edges.from(first), taken = window.in_special.from(first);
    u32 metaspaces = 0;  // bit i is for byte i - 2
    for (int i = 0; steps & METASPACE && !ascii && i < SPAN + 2; ++i)
      metaspaces |= u32((window.four_bytes(first + i - 2) & 0xFFFFFF) == METASPACE_BYTES) << i;
    metaspaces &= ~window.in_special.from(first - 2);

    u32 stretches = steps & PREFIX_TEXTS ? text_edges : 0;
    if (steps & CONTINUES && bounds.origin + first == 0) stretches &= ~1u;
    if (steps & PREFIX_AFTER_TOKENS) stretches |= window.in_special.from(first - 1) & ~text_edges;
    stretches &= ~taken;
    if (!((text_edges | taken | stretches) & 0xFFFF) && !metaspaces)
      return sink.copy_span(bounds.origin + first, window.own_span());

    for (int i = 0, at = first; i < SPAN; ++i, ++at) {
      const i64 offset = bounds.origin + at;
      if (text_edges >> i & 1) sink.start_text(offset);
      if (at == bounds.end) break;
      const bool is_metaspace = metaspaces >> (i + 2) & 1, is_space = is_metaspace || window.bytes()[at] == ' ';
      if (stretches >> i & 1 && (steps & IN_NORMALIZER || !is_space)) sink.put(' ', offset), sink.changed = true;
      if (is_metaspace) sink.put(' ', offset), sink.changed = true;
      else if (taken >> i & 1) sink.copy_taken(offset);
      else if (!(metaspaces >> i & 3)) sink.copy(offset, 1);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
measure_rewrite(const Tables* __restrict__ tables, const u8* text, i64 length, const u32* exact_length,
                const i64* batch_starts, i64 batch_size, const u8* rules, const Marks* marks, i64 steps, u32* sizes,
                Status* status) {
  if (!REWRITES) return;
  __shared__ Window window;
  if (exact_length) length = *exact_length;
  Rewriter rewriter{*tables,        window,    WindowBounds(length), text, length, {batch_starts, batch_size},
                    {rules, marks}, u32(steps)};
  CountingSink counter;
  if (rewriter.bounds.end >= HALO) {
    rewriter.load(status);
    rewriter.rewrite_span(counter);
  }
  if (counter.changed) status->rewritten = true;
  const u32 size = block_sums<TILE_THREADS>(counter.size).total;
  if (threadIdx.x == 0) sizes[blockIdx.x] = size;
}

// `offsets` holds the sum of the sizes before each tile. No rule may disallow a token.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_rewrite(const Tables* __restrict__ tables, const u8* text, i64 length, const i64* batch_starts, i64 batch_size,
              const u8* rules, const Marks* marks, const Slot* slots, i64 steps, const u32* offsets, u8* new_text,
              i64* new_starts, Marks* new_marks, Slot* new_slots, i64* origins) {
  if (!REWRITES) return;
  __shared__ Window window;
  Rewriter rewriter{*tables,        window,    WindowBounds(length), text, length, {batch_starts, batch_size},
                    {rules, marks}, u32(steps)};
  rewriter.load(nullptr);
  CountingSink counter;
  rewriter.rewrite_span(counter);
  const i64 size = i64(offsets[blockIdx.x]) + block_sums<TILE_THREADS>(counter.size).before;
  WritingSink writer{text,       rewriter.batch, rewriter.added, slots,   new_text,
                     new_starts, new_marks,      new_slots,      origins, size};
  if (counter.is_plain() && !origins) writer.copy(counter.plain_start, counter.size);
  else rewriter.rewrite_span(writer);
}
