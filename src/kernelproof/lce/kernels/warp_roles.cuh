// Warp specialization: a block's warpgroups are CONSUMERS consumers and, last, one producer.
#pragma once
#include "consumer.cuh"
#include "producer.cuh"

constexpr int THREADS = WARPGROUP * (CONSUMERS + 1);

// The same in every lane, in a way that lets the compiler keep it in a uniform register.
__device__ inline u32 own_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

// With PDL, all that precedes the grid dependency sync overlaps the kernel before.
__device__ inline Shared& init_pipeline(const Params& params, int readers) {
  Shared& shared = *static_cast<Shared*>(uniform_shared());
  launch_dependent_grids();
  if (threadIdx.x == 0) prefetch_tensor_map(&params.features);
  shared.pipeline.init(readers);
  grid_dependency_sync();
  return shared;
}

// All threads start with equally many registers, and the producer hands most of its own to the consumers.
template <class Producer, class Consumer>
__device__ inline void specialize_warps(Producer producer, Consumer consumer) {
  const u32 warpgroup = own_warpgroup();
  if (warpgroup == CONSUMERS) {
    if (CONSUMERS > 1) setmaxnreg_dec<CONSUMERS == 2 ? 40 : 32>();
    producer();
  } else {
    if (CONSUMERS > 1) setmaxnreg_inc<CONSUMERS == 2 ? 232 : 160>();
    consumer(warpgroup);
  }
}
