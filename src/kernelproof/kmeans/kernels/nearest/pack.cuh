// Brings vectors into the frame, as a length and an fp16 unit vector. So none overflows or underflows in fp16.
//
// Grid: four lanes per padded row or slot.
#pragma once
#include "../../../gpu/include/halves.cuh"
#include "search.cuh"

using Piece = Vector<Stored, PIECE>;

__device__ inline Piece from_origin(const Stored* vector, const Stored* origin, int first) {
  Piece piece = *(const Piece*)(vector + first);
  const Piece start = *(const Piece*)(origin + first);
#pragma unroll
  for (int i = 0; i < PIECE; ++i) piece.at[i] = piece.at[i] * Stored(SHRINK) - start.at[i] * Stored(SHRINK);
  return piece;
}

// Returns the length, before the frame's scale.
__device__ inline double pack(const Stored* vector, const Stored* origin, uint4* packed, u32 place) {
  const int own = threadIdx.x % 4 * PIECE;
  Stored peak = 0;
  for (int first = own; first < DIMS; first += SLICE) {
    const Piece piece = from_origin(vector, origin, first);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) peak = max(peak, max(piece.at[i], -piece.at[i]));
  }
  const int exponent = max(exponent_of(lane_max<4>(peak)), sizeof(Stored) == 4 ? -126 : -1022);
  const Stored factor = power_of_two(-exponent);

  float square = 0;
  for (int first = own; first < DIMS; first += SLICE) {
    const Piece piece = from_origin(vector, origin, first);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const float value = piece.at[i] * factor;
      square += value * value;
    }
  }
  const float length = sqrtf(lane_sum<1, 4>(square)), inverse = length > 0 ? 1 / length : 0;

  packed += u64(place / TILE) * TILE_PIECES + place % TILE;
  for (int first = own; first < DIMS; first += SLICE) {
    const Piece piece = from_origin(vector, origin, first);
    const auto unit = [&](int i) { return float(piece.at[i] * factor) * inverse; };
    const auto pair = [&](int i) { return pack_halves(unit(i), unit(i + 1)); };
    packed[first / PIECE * TILE] = {pair(0), pair(2), pair(4), pair(6)};
  }
  return length < infinity() ? length * power_of_two(exponent) : not_a_number();
}

__device__ inline void split(const Stored* vector, Work* parts) {
  for (int first = threadIdx.x % 4 * PIECE; first < DIMS; first += SLICE) {
    const Piece piece = *(const Piece*)(vector + first);
    Vector<Work, PIECE> high, low;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) high.at[i] = piece.at[i], low.at[i] = piece.at[i] - high.at[i];
    *(Vector<Work, PIECE>*)(parts + first) = high;
    *(Vector<Work, PIECE>*)(parts + DIMS + first) = low;
  }
}

// The launcher chooses the scale from these lengths.
extern "C" __global__ void __launch_bounds__(PACK_THREADS, 4) pack_centroids(const Params params) {
  const u32 place = blockIdx.x * (PACK_THREADS / 4) + threadIdx.x / 4;
  const u32 problem = place / params.slots, slot = place % params.slots;
  const bool real = slot < params.centroid_count;
  const u64 centroid = u64(problem) * params.centroid_count + params.order[real ? slot : 0];
  const Stored* vector = params.centroids + centroid * DIMS;
  const double length = pack(vector, params.origins + u64(problem) * DIMS, params.packed_centroids, place);
  if (SPLIT && real) split(vector, params.split_centroids + centroid * 2 * DIMS);
  if (threadIdx.x % 4 == 0) params.unscaled_lengths[place] = real ? length : not_a_number();
}

// Also starts each point's search.
extern "C" __global__ void __launch_bounds__(PACK_THREADS, 4) pack_points(const Params params) {
  const u32 row = blockIdx.x * (PACK_THREADS / 4) + threadIdx.x / 4, problem = row / params.rows;
  const Stored* vector = params.points + u64(row) * DIMS;
  const float length =
      pack(vector, params.origins + u64(problem) * DIMS, params.packed_points, row) * params.scales[problem];
  if (SPLIT) split(vector, params.split_points + u64(row) * 2 * DIMS);
  if (threadIdx.x % 4) return;
  const bool usable = row % params.rows < params.n && length == length;
  params.point_lengths[row] = usable ? fminf(length, LONGEST) : not_a_number();
  params.thresholds[row] = usable ? infinity() : -infinity();
  params.counts[row] = params.crowds[2 * row] = params.crowds[2 * row + 1] = 0;
}
