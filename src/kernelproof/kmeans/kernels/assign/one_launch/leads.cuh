// Hamerly's bounds, as one number for each row. Its lead is at most how much nearer its own centroid is than any other,
// in the points' units. Moving the centroids takes away at most its own one's drift and the largest drift, and while
// some lead is left the row keeps its label unread. A lead of zero says nothing.
#pragma once
#include "resident_centroids.cuh"

__device__ inline float lead_of(const Distances& distances, float best, float second, Work scale) {
  const float lead = Work(distances.at_least(second) - distances.at_most(best)) / scale;
  return lead > 0 ? 0.999f * fminf(lead, 1e30f) : 0;
}

// In shared memory.
struct Pruner {
  float drifts[MAX_CENTROIDS];
  u32 largest_drift, listed;

  // For the whole block. Lists those of the rows `first` to `end` that have no lead left, and returns their number.
  __device__ u32 list_rows(const Problem& problem, const Centroid* previous, Work scale, u32* list, u32 first, u32 end) {
    if (threadIdx.x == 0) largest_drift = listed = 0;
    __syncthreads();
    for (u32 eight = threadIdx.x / 32 * 8; eight < problem.k; eight += THREADS / 4)
      measure_drift(problem, previous, scale, min(eight + threadIdx.x % 32 / 4, problem.k - 1));
    __syncthreads();
    for (u32 start = first + threadIdx.x / 32 * 32 * ITEMS; start < end; start += THREADS * ITEMS)
      list_some(problem, list, start + threadIdx.x % 32, end);
    __syncthreads();
    return listed;
  }

 private:
  static constexpr int ITEMS = 8;

  // Rounded up, with room for underflow. Infinite if the centroid is or was not finite.
  __device__ void measure_drift(const Problem& problem, const Centroid* previous, Work scale, u32 index) {
    float square = 0;
#pragma unroll 4
    for (int slice = 0; slice < SLICES; ++slice) {
      Centroid now[PART], before[PART];
      load_part<CENTROID_VECTOR>(now, problem.centroid(index), first_in_slice(slice));
      load_part<CENTROID_VECTOR>(before, previous + index * DIMS, first_in_slice(slice));
#pragma unroll
      for (int i = 0; i < PART; ++i) {
        const float move = to_wide(now[i]) * scale - to_wide(before[i]) * scale;
        square += move * move;
      }
    }
    const float drift = float((1.001f * sqrtf(row_sum(square)) + 0x1p-55f) / scale) + 0x1p-100f;
    drifts[index] = drift < INFINITE ? drift : INFINITE;
    if (threadIdx.x % 4 == 0) atomicMax(&largest_drift, __float_as_uint(drift < INFINITE ? drift : INFINITE));
  }

  // A warp's rows stay together and in order, so that a tile is contiguous where nothing is skipped.
  __device__ void list_some(const Problem& problem, u32* list, u32 first, u32 end) {
    float leads[ITEMS];
    u32 labels[ITEMS], open[ITEMS], count = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 row = min(first + 32 * i, end - 1);
      leads[i] = problem.leads[row], labels[i] = problem.labels[row];
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const float loss = drifts[min(labels[i], problem.k - 1)] + __uint_as_float(largest_drift);
      const float lead = (leads[i] - loss) * (1 - 0x1p-22f);
      if (first + 32 * i < end && lead > 0) problem.leads[first + 32 * i] = lead;
      open[i] = __ballot_sync(ALL_LANES, first + 32 * i < end && !(lead > 0));
      count += __popc(open[i]);
    }
    const u32 lane = threadIdx.x % 32;
    u32 place = __shfl_sync(ALL_LANES, lane ? 0 : atomicAdd(&listed, count), 0);
#pragma unroll
    for (int i = 0; i < ITEMS; place += __popc(open[i++]))
      if (open[i] >> lane & 1) list[place + __popc(open[i] & low_bits(lane))] = first + 32 * i;
  }
};
