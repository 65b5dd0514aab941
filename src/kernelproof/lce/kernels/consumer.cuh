// A consumer warpgroup's mainloop. The consumers read the same stages, each for its own column block, and an ordered
// barrier gives them the tensor cores in turn, one chunk each.
//
// The epilogue is split into PARTS and interleaved with the mainloop, so that the tensor cores never wait for it long:
// each part adds a subtile of the user's sums to this tile, and issues the TMA store of a subtile of the tile before.
#pragma once
#include "../../gpu/include/ordered_barrier.cuh"
#include "epilogue.cuh"
#include "wgmma.cuh"
#include "user_sums.cuh"

// The moments of a turn. A study can listen for them, to time them or to give the consumer more to do.
enum Moment { WANTS_SLOT, HAS_SLOT, HAS_TURN, STARTED_PRODUCTS, FINISHED_PRODUCTS };

template <Job JOB, class Listener>
__device__ inline void consume(const Params& params, Shared& shared, u32 consumer, Listener at) {
  const u32 chunks = chunks_in_a_tile<JOB>(params);
  const OrderedBarrier<CONSUMERS> order{consumer};
  Pipeline<STAGES>::State state;
  StagingBuffer staging{params, shared.staging[consumer]};
  float sums[SUMS] = {};  // never read, but left unset they make CUDA 12 run the WGMMAs one by one
  WorkTile next = WorkTile::of(params, blockIdx.x, consumer);
  Index next_user = JOB == SUM_USERS ? 0 : next.user(params);
  order.begin();

  for (u32 tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    const WorkTile work = next;
    const bool has_user = exists(params, next_user);
    const float4* user_sums = find_user_sums(params, has_user ? next_user : 0, work);
    next = WorkTile::of(params, tile + gridDim.x, consumer);
    u32 chunk = 0;
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
      UserPart user_part;
      const auto start_part = [&] {
        if (JOB == SUM_USERS) return;
        if (JOB == ADD_USER_SUMS) user_part.start_loading(user_sums), user_sums += PART_VECTORS;
        if (part == 0) next_user = next.user(params);  // a tile ahead, since it queues behind the TMA loads
        staging.store_part(part);
      };
      const auto take_turn = [&](bool starts_part) {
        at(WANTS_SLOT);
        shared.pipeline.consumer_wait(state);
        at(HAS_SLOT);
        order.wait();
        at(HAS_TURN);
        issue_wgmmas(sums, shared.stages[state.stage], consumer, chunk == 0);
        order.arrive();
        at(STARTED_PRODUCTS);
        if (starts_part) start_part();
        wgmma_wait_all(sums);
        shared.pipeline.consumer_release(state.stage);
        at(FINISHED_PRODUCTS);
        ++chunk, state.advance();
      };

      const u32 end = (chunks * (part + 1) + PARTS - 1) / PARTS;
      if (chunk < end) take_turn(true);
      else start_part();  // K has fewer chunks than the tile has parts
#pragma unroll 1
      while (chunk < end) take_turn(false);
      if (JOB == ADD_USER_SUMS) user_part.add_to(sums, part);
    }

    if (JOB == SUM_USERS) store_user_sums(params, sums, work);
    else staging.fill(sums, work, has_user);
  }
  order.end();
  if (JOB != SUM_USERS) staging.flush();
}
