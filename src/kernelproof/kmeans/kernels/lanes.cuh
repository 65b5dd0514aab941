// Widening to float64, and sums and maxima over a warp's lanes.
#pragma once
#include "../../gpu/include/block.cuh"
#include "../../gpu/include/ieee.cuh"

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
