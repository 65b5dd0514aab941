// Lookups are put in order of table, and each table's are cut into tiles, one to a block. Only the GPU knows how many
// lookups a table has, so the host launches the most tiles there can be, and the spare ones are empty.
#pragma once
#include "../../gpu/include/block.cuh"

constexpr int THREADS = SORT_THREADS, WARPS = THREADS / 32, ITEMS = TILE / THREADS;

// structs.py has the same fields, for the host and for Triton.
struct Table {
  i64 weights, first_state, second_state, rows, width, dims, first_feature, end_feature;
};
struct Feature {  // listed by table
  i64 number, column;
};
struct alignas(16) Tile {
  u32 table, begin, size, segments, first_tile, table_begin, table_end, rows;
};

// A warp takes consecutive places of a tile.
__device__ inline u32 place_of(int item) { return (threadIdx.x / 32 * ITEMS + item) * 32 + threadIdx.x % 32; }

// The first place from `low` at which `holds` is false, or `high`. All lanes must call it, and each tries one place.
template <class Predicate>
__device__ inline u32 warp_search(u32 low, u32 high, Predicate holds) {
  while (low < high) {
    const u32 step = (high - low + 31) / 32, place = low + threadIdx.x % 32 * step + step - 1;
    const u32 failed = __ballot_sync(ALL_LANES, place >= high || !holds(place));
    if (!failed) return high;
    low += lowest_bit(failed) * step;
    high = min(high, low + step - 1);
  }
  return low;
}
