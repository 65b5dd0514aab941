"""The embedding notebooks' own cells at tiny sizes: as a CPU runs them, and with a made-up GPU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from marks import thorough

from kernelproof.lab import Run
from kernelproof.lab.results import provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import catalogue, kernel_times, layers, lineup, memory, training, trial
from kernelproof.studies.fbtriton.lineup import DESIGN, DESIGN_EARLY_SORT, ENTRIES, OURS_LATE_SORT
from kernelproof.studies.fbtriton.workloads import Limits, Workload

MILLISECONDS = {OURS: 0.25, OURS_LATE_SORT: 0.5, DESIGN: 1.0, DESIGN_EARLY_SORT: 0.8, FBGEMM: 2.0}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Three tables of each workload and few rows, under its own name."""
    monkeypatch.setattr(Workload, "scaled", lambda workload, _: workload.within(Limits(1 << 18, 1 << 17, tables=3)))
    monkeypatch.setattr(lineup, "QUICK_MEMBERS", 2)
    monkeypatch.setattr(catalogue, "RUN_LENGTHS", catalogue.RUN_LENGTHS[:3])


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

    def design(tables, device):
        settings = SimpleNamespace(threshold=256, sort_in_forward=False, host_sync=False, fbgemm_sort=False)
        check = layers.fbgemm(tables, device).check_bounds
        return replace(layers.ours_like_the_peers(tables, device), module=settings, check_bounds=check)

    for name, entry in ENTRIES.items():
        if name.startswith(DESIGN):
            monkeypatch.setitem(ENTRIES, name, entry._replace(build=design))
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    monkeypatch.setattr(Run, "__init__", start)
    monkeypatch.setattr(trial, "measure", clock)
    monkeypatch.setattr(hardware, "transfer", lambda run: pd.DataFrame())
    monkeypatch.setattr(memory, "_requested", {"current": 0, "peak": 1 << 22}.get)
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "memory_allocated"):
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

        monkeypatch.setattr(kernel_times, "measure", profiled)
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == pytest.approx([6, 2, 1])
        assert values(results, "ours")["fbtriton.backward"] == 4

    def test_a_profiler_that_gives_nothing_leaves_only_its_claim_untested(self, run_cells, monkeypatch):
        monkeypatch.setattr(kernel_times, "measure", lambda *_: kernel_times.per_call([], 7))
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == [None, 2, 1]
        assert "profiler gave 0" in results.manifest["findings"]["fbtriton.update_kernel"]["reason"]

    def test_overheads(self, run_cells):
        found = values(run_cells("32_tbe_overheads"), "design")
        assert found == pytest.approx({"fbtriton.bounds_check": 2, "fbtriton.sort_in_forward": 1.25})

    def test_steps(self, run_cells, corpus):
        results = run_cells("34_tbe_step", corpus=corpus)
        assert values(results, "design")["fbtriton.cuda_wins"] == 0
        clocks = results.tables["family"].groupby("work")["clock"].agg(set).to_dict()
        assert clocks == {trial.STEP: {"queued"}, trial.WITH_HOST: {"wall"}}

    @pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward", thorough("34_tbe_step")])
    def test_without_fbgemms_cuda_its_claims_are_not_tested(self, run_cells, name, corpus, monkeypatch):
        monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
        monkeypatch.setattr(kernel_times, "measure", lambda *_: [1e-3])
        results = run_cells(name, corpus=corpus)
        claims = [found for key, found in results.manifest["findings"].items() if key.startswith("fbtriton")]
        assert claims
        assert all(found["design"] is None and "needs the CUDA build" in found["reason"] for found in claims)
        assert EMBEDDING_BAG in set(results.tables["samples"]["contender"])
