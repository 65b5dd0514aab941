"""When a step is taken, and when it is not."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from tbe_oracles import assert_near, assert_same, bags_of, check_step, gaussian, random_bags, snapshot
from torch.utils.checkpoint import checkpoint

from kernelproof import TableBatchedEmbeddingBag

ROW = bags_of([0])[:2]


def first(module):
    """Row 0 of a `counting` module is 1, and then 0.9 and 0.8293 after steps with a unit gradient."""
    return round(module.tables()[0][0, 0].item(), 4)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_forwards_of_different_sizes_and_kinds_make_one_step(pair, pooling):
    module, oracle = pair(pooling=pooling, optimizer="adam" if pooling == "sum" else "rowwise_adagrad")
    one, other = random_bags([9, 5], 3, 1, weighted=pooling == "sum"), random_bags([9, 5], 1, 3, seed=1)
    check_step(module, oracle, one, bags_of([], []), other)


def test_each_backward_steps_only_for_the_forwards_that_it_reaches(counting):
    module = counting()
    one, other, _ = (module(*bags_of([row])) for row in range(3))
    other.sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([1, 1.9, 3, 4])
    one.sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([0.9, 1.9, 3, 4])


def test_two_modules_in_one_backward(counting):
    one, other = counting(), counting(lr=0.5)
    (one(*ROW) + other(*ROW) + one(*ROW)).sum().backward()
    assert (first(one), first(other)) == (0.9, 0.5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_changes_and_training_can_follow(counting, mode):
    module = counting()
    with mode():
        out = module(*bags_of([0, 2]))
    assert (out.tolist(), out.requires_grad, first(module)) == ([[4] * 4], False, 1)
    module(*ROW).sum().backward()
    assert first(module) == 0.9


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", None])
def test_frozen_tables_still_give_the_weights_their_gradient(counting, optimizer):
    module, weights = counting(optimizer=optimizer).requires_grad_(False), torch.ones(2, requires_grad=True)
    before = snapshot(module)
    assert not module(*ROW).requires_grad
    module([0, 2], [0, 2], weights).sum().backward()
    assert weights.grad.tolist() == [4, 12]
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_same(snapshot(module), before)
    assert module.requires_grad_()(*ROW).requires_grad


def test_one_table_can_be_frozen_when_gradients_are_sparse(make):
    module = make(optimizer=None)
    frozen, free = module.parameters()
    frozen.requires_grad_(False)
    module(*bags_of([1], [2, 2])).sum().backward()
    assert frozen.grad is None
    assert free.grad.to_dense()[:, 0].tolist() == [0, 0, 2, 0, 0]


def test_sparse_gradients_add_up_over_backwards(pair):
    module, oracle = pair(optimizer=None)
    for seed in range(2):
        check_step(module, oracle, random_bags([9, 5], 2, 1, seed=seed), bags_of([8], [0]), seed=seed)


def test_sparse_adam_takes_the_sparse_gradients(counting):
    module = counting(optimizer=None)
    module(*bags_of([0, 2, 2])).sum().backward()
    with torch.sparse.check_sparse_tensor_invariants():
        torch.optim.SparseAdam(module.parameters(), lr=0.1).step()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([0.9, 2, 2.9, 4])


def test_asking_only_for_other_gradients_takes_no_step(counting):
    module, weights = counting(), torch.ones(1, requires_grad=True)
    before = snapshot(module)
    assert torch.autograd.grad(module(*ROW, weights).sum(), weights)[0].tolist() == [4]
    module(*ROW, weights).sum().backward(inputs=[weights])
    assert weights.grad.tolist() == [4]
    assert_same(snapshot(module), before)


def test_a_retained_graph_steps_again(counting):
    module = counting()
    loss = module(*ROW).sum()
    loss.backward(retain_graph=True)
    assert first(module) == 0.9
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    assert first(module) == 0.8293


def test_a_backward_that_fails_changes_nothing(counting):
    module, weights = counting(), torch.ones(1, requires_grad=True)
    before = snapshot(module)
    weights.register_hook(lambda grad: 1 / 0)  # runs after the module has had its gradient
    with pytest.raises(ZeroDivisionError):
        module([1], [0, 1], weights).sum().backward()
    assert_same(snapshot(module), before)
    module(*ROW).sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([0.9, 2, 3, 4])


def test_indices_that_change_before_backward_never_train_other_rows(counting, device):
    """On a GPU they are read in place, and autograd notices. On the host they are copied."""
    module, bags = counting(), bags_of([0]).to(device)
    out = module(*bags)
    bags.indices.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace") if device.type == "cuda" else nullcontext():
        out.sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([1 if device.type == "cuda" else 0.9, 2, 3, 4])


@pytest.mark.parametrize("options", [{}, {"sort_in_forward": False}, {"optimizer": None}], ids=str)
def test_another_library_s_buffers_may_be_refilled_before_backward(counting, device, options):
    library = pytest.importorskip("cupy") if device.type == "cuda" else np
    buffers = [library.array([0, 1]), library.array([0, 1, 2]), library.array([1, 2], dtype="float32")]
    found, expected = counting(**options), counting(**options)
    tensors, copies = ([torch.from_dlpack(part) for part in parts] for parts in (buffers, copy.deepcopy(buffers)))
    losses = [(module(*bags) ** 2).sum() for module, bags in [(found, tensors), (expected, copies)]]
    buffers[0][:], buffers[1][1], buffers[2][:] = 3, 0, 7
    torch.autograd.backward(losses)
    assert_same(snapshot(found), snapshot(expected))
    assert_same(*([each.grad.to_dense() for each in module.weights.parameters()] for module in (found, expected)))
    assert first(found) == (1 if "optimizer" in options else 0.9)


def test_the_output_may_be_changed_in_place(counting):
    module = counting(optimizer="sgd")
    module(*ROW).mul_(3).sum().backward()
    assert first(module) == 0.7


@pytest.mark.parametrize("kind", ["transposed", "misaligned"])
def test_a_gradient_in_any_layout(pair, device, kind):
    (module, oracle), bags = pair(), random_bags([9, 5], 3, 1).to(device)
    grad = gaussian(8, 3, device=device).T if kind == "transposed" else gaussian(25, device=device)[1:].view(3, 8)
    before = grad.clone()
    module(*bags).backward(grad)
    oracle(*bags).backward(grad.double())
    oracle.step()
    oracle.check(module)
    assert torch.equal(grad, before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forwards", [1, 2])
def test_checkpointed_forwards_make_one_step(counting, device, forwards, reentrant):
    module, scale = counting(), torch.ones(4, device=device, requires_grad=True)
    outs = [checkpoint(lambda scale: module(*ROW) * scale, scale, use_reentrant=reentrant) for _ in range(forwards)]
    sum(outs).sum().backward()
    assert (first(module), scale.grad.tolist()) == (0.9, [forwards] * 4)


def test_the_weights_gradient_is_never_taken_from_tables_that_have_stepped_since(counting):
    module, weights = counting(), torch.ones(1, requires_grad=True)
    out = module(*ROW, weights)
    module(*ROW).sum().backward()
    with pytest.raises(RuntimeError, match="per_sample_weights"):
        out.sum().backward()


def test_a_numpy_array_may_be_refilled_before_backward(counting):
    module, indices = counting(sort_in_forward=False), np.array([0])
    out = module(indices, [0, 1])
    indices[0] = 2
    out.sum().backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([0.9, 2, 3, 4])


def test_nested_reentrant_checkpoints_make_one_step(counting, device):
    module, scale = counting(), torch.ones(4, device=device, requires_grad=True)

    def inner(scale):
        return checkpoint(lambda scale: module(*ROW) * scale, scale, use_reentrant=True)

    (checkpoint(inner, scale, use_reentrant=True) + module(*ROW)).sum().backward()
    assert first(module) == 0.9


def test_a_gradient_changed_in_place_before_the_step_is_refused(counting, device):
    module, bias = counting(), torch.zeros(4, device=device, requires_grad=True)

    def clear(parameter):
        parameter.grad.zero_()

    bias.register_post_accumulate_grad_hook(clear)
    with pytest.raises(RuntimeError, match="changed in place"):
        ((bias.view(1, 4) + module(*ROW)) * torch.ones(1, 4, device=device)).sum().backward()
    assert first(module) == 1


def test_a_state_assigned_before_backward_takes_the_step(counting):
    module = counting()
    out = module(*ROW)
    module.load_state_dict(counting().state_dict(), assign=True)
    out.sum().backward()
    assert first(module) == 0.9


def test_a_module_made_in_inference_mode_trains(counting):
    with torch.inference_mode():
        module = counting(bounds_check="warn")
    module(*ROW).sum().backward()
    assert first(module) == 0.9


def test_a_rate_set_inside_a_compiled_step_counts(counting):
    module = counting()

    def step(lr):
        module.lr = lr
        module(*ROW).sum().backward()

    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(0.5)
    assert first(module) == 0.5


def test_compiled_autograd_is_refused_rather_than_skipping_the_step():
    module = TableBatchedEmbeddingBag([(4, 4)], device="cpu")
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.raises(RuntimeError, match="compiled autograd"):
        torch.compile(lambda: module(*ROW).sum().backward(), backend="aot_eager")()


def test_data_parallel_replicas_are_refused_unless_frozen(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags, self.dense = TableBatchedEmbeddingBag([(4, 4)], device="cpu"), torch.nn.Linear(4, 1)

        def forward(self):
            return self.dense(self.bags(*ROW))

    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "meet").as_uri(), rank=0, world_size=1)
    try:
        model = Model()
        with pytest.raises(RuntimeError, match="DistributedDataParallel cannot train"):
            torch.nn.parallel.DistributedDataParallel(model)()
        model.bags.requires_grad_(False)
        assert torch.equal(torch.nn.parallel.DistributedDataParallel(model)(), model())
    finally:
        torch.distributed.destroy_process_group()


def test_the_tables_do_not_repeat_the_next_layer_s_numbers():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        table = TableBatchedEmbeddingBag([(16, 16)], device="cpu").tables()[0]
        assert not torch.allclose(table, torch.nn.Linear(16, 16).weight)


def test_autocast_changes_nothing(pair, device):
    with torch.autocast(device.type, torch.bfloat16):
        check_step(*pair(), random_bags([9, 5], 3, 1, weighted=True))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_inside_a_compiled_model(pair, path, device):
    (module, oracle), dense = pair(), gaussian(8, device=device).requires_grad_()
    exact = dense.detach().double().requires_grad_()

    def loss(layer, dense, indices, offsets):
        return (layer(indices + 1, offsets).tanh() * dense + layer(indices, offsets)).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="inductor" if path == "gpu" else "aot_eager")
    for size in (2, 3):
        bags = random_bags([8, 4], size, 1, seed=size).to(device)[:2]
        compiled(module, dense, *bags).backward()
        loss(oracle, exact, *bags).backward()
        oracle.step()
        oracle.check(module)
    assert_near(dense.grad, exact.grad)


@pytest.mark.filterwarnings("error:Sparse invariant")
def test_sparse_gradients_come_without_torchs_warning(request):
    request.addfinalizer(partial(torch.set_warn_always, torch.is_warn_always_enabled()))
    torch.set_warn_always(True)  # or an earlier test may have used it up
    tbe = TableBatchedEmbeddingBag([(4, 2)], optimizer=None)
    (gradient,) = torch.autograd.grad(tbe([3, 1, 3], [0, 3]).sum(), list(tbe.parameters()))
    assert gradient.indices().tolist() == [[1, 3]] and gradient.values().tolist() == [[1, 1], [2, 2]]
