"""Forward, every gradient and the optimizers, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from tbe_oracles import Bags, assert_near, assert_same, bags_of, check_step, gaussian, offsets_of, random_bags, snapshot

HALF, BRAIN = torch.float16, torch.bfloat16
KERNEL_PATHS = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]
ROWS = [9, 5]  # of the default tables


@pytest.mark.parametrize(
    ("widths", "weighted", "integers", "options"),
    [
        ([1, 3, 7], True, torch.int32, {"pooling": "mean"}),
        ([8, 128, 24], False, torch.int64, {"dtype": HALF, "output_dtype": HALF}),
        ([6, 260], True, torch.int64, {"dtype": BRAIN, "output_dtype": BRAIN, "optimizer": "adagrad"}),
        ([2048, 4], False, torch.int32, {"dtype": HALF, "optimizer": "adam", "stochastic_rounding": False}),
        ([513], True, torch.int64, {"optimizer": None}),
        ([5, 5], False, torch.int32, {"pooling": "none", "dtype": BRAIN, "output_dtype": HALF}),
        ([1032, 1032], False, torch.int64, {"pooling": "none", "optimizer": "sgd"}),
    ],
    ids=str,
)
def test_awkward_widths_and_every_type(pair, widths, weighted, integers, options):
    rows = [7, 3000, 1][: len(widths)]
    module, oracle = pair(list(zip(rows, widths, strict=True)), run_threshold=3, **options)
    bags = random_bags(rows, 3, 4, weighted, dtype=integers, seed=1)
    check_step(module, oracle, bags)
    with torch.no_grad():
        out = module(*bags)
    assert out.dtype == options.get("output_dtype", torch.float32)
    assert {table.dtype for table in module.tables()} == {options.get("dtype", torch.float32)}


@pytest.mark.parametrize(("size", "length"), [(1, 40), (131, 1), (37, 5)])
def test_short_and_long_bags_of_mixed_widths(pair, size, length):
    module, oracle = pair([(30, 8), (12, 128), (40, 24)], dtype=HALF, output_dtype=HALF)
    check_step(module, oracle, random_bags([30, 12, 40], size, length))


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", None])
def test_shared_and_unused_tables(pair, pooling, optimizer):
    tables, features = [(9, 4), (6, 4), (5, 4)], [2, 0, 2, 2]
    module, oracle = pair(tables, pooling=pooling, optimizer=optimizer, feature_table_map=features, run_threshold=4)
    check_step(module, oracle, random_bags([5, 9, 5, 5], 5, 2, weighted=pooling == "sum"))


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("bags", [([], [], [], []), ([], [], [4, 4], []), ([], [8], [], [])], ids=str)
def test_empty_bags_and_features(pair, pooling, bags):
    check_step(*pair(pooling=pooling), bags_of(*bags))


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", None])
@pytest.mark.parametrize(("offsets", "shape"), [([0], (0, 8)), ([0, 0, 0], (1, 8))])
def test_a_batch_without_lookups(make, optimizer, offsets, shape):
    module, weights = make(optimizer=optimizer), torch.zeros(0, requires_grad=True)
    before = [table.clone() for table in module.tables()]
    out = module([], offsets, weights)
    out.sum().backward()
    assert_same([out, weights.grad, module.tables()], [torch.zeros(shape), torch.zeros(0), before])


@pytest.mark.parametrize(
    ("optimizer", "mode"),
    [
        ("sgd", None),
        ("adagrad", "l2"),
        ("rowwise_adagrad", "l2"),
        ("rowwise_adagrad", "decoupled"),
        ("adam", "decoupled"),
    ],
)
def test_steps_that_reach_different_rows_at_a_changing_rate(pair, optimizer, mode):
    """A row that is not looked up neither decays nor coasts, and Adam corrects for the module's count of steps."""
    decay = {"weight_decay": 0.3, "weight_decay_mode": mode} if mode else {}
    module, oracle = pair(optimizer=optimizer, betas=(0.8, 0.95), run_threshold=2, **decay)
    for seed, (lr, rows) in enumerate([(0.1, [0, 0, 0, 1]), (0.5, [1, 2]), (0.02, [0, 3, 3, 3])]):
        module.lr = oracle.lr = lr
        check_step(module, oracle, bags_of(rows, rows[::-1]), seed=seed)


@pytest.mark.parametrize(
    ("name", "mode", "peer"),
    [("sgd", "l2", torch.optim.SGD), ("adagrad", "l2", torch.optim.Adagrad), ("adam", "decoupled", torch.optim.AdamW)],
)
def test_with_every_row_in_use_the_steps_are_torch_s(make, name, mode, peer):
    module = make([(4, 4)], optimizer=name, eps=1e-8, weight_decay=0.2, weight_decay_mode=mode)
    table = module.tables()[0].cpu().double().requires_grad_()
    optimizer = peer([table], lr=0.1, weight_decay=0.2, **({} if name == "sgd" else {"eps": 1e-8}))
    indices, offsets, _ = bags_of([0, 1], [2, 3, 1])
    for seed in range(3):
        out, grad = module(indices, offsets), gaussian(2, 4, seed=seed)
        out.backward(grad.to(out.device))
        optimizer.zero_grad()
        F.embedding_bag(indices, table, offsets[:-1], mode="sum").backward(grad.double())
        optimizer.step()
    assert_near(module.tables()[0], table)


def test_a_zero_gradient_with_no_eps_leaves_the_row(counting):
    module = counting()
    (module(*bags_of([1])) * 0).sum().backward()
    assert module.tables()[0][:, 0].tolist() == [1, 2, 3, 4]


def test_a_row_that_is_not_finite_stays_in_its_own_bags(counting):
    module = counting()
    module.tables()[0][0] = torch.inf
    out = module(*bags_of([0], [1, 2, 2], [], [3]))
    assert out[:, 0].tolist() == [torch.inf, 8, 0, 4]
    out.sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([torch.inf, 1.9, 2.9, 3.9])


def test_narrow_tables_are_summed_in_float32(make):
    module = make([(2, 4)], dtype=BRAIN)
    module.tables()[0].copy_(torch.tensor([[1024], [1]]))
    assert module(*bags_of([0, 1, 1, 1])).tolist() == [[1027] * 4]


@pytest.mark.parametrize("weighted", [False, True])
def test_runs_on_either_side_of_the_threshold_and_of_a_chunk_s_end(pair, weighted):
    """Each row is looked up a chosen number of times."""
    chunk = pytest.importorskip("kernelproof.tbe.cuda.sort").MIN_CHUNK
    segments = torch.tensor([7, 8, 9, chunk - 24, chunk, 1, 2 * chunk + 5, chunk - 7, 2, chunk + 1])
    rows = torch.repeat_interleave(segments)[gaussian(int(segments.sum())).argsort()]
    indices = torch.cat([rows[:77], rows])  # so that the second table starts at an odd place
    first, second = F.pad(torch.ones(77), (0, 179)).long(), torch.arange(len(rows)).remainder(256).bincount()
    weights = gaussian(len(indices)) if weighted else None
    module, oracle = pair([(10, 4), (11, 4)], run_threshold=8, pooling="sum" if weighted else "none")
    check_step(module, oracle, Bags(indices, offsets_of(torch.cat([first, second])), weights), weigh=False)


def test_a_run_that_crosses_tiles_takes_one_step(pair):
    sort = pytest.importorskip("kernelproof.tbe.cuda.sort")
    indices = torch.repeat_interleave(torch.tensor([3, sort.ITEMS * sort.MOST_THREADS + 100, 5]))
    check_step(*pair([(4, 4)], pooling="none"), Bags(indices.flip(0), torch.tensor([0, len(indices)])))


@pytest.mark.parametrize("path", KERNEL_PATHS, indirect=True)
def test_turing_s_smaller_tile_gives_the_same_bits(pair, device, act_as_turing):
    rows, results = torch.repeat_interleave(torch.tensor([3, 5900, 31, 230, 20, 2200, 5])), []
    bags = Bags(rows[gaussian(len(rows)).argsort()], torch.tensor([0, len(rows)]))
    for _ in range(2):
        module, oracle = pair([(3000, 4)], pooling="none")
        check_step(module, oracle, bags)
        results.append(snapshot(module))
        act_as_turing(device)
    assert_same(*results)


@pytest.mark.parametrize("path", KERNEL_PATHS, indirect=True)
@pytest.mark.parametrize("steps", [1, 2, 7, 1000, 65_535, 2**40 + 1])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.999_99)])
def test_adam_s_bias_correction_on_turing_needs_no_float64(make, device, act_as_turing, betas, steps):
    act_as_turing(device)
    module = make([(1, 4)], optimizer="adam", betas=betas, lr=1, eps=0)
    module.tables()[0].zero_()
    module.state.steps.fill_(steps - 1)
    module([0], [0, 1]).sum().backward()
    mean, square = ((1 - beta) / (1 - beta**steps) for beta in betas)
    assert module.tables()[0].flatten().tolist() == pytest.approx([-mean / square**0.5] * 4, rel=1e-6)


def test_when_and_how_lookups_are_sorted_does_not_change_the_step(pair):
    results = []
    for in_forward, threshold in [(True, 3), (False, 3), (True, 1), (False, 2**16)]:
        module, oracle = pair()
        module.sort_in_forward, module.run_threshold = in_forward, threshold
        check_step(module, oracle, random_bags(ROWS, 6, 2))
        results.append(snapshot(module))
    assert_same(results[0], results[1])


@pytest.mark.parametrize("seed", range(6))
def test_random_modules_and_batches(pair, seed):
    choose = random.Random(seed)
    rows = [choose.choice([1, 2, 31, 32, 2047, 2048, 5000]) for _ in range(choose.randint(1, 3))]
    features = choose.choices(range(len(rows)), k=choose.randint(1, 4))
    pooling = ["sum", "mean", "none"][seed % 3]
    module, oracle = pair(
        [(count, 4) for count in rows], pooling=pooling, feature_table_map=features, bounds_check="warn",
        run_threshold=choose.randint(1, 9), sort_in_forward=choose.random() < 0.5,
    )  # fmt: skip
    batches = [
        random_bags(
            [rows[table] for table in features], choose.randint(1, 6), choose.randint(1, 4),
            weighted=pooling == "sum" and choose.random() < 0.5, seed=choose.randrange(1000),
        )
        for _ in range(1 + seed // 2)
    ]  # fmt: skip
    check_step(module, oracle, *batches)
    assert module.bad_lookups == 0
