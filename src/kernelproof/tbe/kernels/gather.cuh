// From the caller's indices and offsets to one entry per lookup, in order of table:
//   key     its row, or the table's number of rows if the index is out of range;
//   source  where its gradient starts, in units of the greatest common divisor of the widths;
//   scale   what multiplies that gradient, where there are per-sample weights or means.
#pragma once
#include "tiles.cuh"

struct Integers {
  const void* values;
  bool wide;

  __device__ i64 operator[](u32 place) const {
    return wide ? __ldg((const i64*)values + place) : __ldg((const int*)values + place);
  }
};

// One block. `feature_begins` and `first_tiles` have an entry for each feature or table, and one more.
// It also starts the gradient's factor, which spares the host a launch.
extern "C" __global__ void __launch_bounds__(THREADS)
    plan_tiles(const void* offset_values, i64 wide_offsets, i64 n, i64 batch, const Table* tables, i64 table_count,
               const Feature* features, i64 feature_count, u32* feature_begins, u32* first_tiles, Tile* tiles,
               i64 tile_count, u32* malformed, float* factor) {
  const Integers offsets{offset_values, bool(wide_offsets)};
  bool broken = false;
  u32 lookups = 0, used_tiles = 0;
  for (u32 first = 0; first <= feature_count; first += THREADS) {
    const u32 feature = first + threadIdx.x;
    i64 begin = 0, end = 0;
    if (feature < feature_count) {
      const u32 bag = features[feature].number * batch;
      begin = offsets[bag], end = offsets[bag + batch];
    }
    const Sums sums = block_sums<THREADS>(u32(end) - u32(begin));
    if (feature <= feature_count) feature_begins[feature] = lookups + sums.before;
    lookups += sums.total;
    broken |= __syncthreads_or(begin < 0 || end < begin || end > n);
  }
  for (u32 first = 0; first <= table_count; first += THREADS) {
    const u32 table = first + threadIdx.x;
    u32 size = 0;
    if (table < table_count && !broken)
      size = feature_begins[tables[table].end_feature] - feature_begins[tables[table].first_feature];
    const Sums sums = block_sums<THREADS>((size + TILE - 1) / TILE);
    if (table <= table_count) first_tiles[table] = used_tiles + sums.before;
    used_tiles += sums.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) *malformed = broken, *factor = 1.f;
  for (u32 number = threadIdx.x; number < tile_count; number += THREADS) {
    Tile tile{};
    if (number < used_tiles) {
      for (u32 end = table_count; tile.table + 1 < end;) {
        const u32 middle = (tile.table + end) / 2;
        if (first_tiles[middle] <= number) tile.table = middle;
        else end = middle;
      }
      const Table& table = tables[tile.table];
      tile.rows = table.rows, tile.first_tile = first_tiles[tile.table];
      tile.table_begin = feature_begins[table.first_feature], tile.table_end = feature_begins[table.end_feature];
      tile.begin = tile.table_begin + (number - tile.first_tile) * TILE;
      tile.size = min(u32(TILE), tile.table_end - tile.begin);
    }
    tiles[number] = tile;
  }
}

// Also counts the first digit of the keys, and looks for offsets that fall. It sets `error_flag`, which is in host
// memory, wherever forward would, and long before forward ends. If asked, it copies the batch in 32 bits, with what
// was out of range still so.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    gather_lookups(const void* offset_values, i64 wide_offsets, const void* index_values, i64 wide_indices,
                   const float* weights, i64 n, i64 batch, i64 pooled, i64 mean, i64 source_stride, const Table* tables,
                   const Feature* features, i64 feature_count, const u32* feature_begins, const Tile* tiles,
                   i64 tile_count, u32* malformed, u32* keys, u32* sources, float* scales, u32* counts, i64 bins,
                   u32* error_flag, u32* index_copies, int* offset_copies) {
  __shared__ u32 tally[MAX_BINS];
  const Integers offsets{offset_values, bool(wide_offsets)}, indices{index_values, bool(wide_indices)};
  const Tile tile = tiles[blockIdx.x];
  bool falls = false;
#pragma unroll 4
  for (i64 bag = i64(blockIdx.x) * THREADS + threadIdx.x; bag < feature_count * batch; bag += tile_count * THREADS) {
    const i64 begin = offsets[bag], end = offsets[bag + 1];
    falls |= end < begin;
    if (offset_copies) offset_copies[bag + 1] = end < 0 || end > n ? -1 : int(end);
    if (offset_copies && bag == 0) offset_copies[0] = begin < 0 || begin > n ? -1 : int(begin);
  }
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) tally[bin] = 0;
  if (__syncthreads_or(falls) && threadIdx.x == 0) *malformed = *error_flag = 1;
  if (blockIdx.x + threadIdx.x == 0 && (offsets[0] != 0 || offsets[feature_count * batch] != n)) *error_flag = 1;
  if (!tile.size) return;

  const Table& table = tables[tile.table];
  const u32 tile_end = tile.begin + tile.size, last_feature = table.end_feature - 1;
  bool out_of_range = false;
  u32 feature = warp_search(table.first_feature, last_feature, [&](u32 at) { return feature_begins[at + 1] <= tile.begin; });
  for (; feature <= last_feature && feature_begins[feature] < tile_end; ++feature) {
    const u32 feature_begin = feature_begins[feature], feature_end = feature_begins[feature + 1];
    const u32 first_bag = features[feature].number * batch, column = features[feature].column;
    const u32 shift = feature_begin - u32(offsets[first_bag]);  // from the caller's order to ours, modulo 2³²
    const u32 begin = max(feature_begin, tile.begin) - shift, end = min(feature_end, tile_end) - shift;

    constexpr int AT_ONCE = 8;
    for (u32 first = begin + threadIdx.x; first < end; first += AT_ONCE * THREADS) {
      u64 found[AT_ONCE];
      float weight[AT_ONCE];
#pragma unroll
      for (int item = 0; item < AT_ONCE; ++item) {
        const u32 lookup = min(first + item * THREADS, end - 1);
        found[item] = indices[lookup];
        weight[item] = weights ? __ldg(weights + lookup) : 1.f;
      }
#pragma unroll
      for (int item = 0; item < AT_ONCE; ++item) {
        const u32 lookup = first + item * THREADS, key = min(found[item], u64(tile.rows));
        if (lookup >= end) break;
        keys[lookup + shift] = key;
        if (index_copies) index_copies[lookup] = key;
        out_of_range |= key == tile.rows;
        atomicAdd(&tally[key & u32(bins - 1)], 1u);
        if (!pooled) sources[lookup + shift] = lookup;
        if (weights && !mean) scales[lookup + shift] = weight[item];
      }
    }
    if (!pooled) continue;

    // A team of threads fills each bag. Its size follows the mean length, so that most stores are neighbours.
    const u32 low = warp_search(0, batch, [&](u32 bag) { return offsets[first_bag + bag + 1] <= begin; });
    const u32 high = warp_search(low, batch, [&](u32 bag) { return offsets[first_bag + bag] < end; });
    constexpr u32 LARGEST_TEAM = THREADS & -THREADS;  // the greatest power of two that divides the block
    const u32 team = min(LARGEST_TEAM, 1u << highest_bit((end - begin) / max(2 * (high - low), 1u) | 1));
#pragma unroll 2
    for (u32 bag = low + threadIdx.x / team; bag < high; bag += THREADS / team) {
      const u32 bag_begin = offsets[first_bag + bag], bag_end = offsets[first_bag + bag + 1];
      const u32 source = bag * u32(source_stride) + column, stop = min(bag_end, end);
#pragma unroll 1
      for (u32 lookup = min(max(bag_begin, begin), end) + threadIdx.x % team; lookup < stop; lookup += team) {
        sources[lookup + shift] = source;
        if (mean) scales[lookup + shift] = (weights ? __ldg(weights + lookup) : 1.f) / (bag_end - bag_begin);
      }
    }
  }
  if (__syncthreads_or(out_of_range) && threadIdx.x == 0) *error_flag = 1;
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) counts[blockIdx.x * bins + bin] = tally[bin];
}
