// The types of the points, from the constants DTYPE, WORK_IN_DOUBLE and VECTOR.
#pragma once
#include "../../gpu/include/halves.cuh"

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

// One load, in whole words if it can be: the compiler would take narrower elements apart and put them together again.
using Word = Pick<VECTOR * sizeof(Stored) % 4 == 0 && sizeof(Stored) < 4, Stored, u32>::Type;
using Loaded = Vector<Word, VECTOR * sizeof(Stored) / sizeof(Word)>;
