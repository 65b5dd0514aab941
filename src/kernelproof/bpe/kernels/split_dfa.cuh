// Every other pre-tokenizer, by the forward and backward DFAs that pretokenize/dfa.py compiles.
//
// Each thread runs both over its span from "any state", and again from the states that its neighbours leave in shared
// memory, until __syncthreads_or finds that none has changed. If a piece start that the tile needs is still unknown, the
// tile is unresolved, and resolve_states.cuh supplies its entry states.
#pragma once
#include "split.cuh"

// Nearer than this to an end of the window, an added token can be missed.
constexpr int FIRST_READ = SPECIAL_BYTES, END_OF_READ = WINDOW - SPECIAL_BYTES;

// A tile's exit states, at FIRST_READ of the next window and END_OF_READ of the one before; or its own entry states.
struct BoundaryStates {
  u8 states[2];
  u16 unresolved;
};

struct States {
  u8 left, right;
  __device__ bool operator!=(States other) const { return left != other.left || right != other.right; }
};

struct AutomatonMemory {
  uint4 classes[TILE_THREADS];  // a byte for each of the window's
  States leaving[TILE_THREADS];
};

struct ClassifiedSpan {
  uint4 classes;
  u32 opens_special, never_starts, beyond_ascii;
};

// Also leaves the classes in `memory`.
__device__ inline ClassifiedSpan classify_span(const Tables& tables, const Window& window, const WindowBounds& bounds, uint4 span,
                                               AutomatonMemory& memory, Status* status) {
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < SPAN; ++i) words[i / 4] |= u32(__ldg(tables.text.automaton.byte_classes + byte_of(span, i))) << 8 * (i % 4);
  const auto mask_of = [&](int flag) {
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) mask |= (words[i] >> flag & 0x01010101) * 0x10204080 >> 28 << 4 * i;
    return mask;
  };
  const auto plain = [&](int i) { return words[i] & (MAX_CLASSES - 1) * 0x01010101; };
  ClassifiedSpan own{{plain(0), plain(1), plain(2), plain(3)}, mask_of(Automaton::OPENS_SPECIAL), 0, 0};
  memory.classes[threadIdx.x] = own.classes;
  if ((span.x | span.y | span.z | span.w) & 0x80808080) {
    const u32 continuation = mask_of(Automaton::CONTINUATION);
    own.beyond_ascii = mask_of(Automaton::BEYOND_ASCII);
    own.never_starts = SPLITS_CHARACTERS ? 0 : continuation;  // whose answers mean nothing
    read_characters(window, bounds, own.beyond_ascii, continuation, status, [&](int i, u32 code_point) {
      reinterpret_cast<u8*>(memory.classes + threadIdx.x)[i] = __ldg(tables.text.kinds + code_point);
    });
    own.classes = memory.classes[threadIdx.x];
  }
  return own;
}

struct Reading {
  States leaving;
  u32 answers;  // bit i: a piece starts at byte i. Bit 16 + i: that is unknown.
};

// Bit i of `edges` is the position before byte i.
template <bool ANSWERS>
__device__ inline Reading read_span(const Automaton& automaton, uint4 classes, u32 edges, States entering) {
  u32 right = entering.right, left = entering.left, rights[SPAN], answers = 0;
#pragma unroll
  for (int i = SPAN - 1; i >= 0; --i)
    rights[i] = right = automaton.step(FROM_RIGHT, edges >> (i + 1) & 1 ? 0 : right, byte_of(classes, i));
#pragma unroll
  for (int i = 0; i < SPAN; ++i) {
    if (edges >> i & 1) left = 0;
    if (ANSWERS) answers |= (automaton.answer(left, rights[i]) * 0x8001 & 0x10001) << i;
    left = automaton.step(FROM_LEFT, left, byte_of(classes, i));
  }
  return {{u8(left), u8(right)}, answers};
}

// As split_window. `entry_states` is null, or this tile's states from resolve_states.cuh.
__device__ inline Split split_by_automaton(const Tables& tables, Window& window, const WindowBounds& bounds, uint4 span,
                                           AddedTokens added, AutomatonMemory& memory, const BoundaryStates* entry_states,
                                           BoundaryStates& boundary, Status* status) {
  const Automaton& automaton = tables.text.automaton;
  const int first = threadIdx.x * SPAN;
  const ClassifiedSpan own = classify_span(tables, window, bounds, span, memory, status);
  const bool has_special = __syncthreads_or(mark_specials(tables, window, bounds, own.opens_special, added, status));
  const auto load_edges = [&] { return window.text_edges.from(first) | (has_special ? window.special_edges.from(first) : 0); };
  const u32 edges = load_edges();
  const u32 in_special = has_special ? window.in_special.own_span() : 0;

  const States any{u8(automaton.any_state(FROM_LEFT)), u8(automaton.any_state(FROM_RIGHT))};
  const States outside = entry_states ? States{entry_states->states[FROM_LEFT], entry_states->states[FROM_RIGHT]} : any;
  const bool reads = first >= FIRST_READ && first < END_OF_READ;
  Reading reading = read_span<false>(automaton, own.classes, edges, any);
  States entering{0xFF, 0xFF};
  for (bool changed = true; changed;) {
    const States left_before = memory.leaving[threadIdx.x] = reading.leaving;
    __syncthreads();
    if (reads) {
      const States latest{first == FIRST_READ ? outside.left : memory.leaving[threadIdx.x - 1].left,
                          first + SPAN == END_OF_READ ? outside.right : memory.leaving[threadIdx.x + 1].right};
      // Loading both again keeps what each byte needs of them from being hoisted out of the loop, and spilled.
      if (latest != entering) reading = read_span<true>(automaton, memory.classes[threadIdx.x], load_edges(), entering = latest);
    }
    changed = __syncthreads_or(reading.leaving != left_before);
  }

  const u32 free_to_start = ~own.never_starts & ~in_special & ~edges;
  const u32 needed = own_bytes_between(max(bounds.begin, HALO - SHORT_SEGMENT), min(bounds.end, HALO + TILE + SHORT_SEGMENT));
  const bool unresolved = __syncthreads_or(reading.answers >> SPAN & free_to_start & needed);
  if (first == FIRST_READ + TILE) boundary.states[FROM_LEFT] = entering.left;
  if (first + SPAN == END_OF_READ - TILE) boundary.states[FROM_RIGHT] = entering.right;
  if (threadIdx.x == 0) boundary.unresolved = unresolved;
  return {((reading.answers & free_to_start) | edges) & 0xFFFF, in_special, own.beyond_ascii != 0, unresolved};
}
