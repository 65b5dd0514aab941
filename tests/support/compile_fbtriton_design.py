"""Compiles FBTriton's design for the card and width in the arguments. Fails on scalar rows or a needless recompile."""

import re
import sys

import compile_only
import torch

from kernelproof.studies.fbtriton.design.module import UPDATE_KERNELS, PublishedEmbeddingBag

architecture, dim, weighted = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "weighted"
card = compile_only.pretend(architecture)


def kernels_after(tables, batch, lookups, skipped=0, **options):
    module = PublishedEmbeddingBag(tables, lr=1, eps=0.1, device=card.device, **options)
    indices = torch.zeros(skipped + lookups, dtype=torch.int64)[skipped:]
    offsets = torch.zeros(skipped + len(tables) * batch + 1, dtype=torch.int64)[skipped:]
    module(indices, offsets, torch.ones(skipped + lookups)[skipped:] if weighted else None).sum().backward()
    return len(card.compiled)


first = kernels_after([(1000, dim), (7, 4)], 5, 999)
assert kernels_after([(1, dim)], 1, 1, threshold=1) == first
assert kernels_after([(16, dim)] * 16, 16, 16_384, threshold=32, sort_in_forward=True) == first
assert kernels_after([(9, dim - 4)] * 3, 40_000, 3000, skipped=1) == first

ptx = {kernel.name: kernel.asm["ptx"] for kernel in card.compiled.values()}
for name in ("pool_bags", *UPDATE_KERNELS):
    assert re.search(r"ld\.global\.v[24]", ptx[name]), name
    assert not re.search(r"(ld|st)\.global\.b16", ptx[name]), name
