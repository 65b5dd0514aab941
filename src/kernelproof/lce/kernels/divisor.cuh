// Divides numbers below 2³¹ by a multiplication. The tensor cores would stand idle through a real division.
#pragma once
#include "../../gpu/include/block.cuh"

struct Divisor {
  u32 value, multiplier, shift;

  __device__ u32 quotient(u32 number) const { return u64(number) * multiplier >> shift; }
  __device__ u32 remainder(u32 number) const { return number - quotient(number) * value; }
};
