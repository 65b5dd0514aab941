"""Compiles k-means for the card named in the arguments, and fails if another N or K needs another kernel.

Each further argument is a case: "128,float16", with ",cosine" for weighted points under that metric.
"""

import sys

import compile_only
import torch
import triton
from compile_only import untouched

from kernelproof.kmeans.cuda import selection
from kernelproof.kmeans.cuda.graphs import GraphedSteps
from kernelproof.kmeans.cuda.update import full
from kernelproof.kmeans.inputs.points import Points

card = compile_only.pretend(int(sys.argv[1]))
if triton.__version__.startswith("3.9."):  # it keeps two values on the stack, where earlier releases keep none
    card.allowed_spills["select_centres"] = 8
if card.architecture == 100:  # 256 scores a row leave tensor memory at once, after the loop of products
    card.allowed_spills["rank"] = 512
if card.architecture >= 100 or card.slow_float64:  # ptxas trades a few words for one more resident block
    card.allowed_spills |= {"refine": 32}


def kernels_after(batch, n, k, d, dtype, *cosine):
    per_row = untouched((batch, n), torch.float64) if cosine else None
    points = Points(untouched((batch, n, int(d)), getattr(torch, dtype)), per_row, per_row)
    steps = GraphedSteps(points, untouched((batch, k, int(d)), points.centre_dtype), exact=True, prune=True)
    steps.assign()
    steps.iterate([0])
    full.means(points, steps.labels, steps.centroids)
    steps.squared_distances()
    selection.select_greedily(
        *(torch.empty(batch, min(n, 2048), min(k, 16), dtype=torch.int32) for _ in range(3)), shrink=4
    )
    return len(card.compiled), len(card.programs)


for case in sys.argv[2:]:
    first = kernels_after(1, 1000, 10, *case.split(","))
    assert min(first) > 0
    around_one_sorting_pass = [(1, 100_001, k) for k in (6143, 6144, 8192, 8193)]
    for sizes in [(1, 1, 1), (1, 1024, 16), (3, 999, 129), (1, 3_000_001, 2), *around_one_sorting_pass]:
        assert kernels_after(*sizes, *case.split(",")) == first, sizes
