// Stand-ins for gpu/include/hopper.cuh, written from the PTX manual's descriptions. TMA loads and WGMMAs finish at once,
// except those in tma_on_host.h.
#pragma once
#include <map>

#include "mma_on_host.h"

namespace host {

struct Mbarrier {
  Barrier phase;
  int arrivals, missing, bytes;

  void settle() {
    if (!missing && !bytes) ++phase.generation, missing = arrivals;
  }
};
static std::map<const void*, Mbarrier> mbarriers;
static Barrier warpgroup_barriers[MAX_THREADS / 128], named_barriers[7];

// The swizzle exclusive-ors bits 7 to 9 of the address into bits 4 to 6.
inline uint16_t& operand_bits(const void* first, int row, int column) {
  const uintptr_t address = uintptr_t(first) + 128 * row + 2 * column;
  return *(uint16_t*)(address ^ (address >> 7 & 7) << 4);
}
inline float operand(const void* first, int row, int column) { return half_at(operand_bits(first, row, column)); }

inline void accumulate(float (&sums)[64], const float (&a)[2][16], const void* b) {
  for (int i = 0; i < 64; ++i)
    for (int k = 0; k < 16; ++k)
      add_product(sums[i], a[i / 2 % 2][k], operand(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k));
}

}  // namespace host

inline void mbarrier_init(void* barrier, int arrivals) { host::mbarriers[barrier] = {{}, arrivals, arrivals, 0}; }

inline void mbarrier_arrive_expect_tx(void* barrier, int bytes) {
  host::Mbarrier& state = host::mbarriers.at(barrier);
  state.bytes += bytes, --state.missing;
  state.settle();
}
inline void mbarrier_arrive(void* barrier) { mbarrier_arrive_expect_tx(barrier, 0); }

inline void mbarrier_wait(void* barrier, unsigned parity) {
  host::Barrier& phase = host::mbarriers.at(barrier).phase;
  if (phase.generation % 2 != parity) return;
  host::threads[threadIdx.x].waits_at = &phase;
  host::threads[threadIdx.x].waits_for = phase.generation + 1;
  host::yield();
}

inline void tma_bulk_load(void* target, const void* source, int bytes, void* barrier) {
  assert((uintptr_t(target) | uintptr_t(source) | bytes) % 16 == 0);
  memcpy(target, source, bytes);
  host::Mbarrier& state = host::mbarriers.at(barrier);
  state.bytes -= bytes;
  state.settle();
}

inline void* uniform_shared() { return dynamic_shared(); }
inline void launch_dependent_grids() {}
inline void grid_dependency_sync() {}
inline void fence_proxy_async() {}
inline void sync_warpgroup() { host::wait(host::warpgroup_barriers[threadIdx.x / 128], 128); }
inline void named_barrier_arrive(unsigned target) {
  host::Barrier& barrier = host::named_barriers[target];
  if (++barrier.arrived == 256) barrier.arrived = 0, ++barrier.generation;
}
inline void named_barrier_sync(unsigned own) { host::wait(host::named_barriers[own], 256); }
inline unsigned sm_clock() {
  static unsigned ticks;
  return ++ticks;
}
template <int COUNT> void setmaxnreg_dec() {}
template <int COUNT> void setmaxnreg_inc() {}

inline void stmatrix_transposed(void* target, const unsigned (&pairs)[4]) {
  const uint64_t* targets = host::exchange(uintptr_t(target));
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int e = 0; e < 2; ++e) ((uint16_t*)targets[8 * i + 2 * (lane % 4) + e])[lane / 4] = pairs[i] >> 16 * e;
}

inline void wgmma_rs(float (&sums)[64], const unsigned (&a)[4], const void* b) {
  float rows[2][16];
  for (int i = 0; i < 2; ++i) {
    const uint64_t* lanes = host::exchange(uint64_t(a[2 * i + 1]) << 32 | a[2 * i]) + threadIdx.x % 32 / 4 * 4;
    for (int half = 0; half < 2; ++half)
      for (int k = 0; k < 8; ++k) rows[half][8 * i + k] = host::half_at(lanes[k / 2] >> (32 * half + 16 * (k % 2)));
  }
  host::accumulate(sums, rows, b);
}

inline void wgmma_ss(float (&sums)[64], const void* a, const void* b) {
  float rows[2][16];
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k) rows[half][k] = host::operand(a, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half, k);
  host::accumulate(sums, rows, b);
}

inline void wgmma_fence(float*) {}
inline void wgmma_commit() {}
inline void wgmma_wait_previous() {}

#include "tma_on_host.h"
