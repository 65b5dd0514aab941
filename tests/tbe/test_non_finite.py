"""A gradient that is not finite changes nothing and is counted, however the tables are trained."""

import pytest
import torch
from tbe_oracles import assert_same, bags_of, gaussian, random_bags, snapshot

from kernelproof import EmbeddingOptimizer

pytestmark = pytest.mark.filterwarnings(
    "ignore:invalid value encountered", "ignore:TableBatchedEmbeddingBag has skipped"
)


def trainer(make, mode, **options):
    """A module, and a function that takes one step with a batch and its output's gradient."""
    rule = {"optimizer": None, "sparse": mode == "sparse"} if mode in ("sparse", "dense") else {"optimizer": "adam"}
    module, optimizer = make(**rule, step_in_backward=mode == "regardless" or None, **options), None
    if mode == "optimizer":
        optimizer = EmbeddingOptimizer(module)
    elif mode in ("sparse", "dense"):
        optimizer = (torch.optim.SparseAdam if mode == "sparse" else torch.optim.AdamW)(module.parameters())

    def step(bags, grad):
        out = module(*bags)
        out.backward(grad.to(out))
        if optimizer:
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
            optimizer.zero_grad()

    return module, step


@pytest.mark.parametrize("mode", ["default", "regardless", "optimizer", "sparse", "dense"])
def test_the_step_is_as_if_it_had_not_been(make, mode):
    (module, step), (twin, twin_step) = trainer(make, mode), trainer(make, mode)
    bags, grad = bags_of([1], [2, 2], [0], [4], weights=[1.0] * 5), gaussian(2, 8)
    step(bags, grad)
    before = snapshot(module)
    step(bags, grad.index_fill(1, torch.tensor(7), -torch.inf))
    step(bags._replace(weights=torch.tensor([1, 1, torch.nan, 1, 1])), grad)
    assert_same(snapshot(module), before)
    assert module.skipped_steps == 2
    step(bags, grad)
    for _ in range(2):
        twin_step(bags, grad)
    assert_same(snapshot(module), snapshot(twin))


@pytest.mark.parametrize(
    ("widths", "size", "value", "options"),
    [
        ([1, 3], 300, torch.nan, {"output_dtype": torch.float16}),
        ([260, 8, 24], 19, torch.inf, {"output_dtype": torch.bfloat16}),
        ([5, 5], 70, -(2.0**64), {"pooling": "none"}),
    ],
)
def test_one_value_in_any_corner_is_found(make, widths, size, value, options):
    module = make([(7, width) for width in widths], **options)
    bags, before = (torch.zeros(size * len(widths)).long(), torch.arange(size * len(widths) + 1)), snapshot(module)
    for row, column in [(0, 0), (-1, 0), (0, -1), (-1, -1)]:
        out = module(*bags)
        grad = torch.ones_like(out)
        grad[row, column] = value
        out.backward(grad)
    assert_same(snapshot(module), before)
    assert module.skipped_steps == 4


def test_the_last_of_many_weights_in_one_bag_is_found(make):
    module, weights = make([(3, 4)], optimizer="sgd"), torch.ones(9000)
    weights[-1] = torch.inf
    module(torch.zeros(9000).long(), [0, 9000], weights).backward(module.tables()[0].new_ones(1, 4))
    assert (module.state.steps, module.skipped_steps) == (0, 1)


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_a_value_that_reaches_no_row_does_no_harm(make, device, pooling):
    """As after dividing by an empty bag's length. A bag of skipped lookups is no different."""
    module, twin = (make(pooling=pooling, bounds_check="warn") for _ in range(2))
    bags = bags_of([1], [], [-1, 9], [5, 5], [3], [])
    outs = [each(*bags) for each in (module, twin)]
    outs[0].backward(torch.ones_like(outs[0]).masked_fill(outs[0] == 0, torch.nan))
    outs[1].sum().backward()
    assert_same(snapshot(module), snapshot(twin))
    assert (module.state.steps, module.skipped_steps) == (1, 0)


def test_a_bag_s_one_good_lookup_is_enough_to_spoil_the_step(make):
    module = make(bounds_check="warn")
    (module(*bags_of([], [-1, 5, 4])) * torch.nan).sum().backward()
    assert (module.state.steps, module.skipped_steps) == (0, 1)


def test_one_bad_micro_batch_or_a_bad_norm_skips_the_whole_step(make):
    module, bags = make(), random_bags([9, 5], 2, 2)
    optimizer, before = EmbeddingOptimizer(module), snapshot(module)
    for factor in (1, torch.inf, 1):
        (module(*bags).sum() * factor).backward()
    assert not module.anchor.grad.isfinite().all()
    optimizer.step()
    optimizer.zero_grad()
    module(*bags).sum().backward()
    torch.nn.utils.clip_grads_with_norm_(module.parameters(), 1, torch.tensor(torch.nan))
    optimizer.step()
    assert_same(snapshot(module), before)
    assert module.skipped_steps == 2


def test_a_gradient_that_the_loop_mends_is_stepped(counting):
    module = counting(optimizer=None, sparse=False)
    (module(*bags_of([0])).sum() * torch.inf).backward()
    next(module.parameters()).grad.nan_to_num_(posinf=1)
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    assert module.tables()[0][:, 0].tolist() == [0.5, 2, 3, 4]


def test_an_overflow_that_a_scaler_skips_is_counted_once(counting, device):
    module, scaler = counting(optimizer=None), torch.amp.GradScaler(device.type)
    scaler.scale((module(*bags_of([0])) + module(*bags_of([1]))).sum() * 1e38).backward()
    scaler.step(torch.optim.SGD(module.parameters()))
    assert (module.tables()[0][:, 0].tolist(), module.skipped_steps) == ([1, 2, 3, 4], 1)
