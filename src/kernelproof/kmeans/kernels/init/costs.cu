// Draws rows by their cost in k-means++, and adds up what they would save. `init.costs.Costs` is the reference.
//
// A row costs D² / unit × weight, where the unit is its own or the problem's largest D². Its mass is a whole number
// in proportion. The first three kernels have a block for each part of a problem's rows, and leave a number for each
// part. Every block of the next kernel reduces those for itself, so nothing is zeroed and no sum depends on timing.
#include "reduce.cuh"

constexpr int THREADS = MAX_PARTS;

// `parts` holds these for each problem, THREADS apart, and then the largest D² of the whole problem.
enum Part { LARGEST, COST, MASS, WHOLE };

struct Costs {
  const double *nearest, *units, *weights;  // [B, N]. The last two may be null
  double *parts, *totals;                   // [B, 4, THREADS], and each problem's cost [B]
  i64 n, part_rows, part_count, full_mass;  // the masses of a problem add up to `full_mass`, less the fractions

  __device__ double* part(i64 problem, Part which) const { return parts + (4 * problem + which) * THREADS; }

  // A part for each thread.
  __device__ double own_part(i64 problem, Part which) const {
    return threadIdx.x < part_count ? part(problem, which)[threadIdx.x] : 0;
  }

  __device__ double cost(double square, i64 at, double largest) const {
    return ratio(square, units ? units[at] : largest) * (weights ? weights[at] : 1);
  }

  __device__ double mass(double cost, double total) const { return floor(ratio(cost, total) * full_mass); }
};

// A block's rows, as indices into [B, N].
struct Span {
  i64 problem, part, begin, end;

  __device__ explicit Span(const Costs& costs)
      : problem(blockIdx.x / u32(costs.part_count)), part(blockIdx.x % u32(costs.part_count)) {
    begin = problem * costs.n + part * costs.part_rows;
    end = min(begin + costs.part_rows, (problem + 1) * costs.n);
  }
};

struct Draw {
  Costs costs;
  double* ends;           // [B, N]: the mass of a part, up to and with each row
  const double* offsets;  // [B, period]: where each draw falls within its stratum
  i64* rows;              // [B, count], as are the next two
  double *nearest, *has_cost;
  i64 count, period;
};

extern "C" __global__ void __launch_bounds__(THREADS) largest_squares(const Draw draw) {
  const Costs& costs = draw.costs;
  const Span span(costs);
  double largest = 0;
  for (i64 at = span.begin + threadIdx.x; at < span.end; at += THREADS) largest = fmax(largest, costs.nearest[at]);
  largest = block_largest<THREADS>(largest);
  if (threadIdx.x == 0) costs.part(span.problem, LARGEST)[span.part] = largest;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) sum_costs(const Draw draw) {
  const Costs& costs = draw.costs;
  const Span span(costs);
  const double largest = costs.units ? 0 : block_largest<THREADS>(costs.own_part(span.problem, LARGEST));
  double sum = 0;
  for (i64 at = span.begin + threadIdx.x; at < span.end; at += THREADS)
    sum += costs.cost(costs.nearest[at], at, largest);
  sum = block_total<THREADS>(sum);
  if (threadIdx.x == 0) costs.part(span.problem, COST)[span.part] = sum;
  if (threadIdx.x == 0 && span.part == 0) *costs.part(span.problem, WHOLE) = largest;
}

extern "C" __global__ void __launch_bounds__(THREADS) scan_masses(const Draw draw) {
  const Costs& costs = draw.costs;
  const Span span(costs);
  const double largest = *costs.part(span.problem, WHOLE);
  const double total = block_total<THREADS>(costs.own_part(span.problem, COST));
  double sum = 0;
  for (i64 first = span.begin; first < span.end; first += THREADS) {
    const i64 at = first + threadIdx.x;
    const double mass = at < span.end ? costs.mass(costs.cost(costs.nearest[at], at, largest), total) : 0;
    const double end = block_scan<THREADS>(mass, sum);
    if (at < span.end) draw.ends[at] = end;
  }
  if (threadIdx.x == 0) costs.part(span.problem, MASS)[span.part] = sum;
  if (threadIdx.x == 0 && span.part == 0) costs.totals[span.problem] = total;
}

// The first of `count` rising `ends` that is above `place`.
__device__ inline u32 first_above(const double* ends, u32 count, double place) {
  u32 low = 0, high = count - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (ends[middle] > place) high = middle;
    else low = middle + 1;
  }
  return low;
}

// A thread for each draw. A problem without mass gets row 0.
extern "C" __global__ void __launch_bounds__(THREADS) draw_rows(const Draw draw) {
  __shared__ double part_ends[THREADS];
  const Costs& costs = draw.costs;
  const u32 blocks = (draw.count + THREADS - 1) / THREADS, stratum = blockIdx.x % blocks * THREADS + threadIdx.x;
  const i64 problem = blockIdx.x / blocks;
  double total = 0;
  part_ends[threadIdx.x] = block_scan<THREADS>(costs.own_part(problem, MASS), total);
  __syncthreads();
  if (stratum >= draw.count) return;

  const double quantile = (stratum + draw.offsets[problem * draw.period + stratum % u32(draw.period)]) / draw.count;
  const double place = fmin(floor(quantile * total), total - 1);
  const u32 part = first_above(part_ends, costs.part_count, place);
  const i64 first = part * costs.part_rows, at = problem * draw.count + stratum;
  const double within = place - (part ? part_ends[part - 1] : 0);
  const double* ends = draw.ends + problem * costs.n + first;
  const i64 row = first + first_above(ends, min(costs.part_rows, costs.n - first), within);
  draw.rows[at] = row, draw.nearest[at] = costs.nearest[problem * costs.n + row], draw.has_cost[at] = total > 0;
}

struct Savings {
  Costs costs;
  const int* labels;      // [B, N]: the nearest of the drawn rows
  const double* squares;  // and the squared distance to it
  double* savings;        // [B, count], zero to begin with
  i64 count;
};

// In the masses of the last draw. They are whole numbers, so the atomics' order does not matter.
extern "C" __global__ void __launch_bounds__(THREADS) add_savings(const Savings job) {
  const Costs& costs = job.costs;
  const Span span(costs);
  const double largest = *costs.part(span.problem, WHOLE), total = costs.totals[span.problem];
  double* savings = job.savings + span.problem * job.count;
  for (i64 at = span.begin + threadIdx.x; at < span.end; at += THREADS)
    if (const double saved = costs.nearest[at] - job.squares[at]; saved > 0)
      atomicAdd(savings + job.labels[at], costs.mass(costs.cost(saved, at, largest), total));
}
