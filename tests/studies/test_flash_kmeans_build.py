"""03_build_kmeans: its own kernels against NumPy, and what its checks say to an edit."""

from pathlib import Path
from types import SimpleNamespace

import notebook_cells
import numpy as np
import pytest
import torch
from card_limits import CARDS
from marks import thorough
from triton_scripts import check_compile_script

from kernelproof.lab import Run, Suite, style
from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.studies.flash_kmeans import plots
from kernelproof.studies.flash_kmeans.experiments import tutorial
from kernelproof.studies.flash_kmeans.providers import Ours
from kernelproof.studies.flash_kmeans.workloads import Case, Shape

NOTEBOOK = "03_build_kmeans"
CELLS = code_cells(Path(__file__).parents[2] / "notebooks" / f"{NOTEBOOK}.ipynb")
KERNELS = "\n".join(cell.source for cell in CELLS if cell.source.startswith(("def ", "@triton.jit")))
ASSIGNMENTS, UPDATES = ["distance matrix", "running argmin"], ["atomic sums", "sorted sums"]

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


def kernels(old="", new="", **tile):
    assert old in KERNELS
    namespace = {"torch": torch, "triton": triton, "tl": tl, "given_tile": tile}
    notebook_cells.execute(KERNELS.replace(old, new), namespace)
    return SimpleNamespace(**namespace)


def yours(*names):
    return [f"{style.YOURS} ({name})" for name in names]


@pytest.mark.parametrize(
    ("n", "k", "d", "dtype"),
    [(1, 1, 1, torch.float32), (129, 65, 17, torch.float16), thorough(200, 7, 131, torch.float32)],
)
def test_the_kernels_agree_with_numpy(kernel_device, n, k, d, dtype):
    rng, built = np.random.default_rng(n), kernels()
    x, c = (rng.integers(-3, 4, (rows, d)) for rows in (n, k))  # exact in every type, and with ties
    labels = np.square(x[:, None] - c).sum(2).argmin(1)
    means = [x[labels == cluster].mean(0) if cluster in labels else c[cluster] for cluster in range(k)]
    x, c = (torch.tensor(values, dtype=dtype, device=kernel_device) for values in (x, c))
    found = built.flash_assign(x, c)
    assert found.tolist() == built.matrix_assign(x, c).tolist() == labels.tolist()
    for update in built.atomic_update, built.sorted_update:
        np.testing.assert_allclose(update(x, found, c).cpu(), means, rtol=2**-22)


@pytest.fixture
def timed(project, shown, kernel_device):
    """Whether an edit of one of the notebook's functions is timed, and if not, why."""

    def run(function, *edit, dtype="fp16"):
        suite = Suite(Run(NOTEBOOK, device=kernel_device), [Ours()])
        is_assignment, case = function.endswith("assign"), Case(Shape(128, 64, 16), dtype)  # no tile overhangs it
        suite.add("edit", **{"assign" if is_assignment else "update": getattr(kernels(*edit), function)})
        (tutorial.time_assignments if is_assignment else tutorial.time_updates)(suite, case)
        samples = suite.run.results().tables["samples" if is_assignment else "updates"]
        return yours("edit")[0] in set(samples["contender"]), " ".join(suite.left_out.values())

    return run


@pytest.mark.parametrize(
    ("function", "old", "new", "reason"),
    [
        ("flash_assign", "first + column", "column", "wrong by more than rounding"),
        ("flash_assign", "best_label, mask=points < N", "best_label", "writes outside"),
        ("flash_assign", ', mask=clusters < K, other=float("inf")', "", "outside 0 to 276"),
        thorough("flash_assign", 'other=float("inf")', "other=0.0", "outside 0 to"),
        thorough("flash_assign", " & (dims < D), other", ", other", "wrong by more than rounding"),
        thorough("flash_assign", "range(0, K, BLOCK_K)", "range(0, K - 32, BLOCK_K)", "wrong by more"),
        thorough("flash_assign", "clusters < K, other", "clusters < K - 1, other", "wrong by more"),
        thorough("flash_assign", "tl.trans(c), products)", "tl.trans(c))", "at 70 × 3 × 150"),
        thorough("flash_assign", "- 2 * products", "- 1.9 * products", "wrong by more"),
        ("atomic_update", "labels, 1, mask=points < N", "labels, 1", "miss their means"),
        thorough("atomic_update", "if tl.program_id(1) == 0:  #", "if True:  #", "at 70 × 3 × 150"),
        thorough("sorted_update", "other=NONE", "other=0", "miss their means"),
        thorough("sorted_update", "sorted_labels, order)", "labels, order)", "miss their means"),
    ],
)
def test_a_wrong_edit_is_not_timed(timed, function, old, new, reason):
    was_timed, why = timed(function, old, new)
    assert not was_timed and reason in why


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "edit",
    [
        ("matrix_assign", "", ""),
        ("flash_assign", '"BLOCK_K": 64', '"BLOCK_K": 16'),
        ("flash_assign", '"BLOCK_K": 64', '"BLOCK_K": 128'),
        ("flash_assign", "tl.trans(c), products)", 'tl.trans(c), products, input_precision="ieee")'),
        ("sorted_update", "sorted_labels, order)", "labels, torch.arange(len(x), device=x.device))"),
    ],
)
def test_the_changes_to_try_that_are_right_are_timed(timed, edit, dtype):
    assert timed(*edit, dtype=dtype) == (True, "")


def test_the_notebook_takes_an_edit_and_a_tile(run_cells, shown, monkeypatch):
    monkeypatch.setattr(tutorial, "AWKWARD", [])

    def then_an_edit(cells):
        yield from cells[:-1]
        kernel, check = (cell for cell in cells if "flash_assign" in cell.source)
        kernel.source = kernel.source.replace("return labels", "raise RuntimeError(f'{programs} programs')")
        yield from (kernel, check, cells[-1])

    results = run_cells(NOTEBOOK, order=then_an_edit, shape=[32, 4, 8], tile=[16, 32])
    assert list(results.tables["samples"]["contender"].unique()) == [style.OURS, *yours(ASSIGNMENTS[0])]
    assert list(results.tables["updates"]["contender"].unique()) == [style.OURS, *yours(*UPDATES)]
    assert any("RuntimeError (2 programs)" in str(item) for item in shown)
    assert "interpreter" in plots.draw_built("samples", results).get_supxlabel()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_the_notebook_on_a_gpu(run_cells, dtype):
    tables = run_cells(NOTEBOOK, device=None, profile="quick", dtype=dtype).tables
    assert set(tables["samples"]["contender"]) >= {style.OURS, *yours(*ASSIGNMENTS)}
    assert set(tables["updates"]["contender"]) >= {style.OURS, *yours(*UPDATES)}
    assert not tables["left_out"]["left out"].map(style.is_yours).any()


@pytest.mark.parametrize(("parameter", "value"), [("dtype", "bf16"), ("shape", [10**6, 8, 8])])
def test_what_the_interpreter_cannot_do_is_refused(project, shown, parameter, value):
    with pytest.raises(ValueError, match=f"^{parameter}: Triton's interpreter"):
        tutorial.set_up(Run(NOTEBOOK, device="cpu", **{parameter: value}))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("architecture", CARDS)
def test_the_kernels_compile(architecture, dtype):
    check_compile_script("compile_build_kmeans.py", architecture, dtype, "all")
