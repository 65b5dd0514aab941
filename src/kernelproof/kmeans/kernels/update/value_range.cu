// One pass over the points that finds their largest magnitude, which passes NaN on, and their lowest set bit.
//
// Grid: persistent. The blocks take tiles of TILE_ROWS rows in turn, and each writes its own two numbers to the host.
#include "rows.cuh"

// Numbers that are not negative have the order of their bits, with NaN above infinity.
using Bits = Pick<WORK_IN_DOUBLE, u32, u64>::Type;
#if WORK_IN_DOUBLE
__device__ inline Bits bits_of(double value) { return __double_as_longlong(value); }
__device__ inline double number_of(Bits bits) { return __longlong_as_double(bits); }
__device__ inline double difference(double a, double b) { return a - b; }
#else
__device__ inline Bits bits_of(float value) { return __float_as_uint(value); }
__device__ inline float number_of(Bits bits) { return __uint_as_float(bits); }
__device__ inline float difference(float a, float b) { return ieee::subtract(a, b); }
#endif

struct Params {
  Rows rows;
  double* found;  // [2, blocks]: the peak, and minus the lowest bit, or -1 if that is more
  u32 batch, tiles;
};

template <class T>
__device__ inline T block_max(T value) {
  __shared__ T warp_maxima[BLOCK / 32];
  value = lane_max(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return lane_max(warp_maxima[threadIdx.x % (BLOCK / 32)]);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 4) value_range(const Params p) {
  Bits peak = 0, below_least = ~Bits(0);  // one less, so that zero wraps round and never counts
  for (u32 tile = blockIdx.x; tile < p.batch * p.tiles; tile += gridDim.x) {
    const u32 problem = tile / p.tiles, first_row = tile % p.tiles * TILE_ROWS;
    const u32 count = min(u32(TILE_ROWS), u32(p.rows.n) - first_row) * PIECES;
    for (u32 first = threadIdx.x; first < count; first += LOADS * BLOCK) {
      Piece pieces[LOADS];
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        const u32 index = min(first + load * BLOCK, count - 1);
        pieces[load] = p.rows.piece(problem, first_row + index / PIECES, index % PIECES);
      }
#pragma unroll
      for (const Piece& piece : pieces)
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          const Bits size = bits_of(Work(piece.stored[i])) & ~Bits(0) >> 1;
          peak = max(peak, size);
          // What clearing the last set bit takes away. A power of two loses a bit of its exponent, so half or more.
          below_least = min(below_least, bits_of(difference(number_of(size), number_of(size & (size - 1)))) - 1);
        }
    }
  }
  peak = block_max(peak), below_least = ~block_max(~below_least);
  if (threadIdx.x == 0) {
    p.found[blockIdx.x] = widen(number_of(peak));
    p.found[gridDim.x + blockIdx.x] = -widen(number_of(min(below_least, bits_of(Work(1)) - 1) + 1));
  }
}
