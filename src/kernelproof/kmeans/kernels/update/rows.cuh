// How the update's kernels read points. cuda/update/programs.py sets the constants and packs `Rows`.
#pragma once
#include "../stored.cuh"
#include "warp.cuh"

constexpr int PIECES = DIMS / VECTOR;  // of a row

// What one aligned load brings.
union Piece {
  Loaded loaded;
  Stored stored[VECTOR];
};

struct Rows {
  const Stored* values;         // [B, N, DIMS]
  i64 batch_stride, row_stride;
  const double* inverse_norms;  // [B, N]. With COSINE a point is x / ‖x‖
  const double* weights;        // [B, N], with WEIGHTED
  i64 n;

  __device__ const Stored* at(u32 problem, u32 row) const {
    return values + problem * batch_stride + row * row_stride;
  }

  __device__ Piece piece(u32 problem, u32 row, int index) const {
    return {((const Loaded*)at(problem, row))[index]};
  }
};
