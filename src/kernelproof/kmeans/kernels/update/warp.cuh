// A way for the last of several warps to carry on their work.
#pragma once
#include "../lanes.cuh"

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
