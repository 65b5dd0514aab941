// How far behind a row's best score its nearest centroid can be. docs/kmeans-kernels.md has the proof.
#pragma once
#include "row_reader.cuh"

constexpr int INFINITE_BITS = 0x7F800000;
#define INFINITE __uint_as_float(INFINITE_BITS)

// Over a problem's centroids, after its affine map.
struct Bounds {
  float longest, shortest, relative_rounding, unused;
};

struct ErrorBound {
  float bias;    // to be added to every score
  float margin;  // the nearest centroid scores within this of the best; infinite if nothing is known
};

// From what a row's readers measured, added up. BIASED scores are positive.
template <bool BIASED>
__device__ inline ErrorBound error_bound(float length_squared, float rounding_squared, const Bounds& bounds,
                                         float scale) {
  constexpr float tiny = 0x1p-24f * ROOT_DIMS;
  const float unmeasured = COSINE ? 0x1p-22f * scale + tiny : tiny;  // lost before the lengths were measured
  const float length = 1.001f * sqrtf(length_squared) + unmeasured;
  const float rounding = 1.001f * sqrtf(rounding_squared) + 0x1p-23f * length + unmeasured;
  const float radius = fminf(bounds.longest, 1.05f * (2 * length + bounds.shortest) + 256 * tiny);
  const float bias = BIASED ? 1.01f * length * (fminf(radius, length) + tiny) : 0;
  const float error = rounding * radius + length * (bounds.relative_rounding * radius + tiny) +
                      (SLICES * SLICE + 8) * 0x1p-23f * (radius * radius / 2 + bias + length * radius) +
                      (DIMS + 4) * 0x1p-53f * (length + radius) * (length + radius);
  return {bias, radius < 6e4f && error < 1e30f ? (EXACT ? 2.02f * error : 0.f) : __uint_as_float(INFINITE_BITS)};
}

// Once the reader has measured its whole row.
template <bool BIASED>
__device__ inline ErrorBound error_bound(const RowReader& reader, const Bounds& bounds, float scale) {
  return error_bound<BIASED>(row_sum(reader.length_squared), row_sum(reader.rounding_squared), bounds, scale);
}

// Turns a row's scores into bounds on distances. One too long for the error bound is at least `cap` away.
struct Distances {
  float length_squared, spread, cap;

  __device__ Distances(float length_squared, float margin, const Bounds& bounds, float scale)
      : length_squared(length_squared) {
    const float unmeasured = (COSINE ? 0x1p-22f * scale : 0) + 0x1p-24f * ROOT_DIMS;
    const float length = sqrtf(length_squared), farthest = 2 * length + bounds.shortest;
    const float extent = length + fminf(bounds.longest, 1.1f * farthest) + unmeasured;
    spread = margin + (DIMS / 4 + 64) * 0x1p-24f * extent * extent + 4 * extent * unmeasured;
    cap = bounds.longest > farthest ? length + bounds.shortest : INFINITE;
  }

  __device__ float at_least(float score) const {
    return fminf(sqrtf(fmaxf(length_squared + 2 * score - spread, 0)), cap);
  }
  __device__ float at_most(float score) const { return sqrtf(length_squared + 2 * score + spread); }
};
