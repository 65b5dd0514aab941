"""A short run through every path of the embedding kernels, bad input included, for compute-sanitizer."""

import warnings

import torch
from tbe_oracles import random_bags

from kernelproof.tbe import EmbeddingOptimizer, TableBatchedEmbeddingBag
from kernelproof.tbe.cuda import sort

warnings.filterwarnings("ignore", "TableBatchedEmbeddingBag has skipped")
for tables, size, length, weighted, options in [
    (
        [(3, 8), (5000, 20)],
        sort.ITEMS * sort.MOST_THREADS // 8 + 1,
        9,
        True,
        {"pooling": "mean", "dtype": torch.float16},
    ),
    ([(2, 1030), (70, 3)], 1200, 1, False, {"optimizer": "adam", "sort_in_forward": False}),
    ([(9, 5), (300, 5)], 37, 4, False, {"optimizer": None, "pooling": "none"}),
]:
    module = TableBatchedEmbeddingBag(tables, bounds_check="warn", device="cuda", **options)
    indices, offsets, weights = random_bags([rows for rows, _ in tables], size, length, weighted, device="cuda")
    indices[0], indices[-1] = -1, tables[-1][0]
    module(indices, offsets, weights.requires_grad_() if weighted else None).sum().backward()
    assert module.bad_lookups == 2
    optimizer = None if module.anchor is None else EmbeddingOptimizer(module)
    for place, offset in [(0, 0), (1, len(indices)), (size, 2**40)]:
        offsets[place] = offset
        for factor in (1, torch.nan):
            module.zero_grad()
            (module(indices, offsets, weights * factor if weighted else None) * factor).sum().backward()
            if optimizer:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
                optimizer.step()
    assert all(table.isfinite().all() for table in module.tables())
