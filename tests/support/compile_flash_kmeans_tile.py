"""Compiles the release for a Hopper card, and fails unless each of its assignments is launched at the given tile."""

import sys
from types import SimpleNamespace

import compile_only
import torch

from kernelproof.studies.flash_kmeans.parameters import parse_tile
from kernelproof.studies.flash_kmeans.providers import FlashKMeans

d, tile = int(sys.argv[1]), parse_tile(list(map(int, sys.argv[2:])))
card, launches = compile_only.pretend(90), []
properties = SimpleNamespace(name="NVIDIA H200", shared_memory_per_block_optin=card.shared_limit)
torch.cuda.get_device_properties, torch.Tensor.is_cuda = lambda _: properties, True


def compile_assignments(function, *arguments, compile=card.compile, grid, **options):
    if "assign" in function.__name__:
        launches.append(options)
        compile(function, *arguments, grid=grid, **options)


card.compile = compile_assignments
x, c = (torch.zeros(1, rows, d, dtype=torch.float16) for rows in (1024, 512))
for provider in FlashKMeans(tile=tile, widest=d), FlashKMeans(widest=d):
    provider.load(x.device)
    provider.assign(x, c)()
    provider.fit(x, c, 1)

tiled, tiled_in_a_fit, heuristic, heuristic_in_a_fit = launches
assert tiled == tiled_in_a_fit == heuristic | tile.config(), launches
assert tiled != heuristic == heuristic_in_a_fit and len(card.compiled) == 2, launches
