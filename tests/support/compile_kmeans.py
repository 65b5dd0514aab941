"""Compiles k-means for the card named in the arguments, and fails if another N or K needs another kernel.

Each further argument is a case: "128,float16", with ",cosine" for weighted points under that metric.
"""

import sys

import compile_only
import numpy as np
import torch
from compile_only import untouched

from kernelproof.kmeans.cuda.graphs import GraphedSteps
from kernelproof.kmeans.cuda.init import selection
from kernelproof.kmeans.cuda.init.costs import FusedCosts
from kernelproof.kmeans.cuda.update import full
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.inputs.points import Points

card = compile_only.pretend(int(sys.argv[1]))
card.allowed_spills["assign_few_centroids"] = 320  # addresses, which wait outside the inner loops
card.allowed_spills |= {"rank_crowds": 160, "rank": 32, "pack_centroids": 8}  # bookkeeping, outside the inner loops
if card.architecture == 100:  # 256 scores a row leave tensor memory at once, after the loop of products
    card.allowed_spills["rank"] = 512
card.allowed_spills |= {"refine": 48, "choose_affine": 16}  # a few words, for one more resident block


def kernels_after(batch, n, k, d, dtype, *cosine):
    per_row = untouched((batch, n), torch.float64) if cosine else None
    points = Points(untouched((batch, n, int(d)), getattr(torch, dtype)), per_row, per_row)
    steps = GraphedSteps(points, untouched((batch, k, int(d)), points.centre_dtype), exact=True, prune=True)
    steps.assign()
    steps.iterate([0])
    full.means(points, steps.labels, steps.centroids)
    steps.squared_distances()
    costs = FusedCosts(InMemoryDataset(points), untouched((batch, n), torch.float64))
    drawn = costs.draw(min(n, 2048), np.random.default_rng(0))
    costs._add_savings(steps.labels, costs.nearest, drawn.has_cost)
    subsample = selection.subsample_costs(untouched((*drawn.rows.shape, int(d))), drawn.has_cost, drawn.nearest)
    selection.select_centres(*subsample, untouched((batch, 1, min(k, 16)), torch.int32), shrink=4)
    return len(card.compiled), len(card.programs)


for case in sys.argv[2:]:
    for few in (10, 17):  # few centroids have two programs of their own
        kernels_after(1, 1000, few, *case.split(","))
    kernels_after(1, 1_000_000, 2000, *case.split(","))  # and only large problems are pruned
    first = kernels_after(1, 1000, 1000, *case.split(","))
    assert first[1] > 0
    around_one_sorting_pass = [(1, 100_001, k) for k in (6143, 6144, 8192, 8193)]
    for sizes in [(1, 1, 1), (1, 1024, 16), (1, 300, 256), (3, 999, 129), (1, 3_000_001, 2), *around_one_sorting_pass]:
        assert kernels_after(*sizes, *case.split(",")) == first, sizes
