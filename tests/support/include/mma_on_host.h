// Stand-ins for gpu/include/halves.cuh, ieee.cuh and mma.cuh, written from the PTX manual's descriptions.
#pragma once
#include <cassert>
#include <deque>
#include <vector>

namespace host {

inline float half_at(uint16_t bits) {
  _Float16 half;
  memcpy(&half, &bits, 2);
  return half;
}

// Each product is cut off, not rounded, as it joins the sum: the worst that the error bound allows a tensor core.
inline void add_product(float& sum, float a, float b) {
  if (a == 0 && std::isfinite(b)) return;
  sum = __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, sum + double(a) * b) & ~0ull << 29);
}

// A copy poisons its target at once and lands as late as it may, so a missing wait or barrier changes the result.
using CopyGroup = std::vector<std::pair<uint4*, const uint4*>>;
static CopyGroup uncommitted[MAX_THREADS];
static std::deque<CopyGroup> committed[MAX_THREADS];

}  // namespace host

namespace ieee {
inline double widen(float value) { return value; }
inline float narrow(double wide) { return wide; }
inline float add(float a, float b) { return a + b; }
inline float subtract(float a, float b) { return a - b; }
inline float multiply(float a, float b) {
  volatile float rounded = a * b;
  return rounded;
}
inline float fma(float a, float b, float c) { return std::fma(a, b, c); }
}  // namespace ieee

inline double __dmul_rn(double a, double b) {
  volatile double rounded = a * b;
  return rounded;
}

inline float half_to_float(uint16_t bits) { return host::half_at(bits); }
inline unsigned pack_halves(float low, float high) {
  const _Float16 halves[2] = {_Float16(low), _Float16(high)};
  unsigned pair;
  memcpy(&pair, halves, 4);
  return pair;
}

template <bool IN_BFLOAT>
unsigned round_pair(float low, float high) {
  const auto round = [](float value) {
    const unsigned bits = __float_as_int(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return IN_BFLOAT ? round(high) << 16 | round(low) : pack_halves(low, high);
}

template <bool IN_BFLOAT = false>
void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static unsigned operands[host::MAX_THREADS][2][6], turns[host::MAX_THREADS];  // no lane is two calls ahead
  const unsigned turn = turns[threadIdx.x]++ % 2, own[] = {a[0], a[1], a[2], a[3], b0, b1};
  memcpy(operands[threadIdx.x][turn], own, sizeof own);
  __syncwarp();
  const auto operand = [&](int row, int k, int word) {
    const uint16_t bits = operands[threadIdx.x / 32 * 32 + 4 * row + k % 8 / 2][turn][word] >> 16 * (k % 2);
    return IN_BFLOAT ? __uint_as_float(unsigned(bits) << 16) : host::half_at(bits);
  };
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 4; ++i)
      host::add_product(sums[i], operand(threadIdx.x % 32 / 4, k, k / 8 * 2 + i / 2),
                        operand(threadIdx.x % 4 * 2 + i % 2, k, 4 + k / 8));
}

template <bool TRANSPOSED>
void ldmatrix(unsigned (&pairs)[4], const uint4* row) {
  assert(uintptr_t(row) % 16 == 0);
  const uint64_t* rows = host::exchange(uintptr_t(row));
  const int r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    uint16_t pair[2];
    for (int e = 0; e < 2; ++e)
      memcpy(pair + e, (const uint16_t*)rows[8 * i + (TRANSPOSED ? c + e : r)] + (TRANSPOSED ? r : c + e), 2);
    memcpy(pairs + i, pair, 4);
  }
}

template <class T> const T* computed_once(const T* address) { return address; }

inline void cp_async(uint4* target, const uint4* source) {
  assert((uintptr_t(target) | uintptr_t(source)) % 16 == 0);
  memset(target, 0x7B, 16);
  host::uncommitted[threadIdx.x].emplace_back(target, source);
}
inline void cp_async_or_zero(uint4* target, const uint4* source, bool present) {
  static const uint4 zeros{};
  cp_async(target, present ? source : &zeros);
}
inline void cp_async_commit() {
  host::committed[threadIdx.x].push_back(std::exchange(host::uncommitted[threadIdx.x], {}));
}
template <int PENDING>
void cp_async_wait() {
  for (auto& groups = host::committed[threadIdx.x]; groups.size() > PENDING; groups.pop_front())
    for (auto [target, source] : groups.front()) *target = *source;
}
