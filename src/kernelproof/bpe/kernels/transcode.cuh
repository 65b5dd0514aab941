// A Python string's own array of code points, 1, 2 or 4 bytes each, to UTF-8. `str.encode` would take longer than
// all the rest of the tokenizer. Surrogates follow tiktoken: a pair is joined, and a lone one becomes U+FFFD.
#pragma once
#include "gather.cuh"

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

  __device__ explicit Characters(CodePoints string) {
    const i64 first = i64(blockIdx.x) * TRANSCODE_CHARACTERS + threadIdx.x * CHARACTERS_EACH;
    const auto is_high = [](u32 code) { return code >> 10 == 0xD800 >> 10; };
    const auto is_low = [](u32 code) { return code >> 10 == 0xDC00 >> 10; };
    u32 units[CHARACTERS_EACH + 2];
#pragma unroll
    for (int i = 0; i < CHARACTERS_EACH + 2; ++i) units[i] = string[first + i - 1];
#pragma unroll
    for (int i = 0; i < CHARACTERS_EACH; ++i) {
      u32 code = units[i + 1];
      const bool skipped = first + i >= string.size || (is_high(units[i]) && is_low(code));
      if (is_high(code) && is_low(units[i + 2])) code = 0x10000 + ((code & 0x3FF) << 10 | (units[i + 2] & 0x3FF));
      else if (is_high(code) || is_low(code)) code = 0xFFFD;
      code_points[i] = code;
      total += sizes[i] = skipped ? 0 : 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS) count_utf8(const void* data, i64 size, i64 width, u32* counts) {
  const u32 total = block_sums<TILE_THREADS>(Characters({data, size, width}).total).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(SUM_THREADS) sum_utf8(const u32* counts, i64 blocks, u32* offsets, Report* report) {
  const u32 length = sum_counts(counts, blocks, offsets);
  if (threadIdx.x == 0) report->length = length;
}

// Returns where the block's bytes end.
__device__ inline u32 write_block(CodePoints string, u32 offset, u8* text) {
  __shared__ u8 encoded[4 * TRANSCODE_CHARACTERS];
  const Characters characters(string);
  const Sums sums = block_sums<TILE_THREADS>(characters.total);
  u8* next = encoded + sums.before;
#pragma unroll
  for (int i = 0; i < CHARACTERS_EACH; ++i) {
    const u32 code = characters.code_points[i], bytes = characters.sizes[i];
    if (bytes) *next++ = bytes == 1 ? code : 0xF00 >> bytes | code >> 6 * (bytes - 1);
    for (int left = int(bytes) - 2; left >= 0; --left) *next++ = 0x80 | (code >> 6 * left & 0x3F);
  }
  __syncthreads();
  u8* block_text = text + offset;
  for (u32 index = threadIdx.x; index < sums.total; index += TILE_THREADS) block_text[index] = encoded[index];
  return offset + sums.total;
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_utf8(const void* data, i64 size, i64 width, const u32* offsets, u8* text) {
  write_block({data, size, width}, offsets[blockIdx.x], text);
}

// With few blocks, each sums the counts before it, which saves the launch of sum_utf8.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
write_short_utf8(const void* data, i64 size, i64 width, const u32* counts, u8* text, u32* length) {
  u32 own = 0;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += TILE_THREADS) own += counts[block];
  const u32 offset = block_sums<TILE_THREADS>(own).total;
  __syncthreads();
  const u32 end = write_block({data, size, width}, offset, text);
  if (threadIdx.x == 0 && blockIdx.x == (size - 1) / TRANSCODE_CHARACTERS) *length = end;
}
