// Exact DFA states for the tiles inside a run that is longer than their halo, such as a thousand digits.
//
// tile_transitions  Grid: one block per tile. Block: one thread per direction and entry state, which runs that DFA across
//                   the tile. Shared memory: the window and its character classes, complete after a block barrier.
// propagate_states  Grid: one thread per tile, which composes those transitions serially. No shared memory or barrier.
#pragma once
#include "split_dfa.cuh"

static_assert(2 * MAX_STATES == TILE_THREADS, "one thread per state and direction");

// For a tile whose exit state is not exact: its exit state for each possible entry state.
// No edge lies in such a tile, or the state would be exact.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
tile_transitions(const Tables* __restrict__ tables, const u8* text, i64 length, const BoundaryStates* boundaries,
                 u8* transitions, Status* status) {
  __shared__ Window window;
  __shared__ AutomatonMemory memory;
  const Automaton& automaton = tables->text.automaton;
  const BoundaryStates boundary = boundaries[blockIdx.x];
  const auto is_exact = [&](Direction direction) { return automaton.is_exact(direction, boundary.states[direction]); };
  if (is_exact(FROM_LEFT) && is_exact(FROM_RIGHT)) return;
  const WindowBounds bounds(length);
  classify_span(*tables, window, bounds, load_window(window, bounds, text, {}), memory, status);
  __syncthreads();

  const Direction direction = threadIdx.x < MAX_STATES ? FROM_LEFT : FROM_RIGHT;
  u32 state = threadIdx.x % MAX_STATES;
  if ((direction == FROM_LEFT ? is_exact(FROM_LEFT) : is_exact(FROM_RIGHT)) || !automaton.is_exact(direction, state)) return;
  const u8* classes = reinterpret_cast<const u8*>(memory.classes);
  for (int read = 0; read < TILE; ++read)
    state = automaton.step(direction, state, classes[direction == FROM_LEFT ? FIRST_READ + read : END_OF_READ - 1 - read]);
  transitions[i64(blockIdx.x) * TILE_THREADS + threadIdx.x] = state;
}

// Each tile with an exact exit state propagates it, as far as the next such tile.
// `entry_states` starts as zeros. The outermost tiles see an edge, after which any state will do.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
propagate_states(const Tables* __restrict__ tables, i64 tiles, const BoundaryStates* boundaries, const u8* transitions,
                 BoundaryStates* entry_states) {
  const Automaton& automaton = tables->text.automaton;
  const i64 own = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  if (own >= tiles) return;
  for (int way = 0; way < 2; ++way) {
    const Direction direction = Direction(way);
    const int onward = direction == FROM_LEFT ? 1 : -1;
    const auto is_tile = [=](i64 tile) { return tile >= 0 && tile < tiles; };
    const auto is_exact = [&](i64 tile) { return automaton.is_exact(direction, boundaries[tile].states[direction]); };
    if (!is_exact(own) && is_tile(own - onward)) continue;
    u32 state = is_exact(own) ? boundaries[own].states[direction] : 0;
    for (i64 tile = own + onward; is_tile(tile); tile += onward) {
      entry_states[tile].states[direction] = state;
      if (is_exact(tile)) break;
      state = transitions[tile * TILE_THREADS + direction * MAX_STATES + state];
    }
  }
}
