"""Compiles notebook 05's kernel at Meta's shape for one card: as it stands, and with each change that it suggests."""

import contextlib
import io
import sys
from pathlib import Path
from types import SimpleNamespace

import compile_only
import notebook_cells
import torch
import triton
import triton.language as tl

from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.studies.tlx.workloads import Shape, generate

card = compile_only.pretend(int(sys.argv[1]))
triton.knobs.compilation.always_compile = True  # a cached kernel comes without the assembler's log
triton.knobs.nvidia.dump_ptxas_log = True
cells = {cell.id: cell.source for cell in code_cells(Path(__file__).parents[2] / "notebooks/05_build_lce.ipynb")}
run = SimpleNamespace(on_turing=card.architecture == 75)
inputs = generate(Shape(batch=1), torch.device("cpu"))  # the batch is not compiled in


def compiled(changes, padded=True):
    source, names = cells["kernel"], {"torch": torch, "triton": triton, "tl": tl, "run": run}
    for old, new in changes.items():
        assert old in source, old
        source = source.replace(old, new)
    for cell in cells["joined"], cells["padded"], source:
        notebook_cells.execute(cell, names)
    card.compiled.clear()
    with contextlib.redirect_stdout(io.StringIO()) as log:
        names["fused"](*(names["pad"](*inputs) if padded else inputs))
    (kernel,) = card.compiled.values()
    return kernel.asm["ptx"], log.getvalue()


ptx, log = compiled({})
if run.on_turing:  # it fits, which the launch has checked. The suggested changes are about tensor cores
    assert "mma" not in ptx, "Triton now uses tensor cores here, so the notebook's smaller tile and its note can go"
    sys.exit()
assert {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(card.architecture, "mma.sync") in ptx
assert "st.global.v4" in ptx and "cp.async.cg" in ptx and "cp.async.ca" not in ptx, "only 16 bytes at a time"
assert " 0 bytes spill stores" in log, log
assert " 0 bytes spill stores" in compiled({"128, 128, 64": "128, 256, 64", "num_warps=4": "num_warps=8"})[1]
assert "cp.async" not in compiled({"num_stages=3": "num_stages=1"})[0]
card.allowed_spills["multiply_and_add_user"] = 64  # this change is suggested because it is slower
assert "cp.async.ca" in compiled({}, padded=False)[0], "without padding, the loads are narrower"
