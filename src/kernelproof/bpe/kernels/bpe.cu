// The tokenizer's kernels in the order they run, as one module. variant.py says which features a build has.
#include "transcode.cuh"
#include "rewrite.cuh"
#include "encode_tiles.cuh"
#include "settle.cuh"
#include "merge_long.cuh"
#include "gather.cuh"
#include "lay_out.cuh"
