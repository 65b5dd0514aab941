"""Takes linear compression's launchers through the card and the case in the arguments, forward and backward.

It fails if a launch does not fit, if another batch needs other Triton kernels, or if an unaligned K narrows the loads.
"""

import re
import sys
import warnings
from itertools import product

import compile_only
import torch
from compile_only import untouched
from lce_oracles import Problem
from resource_usage import ptx_and_log

from kernelproof.lce import dispatch, linear_compress
from kernelproof.lce.cuda import mma, mma_backward, mma_tiles

CASES = {  # the dtype, M and N
    "usual": (torch.float16, 433, 8),
    "odd": (torch.bfloat16, 65, 257),
    "fp32": (torch.float32, 65, 4),
    "narrow": (torch.bfloat16, 433, 4),
}
TRITON_PRODUCTS = "compress_users", "compress_candidates", "feature_gradients", "weight_gradients"

card, case = compile_only.pretend(int(sys.argv[1])), sys.argv[2]
card.tensor_map = lambda *arguments: bytes(128)
if case in ("fp32", "narrow"):  # up to eight registers, on cards that change with Triton's version
    card.allowed_spills = dict.fromkeys(TRITON_PRODUCTS, 32)
if case == "fp32":  # outside the loops, and the price of a third program on each SM
    card.allowed_spills["compress_candidates"] = 96
if case in ("odd", "tiles"):  # the largest mma.sync tiles, where single values wait in registers beside the sums
    card.allowed_spills = {"weight_gradients": 16, "multiply": 32 * (card.architecture in (80, 100))}
    if torch.version.cuda == "13.2" and card.architecture == 120:  # that NVRTC, which torch brings, spills more there
        card.allowed_spills["weight_gradients"] = 72
dispatch.on_gpu = lambda tensor: True
warnings.filterwarnings("ignore", "linear_compress uses its slower")


def kernels_after(b, u, start=0):
    """How many of Triton's there are by then. `start` puts the indices off their alignment."""
    dtype, m, n = CASES[case]
    floats = (untouched(shape, dtype) for shape in [(m, 74), (m, 98), (u, 74, n), (b, 98, n)])
    problem = Problem(*floats, torch.zeros(start + b, dtype=torch.int64)[start:]).trainable()
    out = linear_compress(*problem)
    torch.autograd.grad(out, problem[:4], untouched(tuple(out.shape), dtype))
    return len(card.compiled)


def check_batches():
    shared = kernels_after(10, 3)
    both = kernels_after(3, 10)
    assert both <= shared + 1
    for sizes in [(1, 1), (16, 1, 1), (32, 16), (33, 17, 3), (16, 400)]:
        assert kernels_after(*sizes) == both, sizes
    many = 2**17 // CASES[case][2] + 1
    assert kernels_after(many, 2) <= both + 2  # large tiles, and a crowd's gradients are summed in other blocks
    assert kernels_after(many, many // 2 + 1) <= both + 3


def check_loads():
    """What Triton compiled loads 16 bytes at a time and rounds nothing to TF32, and the rest uses the tensor cores."""
    for kernel in card.compiled.values():
        if kernel.name.startswith("compress") and case != "narrow":
            assert "tf32" not in kernel.asm["ptx"], kernel.name
        if kernel.name.startswith("compress") and case in ("usual", "fp32"):
            assert ("cp.async.cg" in kernel.asm["ptx"]) == (card.architecture >= 80), kernel.name
            assert not re.search(r"cp\.async\.ca|ld\.global\.b(16|32)", kernel.asm["ptx"]), kernel.name
    if case == "usual" and card.architecture not in (90, 100):
        products = [program for program in card.programs if "TURING" in program.constants]
        assert len({program.path for program in products}) == 1 + (card.architecture == 75)
        for program in products:
            assert "mma.sync" in ptx_and_log(program.source(), card.architecture)[0]


def check_tiles():
    """The tallest of each shape, which needs the most registers, and the flattest."""
    limits = mma_tiles.Limits.of(card)
    tiles = {tile for m in range(32, 257, 32) for tile in mma_tiles.tiles_for(m, limits)}
    tallest = {tile._replace(warp_blocks=0, stages=0): tile for tile in sorted(tiles)}
    kinds = torch.float16, torch.int64
    for tile, job, aligned in product([*tallest.values(), min(tiles)], mma_tiles.Job, (True, False)):
        program = mma_tiles.program(tile, job, *kinds, aligned, limits.turing)
        card.launch(program, "multiply", 1, mma_tiles.THREADS, shared_bytes=tile.shared_bytes)
    for n in 8, 9:
        features = untouched((1, 1, n), torch.float16).expand(mma.MAX_COUNT // 2, -1, -1)
        mma_backward.weight_gradient(features, features, untouched(len(features), torch.int64), 1, 10**6, card)


if case == "tiles":
    check_tiles()
else:
    check_batches()
    check_loads()
