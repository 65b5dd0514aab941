"""Compiles the kernels of 04_build_tbe for the card, width and dtype in the arguments. No other size shapes them."""

import os
import sys
from pathlib import Path

import compile_only
import notebook_cells
import torch
import triton
import triton.language as tl

from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.fbtriton.functions import TableList

architecture, width, dtype = int(sys.argv[1]), int(sys.argv[2]), DTYPES[sys.argv[3]]
card = compile_only.pretend(architecture)
os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # as the notebook's import_triton does
names = {"torch": torch, "triton": triton, "tl": tl, "pad": torch.nn.functional.pad, "run_threshold": 256}
for cell in code_cells(Path(__file__).parents[2] / "notebooks" / "04_build_tbe.ipynb"):
    if "@triton.jit" in cell.source:
        notebook_cells.execute(cell.source, names)

tables, state = TableList([(9, width)] * 2, dtype, card.device), TableList([(9,)] * 2, torch.float32, card.device)
indices, offsets = torch.zeros(600, dtype=torch.int64), torch.tensor([0, 300, 600])
gradient = names["pool"](tables, indices, offsets)
for update in names["update"], names["update_split"]:
    update(tables, state, indices, offsets, gradient, 0.1, 0.1)

kernels = {kernel.name: kernel for kernel in card.compiled.values()}
assert set(kernels) == {"pool_bags", "update_rows", "sum_chunks", "update_split_rows"}
assert width % 8 or all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels.values())  # 16 bytes at a time
