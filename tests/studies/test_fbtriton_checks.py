"""The workloads and checks behind the embedding verdicts: each check must be able to say no."""

import math
from dataclasses import replace

import pytest
import torch

from kernelproof.lab import Run
from kernelproof.lab.results import provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import batches, catalogue, host_time, kernel_times, layers, overheads, trial
from kernelproof.studies.fbtriton.lineup import DESIGN, DESIGN_32, DESIGN_SYNC, ENTRIES, Entry, Lineup
from kernelproof.studies.fbtriton.oracle import Oracle
from kernelproof.studies.fbtriton.trial import STEP, Trial
from kernelproof.studies.fbtriton.workloads import Limits, Workload

CPU = torch.device("cpu")
TINY = Workload("tiny", rows=(2, 50, 9), widths=(4, 12, 4), bags=(9, 1, 2), batch=8, ragged=True, weighted=True)

pytestmark = pytest.mark.usefixtures("project", "shown")


def lineup_of(*names, device="cpu"):
    return Lineup(Run("34_tbe_step", device=device), names)


def test_the_family_is_seeded_and_varied():
    family = catalogue.seeded(0)
    assert family == catalogue.seeded(0) != catalogue.seeded(1)
    assert len(family) >= 60
    assert len({frozenset(2 ** math.ceil(math.log2(width)) for width in w.widths) for w in family}) == 8
    assert len({(w.ragged, w.weighted, bool(w.skew)) for w in family}) == 8
    assert sum(w.batch * max(w.bags) < min(w.rows) for w in family) >= 5  # runs near 1
    assert sum(max(w.rows) <= 1000 for w in family) >= 5
    assert len({w.name for w in catalogue.everything()}) == len(catalogue.everything())
    assert len(catalogue.SHARD.tables) == len(catalogue.SHARD.bags) == 66


@pytest.mark.parametrize(("memory", "unchanged"), [(80e9, True), (8e9, False)])
def test_workloads_shrink_only_on_a_smaller_card(memory, unchanged):
    lineup = lineup_of()
    lineup.run.on_gpu, lineup.run.profile, lineup._memory = True, "full", int(memory)
    fitted = lineup.fit(catalogue.everything())
    assert (fitted == catalogue.everything()) == unchanged
    assert (fitted[0].name == catalogue.UNIFORM.name) == unchanged
    assert max(w.table_bytes for w in fitted) * 6 < memory


def test_runs_have_the_length_asked_for():
    workload = replace(catalogue.MIDDLE_RUNS, runs=(4, 4)).within(Limits(1 << 20, 1 << 22))
    indices = batches.generate(workload, CPU).indices.view(len(workload.rows), -1)
    assert all(set(table.unique(return_counts=True)[1].tolist()) == {4} for table in indices)


def test_zipf_has_its_law_and_its_popular_rows_are_scattered():
    workload = Workload.alike("zipf", tables=1, rows=10_000, width=4, bag=50, batch=2000, skew=1.15)
    counts, rows = batches.generate(workload, CPU).indices.bincount().topk(20)
    assert counts[0] / counts[3] == pytest.approx(4**1.15, rel=0.05)
    assert rows.max() - rows.min() > 5000


def test_bags_of_text_and_their_bytes():
    workload = Workload("text", (10, 10**6), (4, 8), (2, 1), batch=2, text=True)
    batch = batches.windows(workload, torch.tensor([5, 6, 7, 8]), ends=torch.tensor([2, 3]))
    assert batch.indices.tolist() == [5, 6, 6, 7, 6 + 5 * 50_257, 7 + 6 * 50_257]
    assert batch.offsets.tolist() == [0, 2, 4, 5, 6]

    facts, inputs, output = batches.describe(workload, batch), 8 * 11, 2 * 12 * 4
    assert facts["counted_bytes"] == output + 4 * 8 + 2 * 16
    assert facts["forward_bytes"] == inputs + output + 3 * 8 + 2 * 16
    assert facts["backward_bytes"] == inputs + output + 2 * (3 * 12 + 2 * 20)


def spoilt(fault):
    """A builder of torch's layer, whose `bind` goes through `fault(layer, batch)`."""

    def build(tables, device):
        layer = layers.embedding_bag(tables, device)
        return replace(layer, bind=lambda batch: lambda: fault(layer, batch))

    return Entry(build)


def nan_in_the_output(layer, batch):
    return layer.bind(batch)().index_fill(1, torch.tensor([5]), math.nan)


def no_sample_weights(layer, batch):
    return layer.bind(batch._replace(per_sample_weights=None))()


def no_update(layer, batch):
    return layer.bind(batch)().detach().requires_grad_()


def one_sample_left_out_of_the_gradient(layer, batch):
    output = layer.bind(batch)()
    return torch.cat([output[:-1], output[-1:].detach()])


def state_overwritten(layer, batch):
    for sums in layer.state:
        sums.zero_()
    return layer.bind(batch)()


def wrong_without_gradients(layer, batch):
    return layer.bind(batch)() * (1 if torch.is_grad_enabled() else 1.02)


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        (nan_in_the_output, "output"),
        (no_sample_weights, "output"),
        (wrong_without_gradients, "output"),
        (no_update, "weights"),
        (one_sample_left_out_of_the_gradient, "weights"),
        (state_overwritten, "(weights|state)"),
    ],
)
def test_a_wrong_result_of_ours_stops_the_notebook(fault, part, monkeypatch):
    monkeypatch.setitem(ENTRIES, OURS, spoilt(fault))
    with pytest.raises(AssertionError, match=f"in its {part} at tiny"):
        trial.sweep(lineup_of(OURS), [TINY], lambda one: one.time(STEP))


@pytest.mark.parametrize(("part", "column"), [("tables", "weights"), ("state", "state")])
def test_nan_in_the_tables_or_the_state_is_an_error(part, column):
    one = Trial(lineup_of(EMBEDDING_BAG), TINY)
    entrant = one.entrants[EMBEDDING_BAG]
    entrant.layer.restart(one.start)
    output = entrant.step()
    getattr(entrant.layer, part)[1][-1] = math.nan
    errors = Oracle(TINY, one.start, one.batch, one.gradient).errors(output, entrant.layer.tables, entrant.layer.state)
    assert getattr(errors, column) == math.inf


def test_a_peer_that_is_wrong_or_too_big_is_left_out(monkeypatch):
    def too_big(layer, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(ENTRIES, "wrong", spoilt(no_update))
    monkeypatch.setitem(ENTRIES, "big", spoilt(too_big))
    lineup = lineup_of("wrong", "big", EMBEDDING_BAG)
    assert set(trial.sweep(lineup, [TINY], lambda one: one.time(STEP))["contender"]) == {EMBEDDING_BAG}
    assert "in its weights" in lineup.reason(TINY, "wrong")
    assert lineup.reason(TINY, "big") == "big ran out of memory at tiny"


def test_a_cpu_build_of_fbgemm_is_never_its_cuda():
    if not provenance.version("fbgemm-gpu-cpu"):
        pytest.skip("needs fbgemm-gpu-cpu")
    lineup = lineup_of(FBGEMM, FBGEMM_CPU)
    assert lineup.names == [FBGEMM_CPU]
    lineup.run.on_gpu = True
    with pytest.raises(ImportError, match="needs the CUDA build"):
        lineup._load(FBGEMM)


def test_the_rebuilt_design_passes_in_each_setting_and_a_blind_bounds_check_does_not(kernel_device):
    lineup = lineup_of(device=kernel_device.type)
    lineup.names = [DESIGN_32, DESIGN_SYNC, DESIGN]
    one = Trial(lineup, TINY)
    assert list(one.entrants) == lineup.names
    design = one.entrants[DESIGN]
    assert (design.layer.module.threshold, design.layer.module.host_sync) == (256, False)

    assert overheads._notices(one, design)
    design.layer.check_bounds = design.layer.check_bounds._replace(call=lambda indices, offsets: None)
    with pytest.raises(AssertionError, match="missed a bad index"):
        overheads._notices(one, design)


def test_kernel_times_are_summed_by_call_and_lost_ones_are_noticed():
    launches = [(0, 1, "short"), (2, 4, "long"), (10, 14, "long"), (12, 17, "short")]
    assert kernel_times.per_call(launches, 2) == pytest.approx([3e-6, 7e-6])
    assert kernel_times.per_call([(0, 9, "short"), (2, 4, "long")], 1) == pytest.approx([9e-6])
    for lost in [], launches[:3], launches[:2], [(5, 5, "short")] * 2:
        with pytest.raises(RuntimeError, match="profiler gave"):
            kernel_times.per_call(lost, 2)


@pytest.mark.gpu
def test_the_profiler_finds_our_update_kernels():
    one = Trial(lineup_of(OURS, device=None), TINY)
    entrant = one.entrants[OURS]
    seconds = kernel_times.measure(entrant.contender(trial.BACKWARD), entrant.layer.update_kernels, 3, one.run.device)
    assert len(seconds) == 3
    assert 0 < min(seconds) <= max(seconds) < 0.01


@pytest.mark.gpu
def test_a_step_is_timed_on_one_thread_and_as_a_graph():
    samples = host_time.sweep(lineup_of(OURS, device=None), TINY)
    assert set(samples["work"]) == {host_time.ONE_THREAD, host_time.GRAPH}
