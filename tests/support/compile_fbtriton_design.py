"""Compiles FBTriton's design for the card and width in the arguments. Fails on a needless recompile."""

import sys

import compile_only
import torch

from kernelproof.studies.fbtriton.design.module import LARGE_BATCH, MOST_TABLES, PublishedEmbeddingBag

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}  # any further arguments

architecture, dim, weighted = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "weighted"
card = compile_only.pretend(architecture)
card.allowed_spills["pool_by_histogram"] = 1024  # as in the release, one warp holds the whole table


def kernels_after(tables, batch, lookups, skipped=0, **options):
    module = PublishedEmbeddingBag(tables, lr=1, eps=0.1, device=card.device, **options)
    indices = torch.zeros(skipped + lookups, dtype=torch.int64)[skipped:]
    offsets = torch.zeros(skipped + len(tables) * batch + 1, dtype=torch.int64)[skipped:]
    module(indices, offsets, torch.ones(skipped + lookups)[skipped:] if weighted else None).sum().backward()
    return len(card.compiled)


first = kernels_after([(1000, dim), (7, 4), (50, dim)], 5, 999, bags=[1, 1, 64])
assert kernels_after([(1, dim)], 1, 1, threshold=1) == first
assert kernels_after([(16, dim)] * 16, 16, 16_384, threshold=32, sort_in_forward=True) == first
assert kernels_after([(9, dim - 4)] * 3, 40_000, 3000, skipped=1) == first

histograms = [kernel for kernel in card.compiled.values() if kernel.name == "pool_by_histogram"]
has_histogram = not weighted and 64 <= dim <= 128
assert [("mma" in kernel.asm["ptx"]) for kernel in histograms] == [architecture >= 80] * has_histogram

for tables, batch in ([(1, dim)] * MOST_TABLES, 1), ([(1, dim)], LARGE_BATCH):
    kernels_after(tables, batch, 3)

for dtype in map(DTYPES.get, sys.argv[4:]):
    assert len(card.compiled) < kernels_after([(50, dim)], 5, 999, bags=[64], dtype=dtype, threshold=3, chunk=3)
