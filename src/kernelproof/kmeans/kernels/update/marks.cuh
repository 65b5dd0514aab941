// Sets some clusters' flags. Stores to one place in global memory queue up, so a block gathers its own first.
#pragma once
#include "../../../gpu/include/block.cuh"

// The whole block makes it, and flushes it once.
struct Marks {
  static constexpr u32 MOST_GATHERED = 1 << 15;  // more clusters than this spread the stores well enough
  u8 *flags, *marked;
  u32 k, gathered;
  u8 value;

  __device__ Marks(u8* flags, u32 k, u8 value)
      : flags(flags), k(k), gathered(k <= MOST_GATHERED ? k : 0), value(value) {
    __shared__ u8 memory[MOST_GATHERED];
    marked = memory;
    for (u32 label = threadIdx.x; label < gathered; label += BLOCK) marked[label] = 0;
    __syncthreads();
  }

  // Ignores -1.
  __device__ void mark(u32 label) const {
    if (label < gathered) marked[label] = 1;
    else if (label < k && flags[label] != value) flags[label] = value;
  }

  __device__ void flush() const {
    __syncthreads();
    for (u32 label = threadIdx.x; label < gathered; label += BLOCK)
      if (marked[label] && flags[label] != value) flags[label] = value;
  }
};
