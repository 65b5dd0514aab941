// The tokenizer's kernels in launch order, as one NVRTC module. cuda/variant.py selects the features of a build.
//
// All run on one stream, and no block waits for another: whatever crosses blocks goes through global memory to a later
// kernel. They need no dynamic shared memory and no tensor cores. tiling.cuh defines the terms.
#include "transcode.cuh"
#include "find_added.cuh"
#include "rewrite.cuh"
#include "encode_tiles.cuh"
#include "resolve_states.cuh"
#include "merge_long.cuh"
#include "gather.cuh"
#include "pad_rows.cuh"
