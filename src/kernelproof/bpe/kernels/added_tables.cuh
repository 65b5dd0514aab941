// The added tokens' tables in global memory, read through the read-only data cache (__ldg).
// cuda/added_tables.py builds them and supplies the upper-case constants.
#pragma once
#include "../../gpu/include/block.cuh"

// Tokens are looked for in the text as given, and then in the normalized text. Each is also the root of a trie.
enum Pass { AS_GIVEN, AS_NORMALIZED };

struct AddedTables {
  u32 codes[MAX_ADDED_TOKENS];
  u8 byte_pairs[65536 / 8];
  u8 word_characters[CODE_POINTS / 8];
  u16 tokens[MAX_TRIE_NODES];  // 1 + the index of the one that ends at each node, or 0
  u16 children[1][256];        // a row for each node follows: 0 where no token goes on

  __device__ u32 child(u32 node, u32 byte) const {
    return __ldg(reinterpret_cast<const u16*>(children) + 256 * node + byte);
  }
  __device__ int token_at(u32 node) const { return __ldg(tokens + node) - 1; }
  __device__ bool has_pair(u32 left, u32 right) const {
    return __ldg(byte_pairs + (left << 5 | right >> 3)) >> (right & 7) & 1;
  }
  __device__ bool is_word(u32 code_point) const {
    return __ldg(word_characters + code_point / 8) >> code_point % 8 & 1;
  }

  // Calls `visit(index, size)` for each token that `bytes` start with, shortest first, until it returns false.
  template <class Visit>
  __device__ void walk(Pass pass, const u8* bytes, int room, Visit visit) const {
    u32 node = pass;
    for (int size = 1; size <= room && (node = child(node, bytes[size - 1])); ++size)
      if (const int index = token_at(node); index >= 0 && !visit(index, size)) return;
  }
};
