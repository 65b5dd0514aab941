"""Launches Triton kernels that ask too much of a card, and fails unless each is caught."""

import compile_only
import pytest
import torch
import triton
import triton.language as tl
from card_limits import DoesNotFit

from kernelproof.gpu import card as cards


@triton.jit
def product(x_ptr, depth, SIZE: tl.constexpr):
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for k in range(depth):
        total += tl.dot(tl.load(x_ptr + k * 2**16 + square), tl.load(x_ptr + k * 2**17 + square))
    tl.store(x_ptr + square, total)


@triton.jit
def centre(x_ptr, SIZE: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, SIZE))
    tl.store(x_ptr + tl.arange(0, SIZE), x - tl.sum(x))


x = torch.zeros(16)
card = compile_only.pretend(80)
product[(1,)](x.half(), 9, 64, num_warps=8, num_stages=9)
card = compile_only.pretend(89)
assert cards.card_of(x.device).capability == (8, 9)
with pytest.raises(DoesNotFit, match=r"product on sm_89: .* bytes of shared memory, above 101,376$"):
    product[(1,)](x.half(), 9, 64, num_warps=8, num_stages=9)

centre[(2**31 - 1, 65_535)](x, 2048, num_warps=1)
assert card.launches[-1].usage.registers > 64
with pytest.raises(DoesNotFit, match="65,536 blocks along y"):
    centre[lambda given: (1, 32 * given["SIZE"])](x, 2048, num_warps=1)
with pytest.raises(DoesNotFit, match=r"bytes of spills, above 0$"):
    centre[(1,)](x, 2048, num_warps=1, maxnreg=32)
card.allowed_spills["centre"] = 1024
centre[(1,)](x, 2048, num_warps=1, maxnreg=32)
assert card.launches[-1].usage.spilled > 0
