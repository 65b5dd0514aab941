// The one CUB call that the paper's baseline makes, for builds without CuPy.
#pragma once

namespace cub {
template <class T, int THREADS>
struct BlockScan {
  struct TempStorage { T values[THREADS]; };
  TempStorage& storage;
  __device__ explicit BlockScan(TempStorage& shared) : storage(shared) {}
  __device__ void ExclusiveSum(T value, T& before) {
    storage.values[threadIdx.x] = value;
    __syncthreads();
    before = 0;
    for (unsigned i = 0; i < threadIdx.x; ++i) before += storage.values[i];
  }
};
}  // namespace cub
