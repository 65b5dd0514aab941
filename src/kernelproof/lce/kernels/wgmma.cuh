// The WGMMAs of one chunk, with both operands in shared memory.
#pragma once
#include "params.cuh"

constexpr int WGMMAS = ROWS / WGMMA_N;  // per step of K

#ifdef __CUDA_ARCH__  // the tests' host build brings a stand-in
// The weights are blocks of 8 rows by 8 of K, and two neighbouring blocks span a step.
__device__ inline u64 weights_descriptor(const void* first) {
  constexpr u64 NEXT_BLOCK = u64(128 / 16) << 16, NEXT_EIGHT_ROWS = u64(256 / 16) << 32;
  return NEXT_EIGHT_ROWS | NEXT_BLOCK | shared_address(first) / 16;
}

// A box's rows are K, and WGMMA transposes it.
__device__ inline u64 features_descriptor(const void* first) { return wgmma_descriptor(first); }

// Starts sums[64 × SIDE] = (keep ? sums : 0) + featuresᵀ · weightsᵀ, for one step. hopper.cuh has the layout.
template <int SIDE, bool IN_BFLOAT>
__device__ inline void wgmma_step(float* sums, u64 features, u64 weights, u32 keep) {
  // Counting the first three among the results gives them the same numbers for every width.
  asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n" WGMMA_INSTRUCTION ", %0, %1, keep, 1, 1, 1, 0; }"
               : "+l"(features), "+l"(weights), "+r"(keep), WGMMA_ACCUMULATORS);
}
#endif

__device__ inline void issue_wgmmas(float (&sums)[SUMS], const Stage& stage, u32 consumer, bool is_first) {
  // A descriptor's low bits are an address, in units of 16 bytes.
  const u64 features = features_descriptor(stage.boxes[consumer]), weights = weights_descriptor(stage.weights);
  wgmma_fence(sums);
#pragma unroll
  for (int step = 0; step < DEPTH / WGMMA_K; ++step)
#pragma unroll
    for (int i = 0; i < WGMMAS; ++i)
      wgmma_step<WGMMA_N, BFLOAT>(sums + i * SUMS / WGMMAS, features + step * WGMMA_K * OPERAND_ROW_BYTES / 16,
                                  weights + (step * WGMMAS + i) * WGMMA_N * WGMMA_K * 2 / 16, step > 0 || !is_first);
  wgmma_commit();
}
