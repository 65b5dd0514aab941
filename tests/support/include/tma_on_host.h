// Stand-ins for gpu/include/tma.cuh, and for the WGMMA in lce/kernels/wgmma.cuh that reads its boxes.
// A TMA store or a WGMMA reads its box only when it is waited for, so that a box which is overwritten too early shows.
#pragma once

namespace host {

struct TensorMap {
  uint16_t* first;
  int64_t items, rows, columns, between_items, between_rows, box_rows;

  uint16_t* find(int64_t item, int64_t row, int64_t column) const {
    const bool inside = item >= 0 && item < items && row < rows && column < columns;
    return inside ? first + item * between_items + row * between_rows + column : nullptr;
  }
};

static std::vector<std::function<void()>> stores[MAX_THREADS], products[MAX_THREADS];

}  // namespace host

inline void prefetch_tensor_map(const void*) {}

inline void tma_load(void* target, const void* map, int item, int row, int column, void* barrier) {
  assert(uintptr_t(target) % 1024 == 0);
  const auto& tensor = *(const host::TensorMap*)map;
  for (int r = 0; r < tensor.box_rows; ++r)
    for (int c = 0; c < 64; ++c) {
      const uint16_t* source = tensor.find(item, row + r, column + c);
      host::operand_bits(target, r, c) = source ? *source : 0;
    }
  host::Mbarrier& state = host::mbarriers.at(barrier);
  state.bytes -= 128 * tensor.box_rows;
  state.settle();
}

inline void tma_store(const void* map, int item, int row, int column, const void* source) {
  assert(uintptr_t(source) % 1024 == 0);
  host::stores[threadIdx.x].push_back([=, tensor = *(const host::TensorMap*)map] {
    for (int r = 0; r < tensor.box_rows; ++r)
      for (int c = 0; c < 64; ++c)
        if (uint16_t* target = tensor.find(item, row + r, column + c)) *target = host::operand_bits(source, r, c);
  });
}

inline void tma_store_wait() {
  for (const auto& store : std::exchange(host::stores[threadIdx.x], {})) store();
}

inline uint64_t features_descriptor(const void* first) { return uintptr_t(first) / 16; }
inline uint64_t weights_descriptor(const void* first) { return uintptr_t(first) / 16; }

template <int SIDE, bool IN_BFLOAT>
void finish_step(float* sums, uint64_t features, uint64_t weights, bool keep) {
  const auto widen = [](uint16_t bits) { return IN_BFLOAT ? __uint_as_float(bits << 16) : host::half_at(bits); };
  const int lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32;
  float columns[2][16];
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k)
      columns[half][k] = widen(host::operand_bits((void*)(16 * features), k, 16 * warp + lane / 4 + 8 * half));
  for (int i = 0; i < SIDE / 2; ++i) {
    const uint16_t* row = (const uint16_t*)(16 * weights) + i / 4 * 128 + (lane % 4 * 2 + i % 2) * 8;
    float sum = keep ? sums[i] : 0;
    for (int k = 0; k < 16; ++k) sum += columns[i / 2 % 2][k] * widen(row[k / 8 * 64 + k % 8]);
    sums[i] = sum;
  }
}

template <int SIDE, bool IN_BFLOAT>
void wgmma_step(float* sums, uint64_t features, uint64_t weights, bool keep) {
  host::products[threadIdx.x].push_back([=] { finish_step<SIDE, IN_BFLOAT>(sums, features, weights, keep); });
}

inline void wgmma_wait_all(float*) {
  if (host::products[threadIdx.x].empty()) return;
  host::let_other_warps_run();
  for (const auto& product : std::exchange(host::products[threadIdx.x], {})) product();
}
