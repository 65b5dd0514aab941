// The products of a tile. Fragments are loaded AHEAD turns before their use, across the barrier and into the next chunk,
// so that the tensor cores have work while the warps meet.
#pragma once
#include "loader.cuh"

constexpr int TURNS = STEPS * WARP_BLOCKS;  // in a chunk: each is one step of a row block, times all the warp's strips
constexpr int MOST_AHEAD = ALIGNED && !TURING ? 4 : 2;  // fewer where a chunk waits in registers too
constexpr int AHEAD = WARP_BLOCKS < MOST_AHEAD ? WARP_BLOCKS : MOST_AHEAD;

struct Mainloop {
  const Params& params;
  Loader loader;
  uint4 *a_rows, *b_rows[WARP_STRIPS / 2];  // those that this lane names to ldmatrix, in the first stage
  int reading = 0, writing = LAST_STAGE;
  u32 a[TURNS + AHEAD][4], b[STEPS + 1][WARP_STRIPS / 2][4];  // the last of each are the next chunk's first

  __device__ Mainloop(const Params& params, Stage& first) : params(params), loader(params, first) {
#pragma unroll 1
    for (int stage = 0; stage < writing; stage += STAGE_BYTES) {
      loader.chunks_left(params);
      loader.start(params, stage);
      loader.finish(params, stage);
    }
    const int lane = own_lane(), matrix = lane / 8, row = lane % 8;
    a_rows = kept_in_register(first.weights + warp_row() * WARP_BLOCKS * 32 + matrix % 2 * 16 + matrix / 2 * 8 + row);
#pragma unroll
    for (int pair = 0; pair < WARP_STRIPS / 2; ++pair) {
      const u32 strip = warp_first_strip() + 2 * pair + matrix / 2;
      const u32 piece = matrix % 2 * 64 + (ALIGNED ? 8 * row + (strip % 8 ^ row) : strip % 8 * 8 + row);
      b_rows[pair] = kept_in_register(first.features[strip / 8] + piece);
    }
    wait_for_chunk();
#pragma unroll
    for (int turn = 0; turn < AHEAD; ++turn) load_fragments(turn);
  }

  // The inner loop has no branch but its own, since the loader changes products outside it.
  __device__ void multiply_tile(Accumulators& sums) {
#pragma unroll 1
    for (int chunks = params.own.chunks + (JOB == BOTH_PRODUCTS ? params.of_user.chunks : 0); chunks > 0;) {
      const int run = min(chunks, loader.chunks_left(params)), stop = loader.remaining - run * DEPTH;
      chunks -= run;
#pragma unroll 1
      do multiply_chunk(sums);
      while (loader.remaining != stop);
    }
  }

  __device__ void multiply_chunk(Accumulators& sums) {
    loader.start(params, writing);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (turn + AHEAD == TURNS) {
        loader.finish(params, writing);
        writing = reading, reading = reading == LAST_STAGE ? 0 : reading + STAGE_BYTES;
        wait_for_chunk();
      }
      load_fragments(turn + AHEAD);
#pragma unroll
      for (int i = 0; i < WARP_STRIPS; ++i) {
        const int strip = turn % 2 ? WARP_STRIPS - 1 - i : i;  // so that each product shares an operand with the last
        const u32* fragment = b[turn / WARP_BLOCKS][strip / 2] + strip % 2 * 2;
        mma<BFLOAT>(sums[turn % WARP_BLOCKS][strip], a[turn], fragment[0], fragment[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int turn = 0; turn < AHEAD; ++turn) a[turn][i] = a[TURNS + turn][i];
#pragma unroll
      for (int pair = 0; pair < WARP_STRIPS / 2; ++pair) b[0][pair][i] = b[STEPS][pair][i];
    }
  }

  // After it the next chunk may be read, and the one before overwritten.
  __device__ static void wait_for_chunk() {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
  }

  __device__ void load_fragments(int turn) {
    const int step = turn % TURNS / WARP_BLOCKS, block = turn % WARP_BLOCKS;
#pragma unroll
    for (int pair = 0; pair < WARP_STRIPS / 2; ++pair)
      if (block == 0) ldmatrix<ALIGNED>(b[turn / WARP_BLOCKS][pair], in_stage(b_rows[pair], reading) + 128 * step);
    ldmatrix<false>(a[turn], in_stage(a_rows, reading) + (step * ROW_BLOCKS + block) * 32);
  }
};
