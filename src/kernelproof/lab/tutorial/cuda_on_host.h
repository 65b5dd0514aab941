// Enough of CUDA for g++ to compile and run the project's kernels and a notebook's own, without a GPU.
// A block's threads are coroutines. Each runs until it must wait at a barrier or a warp-wide operation.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_SHARED_BYTES = 227 << 10, POISON = 0xA5;

struct Barrier {
  unsigned arrived = 0, generation = 0;
  uint64_t values[2][32], any[2] = {};  // by generation's parity: a thread is at most one barrier ahead
};

// GCC's own jumps take half the time of the C library's. One may not be made in the function that set its target.
using Target = void* [5];
[[noreturn, gnu::noinline]] static void jump(Target target) { __builtin_longjmp(target, 1); }

static struct Thread {
  Target resume;
  bool started, finished, gave_way;
  Barrier* waits_at;
  unsigned waits_for;
} threads[MAX_THREADS];
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32], pair_barriers[15];
static Target scheduler;
static std::function<void()> body;
static unsigned& block_size = blockDim.x;
alignas(1024) static unsigned char dynamic_memory[MAX_SHARED_BYTES];

inline void yield() {
  if (!__builtin_setjmp(threads[threadIdx.x].resume)) jump(scheduler);
}

inline void let_other_warps_run() {
  threads[threadIdx.x].gave_way = true;
  yield();
}

inline void wait(Barrier& barrier, unsigned members) {
  if (++barrier.arrived == members) {
    barrier.arrived = 0;
    barrier.any[++barrier.generation % 2] = 0;
  } else {
    threads[threadIdx.x].waits_at = &barrier;
    threads[threadIdx.x].waits_for = barrier.generation + 1;
  }
  yield();
}

inline const uint64_t* exchange(uint64_t value) {
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  uint64_t* values = barrier.values[barrier.generation % 2];
  values[threadIdx.x % 32] = value;
  wait(barrier, 32);
  return values;
}

inline void thread_main() {
  for (;;) {
    body();
    threads[threadIdx.x].finished = true;
    yield();
  }
}

// ucontext only sets the stack up: its own switch makes a system call, and a jump does not.
inline bool step(unsigned index) {
  Thread& thread = threads[index];
  if (thread.finished || thread.gave_way) return false;
  if (thread.waits_at && thread.waits_at->generation != thread.waits_for) return false;
  thread.waits_at = nullptr;
  threadIdx.x = index;
  if (__builtin_setjmp(scheduler)) return true;
  if (thread.started) jump(thread.resume);
  thread.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
  abort();
}

// Each warp runs as far as it can, and every other block runs backwards, so that a missing barrier shows.
inline bool run_block() {
  for (unsigned index = 0; index < block_size; ++index) threads[index].finished = false;
  const auto ordered = [](unsigned index, unsigned count) { return blockIdx.x % 2 ? count - 1 - index : index; };
  const auto call_back = [] {  // those that gave way, once nothing else can move
    bool any = false;
    for (unsigned index = 0; index < block_size; ++index) any |= std::exchange(threads[index].gave_way, false);
    return any;
  };
  for (bool block_moved = true; std::exchange(block_moved, false) || call_back();)
    for (unsigned warp = 0; warp < block_size / 32; ++warp)
      for (bool moved = true; std::exchange(moved, false);)
        for (unsigned lane = 0; lane < 32; ++lane)
          if (step(32 * ordered(warp, block_size / 32) + ordered(lane, 32))) moved = block_moved = true;
  return std::all_of(threads, threads + block_size, [](const Thread& thread) { return thread.finished; });
}

template <class... Parameters, size_t... Index>
void call(void (*kernel)(Parameters...), const int64_t* arguments, std::index_sequence<Index...>) {
#ifdef STREAM_LAUNCH
  static_assert(((sizeof(Parameters) == 8) && ...), "Stream.launch passes 64 bits for each parameter");
#endif
  static_assert((!std::is_floating_point_v<Parameters> && ...), "a parameter is a pointer or an integer");
  kernel((Parameters)arguments[Index]...);
}

// Stream.launch_with_params passes one struct, of as many words as it takes.
template <class Record, std::enable_if_t<std::is_class_v<Record>, int> = 0>
void call(void (*kernel)(Record), const int64_t* arguments, std::index_sequence<0>) {
  Record record;
  memcpy(&record, arguments, sizeof(Record));
  kernel(record);
}

// Threads that were left waiting must not go on in the next launch.
inline void abandon_block() {
  for (Thread& thread : threads) thread = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (Barrier& barrier : pair_barriers) barrier = {};
  block_barrier = {};
}

template <class... Parameters>
const char* launch(void (*kernel)(Parameters...), int blocks, int size, int shared, const int64_t* arguments, int count) {
  if (count != (0 + ... + ((sizeof(Parameters) + 7) / 8))) return "wrong number of arguments";
  if (blocks < 1 || size < 32 || size % 32 || size > MAX_THREADS || shared > MAX_SHARED_BYTES) return "invalid launch configuration";
  body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>{}); };
  block_size = size, gridDim.x = blocks;
  const int guarded = std::min(shared + 1024, MAX_SHARED_BYTES);
  for (blockIdx.x = blocks; blockIdx.x--;) {
    memset(dynamic_memory, POISON, guarded);
    if (!run_block()) {
      abandon_block();
      return "some threads never reach a barrier that others wait at";
    }
    if (std::count(dynamic_memory + shared, dynamic_memory + guarded, POISON) < guarded - shared)
      return "wrote beyond its shared memory";
  }
  return nullptr;
}

}  // namespace host

inline int __syncthreads_or(int value) {
  uint64_t& any = host::block_barrier.any[host::block_barrier.generation % 2];
  any |= value != 0;
  static int result[2];
  const unsigned parity = host::block_barrier.generation % 2;
  result[parity] = any;
  host::wait(host::block_barrier, host::block_size);
  return result[parity];
}
inline void __syncthreads() { __syncthreads_or(0); }
inline void __syncwarp() { host::exchange(0); }
inline void sync_warp_pair(unsigned pair) { host::wait(host::pair_barriers[pair], 64); }
inline void* dynamic_shared() { return host::dynamic_memory; }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  memcpy(&value, host::exchange(bits) + lane, sizeof(T));
  return value;
}
template <class T> T __shfl_xor_sync(unsigned all, T value, int mask) { return __shfl_sync(all, value, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(unsigned all, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane >= delta ? lane - delta : lane);
}
template <class T> T __shfl_down_sync(unsigned all, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane + delta < 32 ? lane + delta : lane);
}
inline unsigned __ballot_sync(unsigned, int vote) {
  const uint64_t* votes = host::exchange(vote != 0);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= votes[lane] << lane;
  return mask;
}

using std::max;
using std::min;
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcs(T* address, T value) { *address = value; }
template <class T, class V> T atomicAdd(T* target, V value) { return std::exchange(*target, *target + value); }
inline unsigned atomicInc(unsigned* target, unsigned last) {
  return std::exchange(*target, *target < last ? *target + 1 : 0);
}
template <class T> T atomicOr(T* target, T value) { return std::exchange(*target, *target | value); }
template <class T> T atomicMin(T* target, T value) { return std::exchange(*target, min(*target, value)); }
template <class T> T atomicMax(T* target, T value) { return std::exchange(*target, max(*target, value)); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __vimin3_s32(int a, int b, int c) { return min({a, b, c}); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __threadfence() {}
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << shift % 32 >> 32;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
inline unsigned __vminu2(unsigned a, unsigned b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xFFFF, b & 0xFFFF); }
