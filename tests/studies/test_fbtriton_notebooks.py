"""The embedding notebooks' own cells at tiny sizes: as a CPU runs them, and with a made-up GPU."""

import hashlib
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from marks import thorough
from torchrec_stand_in import write_release

from kernelproof.lab import Run, Suite, style
from kernelproof.lab.bench import benchmark, sizing
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import select
from kernelproof.lab.results import load_results, provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies import hardware
from kernelproof.studies.fbtriton import findings, workloads
from kernelproof.studies.fbtriton.experiments import memory, passes, training, update_kernels
from kernelproof.studies.fbtriton.experiments.overheads import PAIRS, Overheads
from kernelproof.studies.fbtriton.providers import (
    DESIGN,
    DESIGN_EARLY_SORT,
    FBGEMM_CHECK_1,
    FBGEMM_CHECK_2,
    FBGEMM_DEFAULTS,
    LAYERS,
    OURS_LATE_SORT,
    RELEASE,
    RELEASE_EARLY_SORT,
    Design,
    Ours,
)
from kernelproof.studies.fbtriton.workloads import SEGMENT_LENGTHS, Bags, Limits

RECORDED = Path(__file__).parents[2] / "data" / "results" / "reference-h200"
MILLISECONDS = {OURS: 0.25, OURS_LATE_SORT: 0.5, DESIGN: 1.0, DESIGN_EARLY_SORT: 0.8, FBGEMM: 2.0}
MILLISECONDS |= {
    FBGEMM_DEFAULTS: 2.5,
    RELEASE: 1.25,
    RELEASE_EARLY_SORT: 1.25,
    FBGEMM_CHECK_1: 0.3,
    FBGEMM_CHECK_2: 0.2,
    (MINE := "yours (mine)"): 0.01,
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Three tables of each workload and few rows, under its own name."""
    monkeypatch.setattr(Bags, "scaled", lambda workload, _: workload.within(Limits(1 << 18, 1 << 17, tables=3)))
    monkeypatch.setattr(workloads, "QUICK_MEMBERS", 2)
    monkeypatch.setattr(
        workloads, "SEGMENT_LENGTHS", [SEGMENT_LENGTHS[0], *filter(workloads.in_band, SEGMENT_LENGTHS)][:3]
    )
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

    def clock(contenders, *, device, samples, warmup, flush_l2, burst=1, budget=2, **columns):
        rows = [(name, entry.clock, 0, MILLISECONDS.get(name, 9) / 1e3) for name, entry in contenders.items()]
        return pd.DataFrame(rows, columns=["contender", "clock", "sample", "seconds"]).assign(**columns)

    def design(provider, tables, device, **hints):
        ours = Ours().build(tables, device, hints.get("dtype", torch.float16))
        module = partial(ours.module)  # takes the design's settings and ignores them
        vars(module).update(threshold=256, chunk=256, sort_in_forward=False, host_sync=False)
        return replace(ours, module=module)

    monkeypatch.setattr(Design, "build", design)
    monkeypatch.setattr(sizing, "room", lambda device: 79e9)
    monkeypatch.setattr("fbgemm_gpu.__variant__", "cuda")
    monkeypatch.setattr(Run, "__init__", start)
    monkeypatch.setattr(benchmark, "measure", clock)
    monkeypatch.setattr(hardware, "transfer", lambda run: pd.DataFrame())
    monkeypatch.setattr(memory, "with_peak_memory", lambda call, *_: (call(), 1 << 22))
    for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)


@pytest.fixture
def lookups(tmp_path):
    """The parameters for a file of ragged bags, in which one table has none."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, size=(3, 12)) * [[1], [0], [1]]
    np.savez(file := tmp_path / "clicks.npz", values=rng.integers(40, size=lengths.sum()), lengths=lengths)
    return {"indices": str(file), "table_shapes": "40x8,7x16,1e3x4"}


def with_the_example_line(cells):
    """Takes the comment sign off `suite.add`."""
    functions = "from tbe_functions import pool as my_pool, update as my_update"
    yield SimpleNamespace(source=functions, metadata={})
    yield from (
        SimpleNamespace(source=c.source.replace("# suite.add", "suite.add"), metadata=c.metadata) for c in cells
    )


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


@pytest.mark.parametrize(
    "name", ["31_tbe_backward", *map(thorough, ["30_tbe_forward", "32_tbe_overheads", "34_tbe_step"])]
)
def test_recorded_lookups_are_all_that_is_timed(execute, name, lookups):
    results = execute(name, **lookups)
    (facts,) = results.tables["workloads"].itertuples()
    assert (facts.case, facts.lookups) == ("clicks.npz, batch 12", len(np.load(lookups["indices"])["values"]))
    assert set(results.tables["samples"]["case"]) == {facts.case}
    assert results.manifest["departures"] == ["on the lookups of clicks.npz, batch 12"]
    digest = hashlib.sha256(Path(lookups["indices"]).read_bytes()).hexdigest()
    assert results.manifest["data"]["clicks.npz"]["sha256"] == digest


@pytest.mark.thorough
@pytest.mark.parametrize(("tables", "dtype"), [(1, "bf16"), (3, "fp32")])
def test_training_takes_its_parameters_and_a_readers_functions(execute, corpus, tables, dtype):
    shape = {"tables": tables, "rows": 300, "width": 16, "batch": 24, "bag": 3, "dtype": dtype, "run_threshold": 4}
    results = execute("33_tbe_training", order=with_the_example_line, corpus=corpus, **shape)
    (facts,) = results.tables["workloads"].itertuples()
    assert (facts.most_rows, int(facts.widths), facts.lookups) == (300, 16, tables * 24 * 3)
    losses = results.tables["losses"].pivot(index="step", columns="contender", values="loss")
    assert list(losses[MINE]) == pytest.approx(list(losses[OURS]), rel=training.LARGEST_GAP)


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


@pytest.mark.parametrize(
    ("speedups", "end", "again"),
    [([2, 2, 2, 0.5, 2], 1, True), ([0.5, 0.5, 2, 2, 2], 8**0.5, False), ([2, 2, 0.5, 0.5, 2], 512**0.5, False)],
)
def test_only_a_loss_that_lasts_to_runs_of_4_decides_the_short_runs(project, shown, speedups, end, again):
    rows = [
        (run, name, seconds)
        for run, speedup in zip([1, 2, 4, 16, 32], speedups, strict=True)
        for name, seconds in ((DESIGN, 1.0), (FBGEMM, speedup))
    ]
    suite = Suite(Run("31_tbe_backward", device="cpu"))
    findings.judge_short_runs(suite, SEGMENT_LENGTHS, pd.DataFrame(rows, columns=["run", "contender", "seconds"]))
    found = suite.run.results().manifest["findings"]["fbtriton.short_runs_end"]
    assert found["design"]["value"] == pytest.approx(end)
    main = "it does not lose on the shortest runs here; it is behind at runs of 16 (0.5×)"
    assert (found["departures"][1] == main) == again


@pytest.mark.usefixtures("made_up_gpu")
class TestVerdicts:
    @pytest.mark.parametrize(("released", "code", "gain"), [(False, "our rebuild", 2.5), (True, "authors' code", 2)])
    def test_forward(self, run_cells, corpus, tmp_path, released, code, gain):
        folder = write_release(tmp_path / "authors") if released else None
        results = run_cells("30_tbe_forward", corpus=corpus, fbgemm_note="repacked", authors_code=folder)
        found = results.manifest["findings"]["fbtriton.forward"]
        assert (found["design"]["value"], found["ours"]["value"]) == (gain, 10) and found["code"].startswith(code)
        assert {"repacked", "only 5 of our 30 shards were compared"} <= set(found["departures"])
        assert not released or set(results.tables["rebuild_gap"]["gap_percent"].round()) == {-20}

    def test_backward_is_judged_at_the_best_case_in_the_band(self, run_cells, monkeypatch):
        of_fbgemm = iter([3e-3, 6e-3, 4e-3])  # the mixed runs, 32 and 33

        def profiled(contender, kernels, calls, device):
            return [next(of_fbgemm) if "kernel_cta_per_row" in kernels else 1e-3] * calls

        monkeypatch.setattr(update_kernels, "kernel_seconds", profiled)
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == pytest.approx([6, 2, 1])
        assert values(results, "ours")["fbtriton.backward_best"] == 4
        found = results.manifest["findings"]["fbtriton.update_kernel_best"]
        assert found["span"] == pytest.approx([3, 6])
        assert "the best of 3 shapes of our own: runs of 32" in found["departures"]

    def test_a_profiler_that_gives_nothing_leaves_only_its_claim_untested(self, run_cells, monkeypatch):
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: update_kernels.per_call([], 7))
        results = run_cells("31_tbe_backward")
        assert list(values(results, "design").values()) == [None, 2, 1]
        assert "profiler gave 0" in results.manifest["findings"]["fbtriton.update_kernel_best"]["reason"]

    @pytest.mark.parametrize(("released", "gain"), [(False, 1.25), (True, 1)])
    def test_overheads(self, run_cells, tmp_path, released, gain):
        results = run_cells("32_tbe_overheads", authors_code=write_release(tmp_path / "authors") if released else None)
        expected = {"fbtriton.cuda_bounds_check": 1.5, "fbtriton.sort_in_forward": gain}
        assert values(results, "design") == pytest.approx(expected)

    @pytest.mark.parametrize(
        "name", ["32_tbe_overheads", *map(thorough, ["30_tbe_forward", "31_tbe_backward", "34_tbe_step"])]
    )
    def test_a_readers_functions_are_drawn_and_decide_nothing(self, run_cells, monkeypatch, name, corpus, tmp_path):
        labels = []

        def read_labels(draw, results):
            figure = draw(results)
            labels.append(" ".join(text.get_text() for text in figure.findobj(plt.Text)))
            plt.close(figure)

        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: [1e-3])
        given = {"corpus": corpus, "authors_code": write_release(tmp_path / "authors")}
        without = run_cells(name, **given)
        monkeypatch.setattr(style, "render", read_labels)
        results = run_cells(name, order=with_the_example_line, **given)
        assert labels and all(MINE in text for text in labels)
        assert results.manifest["findings"] == without.manifest["findings"]
        assert "rebuild_gap" not in results.tables or results.tables["rebuild_gap"].equals(
            without.tables["rebuild_gap"]
        )

    def test_forward_is_judged_on_recorded_lookups(self, run_cells, lookups):
        found = run_cells("30_tbe_forward", **lookups).manifest["findings"]["fbtriton.forward"]
        assert found["design"]["value"] == 2.5 and found["departures"][1] == "on the lookups of clicks.npz, batch 12"

    def test_a_readers_workload_can_confirm_a_best_case_but_not_refute_it(self, run_cells, monkeypatch, lookups):
        def profiled(contender, kernels, calls, device):
            return [7e-3 if "kernel_cta_per_row" in kernels else 1e-3]

        monkeypatch.setattr(update_kernels, "kernel_seconds", profiled)
        kernel, whole, short = run_cells("31_tbe_backward", **lookups).manifest["findings"].values()
        assert kernel["design"]["value"] == 7 and whole["design"] is short["design"] is None
        assert "2× on clicks.npz" in whole["reason"] and "runs of 32 to 256" in whole["reason"]
        assert "needs runs of 1 to 4" in short["reason"]

        released = write_release(Path(lookups["indices"]).with_name("authors"))
        check, sort = run_cells("32_tbe_overheads", authors_code=released, **lookups).manifest["findings"].values()
        assert check["design"]["value"] == pytest.approx(1.5) and "decides nothing" in sort["reason"]

    @pytest.mark.thorough
    @pytest.mark.parametrize("settable", [True, False])
    def test_a_changed_threshold_is_in_the_verdict(self, run_cells, monkeypatch, tmp_path, settable):
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: [1e-3])
        folder = write_release(tmp_path / "authors", **({} if settable else {"threshold": ""}))
        for found in run_cells("31_tbe_backward", run_threshold=16, authors_code=folder).manifest["findings"].values():
            assert found["code"].startswith("authors' code" if settable else "our rebuild")
            assert found["code"].endswith("changed to a threshold of 16")
            assert found["departures"][1] == "the design is changed: its threshold is 16, not 256"
            assert any("cannot take run_threshold" in note for note in found["departures"]) != settable

    def test_steps(self, run_cells, corpus):
        results = run_cells("34_tbe_step", corpus=corpus)
        peaks = results.tables["memory"].merge(results.tables["workloads"], on="case")
        assert len(peaks) == 20 and (peaks["peak_bytes"] < 1 << 22).all()
        assert list(peaks["bytes_per_lookup"]) == pytest.approx(list(peaks["peak_bytes"] / peaks["lookups"]))
        clocks = results.tables["family"].groupby("work")["clock"].agg(set).to_dict()
        assert clocks == {passes.STEP: {"queued"}, passes.WITH_HOST: {"wall"}}

    @pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward"])
    def test_without_fbgemms_cuda_its_claims_are_not_tested(self, run_cells, name, corpus, monkeypatch):
        monkeypatch.setattr("fbgemm_gpu.__variant__", "cpu")
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: [1e-3])
        results = run_cells(name, corpus=corpus)
        claims = [found for key, found in results.manifest["findings"].items() if key.startswith("fbtriton")]
        assert claims
        assert all(found["design"] is None and "needs the CUDA build" in found["reason"] for found in claims)
        assert EMBEDDING_BAG in set(results.tables["samples"]["contender"])

    @pytest.mark.parametrize("profile", ["lean", thorough("full")])
    @pytest.mark.parametrize("name", ["31_tbe_backward", *map(thorough, ["30_tbe_forward", "32_tbe_overheads"])])
    def test_on_a_small_card_every_claim_is_judged_and_lists_its_cuts(
        self, run_cells, name, profile, corpus, monkeypatch
    ):
        def tiny_step(step, workload, *arguments, real=passes.Step.__init__, **options):
            real(step, workload.within(Limits(1 << 18, 1 << 15, tables=2)), *arguments, **options)

        monkeypatch.setattr(passes.Step, "__init__", tiny_step)
        monkeypatch.setattr(update_kernels, "kernel_seconds", lambda *_: [1e-3])
        monkeypatch.setattr(sizing, "room", lambda device: 7e9)
        findings = run_cells(name, profile=profile, corpus=corpus).manifest["findings"].values()
        assert findings and all(found["design"] for found in findings)
        assert all("the number of tables is" in "; ".join(found["departures"]) for found in findings)

    @pytest.mark.parametrize("name", ["30_tbe_forward", "31_tbe_backward", "32_tbe_overheads"])
    def test_the_recorded_samples_give_the_recorded_findings(self, run_cells, name, corpus, monkeypatch, tmp_path):
        recorded = load_results(RECORDED / name)
        samples = pd.concat(table for table in recorded.tables.values() if "work" in table and "seconds" in table)
        checks = recorded.tables["workloads"].merge(recorded.tables["checks"], on="case")

        def replay(suite, make, cases, providers=None, **options):
            kind, cases = getattr(make, "func", make), list(cases)
            rows = select(samples, case=cases, work=list(PAIRS) if issubclass(kind, Overheads) else kind.work)
            return Measurements(rows, select(checks, case=cases))

        monkeypatch.setattr(Suite, "measure", replay)
        monkeypatch.setattr(workloads, "SEGMENT_LENGTHS", SEGMENT_LENGTHS)
        note = recorded.manifest["parameters"]["fbgemm_note"]
        given = {"corpus": corpus, "fbgemm_note": note, "authors_code": write_release(tmp_path / "authors")}
        found = run_cells(name, profile="full", **given).manifest["findings"]
        for claim in filter(lambda key: key.startswith("fbtriton"), recorded.manifest["findings"]):
            then, now = recorded.manifest["findings"][claim], found[claim]
            assert (now["design"], now["ours"]) == (pytest.approx(then["design"]), pytest.approx(then["ours"]))
            assert {text for text in now["departures"][1:] if "text.txt" not in text} <= set(then["departures"])
