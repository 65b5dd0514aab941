// Copies chunks from global to shared memory. It runs ahead of the products, from one of the block's tiles into the next.
//
// A piece goes by cp.async if it can. Otherwise `start` loads it into registers, and `finish` stores it: on Turing,
// which has no cp.async, and for features that are not ALIGNED, which are read one value at a time.
#pragma once
#include "params.cuh"

constexpr int WARP_PIECES = WEIGHT_PIECES / WARPS;
constexpr int WEIGHT_COPIES = (WARP_PIECES + 31) / 32, FEATURE_COPIES = PANELS * PANEL_PIECES / THREADS;  // by a thread

struct Loader {
  uint4 *weight_target, *feature_target;  // in the first stage
  const uint4* weights;
  const u16* features[PANELS];
  const int lane = kept_in_register(own_lane()), own_k = kept_in_register(threadIdx.x / PANEL_THREADS * (8 / WIDTH));
  u32 tile = blockIdx.x;
  bool of_user = false;
  int remaining;  // of this product's K
  uint4 held_weights[WEIGHT_COPIES], held_features[FEATURE_COPIES];
  u16 held_values[FEATURE_COPIES][8];

  // A warp's pieces of the weights are adjacent, so that their offsets are small enough to be part of the instructions.
  __device__ static int own_weights() { return threadIdx.x / 32 * WARP_PIECES + own_lane(); }
  __device__ bool has_weights(int copy) const { return copy < WARP_PIECES / 32 || lane < WARP_PIECES % 32; }

  __device__ Loader(const Params& params, Stage& first) {
    weight_target = kept_in_register(first.weights + own_weights());
    feature_target = kept_in_register(first.features[0] + (ALIGNED ? threadIdx.x ^ own_k % 8 : threadIdx.x));
    select(params, params.own);
  }

  __device__ uint4* own_piece(int stage, int copy) const {
    return in_stage(feature_target, stage) + copy % PANELS * PANEL_PIECES + copy / PANELS * THREADS;
  }

  __device__ i64 row_stride(const Params& params) const {
    return of_user ? params.of_user.row_stride : params.own.row_stride;
  }

  // A column past the end of N stands for the last, and user 0 for one that does not exist. Their sums are dropped.
  __device__ void select(const Params& params, const Product& product) {
    const WorkTile work(params, tile);
    remaining = product.k;
    weights = product.weights + u64(work.row_tile) * product.chunks * WEIGHT_PIECES + own_weights();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const Strip strip(params, work.first_strip + 8 * panel + own_column() / 8);
      const i64 item = !of_user ? strip.item : exists(params, strip.user(params)) ? i64(strip.user(params)) : 0;
      const u32 column = 8 * strip.place + own_column() % 8;
      features[panel] = product.features + item * product.item_stride + own_k * product.row_stride +
                        (ALIGNED ? column : min(column, params.n - 1) * product.column_stride);
    }
  }

  // Goes on to the next product if this one has ended, and says how many chunks it has left.
  __device__ int chunks_left(const Params& params) {
    if (remaining <= 0) {
      of_user = JOB == BOTH_PRODUCTS && !of_user;
      if (!of_user) tile += gridDim.x;
      select(params, of_user ? params.of_user : params.own);
    }
    return u32(remaining + DEPTH - 1) / DEPTH;
  }

  // Zeros stand in for features past the end of K, so that a NaN in the next item stays there.
  __device__ void start(const Params& params, int stage) {
#pragma unroll
    for (int copy = 0; copy < FEATURE_COPIES; ++copy) {
      const int k = copy / PANELS * THREADS / 8, left = remaining - own_k - k;
      const u16* source = features[copy % PANELS] + k * row_stride(params);
      if (!ALIGNED) {
#pragma unroll
        for (int i = 0; i < 8; ++i) held_values[copy][i] = i < left ? __ldg(source + i * row_stride(params)) : 0;
      } else if (TURING) {
        held_features[copy] = left > 0 ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      } else {
        cp_async_or_zero(own_piece(stage, copy), reinterpret_cast<const uint4*>(source), left > 0);
      }
    }
#pragma unroll
    for (int copy = 0; copy < WEIGHT_COPIES; ++copy) {
      if (!has_weights(copy)) continue;
      if (TURING) held_weights[copy] = __ldg(weights + 32 * copy);
      else cp_async(in_stage(weight_target, stage) + 32 * copy, weights + 32 * copy);
    }
  }

  __device__ void finish(const Params& params, int stage) {
#pragma unroll
    for (int copy = 0; copy < FEATURE_COPIES; ++copy) {
      const auto pair = [&](int i) { return __byte_perm(held_values[copy][i], held_values[copy][i + 1], 0x5410); };
      if (!ALIGNED) *own_piece(stage, copy) = {pair(0), pair(2), pair(4), pair(6)};
      else if (TURING) *own_piece(stage, copy) = held_features[copy];
    }
#pragma unroll
    for (int copy = 0; copy < WEIGHT_COPIES; ++copy)
      if (TURING && has_weights(copy)) in_stage(weight_target, stage)[32 * copy] = held_weights[copy];
    cp_async_commit();

    weights += WEIGHT_PIECES, remaining -= DEPTH;
#pragma unroll
    for (const u16*& pointer : features) pointer += DEPTH * row_stride(params);
  }
};
