"""What only a GPU can show: full sizes, streams, graphs, and that the host never waits."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from tbe_oracles import Bags, assert_same, bags_of, check_step, gaussian, random_bags, snapshot

from kernelproof import EmbeddingOptimizer
from kernelproof.gpu.card import free_memory

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("path", ["gpu"])]

ROWS = [50_000, 3, 700]
TABLES = [(rows, 128) for rows in ROWS]
BUSY = 2 * 10**8  # cycles: about a tenth of a second


@pytest.fixture
def large(make):
    return lambda **options: make(TABLES, dtype=torch.float16, **{"bounds_check": "warn", **options})


def batch(seed=0, size=2000, length=10, weighted=False):
    return random_bags(ROWS, size, length, weighted, seed=seed, device="cuda")


def train(module, *batches):
    sum(module(*bags).sin().sum() for bags in batches).backward()


@contextmanager
def never_waiting():
    """torch's check sees only its own calls, so the GPU is also kept busy, and must still be so at the end."""
    torch.cuda.synchronize()
    torch.cuda._sleep(20 * BUSY)
    awake = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()


@pytest.mark.parametrize(("pooling", "optimizer"), [("sum", "rowwise_adagrad"), ("none", None)])
def test_a_table_of_more_than_two_to_the_31_elements(make, device, pooling, optimizer):
    if free_memory(device) < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    last = 2**24
    module = make([(last + 1, 128)], dtype=torch.float16, lr=0.5, eps=0, pooling=pooling, optimizer=optimizer)
    table = module.tables()[0].zero_()
    table[last], table[last - 1] = 1, 2
    for run in (1, 1000):  # a short one and a long one
        indices, offsets = (part.int() for part in bags_of([last - 1], [last] * run)[:2])
        weights = torch.ones(run + 1, requires_grad=True) if optimizer else None
        out = module(indices, offsets, weights)
        assert out.sum(0).tolist() == [2 + run] * 128
        out.sum().backward()
        if optimizer:
            assert weights.grad.tolist() == [256] + [128] * run
            assert table[-2:].flatten().tolist() == pytest.approx([1.5] * 128 + [0.5] * 128, rel=2e-3)
            assert module.optimizer_state()[0]["sum"][-2:].tolist() == [1, run**2]
            table[last], table[last - 1] = 1, 2
            module.optimizer_state()[0]["sum"][-2:] = 0
        else:
            grad = next(module.parameters()).grad.coalesce()
            assert grad.indices().tolist() == [[last - 1, last]]
            assert grad.values().tolist() == [[1] * 128, [run] * 128]
            module.zero_grad()
    assert table[:-2].amin() == table[:-2].amax() == 0
    del module, table, out
    torch.cuda.empty_cache()


def test_an_output_of_more_than_two_to_the_31_elements(make, device):
    if free_memory(device) < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    module, size = make([(2, 128)], output_dtype=torch.float16, optimizer="sgd", lr=0.25), 2**24 + 1
    module.tables()[0].fill_(1)
    offsets = torch.zeros(size + 1, dtype=torch.int64, device="cuda")
    offsets[-1] = 1
    out = module([1], offsets)
    assert out[:-1].amin() == out[:-1].amax() == 0
    assert out[-1].tolist() == [1] * 128
    out.backward(out.detach())
    assert module.tables()[0].tolist() == [[1] * 128, [0.75] * 128]
    del out
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("tables", "size", "length", "weighted", "options"),
    [
        ([(200_000, 128), (3, 128), (9000, 128)], 20_000, 40, False, {"dtype": torch.float16}),
        ([(200_000, 128), (3, 128), (9000, 128)], 50_001, 1, False, {"dtype": torch.float16, "run_threshold": 1}),
        ([(2**22 + 5, 4), (1, 4), (2047, 4)], 30_000, 30, True, {"run_threshold": 256}),
        ([(2**22 + 5, 4), (70, 4)], 30_000, 30, False, {"pooling": "none", "feature_table_map": [1, 0, 1]}),
        ([(9000, 4)] * 700, 100, 20, True, {"optimizer": None}),
        ([(500, 2048), (90_000, 4)], 3000, 15, False, {"dtype": torch.float16, "optimizer": "adam"}),
    ],
)
def test_millions_of_skewed_lookups(pair, tables, size, length, weighted, options):
    module, oracle = pair(tables, **options)
    rows = [tables[table][0] for table in oracle.features]
    first, second = (random_bags(rows, size, length, weighted, 6, seed, device="cuda") for seed in (0, 1))
    check_step(module, oracle, first, slack=2e-4)
    check_step(module, oracle, first, second, seed=1, slack=2e-4)


@pytest.mark.parametrize("weighted", [False, True])
def test_steps_repeat_bit_for_bit(large, weighted):
    batches, results = [batch(seed, 20_000, 20, weighted) for seed in range(3)], []
    for attempt in range(10):
        module = large(sort_in_forward=attempt % 2 == 0)
        for bags in batches:
            train(module, bags)
        train(module, *batches)
        results.append(module.state_dict())
        assert_same(results[-1], results[0])


@pytest.mark.filterwarnings("ignore:TableBatchedEmbeddingBag has skipped", "ignore:Synchronization debug mode")
@pytest.mark.parametrize("forwards", [1, 2])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_step_never_waits_for_the_gpu(large, forwards, in_forward):
    module, twin = large(sort_in_forward=in_forward), large()
    batches = [batch(seed, weighted=True) for seed in range(forwards)]
    batches[0].indices[5] = -1
    batches[0].weights.requires_grad_()
    for each in (module, twin):
        each.lr = 0.1
        train(each, *batches)  # loads the kernels
    with never_waiting():
        module.lr = module.lr / 2
        train(module, *batches)
    twin.lr = 0.05
    train(twin, *batches)
    assert_same(snapshot(module), snapshot(twin))
    assert module.bad_lookups == 2


@pytest.mark.filterwarnings("ignore:TableBatchedEmbeddingBag has skipped")
@pytest.mark.parametrize(
    ("forwards", "options"), [(1, {}), (1, {"sort_in_forward": False}), (2, {}), (1, {"optimizer": "adam"})]
)
def test_a_captured_step_sees_new_lookups_and_a_new_rate(large, forwards, options):
    module, twin = large(**options), large(**options)
    held = [batch(seed) for seed in range(forwards)]
    for each in (module, twin):
        train(each, *held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(module, *held)
    assert_same(snapshot(module), snapshot(twin))
    for step, lr in enumerate([0.1, 0.5, 0.01]):
        for indices, offsets, _ in held:
            offsets[1:-1] = (gaussian(len(offsets) - 2, seed=step).sigmoid() * len(indices)).long().sort().values
            indices.copy_(gaussian(len(indices), seed=step).mul(10**step).abs().long())
        module.lr = twin.lr = lr
        graph.replay()
        train(twin, *held)
        assert_same(snapshot(module), snapshot(twin))
    assert module.bad_lookups == twin.bad_lookups > 0


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_neither_a_skipped_step_nor_a_loop_with_everything_waits_for_the_gpu(large, with_optimizer):
    module, batches, scaler = large(), [batch(seed) for seed in range(2)], torch.amp.GradScaler()
    scale = torch.ones((), device="cuda", requires_grad=True)
    optimizer = EmbeddingOptimizer(module, torch.optim.Adam([scale], fused=True)) if with_optimizer else None

    def step(factor):
        if optimizer is None:
            return (module(*batches[0]).sin().sum() * factor).backward()
        for bags in batches:
            scaler.scale(module(*bags).sin().sum() * scale * factor).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(1.0)  # loads the kernels
    step(torch.inf)
    with never_waiting():
        step(torch.inf)
        step(1.0)
    assert (module.state.steps, module.skipped_steps) == (2, 2)
    assert all(table.isfinite().all() for table in module.tables())


def test_a_captured_optimizer_follows_its_scheduler_and_skips_a_bad_gradient(large):
    modules, bags, factor = (large(), large()), batch(), torch.ones((), device="cuda")
    optimizers = [EmbeddingOptimizer(module) for module in modules]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]

    def step(which):
        optimizers[which].zero_grad()
        (modules[which](*bags).sin().sum() * factor).backward()
        torch.nn.utils.clip_grad_norm_(modules[which].parameters(), 1)
        optimizers[which].step()

    step(0)
    step(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(0)
    for value in (1, torch.nan, 2):
        factor.fill_(value)
        for scheduler in schedulers:
            scheduler.step()
        graph.replay()
        step(1)
        assert_same(*map(snapshot, modules))
    assert (modules[0].state.steps, modules[0].skipped_steps) == (3, 1)


@pytest.mark.parametrize(("forwards", "in_forward"), [(1, True), (1, False), (2, True)])
def test_backward_may_be_captured_without_the_step(large, forwards, in_forward):
    """As torch advises for `GradScaler`. Its scale passes through 1 here."""
    modules, held = [large(sort_in_forward=in_forward) for _ in range(2)], [batch(seed) for seed in range(forwards)]
    optimizers = [EmbeddingOptimizer(module) for module in modules]
    scalers = [torch.amp.GradScaler(init_scale=0.25, growth_interval=1) for _ in modules]

    def backward(which):
        optimizers[which].zero_grad()
        scalers[which].scale(sum(modules[which](*bags).sin().sum() for bags in held)).backward()

    backward(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backward(0)
    for _ in range(4):
        for bags in held:
            bags.indices.floor_divide_(2)
        graph.replay()
        backward(1)
        for optimizer, scaler in zip(optimizers, scalers, strict=True):
            scaler.step(optimizer)
            scaler.update()
        assert_same(*map(snapshot, modules))
    assert modules[0].state.steps == 4
    with pytest.raises(RuntimeError, match="between replays"):
        optimizers[0].zero_grad(set_to_none=False)


def test_micro_batches_through_a_graphed_head_keep_their_own_gradients(large):
    modules, sample = (large(), large()), torch.zeros(2000, 384, device="cuda", requires_grad=True)
    for module, head in zip(modules, (torch.sin, torch.cuda.make_graphed_callables(torch.sin, (sample,))), strict=True):
        optimizer = EmbeddingOptimizer(module)
        for seed in range(2):
            head(module(*batch(seed))).sum().backward()
        optimizer.step()
    assert_same(*map(snapshot, modules))


def test_a_collected_gradient_moves_with_its_module(counting):
    module = counting()
    optimizer = EmbeddingOptimizer(module)
    module([0], [0, 1]).sum().backward()
    module.cpu()
    optimizer.step()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([0.9, 2, 3, 4])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_raising_cannot_be_captured(large):
    module, bags = large(bounds_check="raise"), batch()
    expected = module(*bags).detach()
    with pytest.raises(RuntimeError, match='CUDA graph needs "warn"'), torch.cuda.graph(torch.cuda.CUDAGraph()):
        module(*bags)
    assert torch.equal(module(*bags), expected)


@pytest.mark.parametrize("bounds_check", ["raise", "warn"])
def test_work_follows_the_caller_s_stream(large, bounds_check):
    module, twin, bags = large(bounds_check=bounds_check), large(), batch()
    late = Bags(torch.zeros_like(bags.indices), bags.offsets)
    for _ in range(3):
        train(twin, bags)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(BUSY)
            late.indices.copy_(bags.indices)
            train(module, late)
            late.indices.zero_()
        found = snapshot(module)
    assert_same(found, snapshot(twin))


def test_backward_called_on_another_stream_than_forward(large):
    """The step is held up, while forward's stream writes over all the memory that has been given back to it."""
    module, twin, bags, side = large(), large(), batch(), torch.cuda.Stream()
    for hold in (0, 10 * BUSY):  # the first round loads the kernels
        train(twin, bags)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            loss = module(*bags).sin().sum()
        one = torch.ones_like(loss)
        torch.cuda.synchronize()
        loss.register_hook(lambda grad, hold=hold: hold_up(torch.cuda.default_stream(), hold))
        loss.backward(one)
        with torch.cuda.stream(side):
            litter = [torch.zeros(2**power, device="cuda") for power in range(20, 7, -1) for _ in range(16)]
        torch.cuda.synchronize()
        del litter
        assert_same(snapshot(module), snapshot(twin))


def test_a_forward_that_is_dropped_keeps_its_memory_until_its_sort_has_ended(large, monkeypatch):
    from kernelproof.tbe.cuda.sort import Sorter

    module, bags, sort = large(), batch(), Sorter.sort
    module(*bags)

    def late_sort(sorter, stream):
        hold_up(torch.cuda.ExternalStream(stream.handle), BUSY)
        sort(sorter, stream)

    monkeypatch.setattr(Sorter, "sort", late_sort)
    module(*bags)
    litter = [torch.full((2**power,), -1, device="cuda") for power in range(18, 7, -1) for _ in range(16)]
    torch.cuda.synchronize()
    assert all((part == -1).all() for part in litter)


def test_forward_and_backward_may_be_captured_apart(large):
    module, twin, bags = large(), large(), batch()
    for each in (module, twin, twin):
        train(each, bags)
    forward, backward, side = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(forward, stream=side):
        loss = module(*bags).sin().sum()
    with torch.cuda.graph(backward, pool=forward.pool(), stream=side):
        loss.backward()
    forward.replay()
    backward.replay()
    assert_same(snapshot(module), snapshot(twin))


def hold_up(stream, cycles):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)


def test_modules_in_threads_keep_to_their_own_work(large):
    bags = batch()

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            module = large(bounds_check="raise")
            for _ in range(5):
                train(module, bags)
            return snapshot(module)

    torch.cuda.synchronize()
    expected = run(0)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(run, range(12)):
            assert_same(found, expected)


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_working_memory_is_at_most_32_bytes_a_lookup(make, weighted, in_forward):
    module = make([(200_000, 128)] * 8, dtype=torch.float16, sort_in_forward=in_forward)
    bags = random_bags([200_000] * 8, 16_384, 20, weighted, device="cuda")
    grad = gaussian(16_384, 8 * 128, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = module(*bags)
    out.backward(grad)
    after = torch.cuda.memory_stats()
    assert after["requested_bytes.all.peak"] - before - out.nbytes <= 32 * len(bags.indices)
    assert after["requested_bytes.all.current"] - before <= out.nbytes  # though the graph is still held


def test_cupy_arrays(large):
    cupy = pytest.importorskip("cupy")
    module, twin, bags = large(), large(), batch(weighted=True)
    arrays = [cupy.from_dlpack(part) for part in bags]
    train(module, arrays, [array[::-1].copy()[::-1] for array in arrays])
    train(twin, bags, bags)
    assert_same(snapshot(module), snapshot(twin))


def test_training_goes_on_across_devices(pair):
    module, oracle = pair(optimizer="adam")
    bags = random_bags([9, 5], 4, 2)
    check_step(module, oracle, bags)
    on_cpu = copy.deepcopy(module).cpu()
    assert {tensor.device.type for tensor in on_cpu.buffers()} == {"cpu"}
    on_cpu(*bags.to("cuda")).sum().backward()
    oracle(*bags.to("cuda")).sum().backward()
    oracle.step()
    check_step(on_cpu.cuda(), oracle, bags)


@pytest.mark.filterwarnings("ignore:TableBatchedEmbeddingBag has skipped")
def test_assigning_a_state_from_another_device(make):
    module, source, bags = make(device="cpu", bounds_check="warn"), make(seed=1, bounds_check="warn"), bags_of([1], [7])
    module.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    train(module, bags)
    train(source, bags)
    assert_same(snapshot(module), snapshot(source))
    assert module.bad_lookups == 1
