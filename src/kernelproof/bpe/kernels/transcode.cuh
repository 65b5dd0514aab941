// A Python string's own array of code points, 1, 2 or 4 bytes each, to UTF-8. `str.encode` would take longer than all the
// rest of the tokenizer. Surrogates follow tiktoken: a pair is joined, and a lone one becomes U+FFFD.
//
// Kernels        Count each block's output bytes, scan the counts in one block, and write.
// Grid           One block of TILE_THREADS per 2,048 code points, or in a batch per 2,048 bytes of input.
// Shared memory  The block's UTF-8. A block-wide scan gives each thread its offset there, and after __syncthreads the
//                block copies it out with coalesced stores.
#pragma once
#include "gather.cuh"
#include "utf8.cuh"

constexpr int CHARACTERS_EACH = TRANSCODE_CHARACTERS / TILE_THREADS;

struct CodePoints {
  const void* data;
  i64 size, width;

  __device__ u32 operator[](i64 index) const {
    if (index < 0 || index >= size) return 0;
    return width == 1   ? __ldg(static_cast<const u8*>(data) + index)
           : width == 2 ? __ldg(static_cast<const u16*>(data) + index)
                        : __ldg(static_cast<const u32*>(data) + index);
  }
};

// A thread's characters and their sizes in UTF-8. The second half of a surrogate pair has size 0.
struct Characters {
  u32 code_points[CHARACTERS_EACH], sizes[CHARACTERS_EACH], total = 0;

  __device__ explicit Characters(CodePoints string)
      : Characters(string, i64(blockIdx.x) * TRANSCODE_CHARACTERS + threadIdx.x * CHARACTERS_EACH, CHARACTERS_EACH) {}

  __device__ Characters(CodePoints string, i64 first, int count) {
    const auto is_high = [](u32 code) { return code >> 10 == 0xD800 >> 10; };
    const auto is_low = [](u32 code) { return code >> 10 == 0xDC00 >> 10; };
    u32 units[CHARACTERS_EACH + 2];
#pragma unroll
    for (int i = 0; i < CHARACTERS_EACH + 2; ++i) units[i] = string[first + i - 1];
#pragma unroll
    for (int i = 0; i < CHARACTERS_EACH; ++i) {
      u32 code = units[i + 1];
      const bool skipped = i >= count || u64(first + i) >= string.size || (is_high(units[i]) && is_low(code));
      if (is_high(code) && is_low(units[i + 2])) code = 0x10000 + ((code & 0x3FF) << 10 | (units[i + 2] & 0x3FF));
      else if (is_high(code) || is_low(code)) code = 0xFFFD;
      code_points[i] = code;
      total += sizes[i] = skipped ? 0 : utf8_size(code);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS) count_utf8(const void* data, i64 size, i64 width, u32* counts) {
  const u32 total = block_sums<TILE_THREADS>(Characters(CodePoints{data, size, width}).total).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(SUM_THREADS) sum_utf8(const u32* counts, i64 blocks, u32* offsets, Summary* summary) {
  const u32 length = sum_counts(counts, blocks, offsets);
  if (threadIdx.x == 0) summary->length = length;
}

__device__ inline Sums write_block(const Characters& characters, u32 offset, u8* text) {
  __shared__ u8 encoded[4 * TRANSCODE_CHARACTERS];
  const Sums sums = block_sums<TILE_THREADS>(characters.total);
  u8* next = encoded + sums.before;
#pragma unroll
  for (int i = 0; i < CHARACTERS_EACH; ++i) next = write_character(next, characters.code_points[i], characters.sizes[i]);
  __syncthreads();
  u8* block_text = text + offset;
  for (u32 index = threadIdx.x; index < sums.total; index += TILE_THREADS) block_text[index] = encoded[index];
  return sums;
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_utf8(const void* data, i64 size, i64 width, const u32* offsets, u8* text) {
  write_block(Characters(CodePoints{data, size, width}), offsets[blockIdx.x], text);
}

// With few blocks, each sums the counts before it, which saves the launch of sum_utf8.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_short_utf8(const void* data, i64 size, i64 width, const u32* counts, u8* text, u32* length) {
  u32 own = 0;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += TILE_THREADS) own += counts[block];
  const u32 offset = block_sums<TILE_THREADS>(own).total;
  __syncthreads();
  const u32 end = offset + write_block(Characters(CodePoints{data, size, width}), offset, text).total;
  if (threadIdx.x == 0 && blockIdx.x == (size - 1) / TRANSCODE_CHARACTERS) *length = end;
}

// Many strings, each in the rows of host memory that it lay in. A thread takes 8 bytes of those, whatever they hold.
// `table` has three values for each string: all the offsets of their arrays in `rows`, their sizes, and their widths.
struct StringShare {
  i64 index, first;
  CodePoints string;

  __device__ StringShare(const u8* rows, const i64* table, i64 strings) {
    const i64 at = i64(blockIdx.x) * TRANSCODE_CHARACTERS + threadIdx.x * CHARACTERS_EACH;
    index = Batch{table, strings}.first_from((at / ROW_BYTES + 1) * ROW_BYTES) - 1;
    string = {rows + table[index], table[strings + index], table[2 * strings + index]};
    first = (at - table[index]) >> string.width / 2;
  }

  __device__ Characters characters() const { return {string, first, CHARACTERS_EACH >> string.width / 2}; }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
count_batch_utf8(const u8* rows, const i64* table, i64 strings, u32* counts) {
  const u32 total = block_sums<TILE_THREADS>(StringShare(rows, table, strings).characters().total).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Also writes where each string starts in `text`, and where the last ends.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_batch_utf8(const u8* rows, const i64* table, i64 strings, const u32* offsets, u8* text, i64* starts) {
  const StringShare share(rows, table, strings);
  const Sums sums = write_block(share.characters(), offsets[blockIdx.x], text);
  if (share.first == 0) starts[share.index] = offsets[blockIdx.x] + sums.before;
  if (blockIdx.x == 0 && threadIdx.x == 0) starts[strings] = offsets[gridDim.x];
}
