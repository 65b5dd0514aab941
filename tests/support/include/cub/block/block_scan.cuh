// The one CUB call that the paper's baseline makes, for the host build.
#pragma once
#include <numeric>

namespace cub {
template <class T, int THREADS>
struct BlockScan {
  struct TempStorage { T values[THREADS]; };
  TempStorage& storage;
  explicit BlockScan(TempStorage& shared) : storage(shared) {}
  void ExclusiveSum(T value, T& before) {
    storage.values[threadIdx.x] = value;
    __syncthreads();
    before = std::accumulate(storage.values, storage.values + threadIdx.x, T());
  }
};
}  // namespace cub
