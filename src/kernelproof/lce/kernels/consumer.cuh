// A consumer warp group's work. The consumers read the same slots, each for its own strip, and take turns on the
// tensor cores, one chunk a turn.
//
// The epilogue is cut into PARTS and spread between those turns, so that the tensor cores never wait for it long:
// each part adds a slice of the user's sums to this tile, and sends off a slice of the tile before.
#pragma once
#include "../../gpu/include/turns.cuh"
#include "outbox.cuh"
#include "product.cuh"
#include "user_sums.cuh"

// The moments of a turn. A study can listen for them, to time them or to give the consumer more to do.
enum Moment { WANTS_SLOT, HAS_SLOT, HAS_TURN, STARTED_PRODUCTS, FINISHED_PRODUCTS };

template <Job JOB, class Listener>
__device__ inline void consume(const Problem& problem, Shared& shared, u32 consumer, Listener at) {
  const u32 chunks = chunks_in_a_tile<JOB>(problem);
  const Turns<CONSUMERS> turns{consumer};
  Ring<SLOTS>::Place place;
  Outbox outbox{problem, shared.staging[consumer]};
  float sums[SUMS] = {};  // never read, but left unset they make CUDA 12 run the matrix instructions one by one
  Share next = Share::of(problem, blockIdx.x, consumer);
  Index next_user = JOB == SUM_USERS ? 0 : next.user(problem);
  turns.begin();

  for (u32 tile = blockIdx.x; tile < problem.tiles; tile += gridDim.x) {
    const Share share = next;
    const bool has_user = exists(problem, next_user);
    const float4* user_sums = find_user_sums(problem, has_user ? next_user : 0, share);
    next = Share::of(problem, tile + gridDim.x, consumer);
    u32 chunk = 0;
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
      UserPart user_part;
      const auto start_part = [&] {
        if (JOB == SUM_USERS) return;
        if (JOB == ADD_USER_SUMS) user_part.start_loading(user_sums), user_sums += PART_VECTORS;
        if (part == 0) next_user = next.user(problem);  // a tile ahead, since it queues behind the ring's copies
        outbox.send(part);
      };
      const auto take_turn = [&](bool starts_part) {
        at(WANTS_SLOT);
        shared.ring.wait_until_filled(place);
        at(HAS_SLOT);
        turns.wait();
        at(HAS_TURN);
        start_chunk(sums, shared.slots[place.slot], consumer, chunk == 0);
        turns.pass();
        at(STARTED_PRODUCTS);
        if (starts_part) start_part();
        wait_for_products(sums);
        shared.ring.release(place.slot);
        at(FINISHED_PRODUCTS);
        ++chunk, place.advance();
      };

      const u32 end = (chunks * (part + 1) + PARTS - 1) / PARTS;
      if (chunk < end) take_turn(true);
      else start_part();  // K has fewer chunks than the tile has parts
#pragma unroll 1
      while (chunk < end) take_turn(false);
      if (JOB == ADD_USER_SUMS) user_part.add_to(sums, part);
    }

    if (JOB == SUM_USERS) keep_user_sums(problem, sums, share);
    else outbox.fill(sums, share, has_user);
  }
  turns.end();
  if (JOB != SUM_USERS) outbox.flush();
}
