// Run-length encodes the sorted keys into segments, one per row. Each tile keeps its own lists, so no scan joins them.
//
// A segment of up to `threshold` lookups is short, and belongs to the tile where it starts. Long segments are split
// into chunks of `chunk` lookups, counted from their table's start, and each chunk lists those that it has a piece of.
#pragma once
#include "tiles.cuh"

struct alignas(8) ShortSegment {
  // extent is length << PLACE_BITS | place in the tile. A length of 0 marks one that is not this tile's to stream.
  u32 row, extent;
};
struct LongSegment {
  u32 row, begin, end;
};
struct Chunk {
  u32 pieces, arrivals;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    encode_segments(Tile* tiles, const u32* malformed, const u32* keys, i64 threshold, i64 chunk, i64 pieces_per_chunk,
                ShortSegment* short_segments, Chunk* chunks, LongSegment* long_segments) {
  __shared__ u16 heads[TILE];
  __shared__ u32 pieces[TILE / MIN_CHUNK], outer_begin, outer_end;
  const Tile tile = tiles[blockIdx.x];
  const u32 chunk_count = TILE / u32(chunk), first_chunk = blockIdx.x * chunk_count, lane = threadIdx.x % 32;
  if (!tile.size || *malformed) {
    if (threadIdx.x < chunk_count) chunks[first_chunk + threadIdx.x] = Chunk{};
    return;
  }
  if (threadIdx.x < chunk_count) pieces[threadIdx.x] = 0;

  u32 is_head = 0;  // one bit per item
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 place = place_of(item), inside = min(place, tile.size - 1);
    const bool changes = keys[tile.begin + inside] != keys[tile.begin + max(inside, 1u) - 1];
    is_head |= u32((changes && place == inside) || place == 0) << item;
  }
  // The first and last segments may reach beyond the tile. Most end nearby.
  const u32 tile_end = tile.begin + tile.size;
  if (threadIdx.x / 32 == 0) {
    const u32 key = keys[tile.begin], near = tile.begin - min(tile.begin - tile.table_begin, 32u);
    const u32 begin = warp_search(keys[near] < key ? near : tile.table_begin, tile.begin, [&](u32 at) { return keys[at] < key; });
    if (lane == 0) outer_begin = begin;
  } else if (threadIdx.x / 32 == 1) {
    const u32 key = keys[tile_end - 1], near = min(tile_end + 32, tile.table_end);
    const u32 end = warp_search(tile_end, keys[near - 1] > key ? near : tile.table_end, [&](u32 at) { return keys[at] == key; });
    if (lane == 0) outer_end = end;
  }
  const Sums sums = block_sums<THREADS>(__popc(is_head));
  u32 listed = __shfl_sync(ALL_LANES, sums.before, 0);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 lanes = __ballot_sync(ALL_LANES, is_head >> item & 1);
    if (is_head >> item & 1) heads[listed + __popc(lanes & low_bits(lane))] = place_of(item);
    listed += __popc(lanes);
  }
  __syncthreads();

  bool any_short = false;
#pragma unroll 4
  for (u32 segment = threadIdx.x; segment < sums.total; segment += THREADS) {
    const u32 place = heads[segment], row = __ldg(keys + tile.begin + place);
    const u32 begin = segment ? tile.begin + place : outer_begin;
    const u32 end = segment + 1 < sums.total ? tile.begin + heads[segment + 1] : outer_end;
    const u32 length = row < tile.rows ? end - begin : 0;
    const bool streamed = length && length <= threshold && begin >= tile.begin;
    short_segments[tile.begin + segment] = ShortSegment{row, streamed ? length << PLACE_BITS | place : 0};
    any_short |= streamed;
    if (length > threshold)
      for (u32 at = place / u32(chunk); tile.begin + at * u32(chunk) < min(end, tile_end); ++at)
        long_segments[(first_chunk + at) * pieces_per_chunk + atomicAdd(&pieces[at], 1u)] =
            LongSegment{row, begin, end};
  }
  if (__syncthreads_or(any_short) && threadIdx.x == 0) tiles[blockIdx.x].segments = sums.total;
  if (threadIdx.x < chunk_count) chunks[first_chunk + threadIdx.x] = Chunk{pieces[threadIdx.x], 0};
}
