// Ranks a tile's crowded rows again, in a frame whose origin is a candidate that they share: their anchor. fp16's error
// is then relative to their distance from it, and not to the size of the whole data set.
#pragma once
#include "tile.cuh"

constexpr int BATCH = 32;  // centroids
constexpr float RADIUS_IN_FRAME = 4096;
// Rounding to fp16 and float32, and the sum of squares behind a half norm.
constexpr float RELATIVE_ROUNDING = 0x1p-11f + 0x1p-20f + PADDED_DIMS * 0x1p-25f;

// For a whole warp.
struct Crowd {
  const Tile& tile;
  u32 members, anchor;  // a bit for each row
  u8* list;             // in shared memory: every member's candidates
  u32 size;

  __device__ Crowd(const Tile& tile, u32 members, u32 anchor, u8* list)
      : tile(tile), members(members), anchor(anchor), list(list) {
    const u32 lane = threadIdx.x % 32;
    u32 byte = 0;
    for (u32 left = members; left; left &= left - 1) byte |= ((const u8*)&tile.candidates[lowest_bit(left)])[lane];
    u32 end = warp_inclusive_sum(__popc(byte));
    size = __shfl_sync(ALL_LANES, end, 31);
    __syncwarp();
    for (; byte; byte &= byte - 1) list[--end] = CentroidSet::member(lane / 4, lane % 4 * 8 + lowest_bit(byte));
    __syncwarp();
  }

  // In rough instructions.
  __device__ static u32 cost(u32 size) {
    constexpr u32 batch_cost = SLICES * PART * (16 + 6 * LANE_ROWS) + 80 * LANE_ROWS;
    return (size + BATCH - 1) / BATCH * batch_cost + SLICES * PART * 16 + 200;
  }

  // Leaves each member the candidates that are still within its margin.
  __device__ void rank() const {
    Row rows[LANE_ROWS];
    const float factor = measure(rows);
    float longest = 0;
#pragma unroll 1
    for (int first = (size - 1) / BATCH * BATCH; first >= 0; first -= BATCH) rank_batch(rows, first, factor, longest);
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      CentroidSet& set = tile.candidates[place(r)];
      const u64 close = rows[r].found.within(rows[r].found.best_of_row() + rows[r].margin);
      const bool replaced = rows[r].ranked && rows[r].margin < INFINITE;
      if (replaced) set.of_lane() = 0;
      __syncwarp();
      for (int half = 0; replaced && half < 2; ++half)
        for (u32 bits = close >> 32 * half; bits; bits &= bits - 1)
          if (const u32 at = CentroidSet::member(threadIdx.x % 4 * 2 + half, lowest_bit(bits)); at < size)
            set.insert(list[at]);
    }
    __syncwarp();
  }

 private:
  struct Row {
    RowReader reader;
    float distance = 0, slack = 0, margin;  // from the anchor, and what the float32 operands can have changed it by
    bool ranked;
    Candidates found;
  };

  __device__ static u32 place(int r) { return threadIdx.x % 32 / 4 + 8 * r; }

  // Returns the frame's scale: a power of two, but not so large that the error bound's `tiny` misses what underflowed.
  __device__ float measure(Row (&rows)[LANE_ROWS]) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) rows[r].reader = tile.reader(place(r));
    float squares[LANE_ROWS] = {}, lengths[LANE_ROWS] = {}, farthest = 0;
#pragma unroll 2
    for (int slice = 0; slice < SLICES; ++slice) {
      const Part origin = tile.centroid(anchor, first_in_slice(slice));
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const Part point = tile.point(rows[r].reader, first_in_slice(slice));
        add_squares(squares[r], point, origin), add_squares(lengths[r], point, {});
      }
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      Row& row = rows[r];
      row.distance = sqrtf(row_sum(squares[r]));
      row.slack = DirectBound(row.reader, tile.map.scale, EXACT_IN_FLOAT ? 0 : row_sum(lengths[r])).slack;
      if (!EXACT_IN_FLOAT) row.slack += 0x1p-22f * row.distance;
      row.ranked = members >> place(r) & 1 && row.distance < 1e15f;
      if (row.ranked) farthest = fmaxf(farthest, row.distance);
    }
    const float factor = RADIUS_IN_FRAME / (across<32>(farthest, Greatest()) + 0x1p-18f);
    return __uint_as_float(__float_as_int(factor) & INFINITE_BITS);
  }

  __device__ static Pairs in_frame(const Part& part, const Part& origin, float factor, float& square) {
    Pairs pairs = {};
#pragma unroll
    for (int i = 0; i < PART; i += 2) {
      const float low = (part.at[i] - origin.at[i]) * factor, high = (part.at[i + 1] - origin.at[i + 1]) * factor;
      pairs.at[i / 2] = pack_halves(low, high);
      square += low * low, square += high * high;
    }
    return pairs;
  }

  // A centroid that overflows fp16 gets an infinite norm. The error bound knows that it is too long to matter.
  __device__ void rank_batch(Row (&rows)[LANE_ROWS], u32 first, float factor, float& longest) const {
    u32 indices[BATCH / 8];
#pragma unroll
    for (int i = 0; i < BATCH / 8; ++i) indices[i] = first + place(i) < size ? list[first + place(i)] : anchor;
    float products[ROW_TILES][BATCH / 8][4] = {}, squares[BATCH / 8] = {}, unused = 0;
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
      const int dim = first_in_slice(slice);
      const Part origin = tile.centroid(anchor, dim);
      Pairs points[LANE_ROWS];
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) points[r] = in_frame(tile.point(rows[r].reader, dim), origin, factor, unused);
#pragma unroll
      for (int i = 0; i < BATCH / 8; ++i) {
        const Pairs b = in_frame(tile.centroid(indices[i], dim), origin, factor, squares[i]);
#pragma unroll
        for (int j = 0; j < 2 * STEPS; j += 2)
#pragma unroll
          for (int m = 0; m < ROW_TILES; ++m) {
            const Pairs &upper = points[2 * m], &lower = points[2 * m + 1];
            mma(products[m][i], {upper.at[j], lower.at[j], upper.at[j + 1], lower.at[j + 1]}, b.at[j], b.at[j + 1]);
          }
      }
    }

    float half_norms[BATCH / 4];
#pragma unroll
    for (int i = 0; i < BATCH / 8; ++i) {
      const float square = row_sum(squares[i]), norm = square < 6e4f * 6e4f ? square : INFINITE;
      const float half_norm = first + place(i) < size ? norm / 2 : INFINITE;
      longest = fmaxf(longest, 1.001f * sqrtf(norm) + 0x1p-24f * ROOT_DIMS);
#pragma unroll
      for (int e = 0; e < 2; ++e)
        half_norms[2 * i + e] = __shfl_sync(ALL_LANES, half_norm, threadIdx.x % 4 * 8 + 4 * e);
    }
    longest = across<32>(longest, Greatest());
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float slack = rows[r].slack * factor, length = rows[r].distance * factor + slack, square = length * length;
      const ErrorBound bound = error_bound<false>(square, 0x1p-22f * square, {longest, 0, RELATIVE_ROUNDING}, 0);
      rows[r].margin = bound.margin + 1.01f * slack * length;
      float scores[BATCH / 4];
#pragma unroll
      for (int i = 0; i < BATCH / 4; ++i) scores[i] = half_norms[i] - products[r / 2][i / 2][r % 2 * 2 + i % 2];
      rows[r].found.add(scores, rows[r].margin);
    }
  }
};
