// The library's Hopper kernel, with the switches that roles_kernel.py sets.
// SEPARATE: a producer of its own, as in the library; or else the first consumer also loads, between its products.
// TRACED_CHUNKS: of each block's first chunks, so many have their moments noted on the SM's clock.
#include "../../../lce/kernels/warp_roles.cuh"

constexpr bool TRACED = TRACED_CHUNKS > 0, HAS_EXTRA_GROUP = SEPARATE || TRACED;
constexpr int BLOCK_THREADS = HAS_EXTRA_GROUP ? THREADS : THREADS - WARPGROUP;
constexpr int MOMENTS = FINISHED_PRODUCTS + 1, ASKED_FOR = 0, LANDED = 1;  // a copy has two moments of its own

struct Study {
  Params params;
  u32* clocks;  // block 0's: [consumer, or last the copies][chunk][moment]
};

// Follows the library's shared memory. Notes stay here until the end, as global stores would slow what they time.
struct Extra {
  Loader<JOB_OF_LAUNCH> loader;                             // a consumer has no registers to spare for it
  u32 loaded;                                               // chunks
  volatile u32 clocks[CONSUMERS + 1][TRACED_CHUNKS + 1][MOMENTS];  // the last chunk takes all the later ones' notes

  __device__ void note(u32 role, u32 chunk, int moment) {
    volatile u32& clock = clocks[role][min(chunk, u32(TRACED_CHUNKS))][moment];
    if (moment == HAS_TURN) clock = 0;  // a warp runs on past that barrier until it touches memory
    clock = sm_clock();
  }
};
static_assert(sizeof(Extra) <= EXTRA_BYTES);

// Nobody else sees a copy land unless they are already waiting for it. The watcher holds each stage like a consumer,
// so that it cannot miss a phase.
__device__ inline void watch_copies(const Params& params, Shared& shared, Extra& extra) {
  Pipeline<STAGES>::State state;
  for (u32 tile = blockIdx.x, seen = 0; tile < params.tiles; tile += gridDim.x)
    for (u32 chunk = 0; chunk < chunks_in_a_tile<JOB_OF_LAUNCH>(params); ++chunk, state.advance()) {
      shared.pipeline.consumer_wait(state);
      extra.note(CONSUMERS, seen++, LANDED);
      shared.pipeline.consumer_release(state.stage);
    }
}

__device__ inline void load_between_products(const Params& params, Shared& shared, Extra& extra) {
  Loader<JOB_OF_LAUNCH> loader = extra.loader;
  if (loader.finished(params)) return;
  loader.load_next(params, shared);
  if (TRACED) extra.note(CONSUMERS, extra.loaded++, ASKED_FOR);
  extra.loader = loader;
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) multiply(const __grid_constant__ Study study) {
  const Params& params = study.params;
  Extra& extra = *reinterpret_cast<Extra*>(static_cast<Shared*>(uniform_shared()) + 1);
  volatile u32* notes = &extra.clocks[0][0][0];
  for (u32 i = threadIdx.x; TRACED && i < sizeof(extra.clocks) / 4; i += BLOCK_THREADS) notes[i] = 0;
  if (threadIdx.x == 0) extra.loader = {}, extra.loaded = 0;
  Shared& shared = init_pipeline(params, WARPGROUP * CONSUMERS + TRACED);

  const auto producer = [&] {
    if (TRACED && threadIdx.x % WARPGROUP == 32) watch_copies(params, shared, extra);
    if (!SEPARATE || threadIdx.x % WARPGROUP != 0) return;
    Loader<JOB_OF_LAUNCH> loader;
    for (u32 loaded = 0; !loader.finished(params); ++loaded) {
      loader.load_next(params, shared);
      if (TRACED) extra.note(CONSUMERS, loaded, ASKED_FOR);
    }
  };
  const auto consumer = [&](u32 own) {
    // One stage is left over, so that each load refills the stage of the turn before, which the others have had.
    const bool loads = !SEPARATE && threadIdx.x == 0;
    for (int i = 0; loads && i < STAGES - 1; ++i) load_between_products(params, shared, extra);
    u32 chunk = 0;
    consume<JOB_OF_LAUNCH>(params, shared, own, [&](Moment moment) {
      if (TRACED && threadIdx.x % WARPGROUP == 0) extra.note(own, chunk, moment);
      if (moment == STARTED_PRODUCTS && loads) load_between_products(params, shared, extra);
      chunk += moment == FINISHED_PRODUCTS;
    });
  };
  if (HAS_EXTRA_GROUP) specialize_warps(producer, consumer);
  else consumer(own_warpgroup());

  if (!TRACED || blockIdx.x != 0) return;
  __syncthreads();
  constexpr int OF_A_ROLE = TRACED_CHUNKS * MOMENTS;
  for (int role = 0; role <= CONSUMERS; ++role)
    for (int i = threadIdx.x; i < OF_A_ROLE; i += BLOCK_THREADS)
      study.clocks[role * OF_A_ROLE + i] = notes[role * (OF_A_ROLE + MOMENTS) + i];
}
