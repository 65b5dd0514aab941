"""Compiles linear compression's Triton kernels for the card named in the arguments.

It fails if another batch needs other kernels, or if an unaligned K narrows the loads.
"""

import re
import sys

import compile_only
import torch
from lce_oracles import random_problem

from kernelproof.lce import dispatch, linear_compress
from kernelproof.lce.cuda import forward

architecture = int(sys.argv[1])
card = compile_only.pretend(architecture)
dispatch.on_gpu = lambda tensor: True
forward._suits_hopper = lambda *arguments: False
dtype, m, n = {80: (torch.bfloat16, 433, 8), 89: (torch.float32, 20, 4), 90: (torch.float16, 40, 3)}[architecture]


def kernels_after(b, u, start=0):
    """`start` puts the indices off their alignment."""
    problem = random_problem(b, u, m, 74, 98, n, dtype).trainable()
    out = linear_compress(*problem[:4], torch.zeros(start + b, dtype=torch.int64)[start:])
    out.backward(torch.empty_like(out))
    return len(card.compiled)


shared = kernels_after(10, 3)
assert kernels_after(3, 10) == shared + 1
for sizes in [(1, 1), (16, 1, 1), (32, 16), (333, 17, 3), (16, 400)]:
    assert kernels_after(*sizes) == shared + 1, sizes
assert kernels_after(600, 2) == shared + 2  # a crowd's gradients are summed in other blocks

if n * dtype.itemsize % 16 == 0:
    products = [kernel for kernel in card.compiled.values() if kernel.name.startswith("compress")]
    assert len(products) == 3
    for kernel in products:
        assert "cp.async.cg" in kernel.asm["ptx"], kernel.name  # the form that moves 16 bytes
        assert not re.search(r"cp\.async\.ca|ld\.global\.b(16|32)", kernel.asm["ptx"]), kernel.name
        assert "tf32" not in kernel.asm["ptx"], kernel.name
