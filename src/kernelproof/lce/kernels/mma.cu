// Linear compression with mma.sync, for cards without WGMMA and for features that TMA cannot read: a persistent GEMM.
//   out[b] = w_user · user[cand_to_user[b]] + w_cand · cand[b]
//
// All warps do the same. They copy chunks into a pipeline of STAGES (mma/loader.cuh), multiply them with one barrier per
// chunk (mma/mainloop.cuh), starting from the user's sums (mma/user_sums.cuh), and store the tile (mma/epilogue.cuh).
//
// docs/linear-compression-kernels.md has the reasons.
#include "mma/epilogue.cuh"
#include "mma/mainloop.cuh"
#include "mma/user_sums.cuh"

// Lane i looks up the user of the warp's strip i.
__device__ inline Strip strip_of_lane(const Params& params, WorkTile work) {
  return {params, work.first_strip + warp_first_strip() + own_lane() % WARP_STRIPS};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) multiply(const __grid_constant__ Params params) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const auto look_up = [&](u32 tile) {
    return JOB == SUM_USERS ? 0 : strip_of_lane(params, {params, tile}).user(params);
  };
  Index user = look_up(blockIdx.x);
  Mainloop mainloop(params, shared.stages[0]);

  for (u32 tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    const WorkTile work(params, tile);
    const u32 without_user = __ballot_sync(ALL_LANES, !exists(params, user));
    Accumulators sums = {};
    if (JOB == ADD_USER_SUMS) {
      const u32 first_strip = exists(params, user) ? u32(user) * params.strips_per_item.value : 0;
      load_user_sums(params, sums, work, first_strip + strip_of_lane(params, work).place);
    }
    mainloop.multiply_tile(sums);
    user = look_up(tile + gridDim.x);
    if (JOB == SUM_USERS) {
      store_user_sums(params, sums, work);
    } else {
      if (without_user) blank_strips(sums, without_user);
      const Epilogue epilogue(params, shared, work);
#pragma unroll
      for (int block = 0; block < WARP_BLOCKS; ++block) epilogue.store_block(sums[block], block);
    }
  }
  cp_async_wait<0>();  // the loader has run on past the last tile
}
