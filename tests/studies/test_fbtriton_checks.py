"""The workloads and checks behind the embedding verdicts: each check must be able to say no."""

import math
import weakref
from dataclasses import replace

import pytest
import torch

from kernelproof.lab import Mismatch, Process, Run, Suite, Unavailable
from kernelproof.lab.results import provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import batches, workloads
from kernelproof.studies.fbtriton.experiments import host_time, update_kernels
from kernelproof.studies.fbtriton.experiments.overheads import Overheads
from kernelproof.studies.fbtriton.experiments.passes import STEP, WITH_HOST, Step, StepOnBothClocks
from kernelproof.studies.fbtriton.providers import (
    DESIGN_32,
    DESIGN_SYNC,
    LAYERS,
    OURS_LATE_SORT,
    Design,
    Fbgemm,
    FbgemmCpu,
    Ours,
    OursWithDefaults,
    TorchEmbeddingBag,
)
from kernelproof.studies.fbtriton.workloads import Bags, Limits

CPU = torch.device("cpu")
TINY = Bags("tiny", rows=(2, 50, 9), widths=(4, 12, 4), bags=(9, 1, 2), batch=8, ragged=True, weighted=True)

pytestmark = pytest.mark.usefixtures("project", "shown")


@pytest.fixture(autouse=True)
def no_layers_left():
    yield
    LAYERS.keep_only((), CPU)


def suite_of(*providers, device="cpu"):
    return Suite(Run("34_tbe_step", device=device), providers)


def test_the_family_is_seeded_and_varied():
    family = workloads.seeded(0)
    assert family == workloads.seeded(0) != workloads.seeded(1)
    assert len(family) >= 60
    assert len({frozenset(2 ** math.ceil(math.log2(width)) for width in w.widths) for w in family}) == 8
    assert len({(w.ragged, w.weighted, bool(w.skew)) for w in family}) == 8
    assert sum(w.batch * max(w.bags) < min(w.rows) for w in family) >= 5  # segments near 1
    assert sum(max(w.rows) <= 1000 for w in family) >= 5
    assert len({w.name for w in workloads.everything()}) == len(workloads.everything())
    assert len(workloads.SHARD.tables) == len(workloads.SHARD.bags) == 66


def test_the_example_has_the_statistics_that_the_post_gives():
    example = workloads.EXAMPLE
    one_table = replace(example, rows=example.rows[:1], widths=(4,), bags=example.bags[:1])
    counts, tables = batches.generate(one_table, CPU).indices.unique(return_counts=True)[1], len(example.rows)
    found = [tables * example.batch, tables * int(counts.sum()), tables * len(counts), int(counts.max())]
    assert found == pytest.approx([4.2e6, 83e6, 3e6, 125e3], rel=0.03)


def test_only_a_small_table_with_long_bags_takes_the_histogram():
    tables = [(65, 128), (64, 63), (64, 129), (64, 128), (64, 64), (2, 128)]
    assert workloads.histogram_table(tables, [99, 99, 99, 63, 63, 1]) is None
    assert workloads.histogram_table(tables, [99, 99, 99, 64, 127, 1]) == 3


def test_segments_have_the_length_asked_for():
    workload = replace(workloads.MIDDLE_SEGMENTS, segments=(4, 4)).within(Limits(1 << 20, 1 << 22))
    indices = batches.generate(workload, CPU).indices.view(len(workload.rows), -1)
    assert all(set(table.unique(return_counts=True)[1].tolist()) == {4} for table in indices)


def test_zipf_has_its_law_and_its_popular_rows_are_scattered():
    workload = Bags.alike("zipf", tables=1, rows=10_000, width=4, bag=50, batch=2000, skew=1.15)
    counts, rows = batches.generate(workload, CPU).indices.bincount().topk(20)
    assert counts[0] / counts[3] == pytest.approx(4**1.15, rel=0.05)
    assert rows.max() - rows.min() > 5000


def test_bags_of_text_and_their_bytes():
    workload = Bags("text", (10, 10**6), (4, 8), (2, 1), batch=2, text=True)
    batch = batches.windows(workload, torch.tensor([5, 6, 7, 8]), ends=torch.tensor([2, 3]))
    assert batch.indices.tolist() == [5, 6, 6, 7, 6 + 5 * 50_257, 7 + 6 * 50_257]
    assert batch.offsets.tolist() == [0, 2, 4, 5, 6]

    facts, inputs, output = batches.describe(workload, batch), 8 * 11, 2 * 12 * 4
    assert facts["counted_bytes"] == output + 4 * 8 + 2 * 16
    assert facts["forward_bytes"] == inputs + output + 3 * 8 + 2 * 16
    assert facts["backward_bytes"] == inputs + output + 2 * (3 * 12 + 2 * 20)


class Spoilt(TorchEmbeddingBag):
    """torch's layer, whose forward goes through `fault(layer, batch)`."""

    def __init__(self, name, fault):
        super().__init__(name)
        self.fault = fault

    def bind(self, layer, batch):
        return lambda: self.fault(layer, batch)


def nan_in_the_output(layer, batch):
    return layer.module.bind(batch)().index_fill(1, torch.tensor([5]), math.nan)


def no_sample_weights(layer, batch):
    return layer.module.bind(batch._replace(per_sample_weights=None))()


def no_update(layer, batch):
    return layer.module.bind(batch)().detach().requires_grad_()


def one_sample_left_out_of_the_gradient(layer, batch):
    output = layer.module.bind(batch)()
    return torch.cat([output[:-1], output[-1:].detach()])


def state_overwritten(layer, batch):
    for sums in layer.state:
        sums.zero_()
    return layer.module.bind(batch)()


def wrong_without_gradients(layer, batch):
    return layer.module.bind(batch)() * (1 if torch.is_grad_enabled() else 1.02)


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
def test_a_wrong_result_of_ours_stops_the_notebook(fault, part):
    with pytest.raises(Mismatch, match=f"in its {part}\nChecking {OURS} at tiny"):
        suite_of(Spoilt(OURS, fault)).measure(Step, [TINY])


@pytest.mark.parametrize(("part", "column"), [("tables", "weights"), ("state", "state")])
def test_nan_in_the_tables_or_the_state_is_an_error(part, column):
    benchmark = Step(TINY, CPU, seed=0)
    call = benchmark.prepare(TorchEmbeddingBag())
    call.layer.restart(benchmark.start)
    output = call.step()
    getattr(call.layer, part)[1][-1] = math.nan
    assert getattr(benchmark.reference.errors(output, call.layer.tables, call.layer.state), column) == math.inf


def test_a_peer_that_is_wrong_or_too_big_is_left_out():
    def too_big(layer, batch):
        raise torch.OutOfMemoryError

    suite = suite_of(Spoilt("wrong", no_update), Spoilt("big", too_big), TorchEmbeddingBag())
    assert set(suite.measure(Step, [TINY]).samples["contender"]) == {EMBEDDING_BAG}
    assert "in its weights" in suite.reason(TINY, "wrong")
    assert suite.reason(TINY, "big") == "big ran out of memory at tiny"


def test_variants_share_a_layer_until_the_tables_change():
    def layer(workload, provider):
        return Step(workload, CPU, seed=0).prepare(provider).layer

    first = weakref.ref(layer(TINY, Ours()))
    assert layer(replace(TINY, batch=4), Ours(OURS_LATE_SORT, sort_in_forward=False)) is first()
    assert layer(TINY, OursWithDefaults()) is not first()
    Step(replace(TINY, rows=(3, 50, 9)), CPU, seed=0)
    assert first() is None


def test_a_provider_can_run_in_its_own_process():
    suite = suite_of(Ours(), Ours("apart", process=Process(), sort_in_forward=False))
    samples, checks = suite.measure(StepOnBothClocks, [TINY])
    assert checks["output"].nunique() == 1 and list(checks["contender"]) == [OURS, "apart"]
    assert samples.groupby("work")["contender"].agg(set).to_dict() == {w: {OURS, "apart"} for w in (STEP, WITH_HOST)}
    assert set(suite.measure(host_time.ShortStep, [TINY]).samples["contender"]) == {OURS, "apart"}
    assert torch.autograd.is_multithreading_enabled()


def test_a_cpu_build_of_fbgemm_is_never_its_cuda():
    if not provenance.version("fbgemm-gpu-cpu"):
        pytest.skip("needs fbgemm-gpu-cpu")
    assert list(suite_of(Fbgemm(), FbgemmCpu()).providers) == [FBGEMM_CPU]
    with pytest.raises(Unavailable, match="needs the CUDA build"):
        Fbgemm().load(CPU)


def test_the_rebuilt_design_passes_in_each_setting(kernel_device):
    benchmark = Step(TINY, kernel_device, seed=0)
    for provider in Design(DESIGN_32, threshold=32), Design(DESIGN_SYNC, host_sync=True), Design():
        call = benchmark.prepare(provider)
        assert benchmark.check(provider, call)["weights"] <= provider.tolerance
    assert (call.layer.module.threshold, call.layer.module.host_sync) == (256, False)


def test_a_blind_bounds_check_fails():
    pytest.importorskip("fbgemm_gpu")
    benchmark, provider = Overheads(TINY, CPU, seed=0), FbgemmCpu()
    call = benchmark.prepare(provider)
    assert benchmark.check(provider, call)["weights"] <= provider.tolerance
    call.layer.check_bounds = call.layer.check_bounds._replace(call=lambda indices, offsets: None)
    with pytest.raises(Mismatch, match="missed a bad index"):
        benchmark.check(provider, call)


def test_our_update_kernels_are_named_as_the_library_names_them():
    update = pytest.importorskip("kernelproof.tbe.kernels.update")
    assert set(Ours().update_kernels()) == {name for name in vars(update) if name.startswith("update_")} != set()


def test_kernel_times_are_summed_by_call_and_lost_ones_are_noticed():
    launches = [(0, 1, "short"), (2, 4, "long"), (10, 14, "long"), (12, 17, "short")]
    assert update_kernels.per_call(launches, 2) == pytest.approx([3e-6, 7e-6])
    assert update_kernels.per_call([(0, 9, "short"), (2, 4, "long")], 1) == pytest.approx([9e-6])
    for lost in [], launches[:3], launches[:2], [(5, 5, "short")] * 2:
        with pytest.raises(RuntimeError, match="profiler gave"):
            update_kernels.per_call(lost, 2)


@pytest.mark.gpu
def test_the_profiler_finds_our_update_kernels():
    samples, _ = suite_of(Ours(), device=None).measure(update_kernels.UpdateKernels, [TINY], samples=3)
    assert len(samples) == 3
    assert 0 < samples["seconds"].min() <= samples["seconds"].max() < 0.01


@pytest.mark.gpu
def test_a_step_is_timed_on_one_thread_and_as_a_graph():
    samples, _ = suite_of(Ours(), device=None).measure(host_time.ShortStep, [TINY], samples=60)
    assert set(samples["work"]) == {host_time.ONE_THREAD, host_time.GRAPH}
