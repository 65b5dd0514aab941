// Sums as precise as float64's from float32 operations, for cards that run float64 at 1/32 or 1/64 speed.
//
// A sum is three float32 terms, each holding the rounding errors of the one before. Like float64's, it is exact while
// every partial sum fits in 50 bits. Whatever leaves float32's range makes it infinite or NaN.
#pragma once
#include "../../../gpu/include/block.cuh"
#include "../../../gpu/include/ieee.cuh"

__device__ inline float out_of_range() { return __uint_as_float(0x7F800000); }

// Knuth's two-sum: adds `x` to `sum`, and returns exactly what rounding lost.
__device__ inline float add_with_error(float& sum, float x) {
  const float before = sum;
  sum = ieee::add(before, x);
  const float taken = ieee::subtract(sum, before);
  return ieee::add(ieee::subtract(before, ieee::subtract(sum, taken)), ieee::subtract(x, taken));
}

struct CompensatedSum {
  // A float64 that is not negative as two float32, to 47 bits, by integer operations.
  struct Factor {
    float leading, rest;

    __device__ Factor(double inverse_norm, double weight) {
      const i64 bits = __double_as_longlong(inverse_norm * weight);
      const int exponent = int(bits >> 52) - 1023;
      const bool in_range = -70 <= exponent && exponent <= 70, weightless = __double_as_longlong(weight) == 0;
      leading = in_range ? __uint_as_float((bits >> 29) - ((1023ll - 127) << 23)) : weightless ? 0 : out_of_range();
      rest = in_range ? float(u32(bits) & low_bits(29)) * __uint_as_float((exponent + 127 - 52) << 23) : 0;
    }
  };

  float high = 0, middle = 0, low = 0;

  __device__ void add(float x) { low = ieee::add(low, add_with_error(middle, add_with_error(high, x))); }

  __device__ void add(float x, Factor factor) {
    const float product = ieee::multiply(x, factor.leading);
    const float error = ieee::fma(x, factor.rest, ieee::fma(x, factor.leading, -product));
    const bool underflows = fabsf(product) < 0x1p-100f && __float_as_uint(x) << 1 && factor.leading != 0;
    add(product);
    low = ieee::add(low, add_with_error(middle, underflows ? out_of_range() : error));
  }

  __device__ double total() const { return ieee::widen(high) + (ieee::widen(middle) + ieee::widen(low)); }
};
