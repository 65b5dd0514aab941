// used[b, c] = 1 for each cluster c that is a label of problem b. Grid: `blocks` for each problem.
#include "marks.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) mark_used(const int* labels, u8* used, i64 n, i64 k, i64 blocks) {
  constexpr int LOADS = 8;
  const u32 problem = blockIdx.x / u32(blocks), stride = blocks * BLOCK;
  labels += problem * n;
  const Marks marks(used + problem * k, k, 1);
  for (u32 first = blockIdx.x % u32(blocks) * BLOCK + threadIdx.x; first < n; first += LOADS * stride) {
    int found[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; ++load) found[load] = labels[min(first + load * stride, u32(n) - 1)];
#pragma unroll
    for (const int label : found) marks.mark(label);
  }
  marks.flush();
}
