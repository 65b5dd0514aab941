"""Compiles `nearest` for the card named in the arguments, and holds its launches to that card's limits.

Each further argument is a case: d, the points' dtype and the centroids', as in "128,float16,float32".
"""

import sys

import compile_only
import torch

from kernelproof.kmeans.cuda import neighbours
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.neighbours import MAX_NEIGHBOURS

card = compile_only.pretend(int(sys.argv[1]))
for compiled, case in enumerate(sys.argv[2:], 1):
    d, *dtypes = case.split(",")
    x, centroids = (torch.zeros(1, n, int(d), dtype=getattr(torch, t)) for n, t in zip((3, 1100), dtypes, strict=True))
    points = Points(x)
    for k in (2, MAX_NEIGHBOURS):
        indices = torch.empty(1, 3, k, dtype=torch.int32)
        neighbours.nearest(points, centroids, indices, indices.to(points.centre_dtype))
    assert len(card.programs) == compiled
    assert all(launch.resident >= 2 for launch in card.launches if launch.usage.name == "score")
