"""Compiles 03_build_kmeans' kernels for the card named in the arguments, through the notebook's own launchers."""

import sys
from pathlib import Path

import compile_only
import notebook_cells
import torch
import triton
import triton.language as tl

from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.flash_kmeans.experiments.tutorial import AWKWARD, given_tile
from kernelproof.studies.flash_kmeans.workloads import ASSIGN

card = compile_only.pretend(int(sys.argv[1]))
cells = {"torch": torch, "triton": triton, "tl": tl, "given_tile": given_tile(None, torch.device("cuda"))}
for cell in code_cells(Path(__file__).parents[2] / "notebooks/03_build_kmeans.ipynb"):
    if "@triton.jit" in cell.source:
        notebook_cells.execute(cell.source, cells)

card.allowed_spills["atomic_sums_kernel"] = 8 * (card.architecture == 100)  # ptxas' own trade for a resident block
dtype, others = DTYPES[sys.argv[2]], [*AWKWARD, ASSIGN._replace(d=3), ASSIGN._replace(d=768)]
for n, k, d, _ in [ASSIGN, *(others if "all" in sys.argv else [])]:
    x, centroids = torch.empty(n, d, dtype=dtype), torch.zeros(k, d, dtype=dtype)
    card.compiled.clear()
    # It is written to be read, with one tile for all. The awkward shapes are only checked, and never timed.
    card.allowed_spills["running_argmin_kernel"] = 2048 if (n, k, d, 1) in AWKWARD else 64
    cells["flash_assign"](x, centroids)
    for update in "atomic_update", "sorted_update":
        cells[update](x, torch.zeros(n, dtype=torch.int32), centroids)
    assignment, _, _ = card.compiled.values()
    assert ("mma" in assignment.asm["ptx"]) == (card.architecture >= 80), "Triton has tensor cores from sm_80"
    if d * dtype.itemsize <= 256 and card.architecture not in (75, 100):  # on those, Triton leaves it in the loop
        before_the_loop = assignment.asm["ttgir"].partition("scf.for")[0]
        assert "tt.load" in before_the_loop, "x is loaded again for every tile"
