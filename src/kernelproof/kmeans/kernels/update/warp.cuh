// float64 conversions and reductions, and a way for the last of several warps to carry on their work.
#pragma once
#include "../../../gpu/include/block.cuh"
#include "../../../gpu/include/ieee.cuh"

__device__ inline double widen(float value) { return ieee::widen(value); }
__device__ inline double widen(double value) { return value; }

// Over the lanes whose numbers differ only in the bits from FIRST up to END. Each gets the same sum.
template <int FIRST = 1, int END = 32, class T>
__device__ inline T lane_sum(T value) {
#pragma unroll
  for (int step = FIRST; step < END; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// Over each WIDTH neighbouring lanes.
template <int WIDTH = 32, class T>
__device__ inline T lane_max(T value) {
#pragma unroll
  for (int step = 1; step < WIDTH; step *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// True for the last of `expected` warps, which then sees by `__ldcg` what the others wrote. It resets the counter.
__device__ inline bool arrives_last(u32* counter, u32 expected) {
  __threadfence();
  __syncwarp();
  u32 earlier = 0;
  if (threadIdx.x % 32 == 0) earlier = atomicAdd(counter, 1u);
  if (__shfl_sync(ALL_LANES, earlier, 0) + 1 < expected) return false;
  __threadfence();
  if (threadIdx.x % 32 == 0) *counter = 0;
  return true;
}
