"""Compiles k-means for the card named in the arguments, and fails if another N or K needs another kernel."""

import sys

import compile_only
import torch

from kernelproof.kmeans.cuda import selection
from kernelproof.kmeans.cuda.graphs import GraphedSteps
from kernelproof.kmeans.inputs.points import Points

architecture, d, dtype = int(sys.argv[1]), int(sys.argv[2]), getattr(torch, sys.argv[3])
card = compile_only.pretend(architecture)


def kernels_after(batch, n, k):
    x = torch.empty(batch, n, d, dtype=dtype)
    steps = GraphedSteps(Points(x), x[:, :k].to(Points(x).centre_dtype), exact=True)
    steps.assign()
    steps.update()
    steps.squared_distances()
    selection.select_greedily(
        *(torch.empty(batch, min(n, 2048), min(k, 16), dtype=torch.int32) for _ in range(3)), shrink=4
    )
    return len(card.compiled), len(card.programs)


first = kernels_after(1, 1000, 10)
assert min(first) > 0
for sizes in [(1, 1, 1), (1, 1024, 16), (3, 999, 129), (1, 100_001, 70_000)]:
    assert kernels_after(*sizes) == first, sizes
