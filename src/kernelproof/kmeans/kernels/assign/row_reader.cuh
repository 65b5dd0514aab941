// Reads points of any dtype from global memory, applies the centroids' affine map, and rounds them to fp16 pairs for
// the tensor cores' A operand.
#pragma once
#include "../../../gpu/include/halves.cuh"

struct Half {
  u16 bits;
  __device__ explicit operator float() const { return half_to_float(bits); }
};

struct BFloat {
  u16 bits;
  __device__ explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <int INDEX, class First, class... Rest>
struct Pick : Pick<INDEX - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> {
  using Type = First;
};

// In the order of DTYPES in cuda/rank_programs.py. Work holds any Stored value as float64 would.
using Stored = Pick<DTYPE, Half, BFloat, float, u8, signed char, short, double, int, i64>::Type;
constexpr bool STORED_AS_HALVES = DTYPE == 0;
using Work = Pick<WORK_IN_DOUBLE, float, double>::Type;

template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Vector {
  T at[COUNT];
};

// Four neighbouring lanes share a row. Of each SLICE dimensions, a lane takes RUN consecutive ones.
constexpr int RUN = 8, SLICE = 4 * RUN;

// One load, in whole words if it can be: the compiler would take narrower elements apart and put them together again.
using Word = Pick<VECTOR * sizeof(Stored) % 4 == 0 && sizeof(Stored) < 4, Stored, u32>::Type;
using Loaded = Vector<Word, VECTOR * sizeof(Stored) / sizeof(Word)>;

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
  template <bool AS_STORED, bool MEASURE = true>
  __device__ void convert(const Run& run, const Work* shifts, u32 (&pairs)[RUN / 2]) {
    if constexpr (AS_STORED) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        pairs[i / 2] = run.stored_pairs[i / 2];
        const float value = half_to_float(pairs[i / 2] >> 16 * (i % 2));
        if (MEASURE) length_squared += value * value;
      }
      return;
    }
    const auto shift = *(const Vector<Work, RUN>*)shifts;
    float mapped[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) mapped[i] = float(Work(run.stored[i]) * factor - shift.at[i]);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (i % 2 == 0) pairs[i / 2] = pack_halves(mapped[i], mapped[i + 1]);
      const float rounding = mapped[i] - half_to_float(pairs[i / 2] >> 16 * (i % 2));
      if (MEASURE) length_squared += mapped[i] * mapped[i], rounding_squared += rounding * rounding;
    }
  }
};

__device__ inline float row_sum(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}
