// Follows one row's scores, and finds the centroids that could be its nearest. docs/kmeans-kernels.md has the proof.
//
// Centroid j is in group j / 64 and class j % 64. Keeping the least score of each class, and which groups came close,
// costs one three-way minimum per score; keeping the best two with their indices would cost four instructions.
#pragma once
#include "rows.cuh"

constexpr int INFINITE_BITS = 0x7F800000;
constexpr u32 ALL_GROUPS = (1u << GROUP_BITS) - 1, SEVERAL_GROUPS = 1u << GROUP_BITS;

// Over a problem's centroids, in its frame.
struct Extent {
  float longest, shortest, relative_rounding, unused;
};

struct Verdict {
  bool certain;
  u32 label;    // if certain
  u32 groups;   // otherwise the candidates: a bit for each group number modulo GROUP_BITS,
  u64 classes;  // and one for each class
};

struct Contest {
  static constexpr int CLASSES = 16;  // of this lane: its t-th is 16 * (t / 4) + 4 * (lane % 4) + t % 4

  float lift;    // added to every score to make it positive: Hopper's three-way minimum is for integers only
  float margin;  // the nearest centroid scores within this of the best
  int least[CLASSES];
  int best;
  u32 best_group, close_groups;

  __device__ void open(const RowReader& reader, const Extent& extent, float scale) {
    const float tiny = 0x1p-24f * sqrtf(DIMS);
    const float length = 1.001f * sqrtf(row_sum(reader.length_squared)) + tiny;
    const float rounding = 1.001f * sqrtf(row_sum(reader.rounding_squared)) + 0x1p-23f * length + tiny +
                           (COSINE ? 0x1p-22f * scale : 0.f);
    const float reach = fminf(extent.longest, 1.05f * (2 * length + extent.shortest) + 256 * tiny);
    lift = 1.01f * length * (fminf(reach, length) + tiny);
    const float error = rounding * reach + length * (extent.relative_rounding * reach + tiny) +
                        (SLICES * SLICE + 8) * 0x1p-23f * (reach * reach / 2 + lift + length * reach) +
                        (DIMS + 4) * 0x1p-53f * (length + reach) * (length + reach);
    margin = reach < 6e4f && error < 1e30f ? (EXACT ? 2.02f * error : 0.f) : __uint_as_float(INFINITE_BITS);

    best = INFINITE_BITS;
    best_group = close_groups = 0;
#pragma unroll
    for (int t = 0; t < CLASSES; ++t) least[t] = INFINITE_BITS;
  }

  // A tile is two groups: `group`, whose bit is `bit`, and the next. This row's scores are in `half` of the sums.
  __device__ void take(const float (&sums)[64], int half, u32 group, u32 bit) {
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

  // The row's four lanes all get the verdict.
  __device__ Verdict close() const {
    int row_best = min(best, __shfl_xor_sync(ALL_LANES, best, 1));
    row_best = min(row_best, __shfl_xor_sync(ALL_LANES, row_best, 2));
    const int limit = __float_as_int(__uint_as_float(row_best) + margin) + EXACT;  // rounded up
    u64 classes = 0;
#pragma unroll
    for (int t = 0; t < CLASSES; ++t)
      if (least[t] <= limit) classes |= 1ull << (16 * (t / 4) + t % 4);
    u32 groups = classes ? close_groups : 0, group = classes ? best_group : 0;
    classes <<= 4 * (threadIdx.x % 4);
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
      classes |= __shfl_xor_sync(ALL_LANES, classes, step);
      groups |= __shfl_xor_sync(ALL_LANES, groups, step);
      group |= __shfl_xor_sync(ALL_LANES, group, step);
    }
    if (__float_as_int(margin) == INFINITE_BITS) return {false, 0, ALL_GROUPS, ~0ull};
    const bool certain = !(classes & (classes - 1)) && !(groups & SEVERAL_GROUPS);
    return {certain, 64 * group + __ffsll(classes) - 1, groups & ALL_GROUPS, classes};
  }
};
