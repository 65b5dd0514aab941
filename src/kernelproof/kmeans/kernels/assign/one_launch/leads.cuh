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
struct Drifts {
  float of[MAX_CENTROIDS];
  u32 largest;  // a float's bits

  // For the whole block.
  __device__ void measure(const Problem& problem, const Centroid* previous, Work scale) {
    if (threadIdx.x == 0) largest = 0;
    __syncthreads();
    for (u32 eight = threadIdx.x / 32 * 8; eight < problem.k; eight += THREADS / 4)
      measure_one(problem, previous, scale, min(eight + threadIdx.x % 32 / 4, problem.k - 1));
    __syncthreads();
  }

  // For a warp. Shortens the leads of 32 rows, queues those that have none left, and returns their number.
  __device__ u32 queue_rows(const Problem& problem, u32 first_row, u32* queue) const {
    const u32 lane = threadIdx.x % 32, row = first_row + lane;
    bool open = false;
    if (row < problem.n) {
      const float loss = of[min(u32(problem.labels[row]), problem.k - 1)] + __uint_as_float(largest);
      const float lead = (problem.leads[row] - loss) * (1 - 0x1p-22f);
      open = !(lead > 0);
      if (!open) problem.leads[row] = lead;
    }
    const u32 open_lanes = __ballot_sync(ALL_LANES, open);
    if (open) queue[__popc(open_lanes & low_bits(lane))] = row;
    __syncwarp();
    return __popc(open_lanes);
  }

 private:
  // Rounded up, with room for underflow. Infinite if the centroid is or was not finite.
  __device__ void measure_one(const Problem& problem, const Centroid* previous, Work scale, u32 index) {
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
    of[index] = drift < INFINITE ? drift : INFINITE;
    if (threadIdx.x % 4 == 0) atomicMax(&largest, __float_as_uint(drift < INFINITE ? drift : INFINITE));
  }
};
