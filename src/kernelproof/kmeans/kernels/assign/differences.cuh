// Direct differences between a point and a centroid. Their error is relative to the distance, whatever the offset.
#pragma once
#include "given_centroids.cuh"

// float32 where it holds both operands exactly.
using Operand = Pick<WORK_IN_DOUBLE || COSINE || sizeof(Centroid) == 8, float, double>::Type;
constexpr float NO_DISTANCE = 1e30f;  // stands for any square that is as large, or is not a number

template <class T, class From>
__device__ inline T exactly(From value) {
  if constexpr (sizeof(T) == 8) return to_double(value);
  else return value;
}

// RUN dimensions from `first` on, and zeros beyond the last.
template <class T>
__device__ inline Vector<T, RUN> run_of(const Centroid* centroid, int first) {
  const auto stored = first < DIMS ? *(const Vector<Centroid, RUN>*)(centroid + first) : Vector<Centroid, RUN>{};
  Vector<T, RUN> run;
#pragma unroll
  for (int i = 0; i < RUN; ++i) run.at[i] = exactly<T>(stored.at[i]);
  return run;
}

// A row as the metric compares it.
struct Point {
  RowReader reader;
  double inverse_norm;

  Point() = default;
  __device__ Point(const Params& params, u32 problem, u32 row)
      : reader(params.reader(problem, row, 1)),
        inverse_norm(COSINE ? params.inverse_norms[i64(problem) * params.n + min(row, params.n - 1)] : 1) {}
};

template <class T>
__device__ inline Vector<T, RUN> run_of(const Point& point, int first) {
  const Run stored = point.reader.load(first, true);
  Vector<T, RUN> run;
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    run.at[i] = exactly<T>(Work(stored.stored[i]));
    if (COSINE) run.at[i] = __dmul_rn(run.at[i], point.inverse_norm);  // never fused, so all tiers see one point
  }
  return run;
}

// (a - b) · scale. The scale is a power of two, and comes first so that only what is far away overflows.
template <class A>
__device__ inline Vector<float, RUN> difference(const A& a, const Centroid* b, int first, Operand scale) {
  const Vector<Operand, RUN> left = run_of<Operand>(a, first), right = run_of<Operand>(b, first);
  Vector<float, RUN> run;
#pragma unroll
  for (int i = 0; i < RUN; ++i) run.at[i] = float(left.at[i] * scale - right.at[i] * scale);
  return run;
}

__device__ inline float add_squares(float sum, const Vector<float, RUN>& run) {
#pragma unroll
  for (float value : run.at) sum += value * value;
  return sum;
}

// What a scaled distance can lose to subnormal numbers, and to squares that underflow.
__device__ inline float underflow_error(Operand scale) {
  return 0x1p-55f + (sizeof(Operand) == 4 ? float(scale) * 0x1p-124f * ROOT_DIMS : 0);
}
