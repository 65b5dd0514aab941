// A ring of shared-memory slots. One producer thread fills them in turn, and every consumer reads every slot.
// The ring holds only the barriers: the slots are the caller's arrays, indexed by `place.slot`.
#pragma once
#include "hopper.cuh"

template <int SLOT_COUNT>
struct Ring {
  // Each thread keeps its own place, and all of them go round in the same order.
  struct Place {
    u32 slot = 0, lap = 0;  // the lap's parity

    __device__ void advance() {
      if (++slot == SLOT_COUNT) slot = 0, lap ^= 1;
    }
  };

  u64 filled[SLOT_COUNT], emptied[SLOT_COUNT];

  // Every thread of the block calls this once, before the roles part.
  __device__ void open(int consumer_threads) {
    if (threadIdx.x < SLOT_COUNT) {
      barrier_init(&filled[threadIdx.x], 1);
      barrier_init(&emptied[threadIdx.x], consumer_threads);
      publish_shared();
    }
    __syncthreads();
  }

  // Waits for the slot to be free. Bulk copies of `bytes` in all, on the barrier returned, then fill it.
  __device__ u64* claim(Place place, int bytes) {
    barrier_wait(&emptied[place.slot], place.lap ^ 1);  // passes at once on the first lap
    barrier_expect(&filled[place.slot], bytes);
    return &filled[place.slot];
  }

  __device__ void wait_until_filled(Place place) { barrier_wait(&filled[place.slot], place.lap); }

  // Every consumer thread arrives for itself. One for each warp is no faster, and compute-sanitizer cannot follow it.
  __device__ void release(u32 slot) { barrier_arrive(&emptied[slot]); }
};
