// Ranks a tile's crowded rows again. A crowd is rows that share a candidate, their anchor. They and all their
// candidates move to a frame with the anchor at its origin, where fp16's error is relative to their distance from it
// and not to the size of the whole data set. Crowds share no candidate, so one pass over the centroids serves them all.
#pragma once
#include "tile.cuh"

constexpr int BATCH = GROUP < 32 ? GROUP : 32;  // centroids
constexpr float RADIUS_IN_FRAME = 4096;
// Rounding to fp16 and float32, and the sum of squares behind a half norm.
constexpr float RELATIVE_ROUNDING = 0x1p-11f + 0x1p-20f + PADDED_DIMS * 0x1p-25f;

// For a whole warp.
struct Crowds {
  const Tile& tile;
  u8* anchors;                  // of each centroid, in shared memory. One in no crowd is its own
  u32 members = 0, anchor = 0;  // a bit for each row, and the anchor of row i in lane i

  // Lane i says whether row i is crowded, and names any of its candidates.
  __device__ Crowds(const Tile& tile, u8* anchors, bool crowded, int any) : tile(tile), anchors(anchors) {
    const u32 lane = threadIdx.x % 32;
    ((u64*)anchors)[lane] = 0x0706050403020100 + lane * 0x0808080808080808ull;
    __syncwarp();
    u32 taken = 0;  // this lane's byte of the set of all crowds' candidates
    for (u32 left = __ballot_sync(ALL_LANES, crowded); left;) {
      const u32 shared = __shfl_sync(ALL_LANES, any, lowest_bit(left));
      const u32 crowd = left & __ballot_sync(ALL_LANES, tile.candidates[lane % ROWS].has(shared));
      left ^= crowd;
      u32 byte = 0;
      for (u32 rows = crowd; rows; rows &= rows - 1) byte |= ((const u8*)&tile.candidates[lowest_bit(rows)])[lane];
      if (__ballot_sync(ALL_LANES, byte & taken)) continue;
      taken |= byte, members |= crowd;
      if (crowd >> lane & 1) anchor = shared;
      for (; byte; byte &= byte - 1) anchors[CentroidSet::member(lane / 4, lane % 4 * 8 + lowest_bit(byte))] = shared;
    }
    __syncwarp();
  }

  // In the time of a step of `walk`, as measured on an H100.
  __device__ static u32 cost(u32 k) { return ((k + BATCH - 1) / BATCH + 1) * (SLICES * PART * BATCH / 170 + 2); }

  // Leaves each member the candidates that are still within its margin.
  __device__ void rank() const {
    Row rows[LANE_ROWS];
    const float factor = measure(rows);
    float longest = 0;
#pragma unroll 1
    for (int first = (tile.problem.k - 1) / BATCH * BATCH; first >= 0; first -= BATCH)
      rank_batch(rows, first, factor, longest);
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const u64 close = rows[r].found.within(rows[r].found.best_of_row() + rows[r].margin);
      if (rows[r].ranked && rows[r].margin < INFINITE) tile.candidates[place(r)].of_lane() &= close;
    }
    __syncwarp();
  }

 private:
  struct Row {
    RowReader reader;
    u32 anchor;
    float distance, slack, margin;  // from the anchor, and what the float32 operands can have changed it by
    bool ranked;
    Candidates found;
  };

  __device__ static u32 place(int r) { return threadIdx.x % 32 / 4 + 8 * r; }

  // Returns the frame's scale: a power of two, but not so large that the error bound's `tiny` misses what underflowed.
  __device__ float measure(Row (&rows)[LANE_ROWS]) const {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
      rows[r].reader = tile.reader(place(r)), rows[r].anchor = __shfl_sync(ALL_LANES, anchor, place(r));
    float squares[LANE_ROWS] = {}, lengths[LANE_ROWS] = {}, farthest = 0;
#pragma unroll 2
    for (int slice = 0; slice < SLICES; ++slice) {
      const int dim = first_in_slice(slice);
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const Part point = tile.point(rows[r].reader, dim);
        add_squares(squares[r], point, tile.centroid(rows[r].anchor, dim)), add_squares(lengths[r], point, {});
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
    u32 origins[BATCH / 8];
#pragma unroll
    for (int i = 0; i < BATCH / 8; ++i) origins[i] = anchors[first + place(i)];
    float products[ROW_TILES][BATCH / 8][4] = {}, squares[BATCH / 8] = {}, unused = 0;
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
      const int dim = first_in_slice(slice);
      Pairs points[LANE_ROWS];
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r)
        points[r] = in_frame(tile.point(rows[r].reader, dim), tile.centroid(rows[r].anchor, dim), factor, unused);
#pragma unroll
      for (int i = 0; i < BATCH / 8; ++i) {
        const Part origin = tile.centroid(origins[i], dim);
        const Pairs b = in_frame(tile.centroid(first + place(i), dim), origin, factor, squares[i]);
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
      const float square = row_sum(origins[i] == first + place(i) ? 0 : squares[i]);  // the padding's is NaN
      const float norm = square < 6e4f * 6e4f ? square : INFINITE;
      longest = fmaxf(longest, 1.001f * sqrtf(norm) + 0x1p-24f * ROOT_DIMS);
#pragma unroll
      for (int e = 0; e < 2; ++e) half_norms[2 * i + e] = __shfl_sync(ALL_LANES, norm / 2, threadIdx.x % 4 * 8 + 4 * e);
    }
    longest = across<32>(longest, Greatest());
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float slack = rows[r].slack * factor, length = rows[r].distance * factor + slack, square = length * length;
      const ErrorBound bound = error_bound<false>(square, 0x1p-22f * square, {longest, 0, RELATIVE_ROUNDING}, 0);
      rows[r].margin = bound.margin + 1.01f * slack * length;
      const u32 own = tile.candidates[place(r)].of_lane() >> first / 4;
      float scores[BATCH / 4];
#pragma unroll
      for (int i = 0; i < BATCH / 4; ++i)
        scores[i] = own >> i & 1 ? half_norms[i] - products[r / 2][i / 2][r % 2 * 2 + i % 2] : INFINITE;
      rows[r].found.add(scores, rows[r].margin);
    }
  }
};
