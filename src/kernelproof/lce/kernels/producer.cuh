// The producer: one thread walks through the block's tiles, and issues each chunk's TMA loads into the pipeline.
#pragma once
#include "params.cuh"

template <Job JOB>
struct Loader {
  u32 tile = blockIdx.x, chunk = 0;
  Pipeline<STAGES>::State state;
  WorkTile works[CONSUMERS];

  __device__ bool finished(const Params& params) const { return tile >= params.tiles; }

  // Waits for a free stage, but not for the loads.
  __device__ void load_next(const Params& params, Shared& shared) {
    const bool of_users = JOB == BOTH_PRODUCTS && chunk >= params.chunks;
    const u32 done = of_users ? chunk - params.chunks : chunk;  // chunks of this product
    if (done == 0) of_users ? select_users(params) : select_items(params);
    const TensorMap* features = of_users ? &params.user_features : &params.features;
    const u8* weights = of_users ? params.user_weights : params.weights;
    const u64 chunks_before = u64(works[0].row_tile) * (of_users ? params.user_chunks : params.chunks) + done;

    Stage& stage = shared.stages[state.stage];
    u64* full = shared.pipeline.producer_acquire(state, sizeof(Stage));
#pragma unroll
    for (int i = 0; i < CONSUMERS; ++i)
      tma_load(stage.boxes[i], features, works[i].item, done * DEPTH, works[i].col_block * BOX_COLUMNS, full);
    tma_bulk_load(stage.weights, weights + chunks_before * sizeof(stage.weights), sizeof(stage.weights), full);
    state.advance();
    if (++chunk == chunks_in_a_tile<JOB>(params)) chunk = 0, tile += gridDim.x;
  }

  __device__ void select_items(const Params& params) {
#pragma unroll
    for (int i = 0; i < CONSUMERS; ++i) works[i] = WorkTile::of(params, tile, i);
  }

  __device__ void select_users(const Params& params) {
#pragma unroll
    for (WorkTile& work : works) {
      const Index user = work.user(params);
      work.item = exists(params, user) ? user : params.users;
    }
  }
};
