// What the kernels of `nearest` share. They work on a chunk: B problems, each with some points and all its centroids.
//
// A frame is an origin and a scale. In it a point is u and a centroid is w, and the score |w|²/2 − u·w orders the
// centroids as their distances do. Each point has a shortlist of centroids, with a lower bound of each one's score,
// and a threshold: a centroid whose score is above that is not among the point's nearest k.
#pragma once
#include "../lanes.cuh"

// Points and centroids come as Stored, padded with zeros to DIMS. Distances are Work. Where Work is the narrower,
// each element is split into two of them.
using Stored = STORED;
using Work = WORK;
constexpr bool SPLIT = sizeof(Work) < sizeof(Stored);

// A packed tile has TILE vectors, as [DIMS / PIECE, TILE] pieces of fp16.
constexpr int PIECE = 8, SLICE = 32, SLICES = DIMS / SLICE, TILE_PIECES = DIMS / PIECE * TILE;

// A score is within PRODUCT_ERROR |u| |w| + NORM_ERROR |w|²/2 of the truth. The first has the rounding of two unit
// vectors to fp16, their underflow, the tensor cores' sum and a few roundings in fp32; the second, the sum in |w|.
constexpr float PRODUCT_ERROR = 1.01f * (0x1p-10f + 0x1p-18f + (DIMS + 32) * 0x1p-23f);
constexpr float NORM_ERROR = (DIMS / 4 + 32) * 0x1p-23f;
// Lengths are cut off here, so that scores stay finite. For a much shorter point that keeps them lower bounds.
constexpr float LONGEST = 0x1p60f;
// Vectors are shrunk by this before the origin is subtracted, so that no difference or length overflows.
constexpr double SHRINK = 0x1p-8;

template <class T, int COUNT>
struct alignas(16) Vector {
  T at[COUNT];
};

struct alignas(8) Entry {
  float score;
  u32 slot;
};

// Slots are the centroids in the order of the search. Rows and slots are padded to whole tiles.
struct Params {
  const Stored* centroids;   // [B, K, DIMS]
  Work* split_centroids;     // [B, K, 2, DIMS], with SPLIT
  const int* order;          // [K]: each slot's centroid
  const Stored* origins;     // [B, DIMS]
  const double* scales;      // [B]
  uint4* packed_centroids;   // unit vectors
  float* centroid_lengths;   // [B, slots]. NaN for padding, and for a centroid that is not finite
  double* unscaled_lengths;  // [B, slots]
  u32 centroid_count, slots, k, room;

  const Stored* points;  // [B, rows, DIMS], of which each problem's first n are real
  Work* split_points;
  uint4* packed_points;
  float* point_lengths;
  Entry* shortlists;  // [B, rows, capacity]
  u32* counts;        // [B, rows]: entries, with those that found no room
  float* thresholds;  // [B, rows]
  int* indices;       // [B, rows, k]
  Work* distances;    // [B, rows, k]
  int* crowds;        // [B, rows, 2]: zeros, or for a row that is given up a slot in its crowd and the crowd's size
  u32 n, rows, capacity, crowd_limit;

  u32 first_tile, end_tile;  // of the slab: the slots that are being scored
  u32 spans;                 // blocks that share a tile of points
  u32 patient;               // whether no row is given up

  __device__ Entry* shortlist(u32 row) const { return shortlists + u64(row) * capacity; }
};

__device__ inline float infinity() { return __uint_as_float(0x7F800000); }
__device__ inline float not_a_number() { return __uint_as_float(0x7FC00000); }
__device__ inline u32 lane() { return threadIdx.x % 32; }

// e such that magnitude / 2^e is near 1, and 2^e and 2^-e are both normal numbers.
__device__ inline int exponent_of(double magnitude) {
  return min(max(int(__double_as_longlong(magnitude) >> 52) - 1023, -1022), 1022);
}
__device__ inline double power_of_two(int exponent) { return __longlong_as_double(i64(exponent + 1023) << 52); }
