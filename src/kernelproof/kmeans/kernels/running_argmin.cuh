// One row's running argmin over the WGMMA accumulators, in the registers of four neighbouring lanes. It keeps every
// centroid that could be the nearest; docs/kmeans-kernels.md has the proof.
//
// Centroid j is in group j / 64 and class j % 64. Keeping the least score of each class, and which groups came close,
// costs one three-way minimum per score; keeping the best two with their indices would cost four instructions.
#pragma once
#include "row_reader.cuh"

constexpr int INFINITE_BITS = 0x7F800000;
constexpr u32 ALL_GROUPS = (1u << GROUP_BITS) - 1, SEVERAL_GROUPS = 1u << GROUP_BITS;

// Over a problem's centroids, after its affine map.
struct Bounds {
  float longest, shortest, relative_rounding, unused;
};

struct RunningArgmin {
  static constexpr int CLASSES = 16;  // of this lane: its t-th is 16 * (t / 4) + 4 * (lane % 4) + t % 4

  float bias;    // added to every score to make it positive: Hopper's three-way minimum is for integers only
  float margin;  // the nearest centroid scores within this of the best
  int least[CLASSES];
  int best;
  u32 best_group, close_groups;

  __device__ void init(const RowReader& reader, const Bounds& bounds, float scale) {
    constexpr float tiny = 0x1p-24f * ROOT_DIMS;
    const float unmeasured = COSINE ? 0x1p-22f * scale + tiny : tiny;  // lost before the lengths were measured
    const float length = 1.001f * sqrtf(row_sum(reader.length_squared)) + unmeasured;
    const float rounding = 1.001f * sqrtf(row_sum(reader.rounding_squared)) + 0x1p-23f * length + unmeasured;
    const float radius = fminf(bounds.longest, 1.05f * (2 * length + bounds.shortest) + 256 * tiny);
    bias = 1.01f * length * (fminf(radius, length) + tiny);
    const float error = rounding * radius + length * (bounds.relative_rounding * radius + tiny) +
                        (SLICES * SLICE + 8) * 0x1p-23f * (radius * radius / 2 + bias + length * radius) +
                        (DIMS + 4) * 0x1p-53f * (length + radius) * (length + radius);
    margin = radius < 6e4f && error < 1e30f ? (EXACT ? 2.02f * error : 0.f) : __uint_as_float(INFINITE_BITS);

    best = INFINITE_BITS;
    best_group = close_groups = 0;
#pragma unroll
    for (int t = 0; t < CLASSES; ++t) least[t] = INFINITE_BITS;
  }

  // A tile is two groups: `group`, whose bit is `bit`, and the next. This row's scores are in `half` of the sums.
  __device__ void update(const float (&sums)[64], int half, u32 group, u32 bit) {
    const auto score = [&](int g, int t) { return __float_as_int(sums[32 * g + 4 * (t / 2) + 2 * half + t % 2]); };
#pragma unroll
    for (int t = 0; t < CLASSES; ++t) least[t] = __vimin3_s32(least[t], score(0, t), score(1, t));
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      const auto three = [&](int t) { return __vimin3_s32(score(g, t), score(g, t + 1), score(g, t + 2)); };
      const int group_least =
          min(__vimin3_s32(three(0), three(3), three(6)), __vimin3_s32(three(9), three(12), score(g, 15)));
      const float behind = __uint_as_float(group_least) - __uint_as_float(best);
      if (behind <= margin) close_groups |= bit << g | SEVERAL_GROUPS;
      if (behind < -margin) close_groups = bit << g, best_group = group + g;
      best = min(best, group_least);
    }
  }

  // Which of this lane's classes came within the margin of the row's best: bit t for the t-th.
  __device__ u32 close_classes() const {
    int row_best = min(best, __shfl_xor_sync(ALL_LANES, best, 1));
    row_best = min(row_best, __shfl_xor_sync(ALL_LANES, row_best, 2));
    const int beyond = __float_as_int(__uint_as_float(row_best) + margin) + 1 + EXACT;  // rounded up, then one more
    u32 classes = 0;
#pragma unroll
    for (int t = CLASSES - 1; t >= 0; --t) classes = __funnelshift_l(u32(least[t]) - u32(beyond), classes, 1);
    return unbounded() ? low_bits(CLASSES) : classes;
  }

  __device__ bool unbounded() const { return __float_as_int(margin) == INFINITE_BITS; }

  // Moves a lane's bits to the places of their classes among all 64.
  __device__ static u64 among_all(u32 classes) {
    const u32 low = (classes & 0xF) | (classes & 0xF0) << 12, high = (classes >> 8 & 0xF) | (classes & 0xF000) << 4;
    return (u64(high) << 32 | low) << 4 * (threadIdx.x % 4);
  }
};
