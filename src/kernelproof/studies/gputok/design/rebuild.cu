// GPUTOK's design, rebuilt from its description: one thread block per sequence, and one merge per round.
//
// first_tokens      Maps each byte to its token, and flags the first token of each of GPT-2's pieces.
// merge_baseline    Each round is a block-wide argmin of the pairs' ranks (warp shuffles, then shared memory),
//                   a compaction by cub::BlockScan into a second buffer, and a __syncthreads.
// merge_optimised   The same, with a shift in place of the scan.
//
// Tokens are double-buffered in shared memory, or in global memory if a sequence is too long for that.
// The flags are our one addition, and keep it exact: sequences are cut, and pairs merged, only within pieces.
#include <cub/block/block_scan.cuh>

#include "../../../bpe/kernels/split.cuh"

constexpr u32 STARTS_PIECE = 1u << 31;  // on a token
constexpr u64 NONE = ~0ull;
constexpr int SHARED_TOKENS = 2 * SEQUENCE_BYTES;

// Linear probing from two 32-bit tokens to their merge's rank and token.
struct MergeMap {
  const ulonglong2* entries;
  u32 size;

  __device__ u64 find(u32 left, u32 right) const {
    const u64 key = u64(left & ~STARTS_PIECE) << 32 | right;
    for (u32 slot = (key * MAP_FACTOR >> 32) * size >> 32;; slot = slot + 1 == size ? 0 : slot + 1) {
      const ulonglong2 entry = __ldg(entries + slot);
      if (entry.x == key || entry.x == NONE) return entry.y;
    }
  }
};

// The byte encoder, with the library's split to mark where pieces start.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
first_tokens(const Tables* tables, const u8* text, i64 length, u32* tokens, Status* status) {
  __shared__ Window window;
  __shared__ SpanClasses exchange[TILE_THREADS];
  const WindowBounds bounds(length);
  const uint4 span = load_window(window, bounds, text, {});
  const u32 starts = split_window(*tables, window, bounds, span, {}, exchange, status).starts;
  for (int i = 0, at = threadIdx.x * SPAN; i < SPAN; ++i, ++at)
    if (in_tile(at) && at < bounds.end)
      tokens[bounds.origin + at] = tables->byte_token(window.bytes()[at]) | (starts >> i & 1 ? STARTS_PIECE : 0);
}

// The lowest rank and its first position, as rank << 32 | position; NONE if nothing merges.
__device__ inline u64 best_pair(MergeMap map, const u32* tokens, int size) {
  __shared__ u64 warp_best[SEQUENCE_THREADS / 32];
  u64 best = NONE;
  for (int i = threadIdx.x; i + 1 < size; i += SEQUENCE_THREADS) {
    const u64 found = tokens[i + 1] & STARTS_PIECE ? NONE : map.find(tokens[i], tokens[i + 1]);
    if (found != NONE) best = min(best, found >> 32 << 32 | i);
  }
  for (int step = 1; step < 32; step *= 2) best = min(best, __shfl_xor_sync(ALL_LANES, best, step));
  if (threadIdx.x % 32 == 0) warp_best[threadIdx.x / 32] = best;
  __syncthreads();
  for (const u64 other : warp_best) best = min(best, other);
  return best;
}

// The baseline: a prefix sum over the tokens that stay gives each its new place.
struct ScanCompaction {
  __device__ static void apply(const u32* from, u32* to, int size, int at, u32 merged) {
    using Scan = cub::BlockScan<int, SEQUENCE_THREADS>;
    __shared__ typename Scan::TempStorage storage;
    const int each = (size + SEQUENCE_THREADS - 1) / SEQUENCE_THREADS;
    const int first = min(int(threadIdx.x) * each, size), last = min(first + each, size);
    int kept = 0, place;
    for (int i = first; i < last; ++i) kept += i != at + 1;
    Scan(storage).ExclusiveSum(kept, place);
    for (int i = first; i < last; ++i)
      if (i != at + 1) to[place++] = i == at ? merged : from[i];
  }
};

// The optimised kernel: one token goes each round, so everything after it moves down by one in a second buffer.
struct ShiftCompaction {
  __device__ static void apply(const u32* from, u32* to, int size, int at, u32 merged) {
    for (int i = threadIdx.x; i < size - 1; i += SEQUENCE_THREADS) to[i] = i == at ? merged : from[i + (i > at)];
  }
};

template <class Compaction>
__device__ __forceinline__ int merge_all(MergeMap map, const u32* source, int size, u32* from, u32* to, u32* ids) {
  for (int i = threadIdx.x; i < size; i += SEQUENCE_THREADS) from[i] = source[i];
  __syncthreads();
  for (u64 best; (best = best_pair(map, from, size)) != NONE; --size) {
    const int at = u32(best);
    Compaction::apply(from, to, size, at, u32(map.find(from[at], from[at + 1])) | (from[at] & STARTS_PIECE));
    u32* const filled = to;
    to = from, from = filled;
    __syncthreads();
  }
  for (int i = threadIdx.x; i < size; i += SEQUENCE_THREADS) ids[i] = from[i] & ~STARTS_PIECE;
  return size;
}

// A sequence is the pieces that start in one stretch of SEQUENCE_BYTES. `extents` gets its first byte and token count.
template <class Compaction>
__device__ inline void merge_sequence(MergeMap map, const u32* tokens, i64 length, u32* ids, u32* spare, u32* extents) {
  __shared__ u32 buffers[2][SHARED_TOKENS];
  const auto next_piece = [=](i64 at) {
    while (at < length && !(tokens[at] & STARTS_PIECE)) ++at;
    return min(at, length);
  };
  const i64 begin = next_piece(i64(blockIdx.x) * SEQUENCE_BYTES);
  const int size = next_piece(i64(blockIdx.x + 1) * SEQUENCE_BYTES) - begin;
  const int count = size <= SHARED_TOKENS
                        ? merge_all<Compaction>(map, tokens + begin, size, buffers[0], buffers[1], ids + begin)
                        : merge_all<Compaction>(map, tokens + begin, size, ids + begin, spare + begin, ids + begin);
  if (threadIdx.x == 0) extents[2 * blockIdx.x] = begin, extents[2 * blockIdx.x + 1] = count;
}

extern "C" __global__ void __launch_bounds__(SEQUENCE_THREADS)
merge_baseline(const ulonglong2* map, i64 map_size, const u32* tokens, i64 length, u32* ids, u32* spare, u32* extents) {
  merge_sequence<ScanCompaction>({map, u32(map_size)}, tokens, length, ids, spare, extents);
}

extern "C" __global__ void __launch_bounds__(SEQUENCE_THREADS)
merge_optimised(const ulonglong2* map, i64 map_size, const u32* tokens, i64 length, u32* ids, u32* spare, u32* extents) {
  merge_sequence<ShiftCompaction>({map, u32(map_size)}, tokens, length, ids, spare, extents);
}
