// What each row of a k-means++ subsample would cost with each other row as its centre. `init.greedy.pair_costs` is the
// reference. Direct differences in float32 err in proportion to the distance, and give 0 for equal rows.
//
// Grid: a block for each TILE × TILE pairs of a problem. Those above the diagonal also write their mirror image, and
// those below it end at once. A thread has 4 × 4 pairs.
#include "../../../gpu/include/block.cuh"

constexpr int SIDE = TILE / 4, THREADS = SIDE * SIDE, DEPTH = 16;  // DEPTH dimensions are in shared memory at a time

struct alignas(16) Four {
  float at[4];
};

// Writes rows `first_centre` and the next three, from column `first_row` on.
template <bool MIRRORED>
__device__ inline void write_costs(const float (&squares)[4][4], const double* rates, u32* costs, int first_centre,
                                   int first_row, int size, int stride) {
  if (first_row >= size) return;
  float rate[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) rate[j] = first_row + j < size ? fminf(float(rates[first_row + j]), 1e38f) : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto cost = [&](int j) { return u32(fminf((MIRRORED ? squares[j][i] : squares[i][j]) * rate[j], MOST_COST)); };
    if (first_centre + i < size)
      *(uint4*)(costs + (first_centre + i) * stride + first_row) = uint4{cost(0), cost(1), cost(2), cost(3)};
  }
}

// rows [B, size, d] and rates [B, size] give costs [B, size, stride]. The stride is a multiple of 4.
extern "C" __global__ void __launch_bounds__(THREADS)
    pair_costs(const float* rows, const double* rates, u32* costs, i64 size, i64 stride, i64 d) {
  __shared__ Four staged[2][DEPTH][SIDE + 1];
  const u32 tiles = (size + TILE - 1) / TILE;
  const int first[2] = {int(blockIdx.x / tiles % tiles * TILE), int(blockIdx.x % tiles * TILE)};
  if (first[0] > first[1]) return;
  const i64 problem = blockIdx.x / (tiles * tiles);
  rows += problem * size * d, rates += problem * size, costs += problem * size * stride;

  // A thread stages one dimension of four rows on each side, and fetches the next while it computes.
  static_assert(THREADS == DEPTH * SIDE);
  const int high = threadIdx.x / SIDE, low = threadIdx.x % SIDE;
  Four fetched[2];
  const auto fetch = [&](int dim) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first[side] + 4 * high + i;
        fetched[side].at[i] = row < int(size) && dim < int(d) ? rows[row * int(d) + dim] : 0;
      }
  };
  fetch(low);
  float squares[4][4] = {};
  for (int done = 0; done < d; done += DEPTH) {
    staged[0][low][high] = fetched[0], staged[1][low][high] = fetched[1];
    __syncthreads();
    fetch(done + DEPTH + low);
#pragma unroll
    for (int dim = 0; dim < DEPTH; ++dim) {
      const Four left = staged[0][dim][high], right = staged[1][dim][low];
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float difference = left.at[i] - right.at[j];
          squares[i][j] += difference * difference;
        }
    }
    __syncthreads();
  }
  const int left = first[0] + 4 * high, right = first[1] + 4 * low;
  write_costs<false>(squares, rates, costs, left, right, size, stride);
  if (first[0] < first[1]) write_costs<true>(squares, rates, costs, right, left, size, stride);
}
