// Integer aliases, and warp- and block-wide scans and reductions. CUB would add seconds to every first compilation.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xFFFFFFFFu;

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins
// The launch's `shared_bytes`.
__device__ inline void* dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A named barrier for two warps, which then see each other's writes. There are 15, beside __syncthreads' own.
__device__ inline void sync_warp_pair(u32 pair) { asm volatile("bar.sync %0, 64;" ::"r"(1 + pair) : "memory"); }
#endif

__device__ inline int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
__device__ inline int highest_bit(u32 bits) { return 31 - __clz(bits); }

// The `count` lowest bits; any count is allowed.
__device__ inline u32 low_bits(int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); }

__device__ inline u32 warp_inclusive_sum(u32 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

__device__ inline u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(ALL_LANES, value);
#else
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
#endif
}

__device__ inline u32 warp_min(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(ALL_LANES, value);
#else
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value = min(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
#endif
}

struct Sums {
  u32 before;  // over the threads with a lower index
  u32 total;
};

// An exclusive prefix sum. Like block_min, it keeps its own shared memory: put a barrier between two calls.
template <int THREADS>
__device__ inline Sums block_sums(u32 value) {
  __shared__ u32 warp_totals[THREADS / 32];
  const u32 inclusive = warp_inclusive_sum(value);
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = inclusive;
  __syncthreads();
  Sums sums{inclusive - value, 0};
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (warp < threadIdx.x / 32) sums.before += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  return sums;
}

template <int THREADS>
__device__ inline u32 block_min(u32 value) {
  __shared__ u32 warp_minima[THREADS / 32];
  value = warp_min(value);
  if (threadIdx.x % 32 == 0) warp_minima[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_min(warp_minima[threadIdx.x % (THREADS / 32)]);
}

// Reserves `count` consecutive entries in a shared list, with one atomic for the warp. All lanes must call it.
__device__ inline u32 reserve(u32* list_size, u32 count) {
  const u32 inclusive = warp_inclusive_sum(count);
  u32 warp_first = 0;
  if (threadIdx.x % 32 == 31) warp_first = atomicAdd(list_size, inclusive);
  return __shfl_sync(ALL_LANES, warp_first, 31) + inclusive - count;
}
