// Block-wide reductions and scans of float64, in a fixed order. Each ends on a barrier, so calls may follow each other.
#pragma once
#include "../../../gpu/include/block.cuh"

template <int THREADS, class Combine>
__device__ inline double block_reduce(double value, Combine combine) {
  __shared__ double of_warp[THREADS / 32];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[threadIdx.x % (THREADS / 32)];
#pragma unroll
  for (int step = 1; step < THREADS / 32; step *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  __syncthreads();
  return value;
}

template <int THREADS>
__device__ inline double block_total(double value) {
  return block_reduce<THREADS>(value, [](double a, double b) { return a + b; });
}

template <int THREADS>
__device__ inline double block_largest(double value) {
  return block_reduce<THREADS>(value, [](double a, double b) { return fmax(a, b); });
}

// The sum of `value` up to and with this thread, from `total` on. `total` moves on past the block.
template <int THREADS>
__device__ inline double block_scan(double value, double& total) {
  __shared__ double of_warp[THREADS / 32];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const double below = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  double before = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (warp == threadIdx.x / 32) before = total;
    total += of_warp[warp];
  }
  __syncthreads();
  return before + value;
}

// a / b, but 0 for 0 / 0 and ∞ / ∞.
__device__ inline double ratio(double a, double b) {
  const double quotient = a / b;
  return quotient == quotient ? quotient : 0;
}
