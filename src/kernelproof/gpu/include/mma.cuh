// The warp-level tensor core instruction and the asynchronous copy of cards before and beside Hopper.
// The launcher sets TURING to 1 for sm_75, whose MMA is half as deep and whose copies go through registers.
#pragma once
#include "block.cuh"

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins

// sums[16 × 8] += a[16 × 16] · b[8 × 16]ᵀ, from fp16 or bf16. With r = lane / 4 and c = 2 · (lane % 4):
//   sums[2h + e] is row r + 8h, column c + e;
//   a[2i + h] holds row r + 8h, columns 8i + c and the next;
//   b0 and b1 hold row r, columns c and 8 + c, each with the next.
template <bool IN_BFLOAT = false>
__device__ inline void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TURING
  static_assert(!IN_BFLOAT, "Turing has no bf16");
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#else
#define MMA_FROM(TYPES) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (IN_BFLOAT) MMA_FROM("bf16.bf16");
  else MMA_FROM("f16.f16");
#endif
}

// A warp loads four 8 × 8 matrices of 16-bit values from shared memory. Lane 8i + j names row j of matrix i. In pairs[i],
// a lane gets row lane / 4 of that matrix or of its transpose, at columns 2 · (lane % 4) and the next.
template <bool TRANSPOSED>
__device__ inline void ldmatrix(u32 (&pairs)[4], const uint4* row) {
#define LDMATRIX_AS(FORM) \
  asm volatile("ldmatrix.sync.aligned.m8n8." FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) \
               : "r"(shared_address(row)) \
               : "memory")
  if constexpr (TRANSPOSED) LDMATRIX_AS("x4.trans");
  else LDMATRIX_AS("x4");
}

// The same global address. The compiler would keep its parts in more registers, and add them up at every use.
template <class T>
__device__ inline const T* computed_once(const T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// 16 bytes from global to shared memory. Commit some as a group, and wait until at most PENDING groups are in flight.
__device__ inline void cp_async(uint4* target, const uint4* source) {
#if TURING
  *target = __ldcg(source);
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
#endif
}

// The source is read only if it is `present`. L2 also fetches its neighbours, which a row's next copies will want.
__device__ inline void cp_async_or_zero(uint4* target, const uint4* source, bool present) {
#if TURING
  *target = present ? __ldcg(source) : uint4{};
#else
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
#endif
}

__device__ inline void cp_async_commit() {
#if !TURING
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
__device__ inline void cp_async_wait() {
#if !TURING
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#endif
