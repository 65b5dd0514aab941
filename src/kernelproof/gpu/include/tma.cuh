// TMA loads and stores of boxes between a global tensor and shared memory. A box is a WGMMA operand, swizzled as
// hopper.cuh describes. What lies outside the tensor is read as zeros, and is not written.
#pragma once
#include "hopper.cuh"

// Made by Stream.tensor_map. It must stay where the launch put it, in a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

#ifdef __CUDA_ARCH__  // the tests' host build brings stand-ins

__device__ inline void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

__device__ inline void tma_load(void* target, const TensorMap* map, int item, int row, int column, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(shared_address(target)), "l"(map), "r"(column), "r"(row), "r"(item), "r"(shared_address(barrier))
      : "memory");
}

__device__ inline void tma_store(const TensorMap* map, int item, int row, int column, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(map), "r"(column), "r"(row), "r"(item), "r"(shared_address(source))
      : "memory");
}

// Waits until this thread's stores have read their boxes, which may then be written again.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

#endif
