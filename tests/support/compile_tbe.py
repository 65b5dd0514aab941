"""Compiles the embedding kernels for the card named in the arguments, and fails if other sizes need other kernels."""

import sys

import compile_only
import torch

from kernelproof.tbe import EmbeddingOptimizer, TableBatchedEmbeddingBag, engine
from kernelproof.tbe.cuda import forward

architecture = int(sys.argv[1])
card = compile_only.pretend(architecture)
engine.has_kernels = lambda device: True
width, integers, weighted, options = {
    80: (6, torch.int32, True, {"dtype": torch.bfloat16, "pooling": "mean", "optimizer": "adam", "weight_decay": 0.1}),
    89: (1024, torch.int64, False, {"pooling": "none", "optimizer": "adagrad", "output_dtype": torch.bfloat16}),
    90: (128, torch.int64, False, {"dtype": torch.float16}),
}[architecture]


def kernels_after(tables, rows, size, length, start=0):
    """`start` puts the inputs off their alignment."""
    module = TableBatchedEmbeddingBag([(rows, width)] * tables, bounds_check="warn", device="cpu", **options)
    bags = tables * size
    indices, offsets = (torch.zeros(start + count, dtype=integers)[start:] for count in (bags * length, bags + 1))
    weights = torch.ones(start + len(indices), requires_grad=True)[start:] if weighted else None
    out = module(indices, offsets, weights)
    optimizer = EmbeddingOptimizer(module)
    out.backward(torch.empty_like(out))
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1, {80: 1, 89: torch.inf, 90: 2}[architecture])
    optimizer.step()
    return len(card.compiled), len(card.programs)


counts = [kernels_after(2, 100, 10, length + 1) for length in forward.POOLING]
first = counts[-1]
assert min(counts[0]) > 0
assert first[0] < counts[0][0] + len(counts), "only forward may depend on the bags' length"
for sizes in [(1, 1, 1, 1), (1, 16, 16, 16), (3, 5000, 333, 2, 1), (16, 17, 1024, 1), (1, 2, 1, 20_001, 3)]:
    assert kernels_after(*sizes) == first, sizes
