"""Takes the embedding launchers through the card and the cases in the arguments, from one lookup to the most allowed.

It fails if a launch does not fit, or if other sizes need other kernels.
"""

import re
import sys

import compile_only
import torch
from compile_only import untouched

from kernelproof.tbe import EmbeddingOptimizer, TableBatchedEmbeddingBag, engine
from kernelproof.tbe.batch import MAX_COUNT, Batch
from kernelproof.tbe.cuda import forward, sort
from kernelproof.tbe.cuda.descriptors import table_structs
from kernelproof.tbe.cuda.finite import FiniteChecker
from kernelproof.tbe.cuda.update import Updater
from kernelproof.tbe.layout import MAX_ROWS, MAX_WIDTH, validate_layout
from kernelproof.tbe.update_rule import Optimizer

# The tables' widths, the indices' type, whether lookups are weighted, the order of the clipped norm, and options.
CASES = {
    "usual": ([128], torch.int64, False, 2, {"dtype": torch.float16}),
    "narrow": (
        [6], torch.int32, True, 1,
        {"dtype": torch.bfloat16, "pooling": "mean", "optimizer": "adam", "weight_decay": 0.1},
    ),
    "unpooled": (
        [1024], torch.int64, False, torch.inf,
        {"pooling": "none", "optimizer": "adagrad", "output_dtype": torch.bfloat16},
    ),
    "extremes": ([1, MAX_WIDTH - 1], torch.int64, True, 2, {"optimizer": "adam"}),
    "mixed": ([16, 256, 512], torch.int32, True, 2, {"dtype": torch.bfloat16, "output_dtype": torch.bfloat16}),
}  # fmt: skip
SGD = Optimizer("sgd")

card = compile_only.pretend(int(sys.argv[1]))
engine.has_kernels = lambda device: True
if card.shared_per_multiprocessor > 100 * 1024:  # a second resident block of the sort leaves each thread 64 registers
    card.allowed_spills["scatter_lookups"] = 64


def kernels_after(case, tables, rows, size, length, start=0):
    """`start` puts the inputs off their alignment."""
    widths, integers, weighted, order, options = CASES[case]
    shapes = [(rows, width) for width in widths] * tables
    module = TableBatchedEmbeddingBag(shapes, bounds_check="warn", device="cpu", **options)
    bags = len(shapes) * size
    indices, offsets = (torch.zeros(start + count, dtype=integers)[start:] for count in (bags * length, bags + 1))
    weights = torch.ones(start + len(indices), requires_grad=True)[start:] if weighted else None
    out = module(indices, offsets, weights)
    optimizer = EmbeddingOptimizer(module)
    out.backward(torch.empty_like(out))
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1, order)
    optimizer.step()
    return len(card.compiled), len(card.programs)


def launch_unallocated(case, tables, rows, n):
    """Below the module, which would fill tables of this size."""
    widths, integers, weighted, _, options = CASES[case]
    layout = validate_layout([(rows, width) for width in widths] * tables, None, options.get("pooling", "sum"))
    features, dtype = len(layout.rows), options.get("dtype", torch.float32)
    size = min(n, MAX_COUNT // max(layout.out_width // layout.unit, features))
    weights = untouched(n, torch.float32) if weighted else None
    batch = Batch(untouched(n, integers), untouched(features * size + 1, integers), weights, size)
    out, stored = untouched(batch.out_shape(layout), torch.float32), [torch.empty(0, dtype=dtype)] * features
    plan, one = sort.Plan(layout, table_structs(layout, stored, [()] * features), card), torch.ones(1)
    errors = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    forward.ForwardLauncher(layout, stored, card).forward(card, batch, out, errors)
    sorter = sort.Sorter(card, plan, batch, threshold=1)
    sorter.gather(card, errors[1])
    sorter.sort(card)
    sorter.encode(card)
    FiniteChecker(layout, card.device).check(card, batch, out, one)
    Updater(plan, card, dtype, SGD).update(card, plan.tables, sorter.segments, out, (one,) * 4, SGD)


tile = sort.tiling_for(card.shared_limit, card.shared_per_multiprocessor).tile
for case in sys.argv[2:]:
    # Adam's state for the widest rows passes the cap on registers that was tuned on Hopper.
    card.allowed_spills["update_long_segments"] = 128 * (case == "extremes" and card.architecture in (90, 100))
    counts = [kernels_after(case, 2, 100, 10, length + 1) for length in forward.POOLING]
    first = counts[-1]
    assert min(counts[0]) > 0
    assert first[0] < counts[0][0] + len(counts), "only forward may depend on the bags' length"
    for sizes in [(1, 1, 1, 1), (1, 16, 16, 16), (3, 2047, 333, 2, 1), (16, 17, 64, 1), (1, 2, 1, 2 * tile + 1, 3)]:
        assert kernels_after(case, *sizes) == first, sizes
    if case == "usual":
        for rows in 2**sort.MAX_BITS, 4**sort.MAX_BITS - 1, MAX_ROWS:
            for tables, n in (1, tile - 1), (1, tile), (5000, 5001), (1, MAX_COUNT), (7, MAX_COUNT):
                launch_unallocated(case, tables, rows, n)

if card.slow_float64:
    for kernel in card.compiled.values():
        assert not re.search(r"(add|mul|fma|div)[.\w]*\.f64", kernel.asm["ptx"]), f"{kernel.name} computes in float64"
