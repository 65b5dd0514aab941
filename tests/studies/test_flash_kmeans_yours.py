"""A reader's functions and vectors in the k-means claim notebooks, whose GPU branches run here on stand-ins."""

import inspect
import re
from types import SimpleNamespace

import notebook_cells
import numpy as np
import pandas as pd
import pytest
import torch
from marks import thorough

from kernelproof import kmeans
from kernelproof.kmeans import budget
from kernelproof.kmeans.inputs.source import ArraySource
from kernelproof.lab import Run, Suite, Unavailable, style
from kernelproof.lab.bench import timing
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans import cold_start, plots, providers, reference, vector_sets
from kernelproof.studies.flash_kmeans.experiments import first_result, iteration, out_of_core, update
from kernelproof.studies.flash_kmeans.experiments.assignment import Assign
from kernelproof.studies.flash_kmeans.providers import FlashKMeans, Ours
from kernelproof.studies.flash_kmeans.workloads import CLUSTERED, GAUSSIAN, OFFSET, Case, Shape

CPU, MINE = torch.device("cpu"), f"{style.YOURS} (mine)"
CASE = Case(Shape(500, 20, 8), "fp32")

pytestmark = pytest.mark.usefixtures("project", "shown")


def my_assign(x, centroids):
    return (x.square().sum(1, keepdim=True) + centroids.square().sum(1) - 2 * x @ centroids.T).clamp(min=0).argmin(1)


def my_update(x, labels, centroids):
    sums = torch.zeros_like(centroids, dtype=torch.float32).index_add_(0, labels, x.float())
    sizes = labels.bincount(minlength=len(centroids))[:, None]
    return torch.where(sizes > 0, sums / sizes, centroids).to(x.dtype)


def my_fit(x, centroids, iterations):
    for _ in range(iterations):
        centroids = my_update(x, labels := my_assign(x, centroids), centroids)
    return centroids, labels


@pytest.mark.parametrize("data", [GAUSSIAN, OFFSET, CLUSTERED])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_rounding_explains_the_plain_formulas_in_every_dtype(dtype, data):
    for d in 1, 3, 64 if (dtype, data) != ("fp16", OFFSET) else 2:
        (x,), (c,) = Case(Shape(2000, 64, d), dtype, data).generate(CPU, 1)
        labels = my_assign(x, c)
        assert reference.LabelCheck(x[None], c[None], every_row=True).beyond_rounding(labels[None]) == 0
        assert reference.means_beyond_rounding(x, labels, my_update(x, labels, c)) == 0


def test_rounding_to_a_narrower_type_is_not_explained():
    (x,), (c,) = Case(Shape(4000, 64, 3), "fp16").generate(CPU, 1)
    check, labels = reference.LabelCheck(x[None], c[None], every_row=True), my_assign(x, c)
    assert check.wrong(labels[None]) > 0 and check.beyond_rounding(my_assign(x.bfloat16(), c.bfloat16())[None]) > 0
    assert reference.means_beyond_rounding(x, labels, my_update(x, labels, c).bfloat16()) > 0


def test_checked_labels_are_not_left_for_the_next_function_to_find():
    buffer, suite = torch.empty(500, dtype=torch.int64), Suite(Run("21_kmeans_assign", device="cpu"), [Ours()])
    suite.add("mine", assign=lambda x, c: buffer.copy_(my_assign(x, c)))
    suite.add("idle", assign=lambda x, c: buffer)  # as `torch.empty` does when the allocator reuses a block
    assert set(suite.measure(Assign, [CASE], samples=1).samples["contender"]) == {style.OURS, MINE}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "shape", [(64, 2, 1), (10_000, 312, 128), (200_000, 6250, 768), (10**6, 31_250, 128), (2**22, 32_768, 128)], ids=str
)
def test_ours_streams_however_few_the_points(monkeypatch, shape, device):
    n, k, d = shape
    x, start, options = (
        torch.zeros(1, d).half().expand(n, d),
        SimpleNamespace(shape=(k, d), device=torch.device(device)),
        {},
    )
    monkeypatch.setattr(budget, "free_memory", lambda _: 80e9)
    monkeypatch.setattr(kmeans, "KMeans", lambda *_, **given: options.update(given))
    Ours().stream(x, start, 0)
    plan = budget.plan(ArraySource(x), start.device, options["memory_limit"], budget.Work(k))
    assert not plan.resident and plan[1] >= n // 1000


def one_wrong(x, centroids):
    return torch.cat([my_assign(x[:-1], centroids), my_assign(-x[-1:], centroids)])


@pytest.mark.parametrize(
    ("benchmark", "function", "reason"),
    [
        (Assign, one_wrong, "1 of 500 labels are wrong by more than rounding"),
        (Assign, lambda x, c: my_assign(x, c)[None], r"expected labels, .* got torch.int64 \[1, 500\]"),
        (update.Update, lambda x, labels, c: my_update(x[1:], labels[1:], c), "1 of 20 centroids miss"),
        (update.Update, lambda x, labels, c: None, "expected centroids, .* got NoneType"),
        (iteration.Iteration, lambda x, c, _: my_fit(x, c, 1), "in iteration 2, .* labels are wrong"),
        (iteration.Iteration, lambda x, c, n: my_fit(x, c, min(n, 2)), "after 4 iterations as after 2"),
        (iteration.Iteration, lambda *given: my_fit(*given)[0], "expected a pair"),
        (out_of_core.Streamed, lambda x, c, _: (c, my_assign(x, c)), "in iteration 1, .* miss their means"),
    ],
)
def test_a_wrong_function_is_not_timed(benchmark, function, reason):
    suite = Suite(Run("21_kmeans_assign", device="cpu"), [Ours()])
    suite.add("mine", **{benchmark.operation: function})
    case = update.Labelled.of(CASE, update.EVEN) if benchmark is update.Update else CASE
    assert set(suite.measure(benchmark, [case], samples=1, warmup=0).samples["contender"]) == {style.OURS}
    assert re.search(reason, suite.reason(case, MINE))


def test_a_function_cannot_change_the_others_inputs():
    benchmark = update.Update(update.Labelled.of(CASE, update.EVEN), CPU, 0)
    inputs = benchmark.x, benchmark.labels, benchmark.start
    yours = Ours.from_functions(MINE, update=lambda *given: [each.zero_() for each in given][2])
    benchmark.prepare(yours)()
    assert all(each.any() for each in inputs)


@pytest.mark.thorough
def test_a_kernel_from_a_cell_is_started_cold(kernel_device):
    cell = """
import torch, triton, triton.language as tl
@triton.jit
def kernel(x_ptr, c_ptr, labels_ptr):
    distances = tl.abs(tl.load(x_ptr + tl.program_id(0)) - tl.load(c_ptr + tl.arange(0, 4)))
    tl.store(labels_ptr + tl.program_id(0), tl.argmin(distances, 0) * SCALE)
def assign(x, c):
    kernel[(len(x),)](x, c, labels := torch.empty(len(x), dtype=torch.int32, device=x.device))
    return labels
"""
    suite = Suite(Run("24_kmeans_first_result", device=kernel_device), [Ours()])
    del suite.providers[Ours.name]
    for name, scale in {"mine": "1", "wrong": "0"}.items():
        notebook_cells.execute(cell.replace("SCALE", scale), namespace := {})
        suite.add(name, assign=namespace["assign"])
    steps = first_result.first_calls(suite, case := Case(Shape(40, 4, 1), "fp32", CLUSTERED)).steps
    assert steps.query("contender == @MINE")["step"].tolist() == [
        cold_start.IMPORT,
        cold_start.FIRST,
        cold_start.OTHER_N,
    ]
    assert "wrong labels" in suite.reason(case, f"{style.YOURS} (wrong)")


def test_a_cold_start_gets_the_files_points(tmp_path, monkeypatch):
    monkeypatch.setattr(cold_start, "_inputs", [])
    torch.save(points := Case(CASE.shape, "bf16", CLUSTERED).generate(CPU, 0), tmp_path / "points.pt")
    cold_start.prepare(*CASE.shape[:3], torch.bfloat16, CPU, 0, tmp_path / "points.pt")
    assert all(map(torch.equal, cold_start._inputs[:2], points))


@pytest.fixture
def as_on_a_gpu(run_cells, monkeypatch, tmp_path):
    """Runs a notebook on a small file. The release and its baselines compute as ours does, on a clock that counts."""
    np.save(file := tmp_path / "mine.npy", np.random.default_rng(0).integers(256, size=(96, 5), dtype=np.uint8))

    def start(run, *arguments, real=Run.__init__, **options):
        real(run, *arguments, **options)
        run.on_gpu, run.machine["gpu"] = True, {"name": "H200"}

    def load(provider, device, importer):
        if not isinstance(provider, Ours | providers.Yours) and type(provider) not in stand_ins:
            raise Unavailable("has no stand-in")

    def seconds(call, arguments):
        return float(getattr(call(*arguments), "iterations", 1))

    stand_ins = FlashKMeans, providers.AtomicScatter, providers.MaterialisedInRelease, providers.FastPytorchKMeans
    stand_ins += providers.FastKMeans, providers.FastKMeansWhole
    for provider in stand_ins:
        for operation in "assign", "update", "fit", "stream":
            monkeypatch.setattr(provider, operation, getattr(Ours, operation))
        monkeypatch.setattr(provider, "_estimator", staticmethod(Ours()._estimator), raising=False)
    monkeypatch.setattr(providers.FastKMeans, "stream_settings", lambda *_: None)
    monkeypatch.setattr(providers.KMeansProvider, "import_and_load", load)
    monkeypatch.setattr(Run, "__init__", start)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(timing, "_host_seconds", seconds)
    limits = [hardware.MATMUL_FP16, hardware.MATMUL_FP32, hardware.MEMORY_READ, hardware.MEMORY_COPY]
    ceilings = pd.DataFrame({"contender": [*limits, hardware.PCIE_PAGEABLE], "median": 1.0})
    monkeypatch.setattr(hardware, "limits", lambda _: ceilings)
    for part in "transfer", "arithmetic", "latency":
        monkeypatch.setattr(hardware, part, lambda _: None)
    monkeypatch.setattr(
        "kernelproof.studies.flash_kmeans.experiments.assignment.with_peak_memory", lambda call, _: (call(), 9)
    )

    functions = "\n".join(map(inspect.getsource, (my_assign, my_update, my_fit)))

    def run(name, joined, **parameters):
        def cells(given):
            for cell in given:
                if joined:
                    cell.source = cell.source.replace("# suite.add", f"import torch\n{functions}\nsuite.add")
                yield cell

        return run_cells(name, order=cells, vectors=[str(file)], profile="full", **parameters)

    return run


@pytest.mark.parametrize(
    ("name", "tables", "judged"),
    [
        thorough("21_kmeans_assign", ["samples", "between", "memory"], ["matrix_traffic", "assign_speedup"]),
        ("22_kmeans_update", ["samples"], ["atomic_skewed", "update_speedup"]),
        thorough("23_kmeans_end_to_end", ["samples", "map"], ["speedup_baseline"]),
        thorough("25_kmeans_out_of_core", ["race", "calls"], ["out_of_core", "out_of_core_400m"]),
    ],
)
def test_a_file_is_judged_and_a_function_changes_no_verdict(as_on_a_gpu, name, tables, judged):
    alone, joined = (as_on_a_gpu(name, joined) for joined in (False, True))
    findings = joined.manifest["findings"]
    assert findings == alone.manifest["findings"]
    assert [key.partition(".")[2] for key, finding in findings.items() if finding["design"]] == judged
    assert all("mine.npy" in findings[f"flash_kmeans.{claim}"]["departures"][0] for claim in judged)
    assert all(MINE in set(joined.tables[table]["contender"]) for table in tables)
    assert all((table["data"] == "mine.npy").all() for table in joined.tables.values() if "data" in table)
    if "map" in tables:
        figure = plots.draw_map(joined)
        assert figure.axes[-1].get_title().startswith(MINE)
        assert "fp32 mine.npy data, d = 5" in figure.get_supxlabel().replace("\n", " ")


@pytest.mark.thorough
def test_exactness_counts_a_functions_labels(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(vector_sets, "fetch_from_hub", lambda *_: None)
    monkeypatch.setattr(vector_sets, "photo", lambda whole=vector_sets.photo: whole()[::8, ::8])
    results = as_on_a_gpu("20_kmeans_exactness", joined=True, rows=256)
    assert results.tables["labels"].query("contender == @MINE")["wrong"].sum() > 0
    assert [finding["design"]["value"] for finding in results.manifest["findings"].values()] == [0, 0]


@pytest.mark.thorough
def test_a_function_is_started_cold_and_timed_beside_a_tile(as_on_a_gpu):
    results = as_on_a_gpu("24_kmeans_first_result", joined=True, tile=[32, 32])
    assert {MINE, f"{MINE}, caches filled"} <= set(results.tables["steps"]["contender"])
    assert set(results.tables["steady"]["contender"]) == {FlashKMeans.name, f"{style.DESIGN}, tile 32 × 32", MINE}
    assert not any("tile" in note for note in results.manifest["departures"])
