// Conversions between float and the bits of fp16 or bf16. cuda_fp16.h needs the toolkit's headers, and is slow to parse.
#pragma once
#include "block.cuh"

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins

__device__ inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u32 pack_halves(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %2; cvt.rn.f16.f32 high, %1; mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
#endif
  return pair;
}

// bf16 needs sm_80.
template <bool IN_BFLOAT>
__device__ inline u32 round_pair(float low, float high) {
  if constexpr (!IN_BFLOAT) return pack_halves(low, high);
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#endif
