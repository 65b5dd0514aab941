"""The checks and measurements behind the k-means verdicts: each must be able to say no."""

import subprocess
import sys

import pandas as pd
import pytest
import torch

from kernelproof.lab import Run, style
from kernelproof.lab.bench import timing
from kernelproof.lab.claims import scorecard
from kernelproof.studies.flash_kmeans import assignment, end_to_end, figures, first_result, iteration, oracle, scatter
from kernelproof.studies.flash_kmeans.libraries import Fit, Library
from kernelproof.studies.flash_kmeans.lineup import DESIGN, Lineup
from kernelproof.studies.flash_kmeans.workloads import END_TO_END, SMALL, Case, Shape, generate, parse_shape

CPU = torch.device("cpu")
TINY = Case(Shape(600, 2, 5), "fp32")  # more than FAISS's default of 256 points a centroid

pytestmark = pytest.mark.usefixtures("project", "shown")


def lineup_of(notebook, *names):
    return Lineup(Run(notebook, device="cpu"), names)


def test_wrong_labels_are_counted_and_ties_are_not():
    x, c = torch.tensor([[[0.0], [1.0], [2.0], [2.0], [2.0]]]) + 1e5, torch.tensor([[[0.0], [2.0]]]) + 1e5
    check = oracle.LabelCheck(x, c)
    assert check.wrong(torch.tensor([[0, 0, 1, 1, 1]])) == check.wrong(torch.tensor([[0, 1, 1, 1, 1]])) == 0
    assert check.wrong(torch.tensor([[-1, 0, 0, 2, 1]])) == 3


def test_wrong_means_are_noticed():
    x, labels = torch.tensor([[[1.0], [3.0], [8.0]]]), torch.tensor([[0, 0, 2]])
    check = oracle.MeanCheck(x, labels)
    assert check.error(torch.tensor([[[2.0], [99.0], [8.0]]])) == 0
    assert check.error(torch.tensor([[[2.0], [0.0], [8.0001]]])) > 1
    assert check.error(torch.tensor([[[torch.nan], [0.0], [8.0]]])) > 1


def test_our_means_of_fp16_data_are_held_to_fp32(monkeypatch):
    x, start = generate(TINY._replace(dtype="fp16"), CPU, seed=0)
    fit = lineup_of("23_kmeans_end_to_end", style.OURS).libraries[style.OURS].lloyd(x, start)(1)
    assert iteration.FitCheck(x, start).first_iteration(fit) == {"checked": 600, "wrong": 0, "drift": 0}
    monkeypatch.setattr(iteration.kmeans, "update", lambda *_, device: fit.centres.half())
    with pytest.raises(AssertionError, match="roundings off"):
        iteration.FitCheck(x, start)


def test_the_oracles_path_ends_at_an_empty_cluster():
    x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    assert [c.flatten().tolist() for c in oracle.lloyd(x, x[:2], 2)] == [[0, pytest.approx(22 / 3)], [0.5, 10.5]]
    assert oracle.lloyd(x, torch.tensor([[0.0], [99.0]]), 2) == []


@pytest.mark.parametrize("name", [style.OURS, style.FAISS_CPU, style.SCIKIT_LEARN])
def test_every_library_does_the_same_work(name):
    x, start = generate(TINY, CPU, seed=0)
    before = start.clone()
    fit = lineup_of("23_kmeans_end_to_end", name).libraries[name].lloyd(x, start)(3)
    assert fit.iterations == 3
    assert oracle.drift(fit.centres[0], oracle.lloyd(x[0], start[0], 3)[-1]) < 1e-5
    assert torch.equal(start, before)


def test_faiss_on_the_cpu_never_stands_in_for_the_gpu():
    lineup = lineup_of("23_kmeans_end_to_end", style.FAISS_GPU, style.FAISS_CPU)
    assert list(lineup.libraries) == [style.FAISS_CPU]
    x, c = generate(TINY, CPU, seed=0)
    assert oracle.LabelCheck(x, c).wrong(lineup.faiss[style.FAISS_CPU].resident_search(x, c)()) == 0


def test_a_failing_peer_is_left_out_but_a_wrong_label_of_ours_is_fatal():
    def broken(x, c):
        raise RuntimeError("cannot compile /home/someone/kernel.py\nand much more")

    def too_big(x, c):
        raise torch.OutOfMemoryError

    lineup = lineup_of("21_kmeans_assign", style.OURS)
    all_zero = Library(lambda x, c: lambda: torch.zeros(x.shape[:2]))
    lineup.libraries |= {"broken": Library(broken), "big": Library(too_big), "wrong": all_zero}
    samples, checks = assignment.sweep(lineup, {TINY: tuple(lineup.libraries)})
    assert set(samples["contender"]) == {style.OURS, "wrong"}
    assert (checks["wrong"] > 0).tolist() == [False, True]
    assert lineup.reason(TINY, "broken") == f"broken failed with RuntimeError (cannot compile kernel.py) at {TINY}"
    assert lineup.reason(TINY, "big") == f"big ran out of memory at {TINY}"

    lineup.libraries[style.OURS] = all_zero
    with pytest.raises(AssertionError, match="wrong labels"):
        assignment.sweep(lineup, {TINY: (style.OURS,)})


def test_the_slope_leaves_out_what_is_done_once(monkeypatch):
    monkeypatch.setattr(timing, "_host_seconds", lambda call, _: 100 + 3 * call().iterations)
    samples = iteration.slopes({"a b": lambda n: Fit(None, None, n)}, (2, 12), CPU, samples=5)
    assert samples[["contender", "seconds"]].to_numpy().tolist() == [["a b", 3]] * 5
    with pytest.raises(RuntimeError, match="stopped after 4 of 12"):
        iteration.slopes({"early": lambda n: Fit(None, None, min(n, 4))}, (2, 12), CPU)


@pytest.mark.parametrize(("kind", "share"), [(scatter.EVEN, 1 / 4), (scatter.ZIPF, 12 / 25), (scatter.HALF, 1 / 2)])
def test_skew(kind, share):
    sizes = scatter.make_labels(kind, torch.empty(1, 20_000, 1), torch.empty(1, 4, 1), seed=0)[0].bincount()
    assert len(sizes) == 4
    assert sizes.max() / 20_000 == pytest.approx(share, abs=0.015)


def timed(case, times):
    return pd.DataFrame([{**case.columns(), "contender": name, "seconds": s} for name, s in times.items()] * 5)


def test_verdicts_are_about_the_release(project):
    lineup, case = lineup_of("23_kmeans_end_to_end", style.CUML), Case(END_TO_END)
    times = {style.OURS: 0.004, DESIGN: 0.01, style.FLASHLIB: 0.008, style.FAISS_GPU: 1.2, style.FAISS_CPU: 9.0}
    samples = pd.concat([timed(case, times), timed(Case(SMALL), {style.OURS: 2.0, style.FLASHLIB: 1.0})])
    end_to_end.judge(lineup, samples, end_to_end.speedup_map(lineup, samples, [case]), case, "a repacked build")
    lineup.run.save()

    claims = scorecard.claims(project, "cpu-quick").set_index("id")
    faiss = claims.loc["flash_kmeans.speedup_faiss"]
    assert list(faiss[["published design here", "verdict", "ours"]]) == ["120×", "weaker", "300×"]
    assert "a repacked build" in faiss["departures"]
    assert claims.loc["flash_kmeans.speedup_cuml", "reason"] == "cuML needs a GPU"
    assert figures.losses(samples)[["we lose at", "to"]].to_numpy().tolist() == [[str(Case(SMALL)), style.FLASHLIB]]


@pytest.mark.parametrize(("heuristic", "loss"), [(1.02, 0.02), (0.9, 0)])
def test_a_faster_heuristic_loses_nothing(heuristic, loss):
    steady = timed(TINY, {DESIGN: heuristic, first_result.AUTOTUNED: 1.0})
    assert first_result.heuristic_loss(steady).value == pytest.approx(loss)


@pytest.mark.parametrize(("shape", "verdict"), [(first_result.PAPER, "holds"), (SMALL, "not tested")])
def test_the_wait_is_judged_only_at_the_papers_shape(project, shape, verdict):
    lineup, case = lineup_of("24_kmeans_first_result"), Case(shape)
    lineup.run.profile = "full"
    steps = timed(case, {DESIGN: 2.0, first_result.AUTOTUNED: 300.0}).drop_duplicates().assign(step=first_result.FIRST)
    first_result.judge(lineup, case, first_result.FirstCalls(steps, None, False), pd.concat([steps] * 5))
    lineup.run.save()
    assert scorecard.claims(project, "cpu-quick").set_index("id").loc["flash_kmeans.first_result", "verdict"] == verdict


def test_no_library_is_loaded_before_its_import_is_timed():
    program = "import sys, kernelproof.studies.flash_kmeans.fresh_process; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"kernelproof.kmeans", "flash_kmeans", "triton", "cupy"}.intersection(loaded)


@pytest.mark.parametrize("shape", [[8, 4], [8, 4, 5000], [4, 8, 2], [8, 0, 2], [8.5, 4, 2], "big"])
def test_bad_shapes(shape):
    with pytest.raises(ValueError, match=r"^shape: expected"):
        parse_shape(shape)
