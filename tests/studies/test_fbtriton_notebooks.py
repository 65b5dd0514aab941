"""The embedding notebooks' own cells at tiny sizes: as a CPU runs them, and with a made-up GPU."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from marks import thorough

from kernelproof.lab import Run, Suite
from kernelproof.lab.bench import benchmark
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import select
from kernelproof.lab.results import load_results, provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import workloads
from kernelproof.studies.fbtriton.experiments import memory, passes, training, update_kernels
from kernelproof.studies.fbtriton.providers import (
    DESIGN,
    DESIGN_EARLY_SORT,
    LAYERS,
    OURS_LATE_SORT,
    Design,
    FbgemmCpu,
    Ours,
)
from kernelproof.studies.fbtriton.workloads import SEGMENT_LENGTHS, Bags, Limits

RECORDED = Path(__file__).parents[2] / "data" / "results" / "reference-h100"
MILLISECONDS = {OURS: 0.25, OURS_LATE_SORT: 0.5, DESIGN: 1.0, DESIGN_EARLY_SORT: 0.8, FBGEMM: 2.0}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Three tables of each workload and few rows, under its own name."""
    monkeypatch.setattr(Bags, "scaled", lambda workload, _: workload.within(Limits(1 << 18, 1 << 17, tables=3)))
    monkeypatch.setattr(workloads, "QUICK_MEMBERS", 2)
    monkeypatch.setattr(workloads, "SEGMENT_LENGTHS", workloads.SEGMENT_LENGTHS[:3])
    yield
    LAYERS.keep_only((), torch.device("cpu"))


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("the cat sat on the mat, and the dog sat on the log.\n" * 20)
    return str(path)


@pytest.fixture
def made_up_gpu(monkeypatch):
    """Everything computes on the CPU, the design through our layer, and the clocks read `MILLISECONDS`."""
    if not provenance.version("fbgemm-gpu-cpu"):
        pytest.skip("needs fbgemm-gpu-cpu")

    def start(run, *arguments, real=Run.__init__, **options):
        real(run, *arguments, **options)
        run.on_gpu, run.machine["gpu"] = True, {"name": "H100", "memory_bytes": 80 << 30}

    def clock(contenders, *, device, samples, warmup, flush_l2, burst=1, **columns):
        rows = [(name, entry.clock, 0, MILLISECONDS.get(name, 9) / 1e3) for name, entry in contenders.items()]
        return pd.DataFrame(rows, columns=["contender", "clock", "sample", "seconds"]).assign(**columns)

    def design(provider, tables, device):
        ours = Ours().build(tables, device)
        module = partial(ours.module)  # takes the design's settings and ignores them
        vars(module).update(threshold=256, sort_in_forward=False, host_sync=False, fbgemm_sort=False)
        return replace(ours, module=module, check_bounds=FbgemmCpu().build(tables, device).check_bounds)

    monkeypatch.setattr(Design, "build", design)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    monkeypatch.setattr(Run, "__init__", start)
    monkeypatch.setattr(benchmark, "measure", clock)
    monkeypatch.setattr(hardware, "transfer", lambda run: pd.DataFrame())
    monkeypatch.setattr(memory, "_requested", {"current": 0, "peak": 1 << 22}.get)
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)


def values(results, side):
    return {key: found[side] and found[side]["value"] for key, found in results.manifest["findings"].items()}


@pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward", "32_tbe_overheads", "34_tbe_step"])
def test_on_a_cpu_all_that_is_timed_is_checked_and_nothing_is_judged(execute, name, corpus):
    tables = execute(name, corpus=corpus).tables
    timed = pd.concat(table for table in tables.values() if {"work", "seconds"} <= set(table))
    checks = tables["checks"].set_index(["case", "contender"])
    assert set(zip(timed["case"], timed["contender"], strict=True)) == set(checks.index)
    assert (checks[["output", "weights", "state"]].max(axis=1) <= checks["allowed"]).all()
    assert timed["contender"].str.startswith(OURS).any()
    assert not timed["contender"].isin([FBGEMM, DESIGN]).any()


def test_training_agrees_with_the_peer_and_frozen_tables_do_not(execute, corpus):
    curves = execute("33_tbe_training", corpus=corpus).tables["losses"]
    losses = curves.pivot(index="step", columns="contender", values="loss")
    assert list(losses.iloc[0]) == pytest.approx([math.log(training.CLASSES)] * losses.shape[1])
    assert list(losses[OURS]) == pytest.approx(list(losses[EMBEDDING_BAG]), rel=training.LARGEST_GAP)

    frozen_as_ours = curves[curves["contender"] != OURS].replace({training.FROZEN: OURS})
    with_nan = curves.assign(loss=curves["loss"].mask((curves["contender"] == OURS) & (curves["step"] == 3)))
    for wrong in frozen_as_ours, with_nan:
        with pytest.raises(AssertionError, match=f"{OURS}'s loss"):
            training.gaps(wrong)


@pytest.mark.usefixtures("made_up_gpu")
class TestVerdicts:
    def test_forward(self, run_cells, corpus):
        results = run_cells("30_tbe_forward", corpus=corpus, fbgemm_note="repacked")
        assert values(results, "design")["fbtriton.forward"] == 2
        assert values(results, "ours")["fbtriton.forward"] == 8
        departures = results.manifest["findings"]["fbtriton.forward"]["departures"]
        assert {"repacked", "only 5 of our family's 67 configurations were compared"} <= set(departures)

    def test_backward(self, run_cells, monkeypatch):
        def profiled(contender, kernels, calls, device):
            return [6e-3 if "kernel_cta_per_row" in kernels else 1e-3] * calls

        monkeypatch.setattr(update_kernels, "kernel_seconds", profiled)
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == pytest.approx([6, 2, 1])
        assert values(results, "ours")["fbtriton.backward"] == 4

    def test_a_profiler_that_gives_nothing_leaves_only_its_claim_untested(self, run_cells, monkeypatch):
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: update_kernels.per_call([], 7))
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == [None, 2, 1]
        assert "profiler gave 0" in results.manifest["findings"]["fbtriton.update_kernel"]["reason"]

    def test_overheads(self, run_cells):
        found = values(run_cells("32_tbe_overheads"), "design")
        assert found == pytest.approx({"fbtriton.bounds_check": 2, "fbtriton.sort_in_forward": 1.25})

    def test_steps(self, run_cells, corpus):
        results = run_cells("34_tbe_step", corpus=corpus)
        assert values(results, "design")["fbtriton.cuda_wins"] == 0
        assert values(results, "ours")["fbtriton.cuda_wins"] == 0
        peaks = results.tables["memory"].merge(results.tables["workloads"], on="case")
        assert len(peaks) == 20 and (peaks["peak_bytes"] < 1 << 22).all()
        assert list(peaks["bytes_per_lookup"]) == pytest.approx(list(peaks["peak_bytes"] / peaks["lookups"]))
        clocks = results.tables["family"].groupby("work")["clock"].agg(set).to_dict()
        assert clocks == {passes.STEP: {"queued"}, passes.WITH_HOST: {"wall"}}

    @pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward", thorough("34_tbe_step")])
    def test_without_fbgemms_cuda_its_claims_are_not_tested(self, run_cells, name, corpus, monkeypatch):
        monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: [1e-3])
        results = run_cells(name, corpus=corpus)
        claims = [found for key, found in results.manifest["findings"].items() if key.startswith("fbtriton")]
        assert claims
        assert all(found["design"] is None and "needs the CUDA build" in found["reason"] for found in claims)
        assert EMBEDDING_BAG in set(results.tables["samples"]["contender"])

    @pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward", "32_tbe_overheads", "34_tbe_step"])
    def test_the_recorded_samples_give_the_recorded_findings(self, run_cells, name, corpus, monkeypatch):
        recorded = load_results(RECORDED / name)
        samples = pd.concat(table for table in recorded.tables.values() if "work" in table and "seconds" in table)
        checks = recorded.tables["workloads"].merge(recorded.tables["checks"], on="case")

        def replay(suite, make, cases, providers=None, **options):
            kind, cases = getattr(make, "func", make), list(cases)
            works = [kind.work, passes.WITH_HOST] if kind is passes.StepOnBothClocks else kind.work
            rows = select(samples, case=cases, work=works).assign(bytes_per_lookup=0)
            return Measurements(rows.head(1) if kind is memory.WorkingMemory else rows, select(checks, case=cases))

        monkeypatch.setattr(Suite, "measure", replay)
        monkeypatch.setattr(Bags, "scaled", lambda workload, _: workload)
        monkeypatch.setattr(workloads, "SEGMENT_LENGTHS", SEGMENT_LENGTHS)
        note = recorded.manifest["parameters"]["fbgemm_note"]
        found = run_cells(name, profile="full", corpus=corpus, fbgemm_note=note).manifest["findings"]
        for claim in filter(lambda key: key.startswith("fbtriton"), recorded.manifest["findings"]):
            then, now = recorded.manifest["findings"][claim], found[claim]
            assert (now["design"], now["ours"]) == (pytest.approx(then["design"]), pytest.approx(then["ours"]))
            assert [text for text in now["departures"][1:] if "text.txt" not in text] == then["departures"][1:]
