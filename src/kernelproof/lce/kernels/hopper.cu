// Linear compression on Hopper: a persistent, warp-specialized GEMM with one block per SM.
//   out[b] = w_user · user[cand_to_user[b]] + w_cand · cand[b]
//
// Warp roles (warp_roles.cuh), with setmaxnreg moving registers from the producer to the consumers:
//   producer   the last warpgroup. One thread issues the TMA loads: a box of features per consumer, and a bulk load of
//              the tiled weights (producer.cuh).
//   consumers  CONSUMERS warpgroups. Each issues m64nNk16 WGMMAs on its box and the shared weights (wgmma.cuh), adds
//              the user's sums, and writes through a staging buffer with stmatrix and TMA stores (epilogue.cuh).
// Barriers:
//   full[stage]   mbarrier; one arrival with expect_tx, completed by the TMA loads
//   empty[stage]  mbarrier; an arrival from every consumer thread, once its WGMMAs have read the stage
//   order         named barriers that give the consumers the tensor cores in turn, one chunk of K each
// PDL: the mbarriers are initialized and the tensor map is prefetched while the kernel before is still running.
//
// docs/linear-compression-kernels.md has the reasons.
#include "warp_roles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) multiply(const __grid_constant__ Params params) {
  Shared& shared = init_pipeline(params, WARPGROUP * CONSUMERS);
  specialize_warps(
      [&] {
        if (threadIdx.x % WARPGROUP != 0) return;
        for (Loader<JOB_OF_LAUNCH> loader; !loader.finished(params);) loader.load_next(params, shared);
      },
      [&](u32 consumer) { consume<JOB_OF_LAUNCH>(params, shared, consumer, [](Moment) {}); });
}
