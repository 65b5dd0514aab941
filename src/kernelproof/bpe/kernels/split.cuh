// GPT-2's pre-tokenizer: its regular expression as a local rule on bit masks.
//
// Each thread classifies its span into one 16-bit mask per class. After one block barrier it reads its two neighbours'
// masks from shared memory, and finds the piece starts in registers.
#pragma once
#include "special.cuh"
#include "utf8.cuh"

// The classes of a thread's 16 bytes: a mask for each.
struct alignas(16) SpanClasses {
  u32 two_masks[CLASSES / 2];
  __device__ u32 operator[](Class which) const { return two_masks[which / 2] >> 16 * (which % 2) & 0xFFFF; }
};

// From here on a mask has 32 bits: the thread's 16 bytes, and CONTEXT more on each side.
constexpr int CONTEXT = 8;

struct Surroundings {
  SpanClasses before, own, after;
  __device__ u32 operator[](Class which) const { return before[which] >> 8 | own[which] << 8 | after[which] << 24; }
};

__device__ inline SpanClasses classify_bytes(const Tables& tables, uint4 span) {
  uint2 halves[2] = {};  // each class has a byte, so one shift and add files a byte under all eight
#pragma unroll
  for (int i = 0; i < SPAN; ++i) {
    const uint2 classes = __ldg(tables.text.byte_classes + byte_of(span, i));
    halves[i / 8].x += classes.x << i % 8;
    halves[i / 8].y += classes.y << i % 8;
  }
  return {{__byte_perm(halves[0].x, halves[1].x, 0x5140), __byte_perm(halves[0].x, halves[1].x, 0x7362),
           __byte_perm(halves[0].y, halves[1].y, 0x5140), __byte_perm(halves[0].y, halves[1].y, 0x7362)}};
}

// The size of the contraction whose quote is at `quote`, or 0. Bit i of `edges` goes with quote[i].
__device__ inline int contraction_size(const u8* quote, u32 edges) {
  const u8 a = quote[1], b = quote[2];
  if (a == 's' || a == 't' || a == 'm' || a == 'd') return edges & 2 ? 0 : 2;
  return !(edges & 6) && (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) ? 3 : 0;
}

// Where pieces start. `bytes` points at the byte of bit 0; only the thread's own bits are right.
__device__ inline u32 piece_starts(const Surroundings& classes, u32 edges, const u8* bytes) {
  const u32 continuation = classes[CONTINUATION];
  const auto whole_characters = [continuation](u32 mask) {
    for (int i = 0; i < 3; ++i) mask |= mask << 1 & continuation;
    return mask;
  };
  const auto after = [edges](u32 mask) { return mask << 1 & ~edges; };
  const u32 letter = whole_characters(classes[LETTER]), number = whole_characters(classes[NUMBER]);
  const u32 space = whole_characters(classes[SPACE]), other = ~(letter | number | space);
  const u32 after_blank = after(classes[BLANK]);

  // A quote opens a contraction unless the blank or the punctuation before it has taken it.
  u32 in_contraction = 0, after_contraction = 0;
  u32 quotes = classes[QUOTE] & ~after_blank & ~after(other) & low_bits(CONTEXT + SPAN) & ~low_bits(CONTEXT - 3);
  for (; quotes; quotes &= quotes - 1) {
    const int i = lowest_bit(quotes);
    if (const int size = contraction_size(bytes + i, edges >> i)) {
      in_contraction |= 2 << i;
      after_contraction |= 1 << (i + size);
    }
  }
  const u32 same_kind = (letter & after(letter)) | (number & after(number)) | (other & after(other));
  const u32 word_starts = ~space & ~after_blank & ~in_contraction & (~same_kind | after_contraction);

  // A run of white space gives up its last character when anything else follows.
  u32 before_word = (~space & ~edges) >> 1;
  for (int i = 0; i < 2; ++i) before_word |= (before_word & continuation) >> 1;
  const u32 space_starts = space & (~after(space) | before_word);

  return ((word_starts | space_starts) & ~continuation) | edges;
}

// Masks over a thread's 16 bytes.
struct Split {
  u32 starts;
  u32 in_special;
  bool beyond_ascii;
  bool unresolved = false;  // for the whole block: its starts depend on text outside the window
};

// The whole block calls this on a loaded window. `exchange` is shared memory for TILE_THREADS entries.
__device__ inline Split split_window(const Tables& tables, Window& window, const WindowBounds& bounds, uint4 span,
                                     AddedTokens added, SpanClasses* exchange, Status* status) {
  const int first = threadIdx.x * SPAN;
  SpanClasses own = classify_bytes(tables, span);
  if (own[BEYOND_ASCII]) {
    read_characters(window, bounds, own[BEYOND_ASCII], own[CONTINUATION], status, [&](int i, u32 code_point) {
      const u32 kind = __ldg(tables.text.kinds + code_point);
      own.two_masks[0] |= (u32(kind == LETTER) | u32(kind == NUMBER) << 16) << i;
      own.two_masks[1] |= u32(kind == SPACE) << i;
    });
  }
  exchange[threadIdx.x] = own;
  const bool has_special = __syncthreads_or(mark_specials(tables, window, bounds, own[OPENS_SPECIAL], added, status));

  // The first and last threads wrap around: what they find lies too deep in the halo to matter.
  const Surroundings classes{exchange[(threadIdx.x - 1) % TILE_THREADS], own, exchange[(threadIdx.x + 1) % TILE_THREADS]};
  u32 edges = window.text_edges.from(first - CONTEXT), in_special = 0;
  if (has_special) {
    edges |= window.special_edges.from(first - CONTEXT);
    in_special = window.in_special.own_span();
  }
  const u32 starts = piece_starts(classes, edges, window.bytes() + first - CONTEXT) >> CONTEXT;
  return {((starts & ~in_special) | edges >> CONTEXT) & 0xFFFF, in_special, own[BEYOND_ASCII] != 0};
}

// For a vocabulary without a pattern: pieces start only at the edges.
__device__ inline Split split_nowhere(const Tables& tables, Window& window, const WindowBounds& bounds, uint4 span,
                                      AddedTokens added, Status* status) {
  SpanClasses own{};
  if (added.rules || (span.x | span.y | span.z | span.w) & 0x80808080) own = classify_bytes(tables, span);
  if (own[BEYOND_ASCII]) read_characters(window, bounds, own[BEYOND_ASCII], own[CONTINUATION], status, [](int, u32) {});
  mark_specials(tables, window, bounds, own[OPENS_SPECIAL], added, status);
  __syncthreads();
  return {u32(window.text_edges.own_span() | window.special_edges.own_span()), window.in_special.own_span(), own[BEYOND_ASCII] != 0};
}
