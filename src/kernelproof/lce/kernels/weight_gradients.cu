// The gradient of the candidates' weights with mma.sync, split along the candidates' columns:
//   partials[split] = Σ grad[b] · cand[b]ᵀ, over that split's strips of 8 columns
// A block takes SIDE rows of each operand, and its four warps a quarter of that tile each. A chunk is four strips. If
// they are ALIGNED, the next chunk waits in registers while this one is multiplied. A second block on the SM fills
// the gaps.
#include "../../gpu/include/mma.cuh"

using Index = INDEX_TYPE;

constexpr int THREADS = 32 * WARPS, ROWS_AT_ONCE = THREADS / CHUNK_STRIPS, COPIES = SIDE / ROWS_AT_ONCE;
constexpr int WARP_BLOCKS = SIDE / 2 / 16;  // of 16 rows, in each operand
static_assert(WARPS == 4 && CHUNK_STRIPS == 4);

struct Operand {
  const u16* values;  // [candidates, rows, n]
  i64 item_stride, row_stride, column_stride, rows;
};

struct Params {
  Operand operands[2];  // grad and cand
  const Index* cand_to_user;
  float* partials;
  u64 users;
  u32 n, strips_per_item, strips, strips_per_split;
};

// Where a row's strip lies in shared memory, so that eight rows of a strip fall in different banks.
__device__ inline int swizzled(int row, int strip) { return row * CHUNK_STRIPS + (strip ^ row / 2 % 4); }

// A row past the end stands for the last, and its sums are dropped.
__device__ inline uint4 load_strip(const Operand& operand, u32 item, u32 row, u32 column, u32 n) {
  const u16* first = operand.values + item * operand.item_stride + min(row, u32(operand.rows - 1)) * operand.row_stride;
  if (ALIGNED) return __ldg(reinterpret_cast<const uint4*>(first + column));
  u32 pairs[4] = {};
#pragma unroll
  for (u32 i = 0; i < 8; ++i)
    if (column + i < n) pairs[i / 2] |= u32(__ldg(first + (column + i) * operand.column_stride)) << i % 2 * 16;
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) weight_gradients(const __grid_constant__ Params params) {
  __shared__ uint4 stages[2][2][SIDE * CHUNK_STRIPS];
  const u32 m = params.operands[0].rows, k = params.operands[1].rows;
  const u32 down = (m + SIDE - 1) / SIDE, across = (k + SIDE - 1) / SIDE, split = blockIdx.x / down / across;
  const u32 first_rows[] = {blockIdx.x % down * SIDE, blockIdx.x / down % across * SIDE};
  const u32 begin = split * params.strips_per_split, end = min(begin + params.strips_per_split, params.strips);
  const int lane = threadIdx.x % 32, own_row = threadIdx.x / CHUNK_STRIPS, own_strip = threadIdx.x % CHUNK_STRIPS;
  const u32 warp_rows[] = {threadIdx.x / 64 * (SIDE / 2), threadIdx.x / 32 % 2 * (SIDE / 2)};

  uint4 held[2][COPIES];
  Index user;
  const auto load = [&](u32 first_strip) {
    const u32 strip = min(first_strip + own_strip, end - 1);
    const u32 item = strip / params.strips_per_item, column = strip % params.strips_per_item * 8;
    user = __ldg(params.cand_to_user + item);
#pragma unroll
    for (int side = 0; side < 2; ++side)
#pragma unroll
      for (int copy = 0; copy < COPIES; ++copy) {
        const u32 row = first_rows[side] + copy * ROWS_AT_ONCE + own_row;
        held[side][copy] = load_strip(params.operands[side], item, row, column, params.n);
      }
  };

  float sums[WARP_BLOCKS][2 * WARP_BLOCKS][4] = {};
  if (ALIGNED) load(begin);
  for (u32 first_strip = begin; first_strip < end; first_strip += CHUNK_STRIPS) {
    auto& stage = stages[first_strip / CHUNK_STRIPS % 2];
    if (!ALIGNED) load(first_strip);
    const bool counts = first_strip + own_strip < end && u64(i64(user)) < params.users;
#pragma unroll
    for (int side = 0; side < 2; ++side)
#pragma unroll
      for (int copy = 0; copy < COPIES; ++copy)
        stage[side][swizzled(own_row, own_strip) + copy * THREADS] = counts ? held[side][copy] : uint4{};
    __syncthreads();
    if (ALIGNED) load(first_strip + CHUNK_STRIPS);

#pragma unroll
    for (int strip = 0; strip < CHUNK_STRIPS; strip += 2) {
      u32 fragments[2][WARP_BLOCKS][4];
#pragma unroll
      for (int side = 0; side < 2; ++side)
#pragma unroll
        for (int block = 0; block < WARP_BLOCKS; ++block) {
          const uint4* rows = stage[side] + (warp_rows[side] + 16 * block) * CHUNK_STRIPS;
          ldmatrix<false>(fragments[side][block], rows + swizzled(lane % 16, strip + lane / 16));
        }
#pragma unroll
      for (int i = 0; i < WARP_BLOCKS; ++i)
#pragma unroll
        for (int j = 0; j < 2 * WARP_BLOCKS; ++j)
          mma<BFLOAT>(sums[i][j], fragments[0][i], fragments[1][j / 2][j % 2], fragments[1][j / 2][2 + j % 2]);
    }
  }

#pragma unroll
  for (int i = 0; i < WARP_BLOCKS; ++i)
#pragma unroll
    for (int j = 0; j < 2 * WARP_BLOCKS; ++j)
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const u32 row = first_rows[0] + warp_rows[0] + 16 * i + at / 2 * 8 + lane / 4;
        const u32 column = first_rows[1] + warp_rows[1] + 8 * j + lane % 4 * 2 + at % 2;
        if (row < m && column < k) params.partials[(u64(split) * m + row) * k + column] = sums[i][j][at];
      }
}
