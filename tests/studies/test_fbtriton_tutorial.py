"""The kernels in the cells of 04_build_tbe, and the edits that it invites."""

from pathlib import Path
from types import SimpleNamespace

import notebook_cells
import pytest
import torch
from marks import thorough
from triton_scripts import check_compile_script

from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.studies.fbtriton import workloads
from kernelproof.studies.fbtriton.functions import TableList
from kernelproof.studies.fbtriton.providers import LAYERS

triton = pytest.importorskip("triton")

NAME = "04_build_tbe"
CELLS = {cell.id: cell for cell in code_cells(Path(__file__).parents[2] / "notebooks" / f"{NAME}.ipynb")}
PLAIN, POOL, SEGMENTS, SPLIT = (
    f"yours ({name})" for name in ("plain torch", "one launch", "a program per segment", "long segments split")
)
TINY = {"device": None, "tables": 1, "rows": 4, "batch": 2, "bag": 2, "run_threshold": 2}
LR, EPS = 0.5, 0.1


@pytest.fixture(autouse=True)
def no_layers_left():
    yield
    LAYERS.keep_only((), torch.device("cpu"))


def edited(cell, old, new):
    assert CELLS[cell].source.count(old) == 1
    return SimpleNamespace(source=CELLS[cell].source.replace(old, new), metadata={})


def timed(results):
    return {name: set(results.tables[name]["contender"]) for name in ("forward", "update", "samples")}


def assert_all_were_timed(results):
    found = timed(results)
    assert {PLAIN, POOL} <= found["forward"] and {PLAIN, SEGMENTS} <= found["update"]
    assert {PLAIN, SEGMENTS, SPLIT} <= found["samples"]
    assert not results.tables["left_out"]["left out"].astype(str).str.startswith("yours").any()


@pytest.mark.parametrize(
    ("rows", "width", "bags", "dtype"),
    [
        ([3, 1], 5, [[[2, 0, 2, 2, 1], [], [2]], [[0] * 7, [0, 0], []]], torch.float32),
        thorough([2, 9, 4], 130, [[[]], [[8, 8, 8, 0]], [[3] * 14 + [1] * 2]], torch.float16),
        thorough([2], 1, [[[1], [0]]], torch.bfloat16),
    ],
)
def test_awkward_shapes_agree_with_a_loop_over_lookups(kernel_device, rows, width, bags, dtype):
    functional = torch.nn.functional
    names = {"torch": torch, "triton": triton, "tl": triton.language, "run_threshold": 3}
    names |= {"pad": functional.pad, "embedding_bag": functional.embedding_bag}
    for cell in "plain", "one-launch", "segments", "threshold":
        notebook_cells.execute(CELLS[cell].source, names)

    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(count, width, generator=generator).to(dtype).double() for count in rows]
    gradient = torch.randn(len(bags[0]), len(rows), width, generator=generator)
    pooled, sums = torch.zeros_like(gradient, dtype=torch.float64), [torch.zeros_like(table) for table in start]
    for table, of_table in enumerate(bags):
        for sample, bag in enumerate(of_table):
            for row in bag:
                pooled[sample, table] += start[table][row]
                sums[table][row] += gradient[sample, table]
    squares = 1 + torch.cat(sums).square().mean(1)
    updated = torch.cat(start) - LR * torch.cat(sums) / (squares.sqrt() + EPS)[:, None]

    flat = [bag for of_table in bags for bag in of_table]
    indices = torch.tensor([row for bag in flat for row in bag], device=kernel_device)
    offsets = torch.tensor([0, *map(len, flat)], device=kernel_device).cumsum(0)
    tables = TableList([(count, width) for count in rows], dtype, kernel_device)
    state = TableList([(count,) for count in rows], torch.float32, kernel_device)
    for update in "plain_update", "update", "update_split":
        tables.stacked.copy_(torch.cat(start))
        state.flat.fill_(1)
        output = names["pool"](tables, indices, offsets)
        names[update](tables, state, indices, offsets, gradient.flatten(1).to(kernel_device), LR, EPS)
        torch.testing.assert_close(output.cpu(), pooled.flatten(1).float())
        torch.testing.assert_close(state.flat.cpu(), squares.float())
        torch.testing.assert_close(tables.stacked.cpu(), updated.to(dtype))


def test_a_wrong_edit_replaces_the_right_result_and_is_not_timed(run_cells, shown):
    def then_a_wrong_edit(cells):
        yield from cells[:-1]
        yield edited("one-launch", "range(begin, end, GATHER)", "range(begin + 1, end, GATHER)")
        yield from (CELLS["one-launch-check"], cells[-1])

    found = timed(run_cells(NAME, order=then_a_wrong_edit, **TINY))
    assert PLAIN in found["forward"] and POOL not in found["forward"]
    assert {SEGMENTS, SPLIT} <= found["samples"]
    assert any("failed its check" in item for item in shown if isinstance(item, str))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cell", "old", "new", "works"),
    [
        ("one-launch", "GATHER: tl.constexpr = 4", "GATHER: tl.constexpr = 1", True),
        ("one-launch", "GATHER: tl.constexpr = 4", "GATHER: tl.constexpr = 8", True),
        ("one-launch", '"num_warps": 1', '"num_warps": 4', True),
        ("segments", "keys.unique_consecutive(return_counts=True)", "keys, torch.ones_like(order)", False),
        ("threshold", "run_threshold or run.pick(cpu=8, quick=256, full=256)", "2", True),
        ("threshold", "run_threshold or run.pick(cpu=8, quick=256, full=256)", "4096", True),
        ("parameters", "width: int = None", "width = 8", True),
    ],
)
def test_the_changes_to_try(run_cells, cell, old, new, works):
    change = edited(cell, old, new)
    change.metadata = CELLS[cell].metadata
    results = run_cells(NAME, order=lambda cells: [change if c.id == cell else c for c in cells], device=None)
    if works:
        assert_all_were_timed(results)
    else:
        samples = results.tables["samples"]
        assert len(samples) and not samples["contender"].isin([SEGMENTS, SPLIT]).any()  # not even on runs of 1
        assert SEGMENTS not in timed(results)["update"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the limit is the interpreter's")
def test_the_interpreter_refuses_a_large_workload(run_cells):
    with pytest.raises(ValueError, match=r"^batch: without a GPU"):
        run_cells(NAME, batch=8192)


@pytest.mark.parametrize(
    ("architecture", "width", "dtype"),
    [
        (90, workloads.TUTORIAL.widths[0], "fp16"),
        thorough(80, workloads.TUTORIAL.widths[0], "fp16"),
        thorough(89, workloads.TUTORIAL.widths[0], "fp16"),
        *(thorough(architecture, workloads.TUTORIAL.widths[0], "fp16") for architecture in (75, 86, 100, 120)),
        thorough(75, workloads.TUTORIAL.widths[0], "bf16"),
        thorough(80, 1, "bf16"),
        thorough(89, 1024, "fp32"),
    ],
)
def test_the_kernels_compile(architecture, width, dtype):
    check_compile_script("compile_build_tbe.py", architecture, width, dtype)


@pytest.mark.gpu
def test_the_whole_notebook_on_a_gpu(run_cells):
    assert_all_were_timed(run_cells(NAME, device=None, profile="quick"))
