// Finds the rows whose label is not the one that they were last summed under, and either
//   mark_moves   marks the clusters that they left and joined, for sums.cu to sum again, or
//   apply_moves  subtracts them from the one and adds them to the other. That is only for points whose sums are exact,
//                since the order of its atomics changes from run to run.
//
// Grid: `blocks` for each problem, which take its tiles in turn. A tile is runs of 32 rows from all over the problem, so
// that each has a fair share of the moves.
#include "rows.cuh"

constexpr int ITEMS = TILE / BLOCK;
constexpr int COLUMNS = DIMS + 1;  // the last counts the rows

struct Params {
  Rows rows;
  const int* labels;      // [B, N]
  int* summed_labels;     // [B, N]
  const u8* skipped;      // [B]: problems to leave alone
  u8* changed;            // [B, K]
  u32* moved;             // [B]: grows by the number of moves
  double *sums, *totals;  // [B, K, DIMS] and [B, K]
  double unit;            // a power of two, of which every value is a multiple
  u32 k, blocks, tiles;
  u32 first;              // nothing was summed yet, whatever `summed_labels` holds
  u32 privatised;         // the block has shared memory for its own [K, COLUMNS] integer sums
};

struct Move {
  u32 row;
  int from, to;  // -1 for no cluster
};

// This thread's rows of a tile. It records their new labels, and returns how many moved.
__device__ inline u32 find(const Params& p, u32 problem, u32 tile, Move (&moves)[ITEMS]) {
  const int* labels = p.labels + problem * p.rows.n;
  int* summed = p.summed_labels + problem * p.rows.n;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const u32 row = ((item * BLOCK + threadIdx.x) / 32 * p.tiles + tile) * 32 + threadIdx.x % 32;
    const bool present = row < u32(p.rows.n);
    moves[item] = {row, present && !p.first ? summed[row] : -1, present ? labels[row] : -1};
  }
  u32 count = 0;
#pragma unroll
  for (const Move& move : moves) {
    count += move.from != move.to;
    if (move.from != move.to || (p.first && move.row < u32(p.rows.n))) summed[move.row] = move.to;
  }
  return count;
}

extern "C" __global__ void __launch_bounds__(BLOCK) mark_moves(const Params p) {
  const u32 problem = blockIdx.x / p.blocks;
  if (p.skipped[problem]) return;
  u8* changed = p.changed + i64(problem) * p.k;
  const auto mark = [&](int label) {
    if (label >= 0 && !changed[label]) changed[label] = 1;  // stores to one place queue up, and loads do not
  };
  u32 moved = 0;
  for (u32 tile = blockIdx.x % p.blocks; tile < p.tiles; tile += p.blocks) {
    Move moves[ITEMS];
    moved += find(p, problem, tile, moves);
#pragma unroll
    for (const Move& move : moves)
      if (move.from != move.to) mark(move.from), mark(move.to);
  }
  moved = block_sums<BLOCK>(moved).total;
  if (threadIdx.x == 0 && moved) atomicAdd(p.moved + problem, moved);
}

// Shared memory has no 64-bit addition but a loop of compare-and-swap. Small numbers seldom reach the high word.
__device__ inline void add_shared(i64* sum, i64 value) {
  const u32 low = u32(value), before = atomicAdd((u32*)sum, low);
  if (const u32 high = u32(value >> 32) + (before + low < low)) atomicAdd((u32*)sum + 1, high);
}

// Calls `add(from, to, column, value)` for each column of each move. The values of a row are multiplied by `scale`.
template <class Add>
__device__ inline void for_columns(const Rows& rows, u32 problem, const Move* moves, u32 count, Work scale, Add add) {
  constexpr int LOADS = 8;
  for (u32 first = threadIdx.x; first < count * COLUMNS; first += LOADS * BLOCK) {
    Stored stored[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const u32 index = min(first + load * BLOCK, count * COLUMNS - 1);
      stored[load] = rows.at(problem, moves[index / COLUMNS].row)[min(index % COLUMNS, DIMS - 1u)];
    }
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const u32 index = first + load * BLOCK, column = index % COLUMNS;
      if (index >= count * COLUMNS) break;
      const Work value = column < DIMS ? Work(stored[load]) * scale : 1;
      const Move move = moves[index / COLUMNS];
      if (value != 0) add(move.from, move.to, column, value);
    }
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK) apply_moves(const Params p) {
  __shared__ Move listed[TILE];
  __shared__ u32 counts[2];  // by the tile's parity, so that one can be zeroed while the other is read
  const u32 problem = blockIdx.x / p.blocks;
  if (p.skipped[problem]) return;
  i64* own_sums = (i64*)dynamic_shared();
  const u32 own_count = p.privatised ? p.k * COLUMNS : 0;
  for (u32 index = threadIdx.x; index < own_count; index += BLOCK) own_sums[index] = 0;
  if (threadIdx.x == 0) counts[0] = 0;

  const auto add_global = [&](u32 label, u32 column, double value) {
    const i64 cluster = i64(problem) * p.k + label;
    atomicAdd(column < DIMS ? p.sums + cluster * DIMS + column : p.totals + cluster, value);
  };
  const Work per_unit = 1 / p.unit;
  u32 moved = 0;
  for (u32 tile = blockIdx.x % p.blocks, parity = 0; tile < p.tiles; tile += p.blocks, parity ^= 1) {
    Move moves[ITEMS];
    const u32 found = find(p, problem, tile, moves);
    __syncthreads();
    if (threadIdx.x == 0) counts[parity ^ 1] = 0;
    u32 place = reserve(counts + parity, found);
#pragma unroll
    for (const Move& move : moves)
      if (move.from != move.to) listed[place++] = move;
    __syncthreads();
    const u32 count = counts[parity];
    moved += count;
    if (p.privatised)
      for_columns(p.rows, problem, listed, count, per_unit, [&](int from, int to, u32 column, Work units) {
        if (from >= 0) add_shared(own_sums + from * COLUMNS + column, -i64(units));
        if (to >= 0) add_shared(own_sums + to * COLUMNS + column, i64(units));
      });
    else
      for_columns(p.rows, problem, listed, count, 1, [&](int from, int to, u32 column, Work value) {
        if (from >= 0) add_global(from, column, -double(value));
        if (to >= 0) add_global(to, column, double(value));
      });
  }
  __syncthreads();
  for (u32 index = threadIdx.x; index < own_count; index += BLOCK)
    if (const i64 units = own_sums[index])
      add_global(index / COLUMNS, index % COLUMNS, double(units) * (index % COLUMNS < DIMS ? p.unit : 1));
  if (threadIdx.x == 0 && moved) atomicAdd(p.moved + problem, moved);
}
