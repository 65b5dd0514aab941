// One problem of a batch, as the one-launch kernels see it.
#pragma once
#include "../affine_map.cuh"

using Centroid = Given;

struct Problem {
  const Stored* values;
  i64 row_stride;
  const double* inverse_norms;
  const Centroid* centroids;
  int* labels;
  u32 n, k;

  __device__ Problem(const Stored* values, i64 batch_stride, i64 row_stride, const double* inverse_norms,
                     const Centroid* centroids, int* labels, i64 n, i64 k, i64 index)
      : values(values + index * batch_stride), row_stride(row_stride), inverse_norms(inverse_norms + index * n),
        centroids(centroids + index * k * DIMS), labels(labels + index * n), n(n), k(k) {}

  // Past the end, the last row again.
  __device__ RowReader reader(u32 row, Work scale) const {
    return RowReader(values + min(row, n - 1) * row_stride, scale, inverse_norms + min(row, n - 1));
  }

  // As the reference has it.
  __device__ double coordinate(u32 row, int dim) const {
    const double value = to_double(values[min(row, n - 1) * row_stride + dim]);
    return COSINE ? __dmul_rn(value, inverse_norms[min(row, n - 1)]) : value;
  }

  __device__ const Centroid* centroid(u32 index) const { return centroids + u64(index) * DIMS; }
};
