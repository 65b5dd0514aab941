// The tokenizer's kernels in the order they run, as one module. gpu_encoder.py launches them.
#include "transcode.cuh"
#include "encode_tiles.cuh"
#include "merge_long.cuh"
#include "gather.cuh"
