"""Notebook 05: its own kernel, the reader's edits, and whom the steps are compared with."""

import copy
from pathlib import Path
from types import SimpleNamespace

import notebook_cells
import pytest
import torch
from marks import thorough
from triton_scripts import check_compile_script

from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.lab.style import BASELINE, OURS
from kernelproof.studies.tlx import providers as p
from kernelproof.studies.tlx.experiments import steps

NOTEBOOK = "05_build_lce"
PATH = Path(__file__).parents[2] / "notebooks" / f"{NOTEBOOK}.ipynb"
TINY = [3, 5, 8, 10, 6, 2]
IN_TORCH = ["yours (0 joined)", "yours (1 decomposed)", "yours (2 padded)"]
KERNEL = "yours (3 fused, interpreted)"
IN_PLACE = "per_user.index_select(0, cand_to_user).baddbmm_(w_cand.expand(len(cand), -1, -1), cand)"

triton = pytest.importorskip("triton")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here")


def defined(old="", new=""):
    names = {"torch": torch, "triton": triton, "tl": triton.language, "run": SimpleNamespace(on_turing=False)}
    for cell in code_cells(PATH):
        if cell.id in ("joined", "decomposed", "padded", "kernel"):
            notebook_cells.execute(cell.source.replace(old, new), names)
    return names


def whole_numbers(users, batch, m, n, k_user, k_cand, device):
    """Small enough that every sum is exact in fp16. The users come in any order."""
    generator = torch.Generator().manual_seed(0)
    shapes = (m, k_user), (m, k_cand), (users, k_user, n), (batch, k_cand, n)
    tensors = [torch.randint(-2, 3, shape, generator=generator).to(device, torch.float16) for shape in shapes]
    return *tensors, torch.randint(users, (batch,), generator=generator, dtype=torch.int32).to(device)


def timed(results):
    return list(results.tables["samples"]["contender"].unique())


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1, 1), (3, 4, 129, 13, 7, 65), (2, 2, 5, 257, 64, 8), (2, 2, 256, 128, 9, 128)], ids=str
)
def test_every_step_is_the_definition(kernel_device, sizes):
    names, inputs = defined(), whole_numbers(*sizes, kernel_device)
    w_user, w_cand, user, cand, cand_to_user = (tensor.cpu().long() for tensor in inputs)
    exact = torch.stack([w_user @ user[u] + w_cand @ own for u, own in zip(cand_to_user, cand, strict=True)])
    padded = names["pad"](*inputs)
    assert [tensor.shape[1] - given.shape[1] for tensor, given in zip(padded[:2], inputs, strict=False)] == [
        -sizes[4] % 8,
        -sizes[5] % 8,
    ]
    for step in "joined", "decomposed", "fused":
        for arguments in inputs, padded:
            assert torch.equal(names[step](*arguments).cpu(), exact.half()), step


@pytest.mark.parametrize("architecture", [*map(thorough, [75, 80, 86, 89, 90, 100, 120])])
def test_the_kernel_and_the_suggested_changes_compile(architecture):
    check_compile_script("compile_tlx_notebook.py", architecture)


def test_the_calls_are_counted_and_views_are_not():
    inputs = whole_numbers(2, 3, 5, 7, 11, 13, "cpu")
    out, per_user, weights = 3 * 5 * 7, 2 * 5 * 7, 5 * 13
    of_users = "bmm", (2 * (5 * 11 + 2 * 11 * 7 + per_user), 2 * per_user * 11)
    gather = "index_select", (2 * (per_user + out) + 4 * 3, 0)
    assert steps.traffic(defined()["decomposed"], inputs) == [
        of_users,
        ("bmm", (2 * (weights + 3 * 13 * 7 + out), 2 * out * 13)),
        gather,
        ("add", (2 * 3 * out, 0)),
    ]
    in_place = defined("product(w_cand, cand) + per_user.index_select(0, cand_to_user)", IN_PLACE)["decomposed"]
    assert IN_PLACE in PATH.read_text(encoding="utf-8")
    assert torch.equal(in_place(*inputs), defined()["joined"](*inputs))
    added = "baddbmm", (2 * (weights + 3 * 13 * 7 + 2 * out), 2 * out * 13)
    assert steps.traffic(in_place, inputs) == [of_users, gather, added]


@interpreted
def test_on_a_cpu_every_step_is_checked_and_timed(execute):
    results = execute(NOTEBOOK, lce_shape=[3, 5, 8, 42, 38, 2], user_share=0.1)
    assert timed(results) == list(results.tables["checks"]["contender"]) == [BASELINE, *IN_TORCH, KERNEL, OURS]
    assert "K=10+70" in results.tables["samples"]["case"].iloc[0] and not results.manifest["findings"]
    assert {p.META_PERSISTENT, p.PERSISTENT} <= set(results.tables["left_out"]["left out"])


@interpreted
def test_a_wrong_edit_is_caught_and_its_earlier_time_is_dropped(run_cells, shown):
    def then_edited(cells):
        kernel, timing = (copy.deepcopy(cell) for cell in cells if cell.id in ("kernel", "time-fused"))
        kernel.source = kernel.source.replace("u * M * N", "0")
        return [*cells[:-1], kernel, timing, cells[-1]]

    assert timed(run_cells(NOTEBOOK, order=then_edited, lce_shape=TINY)) == [BASELINE, *IN_TORCH, OURS]
    assert sum("Not timed" in html and "is off by" in html for html in shown) == 1


@pytest.mark.parametrize(
    "wrong",
    [{"user_share": 0.0}, {"user_share": 1.5}, {"lce_shape": [1024, 433, 256, 1178, 866, 70]}, {"authors_code": "?"}],
    ids=str,
)
@interpreted
def test_a_wrong_parameter_is_named_before_anything_is_measured(run_cells, wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}: "):
        run_cells(NOTEBOOK, order=lambda cells: cells[:2], **wrong)


@pytest.mark.gpu
def test_the_whole_notebook_on_a_gpu(run_cells):
    results = run_cells(NOTEBOOK, device=None, lce_shape=[64, 433, 256, 1178, 866, 7], profile="quick")
    rungs = {p.REBUILD_OF.get(name, name) for name in timed(results)}
    assert {BASELINE, *IN_TORCH, "yours (3 fused)", p.FUSED, OURS} <= rungs, results.tables["left_out"]
    assert (p.PERSISTENT in rungs) == (torch.cuda.get_device_capability()[0] == 9)
