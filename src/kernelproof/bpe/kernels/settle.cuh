// Brings the automata's exact states to tiles inside a run that outlasts their halo, such as a thousand digits.
#pragma once
#include "automaton.cuh"

static_assert(2 * MAX_STATES == TILE_THREADS, "a thread for each state of each direction");

// For a tile that hands over no exact state: what it would hand over for each that it could be given.
// No edge lies in such a tile, or the state would be exact.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
trace_tiles(const Tables* __restrict__ tables, const u8* text, i64 length, const Handover* handovers, u8* traces,
            Status* status) {
  __shared__ Window window;
  __shared__ AutomatonMemory memory;
  const Automaton& automaton = tables->text.automaton;
  const Handover handover = handovers[blockIdx.x];
  const auto is_exact = [&](Direction direction) { return automaton.is_exact(direction, handover.states[direction]); };
  if (is_exact(FROM_LEFT) && is_exact(FROM_RIGHT)) return;
  const Place place(length);
  classify_span(*tables, window, place, load_window(window, place, text, {}), memory, status);
  __syncthreads();

  const Direction direction = threadIdx.x < MAX_STATES ? FROM_LEFT : FROM_RIGHT;
  u32 state = threadIdx.x % MAX_STATES;
  if ((direction == FROM_LEFT ? is_exact(FROM_LEFT) : is_exact(FROM_RIGHT)) || !automaton.is_exact(direction, state)) return;
  const u8* classes = reinterpret_cast<const u8*>(memory.classes);
  for (int read = 0; read < TILE; ++read)
    state = automaton.step(direction, state, classes[direction == FROM_LEFT ? FIRST_READ + read : END_OF_READ - 1 - read]);
  traces[i64(blockIdx.x) * TILE_THREADS + threadIdx.x] = state;
}

// A thread for each tile that hands over an exact state carries it on, as far as the next such tile.
// `given` starts as zeros. The outermost tiles see an edge, after which any state will do.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
carry_states(const Tables* __restrict__ tables, i64 tiles, const Handover* handovers, const u8* traces, Handover* given) {
  const Automaton& automaton = tables->text.automaton;
  const i64 own = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  if (own >= tiles) return;
  for (int way = 0; way < 2; ++way) {
    const Direction direction = Direction(way);
    const int onward = direction == FROM_LEFT ? 1 : -1;
    const auto is_tile = [=](i64 tile) { return tile >= 0 && tile < tiles; };
    const auto is_exact = [&](i64 tile) { return automaton.is_exact(direction, handovers[tile].states[direction]); };
    if (!is_exact(own) && is_tile(own - onward)) continue;
    u32 state = is_exact(own) ? handovers[own].states[direction] : 0;
    for (i64 tile = own + onward; is_tile(tile); tile += onward) {
      given[tile].states[direction] = state;
      if (is_exact(tile)) break;
      state = traces[tile * TILE_THREADS + direction * MAX_STATES + state];
    }
  }
}
