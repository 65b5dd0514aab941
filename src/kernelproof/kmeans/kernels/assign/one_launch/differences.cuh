// Distances by direct differences: in float32, with a bound that is relative to the distance, and in float64.
// docs/kmeans-kernels.md has the proof. A team is LANES neighbouring lanes that share a row.
#pragma once
#include "problem.cuh"

// Then both sides are only scaled by a power of two, which loses nothing, however far they lie from the origin.
constexpr bool EXACT_IN_FLOAT = sizeof(Wide) == 4 && !COSINE;
constexpr float LARGEST_LIMIT = 1e38f;  // a squared distance that overflowed may be within a larger one

// The place of the set bit that has `rank` others below it, or 31 if there is none.
__device__ inline u32 nth_bit(u32 bits, u32 rank) {
  u32 place = 0;
#pragma unroll
  for (int step = 16; step; step /= 2)
    if (__popc(bits & low_bits(place + step)) <= rank) place += step;
  return place;
}

template <class Map>
__device__ inline float point_in_float(const Map& map, const RowReader& reader, Stored value, int dim) {
  return EXACT_IN_FLOAT ? Work(value) * reader.factor : Work(value) * reader.factor - map.shifts[dim];
}

template <class Map>
__device__ inline float centroid_in_float(const Map& map, Centroid value, int dim) {
  return EXACT_IN_FLOAT ? float(to_wide(value) * map.scale) : map.of_centroid(value, dim);
}

// How far the float32 squared distance of a row's nearest centroid can exceed that of any other.
struct DirectBound {
  float slack;

  DirectBound() = default;

  // `length_squared` is that of the row in float32. It is not used if that is exact.
  __device__ DirectBound(const RowReader& reader, Work scale, float length_squared) : slack(0x1p-56f) {
    if (!EXACT_IN_FLOAT) slack += 1.01f * 0x1p-22f * sqrtf(length_squared);
    if (!WORK_IN_DOUBLE) slack += 0x1p-122f * ROOT_DIMS * float(max(reader.factor, scale));  // flushed subnormals
    if (COSINE) slack += (WORK_IN_DOUBLE ? 0x1p-48f : 0x1p-20f) * float(scale);              // the factor's rounding
  }

  // No sum is more than TERMS additions deep.
  template <int TERMS>
  __device__ float limit(float best) const {
    const float reach = sqrtf(best) * (1 + (TERMS + 12) * 0x1p-23f) + slack;
    return reach * reach;
  }
};

// The nearest centroid so far by float64, and the lowest index on a tie.
// Squares of float64 data can leave its range, so those in bands 0 and 2 are scaled.
struct Nearest {
  int band = 3, index = -1;
  double square = 0;

  // All of a team's lanes call it, and the whole warp unless LANES is 1.
  template <int LANES>
  __device__ void measure(const Problem& problem, u32 row, int centroid, bool wanted) {
    Nearest other{1, centroid, sum<LANES>(problem, row, centroid, 1, 1)};
    if constexpr (sizeof(Wide) == 8) {
      other.band = other.square < 0x1p-900 ? 0 : is_finite(other.square) ? 1 : 2;
      if (LANES == 1 ? other.band != 1 : __ballot_sync(ALL_LANES, other.band != 1))
        other.square = sum<LANES>(problem, row, centroid, other.band == 2 ? 0x1p-600 : 1, other.band ? 1 : 0x1p600);
    }
    if (wanted && is_finite(other.square)) take(other);
  }

  __device__ void take(const Nearest& other) {
    if (band != other.band ? other.band < band : square != other.square ? other.square < square : other.index < index)
      *this = other;
  }

  __device__ Nearest of_lane(int mask) const {
    return {__shfl_xor_sync(ALL_LANES, band, mask), __shfl_xor_sync(ALL_LANES, index, mask),
            __shfl_xor_sync(ALL_LANES, square, mask)};
  }

 private:
  // Squares are rounded before they are added, as in the reference, so that mirror images tie.
  template <int LANES>
  __device__ static double sum(const Problem& problem, u32 row, int centroid, double before, double after) {
    double total = 0;
#pragma unroll 4
    for (int dim = threadIdx.x % LANES; dim < DIMS; dim += LANES) {
      const double c = to_double(problem.centroid(centroid)[dim]);
      const double difference = (problem.coordinate(row, dim) * before - c * before) * after;
      total += __dmul_rn(difference, difference);
    }
    return across<LANES>(total, Sum());
  }
};
