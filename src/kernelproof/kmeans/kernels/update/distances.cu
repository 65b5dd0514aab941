// distances[b, i] = ‖x[b, i] - centroids[b, labels[b, i]]‖² in float64, and NaN for a label outside 0 to K - 1.
//
// Grid: `blocks` for each problem. Each LANES lanes take one row.
#include "rows.cuh"

using Centre = Pick<CENTRES_IN_DOUBLE, float, double>::Type;

struct alignas(VECTOR * sizeof(Centre) < 16 ? VECTOR * sizeof(Centre) : 16) CentrePiece {
  Centre at[VECTOR];
};

struct Params {
  Rows rows;
  const int* labels;             // [B, N]
  const CentrePiece* centroids;  // [B, K, PIECES]
  double* distances;             // [B, N]
  u32 k, blocks;
};

extern "C" __global__ void __launch_bounds__(BLOCK) assigned_distances(const Params p) {
  const u32 problem = blockIdx.x / p.blocks, wanted = blockIdx.x % p.blocks * (BLOCK / LANES) + threadIdx.x / LANES;
  const u32 row = min(wanted, u32(p.rows.n) - 1);
  const i64 index = problem * p.rows.n + row;
  const u32 label = p.labels[index];
  const double inverse_norm = COSINE ? p.rows.inverse_norms[index] : 1;
  const CentrePiece* centre = p.centroids + (i64(problem) * p.k + min(label, p.k - 1)) * PIECES;

  constexpr int STEPS = (PIECES + LANES - 1) / LANES, LOADS = STEPS <= 4 ? STEPS : STEPS % 3 ? 4 : 3;
  double square = 0;
#pragma unroll 1
  for (int first = threadIdx.x % LANES; first < PIECES; first += LOADS * LANES) {
    Piece pieces[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; ++load)
      pieces[load] = p.rows.piece(problem, row, min(first + load * LANES, PIECES - 1));
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const CentrePiece own = centre[min(first + load * LANES, PIECES - 1)];
      double part = 0;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const double difference = widen(Work(pieces[load].stored[i])) * inverse_norm - widen(own.at[i]);
        part += difference * difference;
      }
      square += first + load * LANES < PIECES ? part : 0;
    }
  }
  square = lane_sum<1, LANES>(square);
  if (label >= p.k) square = __longlong_as_double(0x7FF8ll << 48);
  if (wanted == row && threadIdx.x % LANES == 0) p.distances[index] = square;
}
