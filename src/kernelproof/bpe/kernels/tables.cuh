// The vocabulary in global memory: hash tables with linear probing, read through the read-only data cache (__ldg).
// cuda/tables.py builds them and supplies the upper-case constants.
#pragma once
#include "tiling.cuh"
#include "text_tables.cuh"
#include "added_tables.cuh"

constexpr int LONG_WORDS = 1 << LONG_WORD_BITS;

// What two neighbouring tokens become: the upper half of their entry.
struct Merge {
  u32 bits = WIDE_CODES ? NO_TOKEN << 8 : NO_LEVEL << 16 | NO_TOKEN;  // they never merge
  __device__ u32 token() const { return (WIDE_CODES ? bits >> 8 : bits) & NO_TOKEN; }
};

// A probe whose first load is in flight, so that two probes overlap their latency.
struct PairSearch {
  u32 key, wide_key, slot;  // a wide pair has 8 bits more
  uint2 entry;
  __device__ bool found() const { return entry.x == key && (!WIDE_CODES || (entry.y & 0xFF) == wide_key); }
};

__device__ inline u32 mixed(u32 sum) { return (sum ^ sum >> 15) * u32(FACTOR_0); }

__device__ inline u32 weighted_sum(uint4 key) {
  return key.x * u32(FACTOR_0) + key.y * u32(FACTOR_1) + key.z * u32(FACTOR_2) + key.w * u32(FACTOR_3);
}

// The first `size` bytes, then 0xFF.
__device__ inline uint4 padded(uint4 bytes, int size) {
  return {bytes.x | ~low_bits(8 * size), bytes.y | ~low_bits(8 * size - 32), bytes.z | ~low_bits(8 * size - 64),
          bytes.w | ~low_bits(8 * size - 96)};
}

// Each table starts a cache line, since a warp waits for every line that its lanes touch.
struct Tables {
  u32 first_whole_only;  // from this code on, a token matches only a whole piece
  u32 in_order_bit;      // a level with this bit is merged from left to right
  alignas(LINE) Slot byte_tokens[256];
  u8 joinable[65536 / 8];
  u8 joinable_characters[CUTS_CHARACTERS ? (1 << 24) / 8 : 1];
  alignas(LINE) Slot byte_pairs[65536];
  uint4 words[1 << HASH_BITS];
  uint4 long_words[LONG_WORDS][2];
  alignas(LINE) u32 long_word_tokens[LONG_WORDS];
  alignas(LINE) uint2 pairs[1 << HASH_BITS];
  u16 levels[CODES];  // of the merge that makes each token
  int ids[CODES];
  TextTables text;
  alignas(LINE) AddedTables added;  // last, since its size varies

  __device__ u32 byte_token(u32 byte) const { return __ldg(byte_tokens + byte); }
  __device__ u32 byte_pair_token(u32 left, u32 right) const { return __ldg(byte_pairs + (left << 8 | right)); }
  __device__ u32 can_join(u32 left, u32 right) const { return __ldg(joinable + (left << 5 | right >> 3)) >> (right & 7) & 1; }
  __device__ int id_of(u32 code) const { return RENUMBERED ? __ldg(ids + code) : code; }

  // `around` is the last two bytes of one longer character and the first two of the next. Six bits of each count.
  __device__ bool characters_can_join(u32 around) const {
    const u32 index = (around & 63) << 18 | (around >> 8 & 63) << 12 | (around >> 16 & 63) << 6 | (around >> 24 & 63);
    return __ldg(joinable_characters + index / 8) >> index % 8 & 1;
  }

  // The token spelt by the first `size` of these 16 bytes, or NO_TOKEN. size <= WORD_BYTES.
  __device__ u32 word_token(uint4 bytes, int size) const {
    constexpr int LAST_BITS = 8 * (WORD_BYTES - 12);
    const uint4 key = padded(bytes, size);
    for (u32 slot = mixed(weighted_sum(key)) >> (32 - HASH_BITS);; slot = (slot + 1) % (1 << HASH_BITS)) {
      const uint4 entry = __ldg(words + slot);
      const u32 differs = (entry.x ^ key.x) | (entry.y ^ key.y) | (entry.z ^ key.z) | (entry.w ^ key.w) << (32 - LAST_BITS);
      if (!differs || entry.w >> LAST_BITS == NO_TOKEN) return entry.w >> LAST_BITS;
    }
  }

  // The token of the character that starts these `room` bytes, or NO_TOKEN; and its size.
  __device__ u32 character_token(const u8* bytes, int room, int& size) const {
    u32 word = bytes[0];
    for (size = 1; size < min(room, 4) && bytes[size] >> 6 == 2; ++size) word |= u32(bytes[size]) << 8 * size;
    return word_token({word, 0, 0, 0}, size);
  }

  // As word_token, for up to 32 bytes. NO_TOKEN here does not rule out that merging them gives one token.
  __device__ u32 long_word_token(uint4 low_bytes, uint4 high_bytes, int size) const {
    const uint4 low = padded(low_bytes, size), high = padded(high_bytes, size - 16);
    const auto same = [](uint4 a, uint4 b) { return a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w; };
    const u32 hash = mixed(mixed(weighted_sum(low)) + weighted_sum(high));
    for (u32 slot = u64(hash) >> (32 - LONG_WORD_BITS);; slot = (slot + 1) % (1 << LONG_WORD_BITS)) {
      const u32 token = __ldg(long_word_tokens + slot);
      if (token == NO_TOKEN || (same(__ldg(long_words[slot]), low) && same(__ldg(long_words[slot] + 1), high))) return token;
    }
  }

  __device__ PairSearch start_search(u32 left, u32 right) const {
    const u32 key = left << (WIDE_CODES ? 20 : 16) | right;
    const u32 hash = WIDE_CODES ? mixed(left * u32(FACTOR_1) + right * u32(FACTOR_2)) : key * u32(FACTOR_0);
    const u32 slot = hash >> (32 - HASH_BITS);
    return {key, left >> 12, slot, __ldg(pairs + slot)};
  }

  __device__ Merge finish(PairSearch search) const {
    while (!search.found()) {
      if (!(search.entry.y >> 31)) return {};
      search.slot = (search.slot + 1) % (1 << HASH_BITS);
      search.entry = __ldg(pairs + search.slot);
    }
    return {search.entry.y};
  }

  __device__ Merge merge_of(u32 left, u32 right) const { return finish(start_search(left, right)); }

  __device__ u32 level_of(Merge merge) const {
    if (!WIDE_CODES) return merge.bits >> 16 & NO_LEVEL;
    return merge.token() == NO_TOKEN ? NO_LEVEL : __ldg(levels + merge.token());
  }
};
