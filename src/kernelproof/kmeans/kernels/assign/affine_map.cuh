// The map v · scale - shift, which keeps the order of distances and brings the data to where fp16 is precise.
// Any such map gives exact labels, and a poor one only costs time.
#pragma once
#include "../../../gpu/include/ieee.cuh"
#include "error_bound.cuh"

using Given = Pick<CENTROID_DTYPE, Half, BFloat, float, float, float, float, double>::Type;  // the caller's centroids
using Wide = Pick<WORK_IN_DOUBLE || sizeof(Given) == 8, float, double>::Type;  // holds them and the points alike

__device__ inline double to_double(double value) { return value; }
__device__ inline double to_double(i64 value) { return value; }
__device__ inline double to_double(int value) { return value; }
template <class T>
__device__ inline double to_double(T value) {
  return ieee::widen(float(value));
}

template <class T>
__device__ inline Wide to_wide(T value) {
  if constexpr (sizeof(Wide) == 8) return to_double(value);
  else return float(value);
}

__device__ inline u64 bits_of(Half value) { return value.bits; }
__device__ inline u64 bits_of(BFloat value) { return value.bits; }
__device__ inline u64 bits_of(float value) { return __float_as_uint(value); }
__device__ inline u64 bits_of(double value) { return __double_as_longlong(value); }

// The high word of |value| as a double: the exponent, then 20 bits that grow about as the logarithm does.
__device__ inline u32 magnitude(double value) { return bits_of(value) >> 32 & 0x7FFFFFFF; }
__device__ inline u32 magnitude(float value) {
  const u32 bits = bits_of(value) & 0x7FFFFFFF;
  return bits ? (bits >> 3) + (896 << 20) : 0;
}

__device__ inline bool is_finite(double value) { return magnitude(value) < 0x7FF00000; }
__device__ inline bool is_finite(float value) { return (bits_of(value) & INFINITE_BITS) != INFINITE_BITS; }

template <class T>
__device__ inline T finite_or_zero(T value) {
  return is_finite(value) ? value : 0;
}

// It lives in shared memory, with zeros for the padding.
template <int PADDED_DIMS>
struct alignas(64) AffineMap {
  static constexpr int SAMPLES = 16;

  Work shifts[PADDED_DIMS];
  Work scale;
  bool identity;
  u32 sizes[SAMPLES], spreads[SAMPLES];

  // For a whole block of at least 128 threads. The scale is a power of two that brings a typical centroid near 1.
  // With MAY_CENTRE, the shift is a median of the centroids if that shrinks them enough.
  template <int THREADS, bool MAY_CENTRE>
  __device__ void choose(const Given* centroids, u32 k) {
    for (int dim = threadIdx.x; dim < PADDED_DIMS; dim += THREADS)
      shifts[dim] = MAY_CENTRE && dim < DIMS ? ninther(centroids + dim, k) : 0;
    if (MAY_CENTRE) __syncthreads();
    constexpr int LANES = THREADS < 32 * SAMPLES ? 8 : 32;
    if (threadIdx.x < SAMPLES * LANES) measure_sample<LANES, MAY_CENTRE>(centroids, k);
    __syncthreads();
    // Narrow types reach fp16 without rounding unless they are centred: they must gain about 2.5×, and others 1.1×.
    constexpr u32 least_gain = sizeof(Stored) <= 2 && !COSINE ? 5 << 18 : 1 << 17;
    const u32 size = typical(sizes), spread = MAY_CENTRE ? typical(spreads) : 0;
    const bool centred = spread && size > spread + least_gain;
    int exponent = size ? int((centred ? spread : size) >> 20) - 1023 : 0;
    // The scale stays a normal number, and in float32 so small that the error bounds cover a flushed subnormal.
    exponent = min(max(exponent, WORK_IN_DOUBLE ? -1022 : -100), WORK_IN_DOUBLE ? 1022 : 126);
    if (!centred && exponent >= -5 && exponent <= 5) exponent = 0;
    const Work power = __longlong_as_double(i64(1023 - exponent) << 52);
    if (threadIdx.x == 0) scale = power, identity = !centred && !exponent;
    for (int dim = threadIdx.x; MAY_CENTRE && dim < DIMS; dim += THREADS)
      shifts[dim] = centred ? finite_or_zero(shifts[dim] * power) : 0;
    __syncthreads();
  }

  // With one rounding to float32, or two of which the first is float64's.
  __device__ float of_centroid(Given value, int dim) const { return to_wide(value) * scale - shifts[dim]; }

 private:
  __device__ static Work median(Work a, Work b, Work c) { return max(min(a, b), min(max(a, b), c)); }

  // A median of medians of nine centroids: unlike a mean, an outlier cannot drag it away.
  __device__ static Work ninther(const Given* column, u32 k) {
    Work at[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) at[i] = finite_or_zero(Work(to_wide(column[u64(k * i / 9) * DIMS])));
    return median(median(at[0], at[1], at[2]), median(at[3], at[4], at[5]), median(at[6], at[7], at[8]));
  }

  template <int LANES, bool MAY_CENTRE>
  __device__ void measure_sample(const Given* centroids, u32 k) {
    const u32 sample = threadIdx.x / LANES;
    const Given* centroid = centroids + u64(k * sample / SAMPLES) * DIMS;
    u32 size = 0, spread = 0;
#pragma unroll 16
    for (int first = 0; first < DIMS; first += LANES) {
      const int dim = min(first + int(threadIdx.x % LANES), DIMS - 1);
      const Wide value = finite_or_zero(to_wide(centroid[dim]));
      size = max(size, magnitude(value));
      if (MAY_CENTRE) spread = max(spread, magnitude(value - shifts[dim]));
    }
    sizes[sample] = across<LANES>(size, Greatest());
    if (MAY_CENTRE) spreads[sample] = across<LANES>(spread, Greatest());
  }

  // The upper median of those that are not zero.
  __device__ static u32 typical(const u32 (&magnitudes)[SAMPLES]) {
    const u32 own = magnitudes[threadIdx.x % SAMPLES];
    const int zeros = __popc(__ballot_sync(ALL_LANES, !own) & low_bits(SAMPLES));
    int below = 0;
#pragma unroll
    for (u32 other : magnitudes) below += other < own;
    return across<SAMPLES>(2 * below <= SAMPLES + zeros ? own : 0, Greatest());
  }
};
