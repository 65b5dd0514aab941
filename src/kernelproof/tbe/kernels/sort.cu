// Groups a batch's lookups by table and row for backward: a segmented LSD radix sort, then run-length encoding.
//   plan_tiles, gather_lookups                 gather.cuh    keys and values from the caller's batch
//   count_digits, sum_counts, scatter_lookups  radix.cuh     upsweep, scan and downsweep, once per digit
//   encode_segments                            segments.cuh  the lookups of each row
// A block takes a tile of TILE lookups of one table. No block waits for another.
#include "gather.cuh"
#include "radix.cuh"
#include "segments.cuh"
