// Prepares centroids as the fp16 B operand of the tensor cores.
//
//   choose_affine    a block per problem, and more to share the clearing of the counters
//   pack_centroids   a warp per slot. The packed copy is laid out as its ranking kernel reads shared memory, swizzle
//                    included, so that a plain bulk copy can load it
#include "given_centroids.cuh"

constexpr int AFFINE_THREADS = 512, PADDED_DIMS = 64 * CHUNKS;
constexpr double LARGEST_HALF = 65504;
constexpr float BEYOND_HALF = 0x1p126f;  // the half norm of a centroid that fp16 cannot hold
constexpr u64 HASH_FACTOR = 0x9E3779B97F4A7C15;
enum Layout { FOR_TRITON, FOR_MMA, FOR_WGMMA };

// Row bounds are in the map's units, so a run that uses them keeps the map.
extern "C" __global__ void __launch_bounds__(AFFINE_THREADS) choose_affine(const Params params) {
  __shared__ AffineMap<PADDED_DIMS> map;
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < params.cleared_pieces; i += gridDim.x * blockDim.x)
    ((uint4*)params.counters)[i] = {};
  const u32 problem = blockIdx.x;
  if (problem >= params.problems) return;
  if (threadIdx.x == 0) params.bounds[problem] = {0, INFINITE, 0, 0};
  if (PRUNE && params.histories[problem].plans()) return;

  map.choose<AFFINE_THREADS, EXACT>(GivenCentroid(params, problem, 0).elements, params.k);
  Work* affine = params.affine(problem);
  for (int dim = threadIdx.x; dim < PADDED_DIMS; dim += AFFINE_THREADS) affine[dim] = map.shifts[dim];
  if (threadIdx.x == 0) affine[PADDED_DIMS] = map.scale, affine[PADDED_DIMS + 1] = map.identity;
}

// Which slot a row of the packed copy holds, and which dimensions a lane's two columns of each chunk hold.
struct Place {
  u32 slot, dim;
  i64 first_pair, chunk_pairs;

  __device__ Place(u32 layout, u32 row) {
    const u32 column = 2 * (threadIdx.x % 32);
    slot = row, dim = column;
    if (layout != FOR_TRITON) slot = row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;  // the accumulators'
    if (layout == FOR_MMA) dim ^= row / 2 % 4 * 8;                                                 // the swizzle
    if (layout == FOR_WGMMA) {  // the 128-byte swizzle, then the A fragment's layout
      dim ^= row % 8 * 8;
      dim = dim / 32 * 32 + dim % 8 / 2 * 8 + dim % 32 / 8 * 2;
    }
    const u32 together = layout == FOR_TRITON ? 1 : TILE, part = layout == FOR_MMA ? 32 : 64;
    first_pair = (i64(row / together * together) * PADDED_DIMS + (column / part * together + row % together) * part +
                  column % part) / 2;
    chunk_pairs = 32 * together;
  }
};

// Floats that are not negative order as their bits do. Few calls raise the value, so looking first saves most atomics.
__device__ inline void raise(float* bound, float value) {
  if (value > __ldcg(bound)) atomicMax((int*)bound, __float_as_int(value));
}

// Of equal centroids only the lowest can be chosen, and the others would tie with it at every row. They get an infinite
// norm. Whichever of two comes second to their place in the table finds the other.
__device__ inline void drop_twin(const Params& params, u32 problem, u32 label, u32 hash, float* half_norms) {
  u32* place = params.twins + 2 * i64(problem) * params.k + (u64(hash) * 2 * params.k >> 32);
  const u32 other = ~__shfl_sync(ALL_LANES, threadIdx.x % 32 ? 0 : atomicMax(place, ~label), 0);
  if (other >= params.k) return;
  const GivenCentroid own(params, problem, label), theirs(params, problem, other);
  bool differs = false;
  for (int first = 0; first < DIMS && !differs; first += 32) {
    const int dim = first + threadIdx.x % 32;
    differs = __ballot_sync(ALL_LANES, to_double(own[dim]) != to_double(theirs[dim]));
  }
  if (!differs && threadIdx.x % 32 == 0)
    atomicMax((int*)half_norms + params.slot_of(problem, max(label, other)), INFINITE_BITS);
}

// For w = centroid · scale - shift, `packed` gets -w in fp16 and `half_norms` gets |w|²/2. `bounds` gathers what the
// error bound needs: the longest and shortest w, and the largest relative rounding.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) pack_centroids(const Params params) {
  const Share share(params);
  const u32 problem = share.problem, lane = threadIdx.x % 32;
  const Place place(params.layout, (share.block * BLOCK_THREADS + threadIdx.x) / 32);
  const i64 first_slot = i64(problem) * params.tiles * TILE;
  u32* pairs = (u32*)params.packed + first_slot * (PADDED_DIMS / 2) + place.first_pair;
  float* half_norms = params.half_norms + first_slot;
  if (PRUNE && share.block == 0 && threadIdx.x == 0)
    params.histories[problem].end_planning(params.counters[problem], params.n);
  if (place.slot >= params.k) {
    for (int chunk = 0; chunk < CHUNKS; ++chunk) pairs[chunk * place.chunk_pairs] = 0;
    half_norms[place.slot] = INFINITE;
    return;
  }

  const u32 label = params.label_at(problem, place.slot);
  const GivenCentroid given(params, problem, label);
  const Work* affine = params.affine(problem);
  double square = 0, rounding_squared = 0;
  u32 hash = 0;
#pragma unroll 4
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int dim = 64 * chunk + place.dim;
    const Vector<Centroid, 2> values = {given[dim], given[dim + 1]};
    if (dim < RUN_DIMS) *(Vector<Centroid, 2>*)(params.centroid_at(problem, place.slot) + dim) = values;
    double w[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u64 bits = values.at[i] == 0 ? 0 : __double_as_longlong(to_double(values.at[i]));  // -0 is 0
      const u64 mixed = (bits ^ bits >> 29 ^ dim + i) * HASH_FACTOR;
      hash += (mixed ^ mixed >> 32) * HASH_FACTOR >> 32;  // not linear, or sparse vectors would share a few sums
      w[i] = to_double(values.at[i]) * params.scale(problem) - affine[dim + i];
      if (!(fabs(w[i]) <= LARGEST_HALF)) w[i] = 0, square = INFINITE;
    }
    const u32 pair = pairs[chunk * place.chunk_pairs] = pack_halves(-float(w[0]), -float(w[1]));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const double rounding = w[i] + half_to_float(pair >> 16 * i);
      square += w[i] * w[i], rounding_squared += rounding * rounding;
    }
  }
  square = across<32>(square, Sum()), rounding_squared = across<32>(rounding_squared, Sum());
  if (lane == 0) {
    constexpr float tiny = 0x1p-25f * ROOT_DIMS;
    const float length = sqrtf(square), beyond_tiny = 1.001f * sqrtf(rounding_squared) - tiny;
    Bounds& bounds = params.bounds[problem];
    atomicMax((int*)half_norms + place.slot, __float_as_int(fminf(square / 2, BEYOND_HALF)));
    raise(&bounds.longest, 1.001f * length + 0x1p-60f);
    raise(&bounds.relative_rounding, beyond_tiny > 0 ? 1.001f * beyond_tiny / fmaxf(length, tiny) : 0);
    if (1.001f * length < __ldcg(&bounds.shortest)) atomicMin((int*)&bounds.shortest, __float_as_int(1.001f * length));
  }
  // Which twins are found can vary between runs, and only exact labels do not depend on that.
  if (EXACT) drop_twin(params, problem, label, across<32>(hash, Sum()), half_norms);
}
