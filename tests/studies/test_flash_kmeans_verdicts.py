"""From tables to the k-means verdicts: on times that are made up, and on the recorded ones."""

from pathlib import Path

import pandas as pd
import pytest

from kernelproof.lab import Run, Suite, style
from kernelproof.lab.bench.tidy import losses
from kernelproof.lab.claims import scorecard
from kernelproof.lab.results import load_results
from kernelproof.studies.flash_kmeans import cold_start
from kernelproof.studies.flash_kmeans.experiments import first_result, out_of_core, update
from kernelproof.studies.flash_kmeans.providers import (
    Autotuned,
    CuVS,
    FastKMeansWhole,
    FlashKMeans,
    KMeansProvider,
    MaterialisedInRelease,
    MaterialisedOnce,
)
from kernelproof.studies.flash_kmeans.vector_sets import PAPERS_DATA
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, BATCHED, END_TO_END, MI, SMALL, UPDATE, Case, Shape

DESIGN, CODE = FlashKMeans.name, "authors' code (a stand-in)"
RECORDED = sorted((Path(__file__).parents[2] / "data/results").glob("reference-*/2[0-5]_*"))

pytestmark = pytest.mark.usefixtures("project", "shown")


def timed(case, times):
    return pd.DataFrame([{**case.columns(), "contender": name, "seconds": s} for name, s in times.items()] * 5)


@pytest.fixture
def judged(project, verdict_cell):
    """Runs a notebook's verdict cell, and gives each claim's finding with its verdict."""

    def judge(notebook, *providers, profile="full", **names):
        release = KMeansProvider(DESIGN)
        release.code = CODE
        suite = Suite(run := Run(notebook, device="cpu", profile=profile), [release, *providers])
        verdict_cell(run, suite=suite, **names)
        run.save()
        verdicts, found = scorecard.claims(project, run.label).set_index("id")["verdict"], run.results().manifest
        return {key.partition(".")[2]: f | {"verdict": verdicts[key]} for key, f in found["findings"].items()}

    return judge


def test_exactness_is_read_in_two_ways(judged):
    rows = [(PAPERS_DATA, DESIGN, 100, 0, 100, 90, 0), ("bytes", DESIGN, 50, 41, 10, 5, 0)]
    labels = pd.DataFrame(rows, columns=["case", "contender", "n", "wrong", "in_range", "decided", "beyond_rounding"])
    found = judged("20_kmeans_exactness", labels=labels)
    rounding, strict = found["lloyd_rounding"], found["float64_labels"]
    assert (rounding["verdict"], rounding["out_of"], rounding["code"]) == ("holds", 110, CODE)
    assert rounding["departures"][0].startswith("leaves out 40 points")
    assert (strict["verdict"], strict["design"]["value"], strict["out_of"]) == ("fails", 41, 150)
    assert (
        judged("20_kmeans_exactness", labels=labels.assign(beyond_rounding=1))["lloyd_rounding"]["verdict"] == "fails"
    )


def test_the_assignment_gets_its_slowest_baseline(judged):
    case, nothing = Case(ASSIGN), timed(Case(BATCHED), {}).assign(contender=[])
    times = {
        DESIGN: 1,
        style.OURS: 0.5,
        MaterialisedInRelease.name: 24,
        style.MATERIALISED: 12,
        MaterialisedOnce.name: 4,
    }
    names = {"traffic": nothing, "peaks": nothing, "batched": Case(BATCHED), "standard": style.MATERIALISED}
    found = judged("21_kmeans_assign", samples=timed(case, times), case=case, **names)["assign_speedup"]
    assert (found["design"]["value"], found["ours"]["value"], found["span"]) == (24, 48, [4, 24])


def test_atomics_get_their_slowest_labels(judged):
    workloads = {kind: update.Labelled(UPDATE, labels=kind) for kind in update.KINDS}
    seconds = dict(zip(workloads.values(), [6, 5, 8, 40, 20], strict=True))
    samples = pd.concat(timed(case, {DESIGN: 1, style.ATOMIC: s}) for case, s in seconds.items())
    samples["gb_per_second"] = 1600 / samples["seconds"]
    found = judged("22_kmeans_update", samples=samples, case=Case(UPDATE), workloads=workloads)
    atomic = found["atomic_skewed"]
    assert (atomic["design"]["value"], atomic["span"]) == (40, [40, 320]) and update.HALF in atomic["departures"][0]
    assert found["update_speedup"]["design"]["value"] == 6


def test_an_iteration_is_judged_on_the_release_at_its_best(judged):
    grid = small, many_clusters, headline = Case(SMALL), Case(ASSIGN), Case(END_TO_END)
    times = {
        small: {style.OURS: 2, style.FLASHLIB: 1, DESIGN: 1, style.FAISS_GPU: 163, style.FAST_PYTORCH: 2},
        many_clusters: {DESIGN: 1, style.FAISS_GPU: 30, style.FAST_PYTORCH: 40},
        headline: {style.OURS: 0.5, DESIGN: 1, style.FAISS_GPU: 120, style.FAISS_CPU: 900, style.FAST_PYTORCH: 10},
    }
    samples = pd.concat(timed(*each) for each in times.items())
    found = judged("23_kmeans_end_to_end", CuVS(), samples=samples, grid=grid, judged=headline, faiss_note="repacked")
    faiss = found["speedup_faiss"]
    assert (faiss["design"]["value"], faiss["span"], faiss["ours"]["value"]) == (163, [30, 163], 81.5)
    assert faiss["verdict"].startswith("close") and faiss["code"] == CODE
    assert "fp32 from host memory" in faiss["departures"][0] and "repacked" in faiss["departures"]
    assert found["speedup_baseline"]["span"] == [2, 10]
    assert found["speedup_cuml"]["reason"] == "cuML (cuVS) needs a GPU"
    assert losses(samples)[["we lose at", "to"]].to_numpy().tolist() == [[str(small), style.FLASHLIB]]


def test_a_baseline_that_stalls_at_one_size_gives_no_best_case(judged):
    grid = small, headline = Case(SMALL), Case(END_TO_END)
    times = {small: {DESIGN: 1, style.FAST_PYTORCH: 200}, headline: {DESIGN: 8, style.FAST_PYTORCH: 120}}
    samples = pd.concat(timed(*each) for each in times.items())
    found = judged("23_kmeans_end_to_end", samples=samples, grid=grid, judged=headline, faiss_note="")
    assert found["speedup_baseline"]["design"]["value"] == 15
    assert f"leaves out {SMALL}" in found["speedup_baseline"]["departures"][0]


def first_calls(case, same_config):
    steps = timed(case, {DESIGN: 1.5, Autotuned.name: 300.0}).drop_duplicates()
    return {
        "case": case,
        "first": first_result.FirstCalls(steps.assign(step=cold_start.FIRST, same_config=same_config), None),
    }


def test_the_wait_is_judged_only_at_the_papers_shape_and_needs_no_later_timing(judged):
    nothing = pd.DataFrame(columns=["contender"])
    found = judged("24_kmeans_first_result", steady=nothing, **first_calls(Case(first_result.PAPER), 0))
    assert [finding["verdict"] for finding in found.values()] == ["holds", "not tested"]
    found = judged("24_kmeans_first_result", steady=nothing, **first_calls(Case(SMALL), 0))
    assert found["first_result"]["reason"].endswith("-p shape 8388608,65536,128")


@pytest.mark.parametrize(("heuristic", "same_config", "loss"), [(1.02, 0, 0.02), (0.9, 0, 0), (1.02, 1, 0)])
def test_a_heuristic_that_is_faster_or_the_same_loses_nothing(judged, heuristic, same_config, loss):
    steady = timed(case := Case(SMALL), {DESIGN: heuristic, Autotuned.name: 1.0})
    found = judged("24_kmeans_first_result", steady=steady, **first_calls(case, same_config))
    assert found["heuristic_loss"]["design"]["value"] == pytest.approx(loss)


@pytest.mark.parametrize(("heuristic", "verdict"), [(1.5, "fails"), (1.0, "not tested")])
def test_a_short_search_can_show_a_loss_but_not_that_there_is_none(judged, heuristic, verdict):
    steady = timed(case := Case(first_result.PAPER), {DESIGN: heuristic, Autotuned.name: 1.0})
    found = judged("24_kmeans_first_result", profile="lean", steady=steady, **first_calls(case, 0))
    assert [finding["verdict"] for finding in found.values()] == ["not tested", verdict]


@pytest.mark.parametrize("profile", ["lean", "full"])
def test_an_emulated_architecture_does_not_fail_the_heuristic(judged, monkeypatch, profile):
    monkeypatch.setattr(Run, "emulates_architecture", True)
    steady = timed(case := Case(first_result.PAPER), {DESIGN: 1.5, Autotuned.name: 1.0})
    loss = judged("24_kmeans_first_result", profile=profile, steady=steady, **first_calls(case, 0))["heuristic_loss"]
    assert loss["verdict"] == "not tested" and "under emulation" in loss["reason"]


def test_out_of_core_gets_the_better_way_of_timing(judged):
    budget = out_of_core.Budget(Run("25_kmeans_out_of_core", device="cpu"), None)
    cases = {k: Case(Shape(8 * MI, k, 128)) for k in (16_384, 32_768)}
    race = timed(cases[32_768], {style.FASTKMEANS: 2, DESIGN: 1})
    calls = timed(budget.whole_call(32_768), {FastKMeansWhole.name: 14, DESIGN: 2})
    found = judged("25_kmeans_out_of_core", race=race, calls=calls, cases=cases, budget=budget)
    assert [finding["verdict"] for finding in found.values()] == ["holds", "not tested"]
    assert found["out_of_core"]["span"] == [2, 7] and "a whole call" in found["out_of_core"]["departures"][0]


def test_a_whole_call_is_not_pooled_with_an_iteration_on_the_same_points(judged):
    budget = out_of_core.Budget(Run("25_kmeans_out_of_core", device="cpu", shape=[4096, 8, 5]), None)
    case = budget.case(4096, 8)
    race, calls = timed(case, {style.FASTKMEANS: 2, DESIGN: 1}), timed(case, {FastKMeansWhole.name: 30, DESIGN: 10})
    found = judged("25_kmeans_out_of_core", race=race, calls=calls, cases={8: case}, budget=budget)["out_of_core"]
    assert found["span"] == [2, 3] and found["departures"][0] == "K × d is 8 × 5, not 32,768 × 128"


def cases_of(table):
    return [Case(Shape(*shape)) for shape in table[["n", "k", "d"]].drop_duplicates().to_numpy().tolist()]


def other_names(number, tables, run):
    """What a verdict cell reads, besides tables by their own names."""
    if number == "21":
        (standard,) = tables["traffic"].query("contender.str.startswith('materialised')")["contender"].unique()
        return {"case": Case(ASSIGN), "batched": Case(BATCHED), "peaks": tables["memory"], "standard": standard}
    if number == "22":
        return {"case": Case(UPDATE), "workloads": {update.NEAREST: update.Labelled(UPDATE)}}
    if number == "23":
        return {"judged": Case(END_TO_END), "grid": cases_of(tables["map"].assign(d=128))}
    if number == "24":
        return {"case": cases_of(tables["steps"])[0], "first": first_result.FirstCalls(tables["steps"], None)}
    if number == "25":
        budget = out_of_core.Budget(run, None)
        budget.pilot_rows = out_of_core.ON_A_GPU.pilot
        return {"cases": {case.shape.k: case for case in cases_of(tables["race"])}, "budget": budget}
    return {}


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_the_recorded_tables_give_the_recorded_findings(folder, verdict_cell):
    manifest, tables = (recorded := load_results(folder)).manifest, recorded.tables
    if any("code" not in finding for finding in manifest["findings"].values()):
        pytest.skip("recorded by a release with other verdicts")
    suite = Suite(run := Run(folder.name, device="cpu", profile="full"))
    for name, case, reason in tables["left_out"].to_numpy():
        suite.leave_out(name, "" if case == "all" else case, reason)
    if "data" in (given := manifest["parameters"]) and given["vectors"]:  # as the cell that loads the data says
        run.depart(f"the data includes {', '.join(given['vectors'])}")
    names = given | tables | other_names(folder.name[:2], tables, run)
    verdict_cell(run, manifest["gpu"], suite=suite, **names)
    findings = run.results().manifest["findings"]
    assert findings.keys() == manifest["findings"].keys()
    for key, finding in findings.items():
        for part in ("design", "ours", "reason", "departures", "span", "out_of"):
            assert finding[part] == pytest.approx(manifest["findings"][key][part]), key
