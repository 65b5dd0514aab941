"""The k-means notebooks' GPU branches, at their real shapes, on a made-up card that only counts bytes."""

import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelproof.lab import Run, Suite, style
from kernelproof.lab.bench import host, sizing
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.claims.comparisons import comparison_row
from kernelproof.lab.project import Project
from kernelproof.lab.results import load_results
from kernelproof.studies import hardware
from kernelproof.studies.flash_kmeans.experiments import assignment, first_result, iteration, out_of_core, tutorial
from kernelproof.studies.flash_kmeans.providers import (
    CuVS,
    FaissCpu,
    FastPytorchKMeans,
    FlashKMeans,
    Materialised,
    MaterialisedInRelease,
    MaterialisedOnce,
    Ours,
)
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, END_TO_END, KI, MI, Case

RECORDED = Path(__file__).parents[2] / "data/results/reference-h200"
ASSIGNS, UPDATES, ITERATES = "21_kmeans_assign", "22_kmeans_update", "23_kmeans_end_to_end"
H100, FIFTEEN, SEVEN = 84e9, 15e9, 7e9  # bytes free


class Peak(TorchDispatchMode):
    """The most bytes that new tensors hold at once."""

    held = most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = not any(each.alias_info for each in function._schema.returns)
        for storage in [result.untyped_storage()] if is_new and isinstance(result, torch.Tensor) else []:
            self.held += storage.nbytes()
            self.most = max(self.most, self.held)
            weakref.finalize(storage, self.free, storage.nbytes())
        return result

    def free(self, size):
        self.held -= size


def counted(case, call):
    """The bytes that `call(x, c)` takes beyond its inputs, on tensors without data."""
    n, k, d, batch = case.shape
    x, c = (torch.empty(batch, rows, d, dtype=torch.float16, device="meta") for rows in (n, k))
    with Peak() as peak:
        call(x, c)
    return peak.most


def test_the_estimate_of_the_textbook_formula_is_what_it_allocates_and_what_was_recorded():
    case, checks = Case(ASSIGN), load_results(RECORDED / ASSIGNS).tables["checks"].set_index("contender")
    taken = counted(case, lambda x, c: Materialised().assign(x, c)())
    assert taken == pytest.approx(checks["peak_bytes"][style.MATERIALISED], rel=1e-3)
    assert assignment.least_bytes(case) == pytest.approx(case.input_bytes + taken + 2**28, rel=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_the_estimate_of_fast_pytorch_kmeans_is_just_below_what_it_allocates(monkeypatch):
    pytest.importorskip("fast_pytorch_kmeans")
    (peer := FastPytorchKMeans()).load(torch.device("cpu"))
    monkeypatch.setattr("fast_pytorch_kmeans.kmeans.find_optimal_splits", lambda *_, **__: 8)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: False)  # it never converges
    taken = Case(END_TO_END).input_bytes + counted(Case(END_TO_END), lambda x, c: peer.fit(x, c, 2))
    assert 0.98 * taken < iteration.least_bytes(peer.name, Case(END_TO_END)) <= taken


def needs(name, case):
    """Beyond the points: rounded up from the recorded peaks, so always above the estimates, as on a real card."""
    n, k, d, batch = case.shape
    matrices = {style.MATERIALISED: 3.05, MaterialisedOnce.name: 1.05, style.FAST_PYTORCH: 3}
    others = {MaterialisedInRelease.name: 3 * 4 * batch * min(n, 32 * KI) * k, CuVS.name: 5 * n * d}
    return 5e8 + 41 * batch * n + matrices.get(name, 0) * case.matrix_bytes + others.get(name, 0)


@pytest.fixture
def with_free(project, shown, monkeypatch):
    """Makes every run one on a GPU with so many bytes free, where each provider loads and nothing is computed."""
    start, ceilings = Run.__init__, load_results(RECORDED / ASSIGNS).tables["ceilings"]

    def on_a_gpu(run, *arguments, **options):
        start(run, *arguments, **options)
        run.on_gpu, run.machine["gpu"] = True, load_results(RECORDED / ASSIGNS).manifest["gpu"]

    def stored_ceilings(run):
        run.add_table("ceilings", ceilings)
        return hardware.stored_ceilings(run.results())

    def allocate(size):
        if size > sizing.room(None):
            raise torch.OutOfMemoryError
        return True

    def measure(suite, make, providers, timed, options):
        case = make.args[0]
        allocate(case.input_bytes)
        names = [p.name for p in providers]
        names = [name for name in names if suite.attempt(name, case, allocate, case.input_bytes + needs(name, case))]
        names += [assignment.PRODUCT] * (make.func is assignment.Traffic and bool(names))
        ones = "checked wrong drift error largest_share peak_bytes seconds search_seconds gb_per_second inertia_a_point"
        rows = pd.DataFrame([case.columns() | {"contender": name} | dict.fromkeys(ones.split(), 1) for name in names])
        return Measurements(join([rows.assign(sample=0)]), rows)

    monkeypatch.setattr(Run, "__init__", on_a_gpu)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(hardware, "ceilings", stored_ceilings)
    monkeypatch.setattr(Suite, "load", lambda suite, provider: suite.providers.update({provider.name: provider}))
    monkeypatch.setattr(Suite, "_measure", measure)
    monkeypatch.setattr(sizing, "reclaim", lambda _: None)
    return lambda free: monkeypatch.setattr(sizing, "room", lambda _: free)


@pytest.fixture
def on_card(with_free, run_cells):
    def without_the_example_or_figures(cells):
        for cell in cells:
            cell.source = "\n".join(line for line in cell.source.splitlines() if not line.startswith("run.figure("))
        return [cell for cell in cells if "example.generate" not in cell.source]

    def run(notebook, free, profile="full", **parameters):
        with_free(free)
        return run_cells(notebook, without_the_example_or_figures, profile=profile, **parameters)

    return run


def findings(results):
    return {claim.partition(".")[2]: finding for claim, finding in results.manifest["findings"].items()}


@pytest.mark.parametrize(
    ("notebook", "tables"),
    [(ASSIGNS, ["samples", "traffic", "between"]), (UPDATES, ["samples"]), (ITERATES, ["samples", "checks"])],
)
def test_an_80_gb_card_gets_the_recorded_workloads(on_card, notebook, tables):
    results, recorded = on_card(notebook, H100), load_results(RECORDED / notebook)
    for table in tables:
        found, expected = (each.tables[table][["case", "contender"]].drop_duplicates() for each in (results, recorded))
        assert list(found["case"].unique()) == list(expected["case"].unique())
        assert sorted(found.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())
    assert "to fit" not in str(results.manifest)


@pytest.mark.parametrize(
    ("notebook", "free", "profile", "shrunk"),
    [
        (ASSIGNS, FIFTEEN, "full", {"assign_speedup": "N is 256K, not 1M"}),
        (ASSIGNS, SEVEN, "lean", {"assign_speedup": "N is 96K, not 1M", "matrix_traffic": "the batch is 12, not 32"}),
        (UPDATES, FIFTEEN, "full", {}),
        (UPDATES, SEVEN, "full", dict.fromkeys(["atomic_skewed", "update_speedup"], "N is 16M, not 32M")),
        (ITERATES, FIFTEEN, "full", {"speedup_baseline": "the largest N at K = 1,024 is 2M, not 8M"}),
        (ITERATES, SEVEN, "lean", {"speedup_baseline": "the largest N at K = 1,024 is 768K, not 2M"}),
        (
            ITERATES,
            SEVEN,
            "full",
            {
                "speedup_baseline": "the largest N at K = 1,024 is 768K, not 8M",
                "speedup_cuml": "the largest N at K = 1,024 is 6M, not 8M",
            },
        ),
    ],
)
def test_no_claim_is_lost_to_memory_and_each_says_what_shrank(on_card, notebook, free, profile, shrunk):
    found = findings(on_card(notebook, free, profile))
    assert all(finding["design"] for finding in found.values())
    notes = [(claim, note) for claim, finding in found.items() for note in finding["departures"] if "to fit" in note]
    assert [(claim, note.partition(", to fit")[0]) for claim, note in sorted(notes)] == sorted(shrunk.items())


def test_a_verdict_without_its_slowest_baseline_says_so(on_card):
    finding = findings(on_card(ASSIGNS, FIFTEEN, shape=list(ASSIGN[:3])))["assign_speedup"]
    assert finding["departures"][0] == f"{style.MATERIALISED} ran out of memory at {Case(ASSIGN)}"


def test_the_kernels_keep_the_papers_shape_when_the_baselines_cannot(on_card):
    samples = on_card(ASSIGNS, SEVEN).tables["samples"].query("dtype == 'fp16' and data == 'Gaussian'")
    assert set(samples.query("contender == @style.FLASHLIB")["n"]) == {96 * KI, MI}
    assert set(samples.query("contender == @style.MATERIALISED")["n"]) == {96 * KI}


@pytest.mark.parametrize(
    ("notebook", "claim", "given"),
    [
        (UPDATES, "update_speedup", {"shape": [32 * MI, 4096, 128]}),
        (ITERATES, "speedup_baseline", {"shape": [8 * MI, 1024, 128]}),
        (ITERATES, "speedup_baseline", {"map_points": [8 * MI], "map_clusters": [1024]}),
    ],
)
def test_a_size_that_the_reader_gave_is_never_shrunk(on_card, shown, notebook, claim, given):
    results = on_card(notebook, SEVEN, **given)
    finding = findings(results)[claim]
    assert not finding["design"] and "ran out of memory" in finding["reason"]
    assert "to fit" not in str(results.manifest)
    assert any("<pre" in str(each) and "ran out of memory" in each for each in shown)


@pytest.mark.parametrize(("free", "n"), [(H100, MI), (FIFTEEN, 768 * KI), (SEVEN, 256 * KI)])
def test_the_tutorial_has_room_for_its_distance_matrix(with_free, free, n):
    with_free(free)
    case = tutorial.set_up(run := Run("03_build_kmeans", device="cpu", profile="full")).case
    assert case.shape == ASSIGN._replace(n=n) and bool(run.departures) == (n < MI)


@pytest.mark.parametrize(
    ("card", "host_free", "rows"),
    [(H100, 120e9, 4 * MI), (SEVEN, 9e9, 4 * MI), (SEVEN, 5e9, 2 * MI), (5e9, 9e9, 3 * MI)],
)
def test_out_of_core_follows_the_host_and_the_card(with_free, monkeypatch, card, host_free, rows):
    with_free(card)
    monkeypatch.setattr(out_of_core, "host_bytes", lambda: int(host_free))
    budget = out_of_core.Budget(run := Run("25_kmeans_out_of_core", device="cpu", profile="full"), None)
    assert budget.pilot_rows == rows and budget.race_clusters == [32_768, 16_384]
    assert [note.partition(", to fit")[0] for note in run.departures] == [
        f"a whole call's N is {rows // MI}M, not 4M"
    ] * (rows < 4 * MI)


@pytest.mark.parametrize(("capability", "clusters"), [("8.9", [32_768, 16_384]), ("7.5", [4096])])
def test_lean_judges_out_of_core_at_each_claims_own_k_or_not_at_all(with_free, monkeypatch, capability, clusters):
    with_free(SEVEN)
    monkeypatch.setattr(out_of_core, "host_bytes", lambda: 12 * 10**9)
    run = Run("25_kmeans_out_of_core", device="cpu", profile="lean")
    run.machine["gpu"]["capability"] = capability
    budget = out_of_core.Budget(run, None)
    assert (budget.pilot_rows, budget.race_clusters) == (2 * MI, clusters)
    cases = {k: budget.case(2 * MI, k) for k in clusters}
    race = pd.DataFrame(
        case.columns() | {"contender": name, "seconds": seconds}
        for k, case in cases.items()
        for name, seconds in [(FlashKMeans.name, 1), (style.FASTKMEANS, k / 1024)] * 3
    )
    out_of_core.judge(Suite(run, [FlashKMeans()]), race, race[:0], {k: [case] for k, case in cases.items()})
    found = findings(run.results()).values()
    if capability == "7.5":
        assert all(
            not each["design"] and "--profile full --only kmeans_out_of_core" in each["reason"] for each in found
        )
    else:
        assert [each["design"]["value"] for each in found] == [32, 16]


def test_lean_compares_wide_points_and_fp32(on_card):
    tables = on_card(ASSIGNS, SEVEN, "lean").tables
    assert set(tables["between"]["d"]) == {3, 768}
    assert set(tables["samples"].query("contender == @style.FLASHLIB")["dtype"]) == {"fp16", "fp32"}


@pytest.mark.parametrize("facts", [{"emulated": True}, {"emulated": True, "emulated_architecture": True}])
def test_only_an_emulated_architecture_says_that_binaries_ignore_it(on_card, monkeypatch, facts):
    def emulated(run, *arguments, start=Run.__init__, **options):
        start(run, *arguments, **options)
        run.machine["gpu"] |= facts

    monkeypatch.setattr(Run, "__init__", emulated)
    results = on_card(ASSIGNS, SEVEN, "lean")
    compared = [c for c in Project.find().published().comparisons.values() if c.notebook == ASSIGNS]
    notes = [comparison_row(compared[0], results), findings(results)["assign_speedup"]]
    counts = [str(each["departures"]).count("cuBLAS and other binaries keep") for each in notes]
    assert counts == [int("emulated_architecture" in facts)] * 2


def test_first_calls_take_turns_where_their_processes_do_not_fit_together(project, shown, monkeypatch):
    alive, most = set(), []

    class Counted:
        def __init__(self, process):
            alive.add(self)
            most.append(len(alive))

        def __enter__(self):
            return self

        def __exit__(self, *_):
            alive.discard(self)

        def call(self, *_):
            return {"seconds": {"import": 1}, "wrong": 0}

        def join(self):
            pass

    monkeypatch.setattr(first_result, "Worker", Counted)
    monkeypatch.setattr(first_result, "host_bytes", lambda: 120e9)
    suite = Suite(Run("24_kmeans_first_result", device="cpu"), [Ours(name=name) for name in "abcde"])
    for free, together in (H100, 5), (SEVEN, 1):
        most.clear()
        monkeypatch.setattr(sizing, "room", lambda _, free=free: free)
        assert len(first_result.first_calls(suite, Case(ASSIGN)).steps) == 5 and max(most) == together


def test_a_peer_on_the_host_is_left_out_before_it_could_be_killed(monkeypatch):
    x = torch.randn(1, 1000, 8).half()
    assert (FaissCpu().convert(x) == x[0].float().numpy()).all()
    monkeypatch.setattr(host, "host_bytes", lambda: 4 * x.numel())
    with pytest.raises(MemoryError, match="host memory"):
        FaissCpu().convert(x)


def test_a_buffer_that_does_not_fit_is_refused_by_name(project, shown, monkeypatch):
    monkeypatch.setattr(sizing, "room", lambda _: SEVEN)
    run = Run("01_hardware_limits", device="cpu")
    with pytest.raises(ValueError, match=r"mebibytes: 4,096 would run out of memory: it needs 8\.59 GB"):
        hardware.memory(run, 4096)
    with pytest.raises(ValueError, match="side: 32,768 would run out of memory"):
        hardware.arithmetic(run, 32_768)
