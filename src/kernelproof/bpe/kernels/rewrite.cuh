// What Hugging Face does to a text before it pre-tokenizes: NFC, or `lstrip` of the white space before some added tokens.
//
// Most texts come out unchanged, so measure_rewrite only counts the new bytes and flags a change. Only then does
// write_rewrite make the new text, which is encoded instead.
//
// Grid           One block of TILE_THREADS per tile, with one span per thread. A thread follows a run that starts in its
//                span to its end, through global memory.
// Shared memory  The window, complete after a block barrier. A block-wide scan gives each thread its output offset.
#pragma once
#include "nfc.cuh"
#include "split.cuh"

// Counts a thread's share of the new text.
struct CountingSink {
  u32 size = 0;
  bool changed = false;

  __device__ void start_text(i64) {}
  __device__ void copy(i64, int bytes) { size += bytes; }
  __device__ void put(u32 code_point, i64) { size += utf8_size(code_point); }
};

// Writes it, and for each byte, if asked, where in the old text its character came from.
struct WritingSink {
  const u8* old_text;
  u8* text;
  i64* origins;
  Batch old_batch;
  i64* starts;
  i64 size;
  bool changed = false;

  __device__ void start_text(i64 offset) {
    for (i64 index = old_batch.first_from(offset); index < old_batch.size && old_batch.starts[index] == offset; ++index)
      starts[index] = size;
  }

  __device__ void copy(i64 offset, int bytes) {
    for (int i = 0; i < bytes; ++i, ++size) {
      text[size] = old_text[offset + i];
      if (origins) origins[size] = offset + i;
    }
  }

  __device__ void put(u32 code_point, i64 origin) {
    const i64 end = write_character(text + size, code_point, utf8_size(code_point)) - text;
    for (; size < end; ++size)
      if (origins) origins[size] = origin;
  }
};

// A run belongs to the thread that holds its first character. `rest` is the text from there on.
template <class Sink>
__device__ inline void normalize_run(const TextTables& tables, Cursor rest, Sink& sink) {
  Cursor cluster = rest;
  rest.next();
  while (tables.properties(rest.peek().code_point).joining()) rest.next();
  cluster.end = rest.at;

  Cursor compared = cluster, traced = cluster;
  i64 last_traced = cluster.at;
  normalize_cluster(tables, cluster, [&](Part part) {
    sink.changed |= compared.next() != part.code_point;
    sink.put(part.code_point, part.weight ? traced.at : last_traced);
    for (u32 i = 0; i < part.weight; ++i) last_traced = traced.at, traced.next();
  });
}

template <class Sink>
__device__ inline void strip_run(const Tables& tables, Cursor rest, SpecialRules rules, Sink& sink) {
  const i64 begin = rest.at;
  while (tables.text.properties(rest.peek().code_point).space()) rest.next();
  const Special special = special_at(tables, rest.text + rest.at, min(rest.end - rest.at, i64(SPECIAL_BYTES)));
  if (special.size && __ldg(rules + special.index) & STRIPS) sink.changed = true;
  else for (i64 at = begin; at < rest.at; ++at) sink.copy(at, 1);
}

// A block's window, ready for either sink.
struct Rewriter {
  const Tables& tables;
  Window& window;
  WindowBounds bounds;
  const u8* text;
  i64 length;
  Batch batch;
  SpecialRules rules;  // the allowed tokens that are found before the text is normalized
  bool ascii;

  __device__ void load(Status* status) {
    const uint4 span = load_window(window, bounds, text, batch);
    const SpanClasses classes = classify_bytes(tables, span);
    ascii = !classes[BEYOND_ASCII] && window.bytes()[(threadIdx.x + 1) * SPAN] < 0x80;
    mark_specials(tables, window, bounds, classes[OPENS_SPECIAL], rules, status);
    __syncthreads();
  }

  __device__ Character character_at(int at) const {
    const u32 bytes = window.four_bytes(at);
    return (bytes & 0xFF) < 0xC0 ? Character{bytes & 0x7F, (bytes & 0xFF) < 0x80} : decode(bytes);
  }

  __device__ Properties properties_at(int at) const { return tables.text.properties(character_at(at).code_point); }

  __device__ Properties properties_before(int at) const {
    int start = at - 1;
    while (start > at - 4 && window.bytes()[start] >> 6 == 2) --start;
    return properties_at(start);
  }

  __device__ Cursor rest_of_text(int at) const {
    const i64 offset = bounds.origin + at;
    return {text, offset, batch.size ? batch.starts[batch.first_from(offset + 1)] : length};
  }

  template <class Sink>
  __device__ void rewrite_span(Sink& sink) const {
    const int first = threadIdx.x * SPAN;
    if (!in_tile(first)) return;
    const u32 text_edges = window.text_edges.from(first), edges = text_edges | window.special_edges.from(first);
    if (APPLIES_NFC && ascii && !(text_edges & 0xFFFF) && first < bounds.end) return sink.copy(bounds.origin + first, SPAN);

    for (int i = 0, at = first; i < SPAN && at <= bounds.end; ++i, ++at) {
      if (text_edges >> i & 1) sink.start_text(bounds.origin + at);
      const Character character = character_at(at);
      if (at == bounds.end || !character.size) continue;
      const Properties properties = tables.text.properties(character.code_point);
      const bool after_edge = edges >> i & 1, before_edge = edges >> (i + character.size) & 1;
      if (APPLIES_NFC) {
        if (properties.joining() && !after_edge) continue;
        if (properties.unstable() || (!before_edge && properties_at(at + character.size).joining())) {
          normalize_run(tables.text, rest_of_text(at), sink);
          continue;
        }
      } else if (properties.space()) {
        if (!after_edge && properties_before(at).space()) continue;
        const bool may_strip = properties_at(at + character.size).space() || window.special_edges.from(at + character.size) & 1;
        if (may_strip) {
          strip_run(tables, rest_of_text(at), rules, sink);
          continue;
        }
      }
      sink.copy(bounds.origin + at, character.size);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
measure_rewrite(const Tables* __restrict__ tables, const u8* text, i64 length, const u32* exact_length,
                const i64* batch_starts, i64 batch_size, SpecialRules rules, u32* sizes, Status* status) {
  if (!APPLIES_NFC && !STRIPS_SPACE) return;
  __shared__ Window window;
  if (exact_length) length = *exact_length;
  Rewriter rewriter{*tables, window, WindowBounds(length), text, length, {batch_starts, batch_size}, rules};
  if (rewriter.bounds.end < HALO) return;
  rewriter.load(status);
  CountingSink counter;
  rewriter.rewrite_span(counter);
  if (counter.changed) status->rewritten = true;
  const u32 size = block_sums<TILE_THREADS>(counter.size).total;
  if (threadIdx.x == 0) sizes[blockIdx.x] = size;
}

// `ends` holds the running sum of those sizes.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_rewrite(const Tables* __restrict__ tables, const u8* text, i64 length, const i64* batch_starts, i64 batch_size,
              SpecialRules rules, const i64* ends, u8* new_text, i64* new_starts, i64* origins, Status* status) {
  if (!APPLIES_NFC && !STRIPS_SPACE) return;
  __shared__ Window window;
  Rewriter rewriter{*tables, window, WindowBounds(length), text, length, {batch_starts, batch_size}, rules};
  rewriter.load(status);
  CountingSink counter;
  rewriter.rewrite_span(counter);
  const Sums sums = block_sums<TILE_THREADS>(counter.size);
  WritingSink writer{text, new_text, origins, rewriter.batch, new_starts, ends[blockIdx.x] - sums.total + sums.before};
  rewriter.rewrite_span(writer);
}
