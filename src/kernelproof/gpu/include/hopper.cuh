// Hopper's PTX, one function per instruction: PDL, mbarriers, bulk TMA, named barriers, setmaxnreg, stmatrix and WGMMA.
// A program that includes this needs the sm_90a target.
#pragma once
#include "halves.cuh"

constexpr int WARPGROUP = 128;  // threads that issue one WGMMA together

// A WGMMA operand in shared memory has rows of 64 halves, and starts at a multiple of 1,024 bytes. In the 128-byte
// swizzle, the 16-byte piece p of row r is stored at p ^ (r % 8), which spreads a column over the banks.
constexpr int OPERAND_ROW_BYTES = 128;
__device__ inline int swizzled(int row, int piece) { return row * OPERAND_ROW_BYTES + (piece ^ row % 8) * 16; }

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins

// dynamic_shared(), with its address hidden from the compiler, which would work it out anew in every loop.
__device__ inline void* uniform_shared() {
  return __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(dynamic_shared()), 0));
}

// Programmatic dependent launch (PDL). A kernel launched with `pdl` may start once every block of the kernel before has
// called the first, and must call the second before it reads that kernel's results.
__device__ inline void launch_dependent_grids() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void grid_dependency_sync() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Cycles, on this SM's clock.
__device__ inline u32 sm_clock() { return clock(); }

__device__ inline void mbarrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and holds the phase open until TMA loads have delivered `bytes`.
__device__ inline void mbarrier_arrive_expect_tx(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits until the barrier's current phase is no longer of this parity.
__device__ inline void mbarrier_wait(u64* barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// Contiguous bytes from global to shared memory, with no tensor map. Addresses and size are multiples of 16.
__device__ inline void tma_bulk_load(void* target, const void* source, int bytes, u64* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

// Makes this thread's shared-memory writes visible to the async proxy: TMA and WGMMA.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void sync_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / WARPGROUP) : "memory");
}

// One warpgroup arrives at another's named barrier, without waiting itself. At most 7 warpgroups of a block do this.
__device__ inline void named_barrier_arrive(u32 target) {
  asm volatile("bar.arrive %0, 256;" ::"r"(9 + target) : "memory");
}
__device__ inline void named_barrier_sync(u32 own) { asm volatile("bar.sync %0, 256;" ::"r"(9 + own) : "memory"); }

template <int COUNT>
__device__ inline void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
__device__ inline void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A warp stores four 8 × 8 matrices of halves. In pairs[i], a lane holds row lane / 4 of matrix i, at columns
// 2 · (lane % 4) and the next. Column j of that matrix goes to the 16 bytes that lane 8i + j names.
__device__ inline void stmatrix_transposed(void* target, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(target)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

__device__ inline u64 wgmma_descriptor(const void* first) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(8 * OPERAND_ROW_BYTES / 16) << 32;
  return SWIZZLE_128 | EIGHT_ROWS_APART | 1u << 16 | shared_address(first) / 16 % (1 << 14);
}

#define EIGHT_SUMS(i) \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define ALL_SUMS \
  EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24), EIGHT_SUMS(32), EIGHT_SUMS(40), EIGHT_SUMS(48), \
      EIGHT_SUMS(56)
#define WGMMA_M64N128K16 \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29," \
  "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
  "%57,%58,%59,%60,%61,%62,%63}, "

// Starts sums[64 × 128] += a[64 × 16] · b[128 × 16]ᵀ. With r = 16 · warp + lane / 4 and c = 2 · (lane % 4):
//   sums[4i + 2h + e] is row r + 8h, column 8i + c + e;
//   a[2i + h] holds row r + 8h, columns 8i + c and the next.
// `a` is in registers (RS) here, and in shared memory (SS) below.
// `b` points into row 0 of an operand, at the first of the 16 columns.
__device__ inline void wgmma_rs(float (&sums)[64], const u32 (&a)[4], const void* b) {
  asm volatile(WGMMA_M64N128K16 "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
               : ALL_SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(wgmma_descriptor(b)));
}

__device__ inline void wgmma_ss(float (&sums)[64], const void* a, const void* b) {
  asm volatile(WGMMA_M64N128K16 "%64, %65, 1, 1, 1, 0, 0;"
               : ALL_SUMS
               : "l"(wgmma_descriptor(a)), "l"(wgmma_descriptor(b)));
}

// Keeps the compiler from moving a use of the accumulators across this point.
template <int COUNT>
__device__ inline void fence_accumulators(float (&sums)[COUNT]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// WGMMA is asynchronous: fence, issue some, commit them as a group, and wait for that group later.
template <int COUNT>
__device__ inline void wgmma_fence(float (&sums)[COUNT]) {
  fence_accumulators(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// For all groups but the latest.
__device__ inline void wgmma_wait_previous() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
template <int COUNT>
__device__ inline void wgmma_wait_all(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fence_accumulators(sums);
}

#endif
