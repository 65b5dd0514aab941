// Reads the caller's centroids, of any floating dtype and any alignment.
#pragma once
#include "../../../gpu/include/ieee.cuh"
#include "params.cuh"

struct GivenCentroid {
  using Element = Pick<CENTROID_DTYPE, Half, BFloat, float, float, float, float, double>::Type;
  const Element* elements;

  __device__ GivenCentroid(const Params& params, u32 problem, u32 label)
      : elements((const Element*)params.centroids + (i64(problem) * params.k + label) * DIMS) {}

  // Zero beyond the last dimension.
  __device__ Centroid operator[](int dim) const { return dim < DIMS ? Centroid(elements[dim]) : 0; }
};

__device__ inline double to_double(float value) { return ieee::widen(value); }
__device__ inline double to_double(double value) { return value; }
__device__ inline bool is_finite(double value) { return fabs(value) <= 0x1.fffffffffffffp1023; }
