// One row's running argmin over the WGMMA accumulators, in the registers of four neighbouring lanes. It keeps every
// centroid that could be the nearest; docs/kmeans-kernels.md has the proof.
//
// Keeping the least score of each class, and which groups came close, costs one three-way minimum per score; keeping
// the best two with their indices would cost four instructions.
#pragma once
#include "ranking.cuh"

// Scores are biased because Hopper's three-way minimum is for integers only.
struct RunningArgmin : ErrorBound {
  int least[LANE_CLASSES];
  int best, second;  // of the groups' least scores
  u32 best_group, close_groups;

  __device__ void init(const RowReader& reader, const Bounds& bounds, float scale) {
    static_cast<ErrorBound&>(*this) = error_bound<true>(reader, bounds, scale);
    best = second = INFINITE_BITS;
    best_group = close_groups = 0;
#pragma unroll
    for (int t = 0; t < LANE_CLASSES; ++t) least[t] = INFINITE_BITS;
  }

  // A tile is two groups: `group`, whose bit is `bit`, and the next. This row's scores are in `half` of the sums.
  template <bool WITH_SECOND>
  __device__ void update(const float (&sums)[64], int half, u32 group, u32 bit) {
    const auto score = [&](int g, int t) { return __float_as_int(sums[32 * g + 4 * (t / 2) + 2 * half + t % 2]); };
#pragma unroll
    for (int t = 0; t < LANE_CLASSES; ++t) least[t] = __vimin3_s32(least[t], score(0, t), score(1, t));
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      const auto three = [&](int t) { return __vimin3_s32(score(g, t), score(g, t + 1), score(g, t + 2)); };
      const int group_least =
          min(__vimin3_s32(three(0), three(3), three(6)), __vimin3_s32(three(9), three(12), score(g, 15)));
      const float behind = __uint_as_float(group_least) - __uint_as_float(best);
      if (behind <= margin) close_groups |= bit << g | SEVERAL_GROUPS;
      if (behind < -margin) close_groups = bit << g;
      if (WITH_SECOND) second = min(second, max(best, group_least));
      if (group_least < best) best_group = group + g;
      best = min(best, group_least);
    }
  }

  // Bit t is set if this lane's t-th class scored less than `limit`.
  __device__ u32 classes_below(int limit) const {
    u32 classes = 0;
#pragma unroll
    for (int t = LANE_CLASSES - 1; t >= 0; --t) classes = __funnelshift_l(u32(least[t]) - u32(limit), classes, 1);
    return classes;
  }

  // Any centroid but the winner differs from it in its group or in its class.
  __device__ Ranked ranked(bool with_second) const {
    const int row_best = across<4>(best, Least());
    const int beyond = __float_as_int(__uint_as_float(row_best) + margin) + 1 + EXACT;  // rounded up, then one more
    int other = second;
    if (with_second) {
#pragma unroll
      for (int t = 0; t < LANE_CLASSES; ++t) other = least[t] > row_best ? min(other, least[t]) : other;
    }
    return Ranked::joined(classes_below(beyond), close_groups, slot_in(best_group, classes_below(row_best + 1)),
                          __uint_as_float(row_best) - bias, __uint_as_float(other) - bias);
  }
};
