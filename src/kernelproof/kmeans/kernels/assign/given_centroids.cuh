// Reads the caller's centroids, of any floating dtype and any alignment.
#pragma once
#include "affine_map.cuh"
#include "params.cuh"

struct GivenCentroid {
  const Given* elements;

  __device__ GivenCentroid(const Params& params, u32 problem, u32 label)
      : elements((const Given*)params.centroids + (i64(problem) * params.k + label) * DIMS) {}

  // Zero beyond the last dimension.
  __device__ Centroid operator[](int dim) const { return dim < DIMS ? Centroid(elements[dim]) : 0; }
};
