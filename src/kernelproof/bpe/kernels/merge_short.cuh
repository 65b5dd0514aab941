// BPE on a segment of up to 32 bytes, by one thread. Its slots and candidate merges are in shared memory that no other
// thread touches, and a 32-bit mask of the live slots is in a register, so there is no barrier.
#pragma once
#include "tables.cuh"

// What four neighbouring pairs would become: one load, since finding the lowest is most of the work.
#if WIDE_CODES
using PairRow = uint4;
constexpr int POSITION_BITS = 5;

__device__ inline PairRow make_row(const u32 (&tokens)[4]) { return {tokens[0], tokens[1], tokens[2], tokens[3]}; }

// token << POSITION_BITS | position
__device__ inline u32 best_in_row(PairRow row, u32 first) {
  return min(min(row.x * 32 + first, row.y * 32 + first + 1), min(row.z * 32 + first + 2, row.w * 32 + first + 3));
}
#else
using PairRow = uint2;
constexpr int POSITION_BITS = 16;

__device__ inline PairRow make_row(const u32 (&tokens)[4]) { return {tokens[0] | tokens[1] << 16, tokens[2] | tokens[3] << 16}; }

__device__ inline u32 best_in_row(PairRow row, u32 first) {
  return min(min(__byte_perm(row.x, first, 0x1054), __byte_perm(row.x, first + 1, 0x3254)),
             min(__byte_perm(row.y, first + 2, 0x1054), __byte_perm(row.y, first + 3, 0x3254)));
}
#endif

// Closes up the bytes that have a token, and returns their number. If none has, one stays to mark the segment.
__device__ inline int drop_bytes(const Tables& tables, u8* bytes, int size) {
  int kept = 0;
  for (int at = 0; at < size; ++at)
    if (tables.byte_token(bytes[at]) != DROPPED) bytes[kept++] = bytes[at];
  return max(kept, 1);
}

// Makes one token of each longer character that has one. Returns the slots that are left.
__device__ inline u32 join_characters(const Tables& tables, const u8* bytes, int size, Slot* slots, Slot* pair_tokens) {
  u32 filled = low_bits(size);
  for (int at = 0, before = -1, step; at < size; at += step) {
    step = 1;
    const u32 token = bytes[at] >= 0xC0 ? tables.character_token(bytes + at, size - at, step) : NO_TOKEN;
    if (token != NO_TOKEN) {
      slots[at] = token;
      for (int inside = at + 1; inside < at + step; ++inside) slots[inside] = NO_TOKEN, filled ^= 1u << inside;
    }
    if (before >= 0 && (bytes[before] | bytes[at]) >= 0x80) pair_tokens[before] = tables.merge_of(slots[before], slots[at]).token();
    before = at;
  }
  return filled;
}

// The lowest code that a pair can become goes first.
__device__ inline void merge_short(const Tables& tables, const u8* bytes, int size, Slot* slots, PairRow* rows) {
  const int pairs = size - 1;
  Slot* pair_tokens = reinterpret_cast<Slot*>(rows);
  u32 all_bytes = bytes[pairs];
#pragma unroll 1
  for (int first = 0; first < pairs; first += 4) {
    u32 tokens[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = first + i;
      tokens[i] = at < pairs ? tables.byte_pair_token(bytes[at], bytes[at + 1]) : NO_TOKEN;
      if (at < pairs) slots[at] = tables.byte_token(bytes[at]), all_bytes |= bytes[at];
    }
    rows[first / 4] = make_row(tokens);
  }
  slots[pairs] = tables.byte_token(bytes[pairs]);

  u32 filled = BY_CHARACTERS && all_bytes >= 0x80 ? join_characters(tables, bytes, size, slots, pair_tokens) : low_bits(size);
  for (;;) {
    u32 best = ~0u;
#pragma unroll
    for (int first = 0; first < SHORT_SEGMENT; first += 4) {
      if (first >= pairs) break;
      best = min(best, best_in_row(rows[first / 4], first));
    }
    const u32 token = best >> POSITION_BITS, at = best & 31;
    if (token == NO_TOKEN) return;

    const u32 earlier = filled & ~(~0u << at), later = filled & ~1u << at, beyond = later & (later - 1);
    const int absorbed = lowest_bit(later), left = highest_bit(earlier);
    const PairSearch with_left = tables.start_search(earlier ? slots[left] : NO_TOKEN, token);
    const PairSearch with_right = tables.start_search(token, beyond ? slots[lowest_bit(beyond)] : NO_TOKEN);
    filled ^= 1u << absorbed;
    slots[at] = token;
    slots[absorbed] = NO_TOKEN;
    if (beyond) pair_tokens[absorbed] = NO_TOKEN;
    if (earlier) pair_tokens[left] = tables.finish(with_left).token();
    pair_tokens[at] = tables.finish(with_right).token();
  }
}
