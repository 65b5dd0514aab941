"""The embedding workloads on cards with made-up free memory, and the bound on their memory against real counts."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from counted_memory import CountedMemory

from kernelproof.lab import Run, Suite
from kernelproof.lab.bench import sizing
from kernelproof.lab.claims.comparisons import comparison_row
from kernelproof.lab.explore.notebook_parameters import code_cells
from kernelproof.lab.results import load_results
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, OURS
from kernelproof.studies.fbtriton import batches, footprint, workloads
from kernelproof.studies.fbtriton.experiments.passes import Step
from kernelproof.studies.fbtriton.footprint import Budget
from kernelproof.studies.fbtriton.parameters import own_workload
from kernelproof.studies.fbtriton.providers import (
    LAYERS,
    OURS_LATE_SORT,
    Design,
    EmbeddingProvider,
    Ours,
    TorchEmbeddingBag,
)
from kernelproof.studies.fbtriton.workloads import BASELINES, EXAMPLE, SCALED, UNIFORM, Bags, Limits

CPU = torch.device("cpu")
RECORDED = Path(__file__).parents[2] / "data" / "results" / "reference-h200"


@pytest.fixture
def with_free(project, shown, monkeypatch):
    def make(gigabytes, profile="full", **parameters):
        monkeypatch.setattr(sizing, "room", lambda device: gigabytes * 1e9)
        run = Run("34_tbe_step", device="cpu", profile=profile, **parameters)
        run.on_gpu, run.machine["gpu"] = True, {"name": "H100"}
        return run

    for name in "set_device", "empty_cache":
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    yield make
    LAYERS.keep_only((), CPU)


def judged_by(run, *others):
    """Ours, the design and a layer in FBGEMM's name."""
    return Suite(run, [Ours(), Design(), EmbeddingProvider(FBGEMM), TorchEmbeddingBag(), *others])


def test_an_80_gb_card_gets_the_recorded_workloads(with_free):
    run = with_free(79)
    assert workloads.fit(run, workloads.everything()) == workloads.everything()
    recorded = load_results(RECORDED / "30_tbe_forward").tables["workloads"].set_index("case")
    shards = workloads.shards(run)
    assert len({shard.name for shard in shards}) == workloads.ALL_SHARDS and not workloads.cut_notes(run, shards)
    for shard in shards:
        sizes = [len(shard.rows), max(shard.rows), shard.batch]
        assert list(recorded.loc[shard.name, ["tables", "most_rows", "batch"]]) == sizes


@pytest.mark.parametrize("gigabytes", [7, 15])
def test_every_workload_fits_a_small_card_and_one_step_larger_would_not(with_free, gigabytes):
    run = with_free(gigabytes)
    suite = judged_by(run)
    groups = [
        (workloads.fit(run, workloads.everything()), workloads.budget_of(run, for_torch=True)),
        (workloads.shards(run, suite), workloads.budget_of(run, for_torch=False, suite=suite)),
    ]
    for fitted, budget in groups:
        assert any(workload.uncut for workload in fitted)
        for workload in fitted:
            assert (budget.layers + 1) * workload.table_bytes < budget.needed(workload) < gigabytes * 1e9
            assert workload.name.endswith(SCALED) == bool(workload.uncut)
            larger = [cut for cut in (workload.uncut or workload).cuts() if len(cut.rows) > len(workload.rows)]
            assert not any(map(budget.holds, larger))


@pytest.mark.parametrize("gigabytes", [7, 15])
def test_the_judged_workloads_keep_their_character(with_free, gigabytes):
    run = with_free(gigabytes)
    suite = judged_by(run)
    *_, example, small_table, _ = workloads.shards(run, suite)
    assert (example.batch, set(example.tables), set(example.bags)) == (131_072, {(96_000, 128)}, {20})
    assert workloads.histogram_table(small_table.tables, small_table.bags) is not None
    sweep, middle = workloads.backward_cases(run, None, suite)
    assert [w.segments for w in sweep] == [w.segments for w in workloads.SEGMENT_LENGTHS]
    assert len({(w.rows, w.batch) for w in [*sweep, *middle]}) == 1 and sweep[0].batch == 16_384
    assert workloads.cut_notes(run, [example]) == [
        f"the number of tables is {len(example.rows)}, not 32, to fit the host's memory"  # since this runs on one
    ]


def test_fewer_providers_leave_room_for_more_tables(with_free):
    run = with_free(7)
    suite = judged_by(run)
    before = workloads.segment_sweep(run, suite)[0]
    suite.add("mine", pool=print)
    assert len(workloads.segment_sweep(run, suite)[0].rows) < len(before.rows)


def test_the_batch_and_the_rows_are_halved_together(with_free):
    shape = Bags.alike("dense", tables=2, rows=64, width=4, bag=8, batch=1024)
    half = list(shape.cuts())[1]
    runs = [batches.describe(w, batches.generate(w, CPU))["mean_run"] for w in (shape, half)]
    assert runs == [128, 128] and half.batch == 512
    assert workloads.cut_notes(with_free(7), [shape, half])[0].startswith(
        "in 1 of 2 workloads, the batch is 512, not 1,024"
    )


def test_the_lean_profile_has_what_every_claim_needs(with_free):
    run = with_free(15, "lean")
    shards, sweep = workloads.shards(run), workloads.segment_sweep(run)
    assert len(shards) == 8 and all(shard.elements <= workloads.LEAN_ELEMENTS for shard in shards)
    assert {(1, 1), (4, 4), (32, 32), (256, 256)} <= {workload.segments for workload in sweep}
    assert workloads.cut_notes(run, shards)[0].endswith("and the lean profile")


@pytest.mark.parametrize("notebook", ["30_tbe_forward", "31_tbe_backward"])
def test_each_comparison_lists_the_cuts_to_its_own_workloads(with_free, notebook):
    run = with_free(7)
    groups = {"baselines": workloads.fit(run, BASELINES), "sweep": workloads.segment_sweep(run), "family": [UNIFORM]}
    groups["shards"] = workloads.shards(run)
    timed = pd.DataFrame({"case": "a", "contender": [OURS, OURS_LATE_SORT, FBGEMM], "seconds": 1, "work": "backward"})
    names = dict.fromkeys(["samples", "of_family", "of_shards"], timed) | groups
    for cell in code_cells(RECORDED.parents[2] / "notebooks" / f"{notebook}.ipynb"):
        for line in re.findall(r'^run\.add_table\("(?:samples|family|shards)".*', cell.source, re.MULTILINE):
            exec(line, names | {"run": run, "own": None, "workloads": workloads})
    expected = {"samples": groups["baselines" if "forward" in notebook else "sweep"], **groups}
    compared = [each for each in run.project.published().comparisons.values() if each.notebook == notebook]
    for each in compared:
        notes = comparison_row(each, run.results())["departures"]
        assert notes == "; ".join(workloads.cut_notes(run, expected[each.table]))
        assert ("to fit" in notes) == (each.table != "family")
    assert len(compared) >= 2 and not run.departures


def test_only_what_a_reader_leaves_open_is_cut(with_free):
    own = own_workload(run := with_free(7, rows=500_000, batch=4096), UNIFORM)
    assert (set(own.rows), own.batch) == ({500_000}, 4096) and len(own.rows) < 32
    assert f"the number of tables is {len(own.rows)}, not 32" in run.departures[1]
    own = own_workload(with_free(7, tables=32), UNIFORM)
    assert len(own.rows) == 32 and own.rows[0] < 10**6
    with pytest.raises(ValueError, match=r"^rows: the tables take 8.19 GB.* GB can be used here"):
        own_workload(with_free(7, tables=32, rows=10**6), UNIFORM)
    with pytest.raises(
        ValueError, match=r"^batch: a batch of 131,072 such samples does not fit here, but \d+,\d+ would"
    ):
        own_workload(with_free(7, tables=32, rows=1000, batch=131_072), EXAMPLE)


def test_the_bound_covers_the_recorded_peaks():
    peaks = load_results(RECORDED / "34_tbe_step").tables["memory"].set_index(["case", "contender"])["peak_bytes"]
    for workload in BASELINES:
        held = 2 * workload.output_bytes + workload.table_bytes + 16 * workload.lookups  # beside a provider's own
        scratch = Budget(0, 0, 0, False, 256).needed(workload) - held
        assert peaks[workload.name].drop(EMBEDDING_BAG).max() < scratch
        assert peaks[workload.name, EMBEDDING_BAG] + workload.output_bytes < footprint.torch_scratch(workload)


@pytest.mark.parametrize(
    "workload", [*workloads.seeded(0)[:9], EXAMPLE, workloads.MIDDLE_SEGMENTS, workloads.SHARD], ids=str
)
def test_the_bound_covers_the_batch_and_the_reference(workload):
    small = workload.within(Limits(1 << 22, 1 << 23))
    with CountedMemory() as memory:
        Step(small, CPU, seed=0)
    assert small.table_bytes < memory.peak < Budget(0, 1, 0, False, 256).needed(small)


@pytest.mark.parametrize(("gigabytes", "copies"), [(1, 3), (0, 2)])
def test_torch_gets_the_others_memory_only_if_it_needs_it(with_free, gigabytes, copies):
    suite = Suite(with_free(gigabytes), [Ours(), TorchEmbeddingBag()])
    workload = replace(UNIFORM, rows=(20_000,), widths=(64,), bags=(1,), batch=2)
    with CountedMemory() as memory:
        checks = suite.measure(Step, [workload, replace(workload, name="again")], timed=False).checks
    assert list(checks["contender"]) == [OURS, EMBEDDING_BAG] * 2
    assert memory.peak // workload.table_bytes == copies
