// An ordered barrier, built of named barriers: the first COUNT warpgroups of a block pass it one after another, round
// robin. All must pass equally often.
#pragma once
#include "hopper.cuh"

template <int COUNT>
struct OrderedBarrier {
  u32 own;  // this thread's warpgroup

  __device__ void begin() const {
    if (own == COUNT - 1) arrive();
  }
  __device__ void wait() const {
    if (COUNT > 1) named_barrier_sync(own);
  }
  __device__ void arrive() const {
    if (COUNT > 1) named_barrier_arrive(own == COUNT - 1 ? 0 : own + 1);
  }
  // Consumes the last arrival, so that no barrier is left half full.
  __device__ void end() const {
    if (own == 0) wait();
  }
};
