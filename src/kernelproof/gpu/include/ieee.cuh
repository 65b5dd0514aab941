// float32 operations as IEEE 754 defines them. Under CuPy's options the plain ones flush subnormal numbers to zero, and
// the compiler may fuse a product with the sum that follows it.
#pragma once

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins
namespace ieee {

__device__ inline double widen(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

__device__ inline float narrow(double wide) {
  float value;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(value) : "d"(wide));
  return value;
}

__device__ inline float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float subtract(float a, float b) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float fma(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

}  // namespace ieee
#endif
