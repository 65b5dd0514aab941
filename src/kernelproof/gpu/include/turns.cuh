// The first COUNT warp groups of a block go one after another, round and round. All must take equally many turns.
#pragma once
#include "hopper.cuh"

template <int COUNT>
struct Turns {
  u32 own;  // this thread's warp group

  __device__ void begin() const {
    if (own == COUNT - 1) pass();
  }
  __device__ void wait() const {
    if (COUNT > 1) wait_for_signal(own);
  }
  __device__ void pass() const {
    if (COUNT > 1) signal_warpgroup(own == COUNT - 1 ? 0 : own + 1);
  }
  // Takes up the last turn passed, so that no barrier is left half full.
  __device__ void end() const {
    if (own == 0) wait();
  }
};
