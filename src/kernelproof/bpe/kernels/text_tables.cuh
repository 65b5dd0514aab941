// The pre-tokenizer's and normalizer's tables in global memory, read through the read-only data cache (__ldg).
// cuda/text_tables.py builds them and supplies the upper-case constants.
#pragma once
#include "../../gpu/include/block.cuh"

// For GPT-2's split. A character's kind, as unicode.py numbers them, is also its class.
enum Class { LETTER, NUMBER, SPACE, CONTINUATION, BLANK, QUOTE, BEYOND_ASCII, OPENS_SPECIAL, CLASSES };

enum Direction { FROM_LEFT, FROM_RIGHT };

// Any other split, as dfa.py compiles it. State 0 is that at an edge.
struct Automaton {
  enum Flag { OPENS_SPECIAL = 5, CONTINUATION, BEYOND_ASCII };  // the bits above a byte's class
  u8 byte_classes[256];
  u8 transitions[2][MAX_STATES][MAX_CLASSES];
  u8 answers[MAX_STATES][MAX_STATES];  // 0 or 1 for whether a piece starts; 2 if the states leave it unknown
  u32 exact_states[2];

  __device__ u32 step(Direction direction, u32 state, u32 which) const { return __ldg(&transitions[direction][state][which]); }
  __device__ u32 answer(u32 left, u32 right) const { return __ldg(&answers[left][right]); }
  __device__ u32 any_state(Direction direction) const { return __ldg(exact_states + direction); }
  __device__ bool is_exact(Direction direction, u32 state) const { return state < any_state(direction); }
};

// pretokenize/normalization.py explains them.
struct Properties {
  u32 bits;
  __device__ u32 combining_class() const { return bits & 0xFF; }
  __device__ bool joining() const { return bits >> 8 & 1; }
  __device__ bool unstable() const { return bits >> 9 & 1; }
  __device__ bool space() const { return bits >> 10 & 1; }
  __device__ bool composes() const { return bits >> 11 & 1; }  // with some character before it
  __device__ int parts() const { return bits >> 12 & 15; }  // 0 if it does not decompose
  __device__ u32 first_part() const { return bits >> 16; }
};

struct TextTables {
  uint2 byte_classes[256];  // one byte for each Class, 0 or 1
  u8 kinds[CODE_POINTS];    // or the automaton's classes
  Automaton automaton;
  alignas(LINE) u32 character_properties[REWRITTEN_CODE_POINTS];
  u32 parts[MAX_PARTS];
  u64 compositions[MAX_COMPOSITIONS];  // first << 42 | second << 21 | composed, sorted

  __device__ Properties properties(u32 code_point) const {
    return {code_point < REWRITTEN_CODE_POINTS ? __ldg(character_properties + code_point) : 0};
  }
};
