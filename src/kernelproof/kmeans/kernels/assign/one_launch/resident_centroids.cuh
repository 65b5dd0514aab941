// All of a problem's centroids, mapped and packed by a block into its own shared memory as the fp16 B operand.
//
// Four neighbouring lanes share a centroid or a row. Of each slice of 4 · PART dimensions, a lane has PART consecutive
// ones. They are not those that the MMA instruction names, but both operands agree, so the sum is the same.
#pragma once
#include "differences.cuh"

constexpr int MAX_CENTROIDS = 256, PADDED_DIMS = 4 * PART * SLICES, THREADS = 32 * WARPS;

using Map = AffineMap<PADDED_DIMS>;
using Part = Vector<float, PART>;

// Eight dimensions fill half of an MMA. The other half then adds what rounding took from the centroids.
constexpr bool SPLIT = PART == 2;
constexpr int STEPS = (PART + 3) / 4;  // MMAs for a slice
using Pairs = Vector<u32, 2 * STEPS>;

struct EightCentroids {
  Pairs negated[SLICES][32];
  Vector<float, 4> half_norms[4];  // as the accumulators start, by lane % 4
};

// A set of centroids. Word 2q + h has those of a quad's lane q: its bit b is centroid 128h + 8 (b / 2) + 2q + b % 2.
struct alignas(16) CentroidSet {
  u32 words[8];

  __device__ static int member(int word, int bit) { return word % 2 * 128 + bit / 2 * 8 + word / 2 * 2 + bit % 2; }
  __device__ static int word_of(u32 index) { return index % 8 / 2 * 2 + index / 128; }
  __device__ static u32 bit_of(u32 index) { return 1u << (index % 128 / 8 * 2 + index % 2); }
  __device__ bool has(u32 index) const { return words[word_of(index)] & bit_of(index); }
  __device__ void insert(u32 index) { atomicOr(&words[word_of(index)], bit_of(index)); }
  __device__ u64& of_lane() { return ((u64*)words)[threadIdx.x % 4]; }
};

__device__ inline int first_in_slice(int slice) { return (4 * slice + threadIdx.x % 4) * PART; }

// PART elements from `first` on, ALIGNED at a time. The padding beyond the row is zero.
template <int ALIGNED, class T>
__device__ inline void load_part(T* part, const T* row, int first) {
  constexpr int STEP = ALIGNED < PART ? ALIGNED : PART;
#pragma unroll
  for (int i = 0; i < PART; i += STEP) {
    Vector<T, STEP> loaded = {};
    if (DIMS == PADDED_DIMS || first + i < DIMS) loaded = *(const Vector<T, STEP>*)(row + first + i);
#pragma unroll
    for (int j = 0; j < STEP; ++j) part[i + j] = loaded.at[j];
  }
}

struct ResidentCentroids {
  Map map;
  Bounds bounds;
  CentroidSet excluded;  // the padding, those that are not finite, and copies of earlier ones
  alignas(16) u32 hashes[MAX_CENTROIDS];

  __device__ static EightCentroids* packed() { return (EightCentroids*)dynamic_shared(); }

  // For the whole block. `in_float` [padded K, PADDED_DIMS] gets the operands of the direct differences. It is in
  // global memory, where every block of the problem writes the same values before it reads any.
  __device__ void prepare(const Problem& problem, float* in_float) {
    if (threadIdx.x < 8) excluded.words[threadIdx.x] = 0;
    if (threadIdx.x == 0) bounds = {0, INFINITE, 0};
    map.choose<THREADS, true>(problem.centroids, problem.k);
    const u32 padded_k = (problem.k + GROUP - 1) / GROUP * GROUP;
    for (u32 index = threadIdx.x / 4; index < padded_k; index += THREADS / 4) pack(problem, index, in_float);
    __syncthreads();
    for (u32 index = threadIdx.x; index < MAX_CENTROIDS; index += THREADS)
      if (index >= problem.k || is_copy(problem, index)) excluded.insert(index);
    __syncthreads();
  }

 private:
  __device__ void pack(const Problem& problem, u32 index, float* in_float) {
    const bool real = index < problem.k;
    double square = 0;  // float32 would lose more in a long sum than the error bound allows for
    float rounding = 0, largest = 0;
    u32 hash = 0, not_finite = !real;
    constexpr int UNROLL = GROUP == 16 ? 1 : 4;  // a few centroids are in L1 by now
#pragma unroll UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      const int first = first_in_slice(slice);
      Centroid part[PART];
      load_part<CENTROID_VECTOR>(part, problem.centroid(real ? index : 0), first);
      float mapped[PART], part_square = 0;
      Part direct;
      Pairs negated;
#pragma unroll
      for (int i = 0; i < PART; ++i) {
        not_finite |= !is_finite(to_wide(part[i]));
        hash = ((hash ^ hash >> 15) + u32(bits_of(part[i]) ^ bits_of(part[i]) >> 32) + first) * 0x9E3779B1;
        direct.at[i] = real ? centroid_in_float(map, part[i], first + i) : INFINITE;
        const float value = map.of_centroid(part[i], first + i);
        largest = fmaxf(largest, fabsf(value));
        mapped[i] = fabsf(value) <= 65504 ? value : 0;
        part_square += mapped[i] * mapped[i];
      }
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {  // takes each pair out of `mapped`, which leaves the rounding
        float &low = mapped[2 * i % PART], &high = mapped[2 * i % PART + 1];
        negated.at[i] = pack_halves(-low, -high);
        low += half_to_float(negated.at[i]), high += half_to_float(negated.at[i] >> 16);
      }
#pragma unroll
      for (float lost : mapped) rounding += lost * lost;
      square += part_square;
      packed()[index / 8].negated[slice][threadIdx.x % 32] = negated;
      *(Part*)(in_float + index * PADDED_DIMS + first) = direct;
    }
    const bool usable = !across<4>(not_finite, Sum()), fits = !across<4>(u32(largest > 65504), Sum());
    const float total = across<4>(square, Sum()), norm = usable && fits ? total : INFINITE;
    const float beyond_tiny = 1.001f * sqrtf(row_sum(rounding)) - 0x1p-25f * ROOT_DIMS, length = sqrtf(norm);
    hash = across<4>(hash ^ hash >> 15, Sum());
    if (threadIdx.x % 4 < 2)
      packed()[index / 8].half_norms[index % 8 / 2].at[threadIdx.x % 2 * 2 + index % 2] = norm / 2;
    if (threadIdx.x % 4) return;
    hashes[index] = hash;
    if (!usable) return excluded.insert(index);
    // Floats that are not negative order as their bits do. The last term is the rounding of the map.
    const float relative_rounding = (beyond_tiny > 0 ? 1.001f * beyond_tiny / length : 0) + 0x1p-23f;
    atomicMax((u32*)&bounds.longest, __float_as_uint(1.001f * length));
    atomicMin((u32*)&bounds.shortest, __float_as_uint(1.001f * length));
    atomicMax((u32*)&bounds.relative_rounding, __float_as_uint(relative_rounding));
  }

  // A copy ties with its original for every row. One that a clash of hashes hides only costs time.
  __device__ bool is_copy(const Problem& problem, u32 index) const {
    u32 original = index;
#pragma unroll 4
    for (int first = index / 4 * 4; first >= 0; first -= 4) {
      const auto four = *(const Vector<u32, 4>*)(hashes + first);
#pragma unroll
      for (int i = 3; i >= 0; --i)
        if (four.at[i] == hashes[index]) original = first + i;
    }
    if (original == index) return false;
    bool same = true;
#pragma unroll 8
    for (int dim = 0; dim < DIMS; ++dim)
      same &= bits_of(problem.centroid(index)[dim]) == bits_of(problem.centroid(original)[dim]);
    return same;
  }
};
