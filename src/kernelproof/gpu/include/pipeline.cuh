// An mbarrier pipeline over stages of shared memory. One producer thread fills the stages in turn, and every consumer
// reads every stage. It holds only the mbarriers: the stages are the caller's arrays, indexed by `state.stage`.
#pragma once
#include "hopper.cuh"

template <int STAGE_COUNT>
struct Pipeline {
  // Each thread keeps its own state, and all of them visit the stages in the same order.
  struct State {
    u32 stage = 0, phase = 0;

    __device__ void advance() {
      if (++stage == STAGE_COUNT) stage = 0, phase ^= 1;
    }
  };

  u64 full[STAGE_COUNT], empty[STAGE_COUNT];

  // Every thread of the block calls this once, before the warps take their roles.
  __device__ void init(int consumer_threads) {
    if (threadIdx.x < STAGE_COUNT) {
      mbarrier_init(&full[threadIdx.x], 1);
      mbarrier_init(&empty[threadIdx.x], consumer_threads);
      fence_proxy_async();
    }
    __syncthreads();
  }

  // Waits for the stage to be empty. TMA loads of `bytes` in all must then complete on the mbarrier returned.
  __device__ u64* producer_acquire(State state, int bytes) {
    mbarrier_wait(&empty[state.stage], state.phase ^ 1);  // passes at once the first time round
    mbarrier_arrive_expect_tx(&full[state.stage], bytes);
    return &full[state.stage];
  }

  __device__ void consumer_wait(State state) { mbarrier_wait(&full[state.stage], state.phase); }

  // Every consumer thread arrives for itself. One per warp is no faster, and compute-sanitizer cannot follow it.
  __device__ void consumer_release(u32 stage) { mbarrier_arrive(&empty[stage]); }
};
