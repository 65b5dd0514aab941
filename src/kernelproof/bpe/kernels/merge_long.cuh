// BPE on segments that are too long for one thread, in linear time.
//
// The merges in one level of the merge schedule commute (vocab/merge_schedule.py), so one pass applies them all, and there
// are a few hundred levels. Two cases need an order. In a run of one repeated token, a parity scan takes every other pair
// from the left. A chain of merges has a level of its own, which one thread applies.
//
// Grid           One block per segment.
// Block          One warp in merge_long, and HUGE_THREADS (1,024) threads in merge_huge. A thread scans 8 slots per step.
// Shared memory  A queue of pairs to merge, and two flags per warp. Slots and levels stay in global memory.
// Barriers       The scan uses __ballot_sync within a warp and __syncthreads across warps. A block-wide minimum gives the
//                next level.
#pragma once
#include "tiling.cuh"
#include "tables.cuh"

constexpr u32 ABSORBED = 0xFFFF;  // in place of a level: no token starts here

// A segmented scan of one bit, "the next token has just been taken". Each bit of a mask is a range of slots.
struct ParityScan {
  u32 resets;  // the range holds a token that does not merge, so what came before is forgotten
  u32 flips;   // whether an odd number of mergeable pairs follows the last such token

  __device__ static ParityScan of_warp(bool resets, bool flips) {
    return {__ballot_sync(ALL_LANES, resets), __ballot_sync(ALL_LANES, flips)};
  }

  __device__ bool after(int ranges, bool taken) const {
    const u32 earlier_resets = resets & low_bits(ranges), earlier_flips = flips & low_bits(ranges);
    return earlier_resets ? __popc(earlier_flips >> highest_bit(earlier_resets)) & 1 : taken ^ (__popc(earlier_flips) & 1);
  }
};

template <int THREADS>
struct LongSegment {
  static constexpr int CHUNK = THREADS * 8;  // slots per step: one 16-byte load of levels per thread

  struct Shared {
    u32 queue[CHUNK];  // the pairs to merge; a step adds at most half of this
    u32 queued;
    bool resets[THREADS / 32], flips[THREADS / 32];
  };

  const Tables& tables;
  Shared& shared;
  Slot* slots;
  u16* levels;  // of the pair that starts at each slot
  u32 begin, end;

  __device__ u32 token_after(u32 at) const {
    do ++at;
    while (at < end && slots[at] == NO_TOKEN);
    return at;
  }

  __device__ u32 token_before(u32 at) const {
    do --at;
    while (slots[at] == NO_TOKEN);
    return at;
  }

  __device__ u32 set_level(u32 at, u32 left, u32 right) const {
    return levels[at] = tables.level_of(tables.merge_of(left, right));
  }

  // Gives the bytes that have a token consecutive slots, and ends the segment after them.
  __device__ void drop_bytes(const u8* text) {
    u32 kept = begin;
    for (u32 at = begin + threadIdx.x; at - threadIdx.x < end; at += THREADS) {
      const u32 token = at < end ? tables.byte_token(text[at]) : DROPPED;
      const Sums sums = block_sums<THREADS>(token != DROPPED);
      if (token != DROPPED) slots[kept + sums.before] = token;
      kept += sums.total;
      __syncthreads();
    }
    end = kept;
  }

  // Like the three methods after it, this returns the lowest level that the thread has seen and left for later.
  __device__ u32 start(const u8* text) const {
    const auto token_at = [&](u32 at) { return DROPS_BYTES ? slots[at] : tables.byte_token(text[at]); };
    u32 lowest = NO_LEVEL;
    for (u32 at = begin + threadIdx.x; at < end; at += THREADS) {
      const u32 token = token_at(at);
      if (!DROPS_BYTES) slots[at] = token;
      lowest = min(lowest, set_level(at, token, at + 1 < end ? token_at(at + 1) : NO_TOKEN));
    }
    return lowest;
  }

  // As `start`, with one token for each longer character that has one.
  __device__ u32 start_from_characters(const u8* text) const {
    for (u32 at = begin + threadIdx.x; at < end; at += THREADS) {
      u32 lead = at;
      while (text[lead] >> 6 == 2) --lead;
      int size;
      const u32 token = text[lead] >= 0xC0 ? tables.character_token(text + lead, min(end - lead, 4u), size) : NO_TOKEN;
      slots[at] = token == NO_TOKEN ? tables.byte_token(text[at]) : at == lead ? token : NO_TOKEN;
    }
    __syncthreads();
    u32 lowest = NO_LEVEL;
    for (u32 at = begin + threadIdx.x; at < end; at += THREADS) {
      const u32 right = token_after(at);
      if (slots[at] == NO_TOKEN) levels[at] = ABSORBED;
      else lowest = min(lowest, set_level(at, slots[at], right < end ? slots[right] : NO_TOKEN));
    }
    return lowest;
  }

  __device__ u32 merge_queued(u32 queued) const {
    for (u32 index = threadIdx.x; index < queued; index += THREADS) {
      const u32 at = shared.queue[index], right = token_after(at);
      slots[at] = tables.merge_of(slots[at], slots[right]).token();
      slots[right] = NO_TOKEN;
      levels[right] = ABSORBED;
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.queued = 0;
    u32 lowest = NO_LEVEL;
    for (u32 index = threadIdx.x; index < queued; index += THREADS) {
      const u32 at = shared.queue[index], right = token_after(at), token = slots[at];
      lowest = min(lowest, set_level(at, token, right < end ? slots[right] : NO_TOKEN));
      if (at > begin) {
        const u32 left = token_before(at);
        lowest = min(lowest, set_level(left, slots[left], token));
      }
    }
    __syncthreads();
    return lowest;
  }

  __device__ u32 merge_level(u32 level) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 lowest = NO_LEVEL;
    bool carried = false;
    for (u32 chunk = begin / 8 * 8; chunk < end; chunk += CHUNK) {
      const u32 first = chunk + 8 * threadIdx.x;
      u32 hits = 0, others = 0;
      if (first < end) {
        const uint4 eight = *reinterpret_cast<const uint4*>(levels + first);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const u32 found = first + i - begin < end - begin ? element(eight, i) : ABSORBED;
          hits |= u32(found == level) << i;
          others |= u32(found != level && found != ABSORBED) << i;
          if (found != level) lowest = min(lowest, found);
        }
      }

      const ParityScan lanes = ParityScan::of_warp(others, __popc(others ? hits >> highest_bit(others) : hits) & 1);
      if (lane == 0) shared.resets[warp] = lanes.resets, shared.flips[warp] = lanes.after(32, false);
      __syncthreads();
      const bool is_warp = lane < THREADS / 32;
      const ParityScan warps = ParityScan::of_warp(is_warp && shared.resets[lane], is_warp && shared.flips[lane]);
      bool taken = hits && lanes.after(lane, warps.after(warp, carried));
      carried = warps.after(32, carried);

      bool filling_up = false;
      for (u32 tokens = hits ? hits | others : 0; tokens; tokens &= tokens - 1) {
        const int i = lowest_bit(tokens);
        taken = !taken && hits >> i & 1;
        if (taken) {
          const u32 index = atomicAdd(&shared.queued, 1);
          shared.queue[index] = first + i;
          filling_up |= index >= CHUNK / 2 - 1;
        }
      }
      if (__syncthreads_or(filling_up) || end - chunk <= CHUNK) {
        lowest = min(lowest, merge_queued(shared.queued));
        carried = false;  // the token that was taken is gone now
      }
    }
    return lowest;
  }

  // Merges the pair at `at`, and then whichever neighbour of the new token belongs to the same chain, best first.
  __device__ void merge_chain(u32 at, u32 level) const {
    while (levels[at] == level) {
      const u32 absorbed = token_after(at), right = token_after(absorbed), left = at > begin ? token_before(at) : at;
      const u32 token = slots[at] = tables.merge_of(slots[at], slots[absorbed]).token();
      slots[absorbed] = NO_TOKEN;
      levels[absorbed] = ABSORBED;
      const Merge with_right = tables.merge_of(token, right < end ? slots[right] : NO_TOKEN);
      levels[at] = tables.level_of(with_right);
      if (left == at) continue;
      const Merge with_left = tables.merge_of(slots[left], token);
      levels[left] = tables.level_of(with_left);
      if (levels[left] == level && (levels[at] != level || with_left.token() <= with_right.token())) at = left;
    }
  }

  __device__ void merge_in_order(u32 level) const {
    for (u32 first = begin; threadIdx.x < 32 && first < end; first += 32) {
      u32 hits = __ballot_sync(ALL_LANES, first + threadIdx.x < end && levels[first + threadIdx.x] == level);
      __syncwarp();
      for (; threadIdx.x == 0 && hits; hits &= hits - 1) merge_chain(first + lowest_bit(hits), level);
      __syncwarp();
    }
    __syncthreads();
  }
};

// encode_tiles leaves a long segment one token in its first slot, so it ends at the next token. Gives up past `limit`.
template <int THREADS>
__device__ inline u32 segment_end(const Slot* slots, u32 begin, u32 length, u32 limit) {
  for (u32 at = begin + 1 + threadIdx.x; at - threadIdx.x - begin <= limit; at += THREADS) {
    const bool ends = at >= length || slots[at] != NO_TOKEN;
    if (__syncthreads_or(ends)) return block_min<THREADS>(ends ? at : ~0u);
  }
  return 0;
}

template <int THREADS>
__device__ inline void merge_segment(const Tables& tables, const u8* text, u32 begin, u32 end, Slot* slots, u16* levels,
                                     u32* counts) {
  __shared__ typename LongSegment<THREADS>::Shared shared;
  if (threadIdx.x == 0) shared.queued = 0;
  __syncthreads();
  LongSegment<THREADS> segment{tables, shared, slots, levels, begin, end};
  if (DROPS_BYTES) segment.drop_bytes(text);
  if (segment.end == begin && threadIdx.x == 0) slots[begin] = DROPPED, atomicAdd(counts + begin / TILE, ~0u);
  const u32 in_order_bit = tables.in_order_bit;
  u32 level = block_min<THREADS>(BY_CHARACTERS ? segment.start_from_characters(text) : segment.start(text));
  while (level != NO_LEVEL) {
    if (level & in_order_bit) segment.merge_in_order(level);  // which leaves merge_level only to find the next
    level = block_min<THREADS>(segment.merge_level(level));
  }
  for (u32 at = begin + 1 + threadIdx.x; at < end; at += THREADS)
    if (slots[at] != NO_TOKEN) atomicAdd(counts + at / TILE, 1);
}

// One warp per long segment. It leaves those over HUGE_SEGMENT bytes to merge_huge.
extern "C" __global__ void __launch_bounds__(32)
merge_long(const Tables* __restrict__ tables, const u8* text, i64 length, Slot* slots, u16* levels, u32* counts,
           const u32* long_starts, u32* huge_starts, Status* status) {
  const u32 begin = long_starts[blockIdx.x], end = segment_end<32>(slots, begin, length, HUGE_SEGMENT);
  if (end) merge_segment<32>(*tables, text, begin, end, slots, levels, counts);
  else if (threadIdx.x == 0) huge_starts[atomicAdd(&status->huge_segments, 1)] = begin;
}

// One block per huge segment. The host does not know how many there are, and launches enough.
extern "C" __global__ void __launch_bounds__(HUGE_THREADS)
merge_huge(const Tables* __restrict__ tables, const u8* text, i64 length, Slot* slots, u16* levels, u32* counts,
           const u32* huge_starts, const Status* status) {
  if (blockIdx.x >= status->huge_segments) return;
  const u32 begin = huge_starts[blockIdx.x], end = segment_end<HUGE_THREADS>(slots, begin, length, ~0u);
  merge_segment<HUGE_THREADS>(*tables, text, begin, end, slots, levels, counts);
}
