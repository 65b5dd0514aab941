// The vocabulary on the GPU. tables.py builds it and supplies the upper-case constants.
#pragma once
#include "../../gpu/block.cuh"

// A character's kind, as unicode.py numbers them, is also its class.
enum Class { LETTER, NUMBER, SPACE, CONTINUATION, BLANK, QUOTE, BEYOND_ASCII, OPENS_SPECIAL, CLASSES };

struct SpecialToken {
  u8 bytes[MAX_SPECIAL_BYTES];
  u16 size, id;
};

// What two neighbouring tokens become: NO_TOKEN and NO_LEVEL if they never merge.
struct Merge {
  u32 bits;
  __device__ u32 token() const { return bits & 0xFFFF; }
  __device__ u32 level() const { return bits >> 16 & NO_LEVEL; }
};

// A search whose first load is under way, so that two searches can overlap.
struct PairSearch {
  u32 key, slot;
  uint2 entry;
};

struct Tables {
  uint2 byte_classes[256];  // one byte for each Class, 0 or 1
  u16 byte_tokens[256];
  u8 joinable[65536 / 8];
  u16 byte_pairs[65536];
  u8 kinds[CODE_POINTS];
  uint4 words[1 << WORD_BITS];
  uint2 pairs[1 << PAIR_BITS];
  SpecialToken special_tokens[MAX_SPECIAL_TOKENS];

  __device__ u32 byte_token(u32 byte) const { return __ldg(byte_tokens + byte); }
  __device__ u32 byte_pair_token(u32 left, u32 right) const { return __ldg(byte_pairs + (left << 8 | right)); }
  __device__ u32 can_join(u32 left, u32 right) const { return __ldg(joinable + (left << 5 | right >> 3)) >> (right & 7) & 1; }

  // The token spelt by the first `size` of these 16 bytes, or NO_TOKEN. size <= WORD_BYTES.
  __device__ u32 word_token(uint4 key, int size) const {
    key.x |= ~low_bits(8 * size);
    key.y |= ~low_bits(8 * size - 32);
    key.z |= ~low_bits(8 * size - 64);
    key.w |= ~low_bits(8 * size - 96);
    const u32 mixed = key.x * u32(FACTOR_0) + key.y * u32(FACTOR_1) + key.z * u32(FACTOR_2) + key.w * u32(FACTOR_3);
    for (u32 slot = (mixed ^ mixed >> 15) * u32(FACTOR_0) >> (32 - WORD_BITS);; slot = (slot + 1) % (1 << WORD_BITS)) {
      const uint4 entry = __ldg(words + slot);
      const u32 differs = (entry.x ^ key.x) | (entry.y ^ key.y) | (entry.z ^ key.z) | (entry.w ^ key.w) << 16;
      if (!differs || entry.w >> 16 == NO_TOKEN) return entry.w >> 16;
    }
  }

  __device__ PairSearch start_search(u32 left, u32 right) const {
    const u32 key = left << 16 | right, slot = key * u32(FACTOR_0) >> (32 - PAIR_BITS);
    return {key, slot, __ldg(pairs + slot)};
  }

  __device__ Merge finish(PairSearch search) const {
    while (search.entry.x != search.key) {
      if (!(search.entry.y >> 31)) return {NO_LEVEL << 16 | NO_TOKEN};
      search.slot = (search.slot + 1) % (1 << PAIR_BITS);
      search.entry = __ldg(pairs + search.slot);
    }
    return {search.entry.y};
  }

  __device__ Merge merge_of(u32 left, u32 right) const { return finish(start_search(left, right)); }
};
