// Reads points of any dtype from global memory, applies the centroids' affine map, and rounds them to fp16 pairs for
// the tensor cores' A operand.
#pragma once
#include "../stored.cuh"

// Four neighbouring lanes share a row. Of each SLICE dimensions, a lane takes RUN consecutive ones.
constexpr int RUN = 8, SLICE = 4 * RUN;

union Run {
  Loaded loaded[RUN / VECTOR];
  Stored stored[RUN];
  u32 stored_pairs[RUN / 2];
};

struct RowReader {
  const Stored* row;
  Work factor;
  float length_squared = 0, rounding_squared = 0;  // this lane's part

  RowReader() = default;
  __device__ RowReader(const Stored* row, Work scale, const double* inverse_norm) : row(row), factor(scale) {
    if (!COSINE) return;
    factor = Work(*inverse_norm * scale);
    // Out here float loses digits of the factor or of the row. Infinity sends the row to float64.
    if (!WORK_IN_DOUBLE && !(factor > 0x1p-100f && factor < 0x1p100f)) factor = __uint_as_float(0x7F800000);
  }

  // Dimensions `first` to `first + RUN`. The padding beyond the row is zero.
  __device__ Run load(int first, bool may_overhang) const {
    Run run = {};
#pragma unroll
    for (int i = 0; i < RUN; i += VECTOR)
      if (!may_overhang || first + i < DIMS) run.loaded[i / VECTOR] = *(const Loaded*)(row + first + i);
    return run;
  }

  // To fp16 pairs, given the shift of the same dimensions. Each run of a row is measured once.
  template <bool AS_STORED, bool MEASURE = true, int COUNT = RUN>
  __device__ void convert(const Run& run, const Work* shifts, u32 (&pairs)[RUN / 2]) {
    if constexpr (AS_STORED) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        pairs[i / 2] = run.stored_pairs[i / 2];
        const float value = half_to_float(pairs[i / 2] >> 16 * (i % 2));
        if (MEASURE) length_squared += value * value;
      }
      return;
    }
    const auto shift = *(const Vector<Work, COUNT>*)shifts;
    float mapped[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) mapped[i] = float(Work(run.stored[i]) * factor - shift.at[i]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i % 2 == 0) pairs[i / 2] = pack_halves(mapped[i], mapped[i + 1]);
      const float rounding = mapped[i] - half_to_float(pairs[i / 2] >> 16 * (i % 2));
      if (MEASURE) length_squared += mapped[i] * mapped[i], rounding_squared += rounding * rounding;
    }
  }
};

// Over WIDTH neighbouring lanes, with the result in each.
template <int WIDTH, class T, class Join>
__device__ inline T across(T value, Join join) {
#pragma unroll
  for (int step = 1; step < WIDTH; step *= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Union {
  template <class T> __device__ T operator()(T a, T b) const { return a | b; }
};
struct Least {
  template <class T> __device__ T operator()(T a, T b) const { return min(a, b); }
};
struct Greatest {
  template <class T> __device__ T operator()(T a, T b) const { return max(a, b); }
};

__device__ inline float row_sum(float value) { return across<4>(value, Sum()); }
