// One pass of an LSD radix sort within each table. It is stable, so a row's gradients are always added in one order.
// `counts` is [tile][bin] and `totals` is [table][bin]. The number of bins is a power of two, and at least 32.
#pragma once
#include "../../gpu/include/column_scan.cuh"
#include "tiles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    count_digits(const Tile* tiles, const u32* keys, i64 shift, i64 bins, u32* counts) {
  __shared__ u32 tally[MAX_BINS];
  const Tile tile = tiles[blockIdx.x];
  if (!tile.size) return;
  u32 found[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) found[item] = keys[tile.begin + min(place_of(item), tile.size - 1)];
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) tally[bin] = 0;
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (place_of(item) < tile.size) atomicAdd(&tally[found[item] >> u32(shift) & u32(bins - 1)], 1u);
  __syncthreads();
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) counts[blockIdx.x * bins + bin] = tally[bin];
}

extern "C" __global__ void __launch_bounds__(256) sum_counts(const u32* first_tiles, i64 bins, u32* counts, u32* totals) {
  const u32 groups = u32(bins) / 32, table = blockIdx.x / groups, first = first_tiles[table];
  scan_columns<8>(counts + first * bins, first_tiles[table + 1] - first, bins, blockIdx.x % groups, totals + table * bins);
}

template <int FIRST_BIT, int END_BIT>
__device__ inline u32 lanes_that_agree(u32 digit) {
  u32 lanes = ALL_LANES;
#pragma unroll
  for (int bit = FIRST_BIT; bit < END_BIT; ++bit) {
    const bool set = digit >> bit & 1;
    const u32 votes = __ballot_sync(ALL_LANES, set);
    lanes &= set ? votes : ~votes;
  }
  return lanes;
}

// Turns each warp's count of a bin into where its share starts in the sorted tile, and sets `moves` to how far that
// bin is from its final place. A thread takes two bins, whose 16-bit counts share a word.
__device__ inline void place_bins(u32* pairs, u32 bins, const uint2* before, const uint2* totals, u32 table_begin, u32* moves) {
  u32 in_tile = 0, in_table = table_begin;
  for (u32 first = 0; first < bins / 2; first += THREADS) {
    const u32 pair = first + threadIdx.x;
    const bool live = pair < bins / 2;
    uint2 total{}, earlier{};
    u32 here = 0;
    if (live) {
      total = totals[pair], earlier = before[pair];
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) here += pairs[warp * (bins / 2) + pair];
    }
    const u32 even = here & 0xFFFF;
    const Sums local = block_sums<THREADS>(even + (here >> 16));
    __syncthreads();
    const Sums global = block_sums<THREADS>(total.x + total.y);
    if (live) {
      const u32 start = in_tile + local.before, move = in_table + global.before - start;
      moves[2 * pair] = move + earlier.x;
      moves[2 * pair + 1] = move + total.x - even + earlier.y;
      u32 cursors = start | (start + even) << 16;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        const u32 count = pairs[warp * (bins / 2) + pair];
        pairs[warp * (bins / 2) + pair] = cursors;
        cursors += count;
      }
    }
    in_tile += local.total, in_table += global.total;
    __syncthreads();
  }
}

// The tile is sorted in shared memory first, so that the lookups of one bin are written together.
extern "C" __global__ void __launch_bounds__(THREADS, SCATTER_BLOCKS)
    scatter_lookups(const Tile* tiles, const u32* counts, const u32* totals, i64 shift, i64 bins, const u32* keys,
                    const u32* sources, const u32* scales, u32* new_keys, u32* new_sources, u32* new_scales) {
  const Tile tile = tiles[blockIdx.x];
  if (!tile.size) return;
  u32 *moves = (u32*)dynamic_shared(), *shared = moves + bins;  // first the warps' counts, then the sorted tile
  u16* tally = (u16*)shared + threadIdx.x / 32 * u32(bins);
  const auto digit_of = [&](u32 key) { return key >> u32(shift) & u32(bins - 1); };

  u32 found[ITEMS], places[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)  // padding sorts last
    found[item] = place_of(item) < tile.size ? keys[tile.begin + place_of(item)] : ~0u;
  for (u32 eight = threadIdx.x % 32; eight < bins / 8; eight += 32) ((uint4*)tally)[eight] = uint4{};
  __syncwarp();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 digit = digit_of(found[item]);
    u32 alike = lanes_that_agree<0, 8>(digit);
    if (bins > 256) alike &= lanes_that_agree<8, MAX_BITS>(digit);
    places[item] = tally[digit] + __popc(alike & low_bits(threadIdx.x % 32));
    __syncwarp();
    if (alike >> threadIdx.x % 32 == 1) tally[digit] = places[item] + 1;
    __syncwarp();
  }
  __syncthreads();
  place_bins(shared, bins, (const uint2*)(counts + blockIdx.x * bins), (const uint2*)(totals + tile.table * bins),
             tile.table_begin, moves);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) places[item] += tally[digit_of(found[item])];
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) shared[places[item]] = found[item];

  const auto carry = [&](const u32* values, u32* new_values, bool with_keys) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) found[item] = values[tile.begin + min(place_of(item), tile.size - 1)];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) shared[TILE + places[item]] = found[item];
    __syncthreads();
#pragma unroll 4
    for (u32 place = threadIdx.x; place < tile.size; place += THREADS) {
      const u32 key = shared[place], target = place + moves[digit_of(key)];
      if (with_keys) new_keys[target] = key;
      new_values[target] = shared[TILE + place];
    }
  };
  carry(sources, new_sources, true);
  if (scales) {
    __syncthreads();
    carry(scales, new_scales, false);
  }
}
