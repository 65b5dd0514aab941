// One pass of a stable counting sort of row numbers by label. Stable, so that sums over it are the same every time.
//
// Grid: a problem is cut into chunks, one per block. `counts` is [problem][chunks + 1][bins].
//   count_digits   a block per chunk     writes the chunk's histogram, counted with atomics in shared memory
//   sum_counts     a block per 32 bins   scans each column, which leaves the totals in the last row
//   scatter_rows   a block per chunk     ranks rows by warp ballots, sorts them in shared memory, and writes them out.
//                                        Named barriers order the warps' atomics, which keeps the sort stable
//   find_offsets   a thread per cluster  after two passes, finds where each cluster starts by binary search
#include "../../../gpu/include/column_scan.cuh"

constexpr int WARPS = SORT_THREADS / 32;
constexpr int ITEMS = ROUND / SORT_THREADS;
static_assert(WARPS <= 15, "each needs a named barrier with the one before");

// The -1 of an ignored row, and any label out of range, sorts last as `k`.
__device__ inline u32 key_of(int label, u32 k) { return min(u32(label), k); }

struct Chunk {
  const int* labels;
  const u32* earlier;  // the previous pass's order, or null
  u32 problem, number, first, size;

  __device__ Chunk(const int* all_labels, const u32* all_earlier, i64 n, u32 chunk_rows, u32 chunks)
      : problem(blockIdx.x / chunks), number(blockIdx.x % chunks) {
    labels = all_labels + problem * n;
    earlier = all_earlier ? all_earlier + problem * n : nullptr;
    first = number * chunk_rows;
    size = min(chunk_rows, u32(n) - first);
  }

  __device__ u32 row(u32 index) const { return earlier ? earlier[first + index] : first + index; }

  // A warp takes consecutive rows of each round.
  __device__ static u32 index(u32 round, int item) {
    return round + (threadIdx.x / 32 * ITEMS + item) * 32 + threadIdx.x % 32;
  }

  // Beyond the chunk's end, its last label again.
  __device__ void load(u32 round, int (&found)[ITEMS]) const {
    u32 rows[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) rows[item] = first + min(index(round, item), size - 1);
    if (earlier)
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) rows[item] = earlier[rows[item]];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) found[item] = labels[rows[item]];
  }
};

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    count_digits(const int* labels, const u32* earlier, u32* counts, i64 n, i64 k, i64 chunk_rows, i64 chunks,
                 i64 shift, i64 mask, i64 bins, int* bad_label_flag) {
  const Chunk chunk(labels, earlier, n, chunk_rows, chunks);
  u32* histogram = (u32*)dynamic_shared();
  for (u32 bin = threadIdx.x; bin < bins; bin += SORT_THREADS) histogram[bin] = 0;
  __syncthreads();
  bool bad = false;
  for (u32 round = 0; round < chunk.size; round += ROUND) {
    int found[ITEMS];
    chunk.load(round, found);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      bad |= found[item] < -1 || found[item] >= int(k);
      if (Chunk::index(round, item) < chunk.size)
        atomicAdd(&histogram[key_of(found[item], k) >> u32(shift) & u32(mask)], 1u);
    }
  }
  if (__syncthreads_or(bad) && threadIdx.x == 0 && bad_label_flag) *bad_label_flag = 1;
  counts += (chunk.problem * (chunks + 1) + chunk.number) * bins;
  for (u32 bin = threadIdx.x; bin < bins; bin += SORT_THREADS) counts[bin] = histogram[bin];
}

extern "C" __global__ void __launch_bounds__(1024) sum_counts(u32* counts, i64 chunks, i64 bins) {
  const u32 strips = (u32(bins) + 31) / 32;
  counts += blockIdx.x / strips * (chunks + 1) * bins;
  scan_columns<32>(counts, chunks, bins, blockIdx.x % strips, counts + chunks * bins);
}

// Sets `cursors` to where each bin starts in the sorted chunk, and `moves` to how far that is from its final place.
__device__ inline void place_bins(const u32* before, const u32* totals, u32 bins, u32* cursors, u32* moves,
                                  u32* offsets) {
#pragma unroll 4
  for (u32 bin = threadIdx.x; bin < bins; bin += SORT_THREADS) {
    cursors[bin] = __ldg(before + bins + bin) - __ldg(before + bin);
    moves[bin] = __ldg(totals + bin);
  }
  __syncthreads();
  const u32 run = (bins + SORT_THREADS - 1) / SORT_THREADS | 1;  // odd, to spread the threads over the banks
  const u32 begin = threadIdx.x * run, end = min(begin + run, bins);
  u32 local = 0, global = 0;
  for (u32 bin = begin; bin < end; ++bin) local += cursors[bin], global += moves[bin];
  local = block_sums<SORT_THREADS>(local).before;
  __syncthreads();
  global = block_sums<SORT_THREADS>(global).before;
  for (u32 bin = begin; bin < end; ++bin) {
    const u32 here = cursors[bin], everywhere = moves[bin];
    cursors[bin] = local, moves[bin] = global - local;
    local += here, global += everywhere;
  }
  __syncthreads();
#pragma unroll 4
  for (u32 bin = threadIdx.x; bin < bins; bin += SORT_THREADS) {
    if (offsets) offsets[bin] = moves[bin] + cursors[bin];
    moves[bin] += __ldg(before + bin);
  }
  __syncthreads();
}

// The chunk is sorted in shared memory first, so that rows of one bin are written together.
extern "C" __global__ void __launch_bounds__(SORT_THREADS, 2)
    scatter_rows(const int* labels, const u32* earlier, const u32* counts, i64 n, i64 k, i64 chunk_rows, i64 chunks,
                 i64 shift, i64 mask, i64 bins, u32* order, u32* offsets) {
  const Chunk chunk(labels, earlier, n, chunk_rows, chunks);
  u32 *cursors = (u32*)dynamic_shared(), *moves = cursors + bins + 32, *sorted = moves + bins;
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  int found[ITEMS];
  chunk.load(0, found);
  counts += chunk.problem * (chunks + 1) * bins;
  place_bins(counts + chunk.number * bins, counts + chunks * bins, bins, cursors, moves,
             offsets && chunk.number == 0 ? offsets + chunk.problem * bins : nullptr);

  for (u32 round = 0; round < chunk.size; round += ROUND) {
    u32 digits[ITEMS], peers[ITEMS];  // peers: the lanes with the same digit
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      digits[item] = key_of(found[item], k) >> u32(shift) & u32(mask);
      peers[item] = __ballot_sync(ALL_LANES, Chunk::index(round, item) < chunk.size);
    }
    if (round + ROUND < chunk.size) chunk.load(round + ROUND, found);
    for (u32 bit = 1; bit < u32(bins); bit *= 2)
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        const bool set = digits[item] & bit;
        peers[item] &= __ballot_sync(ALL_LANES, set) ^ (set ? 0 : ALL_LANES);
      }
    // Warps update the cursors one at a time, in the order of their rows. That must be short, so it has no branch: the
    // first lane of each digit moves its cursor, and the others move a spare one of their own.
    u32 cursor[ITEMS], places[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      cursor[item] = (peers[item] & -peers[item]) == 1u << lane ? digits[item] : u32(bins) + lane;
      places[item] = __popc(peers[item]);
    }
    if (warp || round) sync_warp_pair(warp);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      places[item] = atomicAdd(&cursors[cursor[item]], places[item]);
      __syncwarp();
    }
    sync_warp_pair((warp + 1) % WARPS);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const u32 first = __shfl_sync(ALL_LANES, places[item], lowest_bit(peers[item]) & 31);
      const u32 index = Chunk::index(round, item);
      if (index < chunk.size) sorted[first + __popc(peers[item] & low_bits(lane))] = digits[item] << 16 | index;
    }
  }
  if (warp == 0) sync_warp_pair(0);  // racecheck reports false races if warps pass unequal numbers of barriers
  __syncthreads();
  order += chunk.problem * n;
#pragma unroll 4
  for (u32 place = threadIdx.x; place < chunk.size; place += SORT_THREADS)
    order[place + moves[sorted[place] >> 16]] = chunk.row(sorted[place] & 0xFFFF);
}

// After two passes neither knows where a whole label starts. `offsets` is [problem][k + 1].
extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    find_offsets(const int* labels, const u32* order, i64 n, i64 k, i64 count, u32* offsets) {
  const i64 entry = i64(blockIdx.x) * SORT_THREADS + threadIdx.x;
  if (entry >= count) return;
  const i64 base = entry / (k + 1) * n;
  const u32 key = entry % (k + 1);
  u32 low = 0, high = n;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (key_of(labels[base + order[base + middle]], k) < key) low = middle + 1;
    else high = middle;
  }
  offsets[entry] = low;
}
