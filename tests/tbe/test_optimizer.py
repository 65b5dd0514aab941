"""`EmbeddingOptimizer` in ordinary training loops, against `nn.EmbeddingBag` and torch's optimizers in float64."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
from tbe_loops import Model, assert_alike, batch, exact_twin, train
from tbe_oracles import assert_near, assert_same, bags_of, gaussian, random_bags, snapshot
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from kernelproof import EmbeddingOptimizer

ROW = bags_of([0])[:2]
on_torch = pytest.mark.parametrize("path", ["torch", pytest.param("gpu", marks=pytest.mark.gpu)])
ARRANGEMENTS = {
    "joined": lambda model: [EmbeddingOptimizer(model, SGD(model.parameters(), lr=0.05))],
    "joined, fused": lambda model: [EmbeddingOptimizer(model, SGD(model.named_parameters(), lr=0.05, fused=True))],
    "apart": lambda model: [SGD(model.dense.parameters(), lr=0.05), EmbeddingOptimizer(model.bags)],
    "both hold it": lambda model: [SGD(model.parameters(), lr=0.05), EmbeddingOptimizer([model])],
    "both hold it, fused": lambda model: [EmbeddingOptimizer(model), SGD(model.parameters(), lr=0.05, fused=True)],
}
HALVING = partial(lr_scheduler.ExponentialLR, gamma=0.5)
LOOPS = {
    "plain": {},
    "accumulated": {"micro_batches": 3},
    "clipped": {"clip": 0.5},
    "scaled": {"scaler": True},
    "scheduled": {"schedule": partial(lr_scheduler.LambdaLR, lr_lambda=[0, 0.5, 2, 1].__getitem__)},
    "everything": {"micro_batches": 2, "clip": 0.5, "scaler": True, "schedule": HALVING},
    "zeroed by the model": {"zero_grad": torch.nn.Module.zero_grad},
    "zeroed in place": {"zero_grad": partial(torch.nn.Module.zero_grad, set_to_none=False), "clip": 0.5},
    "never zeroed": {"zero_grad": lambda model: None, "clip": 0.5},
    "clipped by the largest": {"clip": 0.1, "norm_type": torch.inf},
    "clipped by the sum": {"clip": 1, "norm_type": 1},
}


def column(module):
    return module.tables()[0][:, 0].tolist()


def check_loop(bags, device, rule, arrangement, scaler=False, **loop):
    model, (twin, optimizers) = Model(bags, device), exact_twin(bags.tables(), rule)
    scaler = torch.amp.GradScaler(device.type, growth_interval=1, enabled=scaler)
    norms = train(model, ARRANGEMENTS[arrangement](model), scaler=scaler, **loop)
    for found, exact in zip(norms, train(twin, optimizers, **loop), strict=True):
        assert exact > loop["clip"]
        assert_near(found.float(), exact, 2e-5)
    assert_alike(model, twin)


@on_torch
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_trains_as_torch_does(make, device, loop, arrangement):
    rule = "sgd" if loop in ("scaled", "accumulated") else "adagrad"
    check_loop(make(optimizer=rule), device, rule, arrangement, **LOOPS[loop])


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "adam"])
def test_every_rule_in_a_loop_with_everything(make, device, rule):
    loop = LOOPS["everything"] | {"steps": 2, "batches": partial(batch, weighted=rule == "adam")}
    check_loop(make(optimizer=rule, run_threshold=4), device, rule, "joined", **loop)


@on_torch
def test_a_schedule_that_cycles_momentum(make, device):
    model = Model(make(optimizer="adam"), device)
    twin, (_, of_tables) = exact_twin(model.bags.tables(), "adam")
    schedule = partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=6)
    train(model, [EmbeddingOptimizer(model, Adam(model.parameters()))], 5, schedule=schedule)
    train(twin, [Adam(twin.dense.parameters()), of_tables], 5, schedule=schedule)
    assert_alike(model, twin)


@pytest.mark.parametrize("order", [2, 1, 3.5, torch.inf])
def test_the_norm_is_that_of_the_summed_rows_short_runs_and_long(pair, device, order):
    module, oracle = pair([(3, 8), (300, 20)], pooling="mean", run_threshold=2)
    EmbeddingOptimizer(module)
    bags = random_bags([3, 300], 6, 60, weighted=True).to(device)
    for layer in (module, oracle):
        out = layer(*bags)
        out.backward(gaussian(*out.shape, device=device).to(out.dtype))
    exact = torch.cat([grad.flatten() for grad in oracle.gradients()]).norm(order)
    assert_near(module.anchor.grad.norm(order), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_plain_loop_gives_the_bits_of_the_step_in_backward(make, device, dtype):
    module, in_backward = make(dtype=dtype), make(dtype=dtype)
    optimizer = EmbeddingOptimizer(module)
    for seed in range(2):
        before = snapshot(module)
        optimizer.zero_grad()
        for each in (module, in_backward):
            each(*random_bags([9, 5], 3, 2, seed=seed).to(device)).sin().sum().backward()
        assert_same(snapshot(module), before)
        optimizer.step()
        assert_same(snapshot(module), snapshot(in_backward))


@on_torch
@pytest.mark.parametrize("rule", ["sgd", "rowwise_adagrad"])
def test_mixed_precision_gives_the_unscaled_loop_s_tables_and_skips_overflows(make, device, rule):
    """The scale starts far too high, as `GradScaler`'s does."""
    model, twin = (Model(make(optimizer=rule, lr=0.01, eps=1e-8), device) for _ in range(2))
    optimizer, unscaled = (EmbeddingOptimizer(each, SGD(each.parameters(), lr=0.01)) for each in (model, twin))
    scaler, overflows = torch.amp.GradScaler(device.type), 0
    for step in range(20):
        before, scale = snapshot(model), scaler.get_scale()
        with torch.autocast(device.type, torch.float16):
            loss, twins = model(*batch(step, device)), twin(*batch(step, device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            overflows += 1
            assert_same(snapshot(model), before)
        else:
            twins.backward()
            unscaled.step()
        optimizer.zero_grad()
        unscaled.zero_grad()
    assert 0 < overflows == model.bags.skipped_steps < 10
    torch.testing.assert_close(model.bags.tables(), twin.bags.tables(), rtol=0, atol=1e-4)


def test_four_quarters_of_a_loss_move_a_weight_as_the_whole_does(counting):
    module = counting()
    optimizer = EmbeddingOptimizer(module)
    for _ in range(4):
        (module(*ROW).sum() / 4).backward()
    optimizer.step()
    assert column(module) == pytest.approx([0.9, 2, 3, 4])


def test_micro_batches_may_share_one_buffer(counting, device):
    module, (indices, offsets, weights) = counting(optimizer="sgd"), bags_of([0], weights=[1.0]).to(device)
    optimizer = EmbeddingOptimizer(module)
    for _ in range(2):
        module(indices, offsets, weights).sum().backward()
        indices += 1
        weights *= 2
    optimizer.step()
    assert column(module) == pytest.approx([0.9, 1.8, 3, 4])


@pytest.mark.filterwarnings("ignore:TableBatchedEmbeddingBag has skipped")
@pytest.mark.parametrize("sort_in_forward", [False, True])
def test_bad_lookups_stay_bad_in_the_batches_that_are_kept(counting, sort_in_forward):
    module = counting(optimizer="sgd", bounds_check="warn", sort_in_forward=sort_in_forward)
    optimizer = EmbeddingOptimizer(module)
    for indices, offsets in [
        ([2**32, 1, -1], [0, 3]),
        ([0, 2, 0], [1, 2]),
        ([3], [0, 2**32 + 1]),
        ([3], [-(2**32), 1]),
    ]:
        module(indices, offsets).sum().backward()
    optimizer.step()
    assert column(module) == pytest.approx([1, 1.9, 2.9, 4])


@on_torch
@pytest.mark.parametrize(
    "halve",
    [
        lambda p: p.grad.mul_(0.5),
        lambda p: p.grad.data.div_(2),
        lambda p: p.grad.detach().view(-1).mul_(torch.tensor([0.5])),
        lambda p: setattr(p, "grad", p.grad.__itruediv__(2)),
        lambda p: setattr(p.grad, "data", p.grad.data.__imul__(0.5)),
        lambda p: torch._foreach_div_([p.grad], 2),
        lambda p: p.grad.mul_(1 / p.grad.pow(2).sum().sqrt()),
        lambda p: p.grad.mul_(1 / torch.linalg.norm(p.grad.float())),
    ],
)
def test_scaling_by_hand_reaches_the_tables(counting, halve):
    module = counting(optimizer="sgd")
    optimizer = EmbeddingOptimizer(module)
    module(*ROW).sum().backward()
    halve(module.anchor)
    module(*bags_of([1])).sum().backward()
    optimizer.step()
    assert column(module) == pytest.approx([0.95, 1.9, 3, 4])


@on_torch
@pytest.mark.parametrize(
    "use",
    [
        lambda p: clip_grad_value_([p], 0.1),
        lambda p: clip_grad_value_([p], 0.1, foreach=False),
        lambda p: p.grad.add_(1),
        lambda p: p.grad / 2,
        lambda p: p.grad.abs().sum(),
        lambda p: (p.grad**2).mean(),
        lambda p: p.grad.tolist(),
        lambda p: torch.cat([p.grad.flatten()]),
        lambda p: setattr(p.grad, "data", torch.zeros_like(p)),
    ],
)
def test_what_needs_the_gradient_s_elements_is_refused(counting, use):
    module = counting()
    EmbeddingOptimizer(module)
    module(*ROW).sum().backward()
    with pytest.raises(NotImplementedError, match="sparse=False"):
        use(module.anchor)


@on_torch
def test_a_gradient_zeroed_between_forward_and_backward_or_before_the_step_is_gone(counting):
    module = counting(optimizer="sgd")
    optimizer = EmbeddingOptimizer(module)
    module(*ROW).sum().backward()
    out = module(*bags_of([1]))
    module.zero_grad()
    out.sum().backward()
    optimizer.step()
    module(*ROW).sum().backward()
    module.anchor.grad = torch.zeros_like(module.anchor)
    optimizer.step()
    assert column(module) == pytest.approx([1, 1.9, 3, 4])


@on_torch
def test_autograd_grad_and_a_failed_backward_collect_nothing(counting):
    module, weights = counting(), torch.ones(1, requires_grad=True)
    optimizer, before = EmbeddingOptimizer(module), snapshot(module)
    torch.autograd.grad(module(*ROW, weights).sum(), weights)
    with pytest.raises(NotImplementedError, match="grad cannot"):
        torch.autograd.grad(module(*ROW, weights).sum(), [weights, module.anchor], allow_unused=True)
    weights.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        module(*ROW, weights).sum().backward()
    optimizer.step()
    assert_same(snapshot(module), before)


@on_torch
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_micro_batches_in_a_closure(counting, device, reentrant):
    module, scale = counting(optimizer="sgd"), torch.ones(4, device=device, requires_grad=True)
    optimizer = EmbeddingOptimizer(module, SGD([scale], lr=0.25))

    def closure():
        optimizer.zero_grad()
        for _ in range(2):
            checkpoint(lambda scale: module(*ROW) * scale, scale, use_reentrant=reentrant).sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    assert (column(module), scale.tolist()) == (pytest.approx([0.8, 2, 3, 4]), [0.5] * 4)


@on_torch
@pytest.mark.parametrize("join", [lambda out, p: out + p[None], lambda out, p: torch.cat([p[None], out])])
def test_a_gradient_that_shares_memory_with_a_parameter_s_is_unscaled_once(counting, device, join):
    module, parameter = counting(optimizer="sgd"), torch.zeros(4, device=device, requires_grad=True)
    optimizer, scaler = EmbeddingOptimizer(module, SGD([parameter], lr=1)), torch.amp.GradScaler(device.type)
    for _ in range(2):
        joined = join(module(*ROW), parameter)
        scaler.scale((joined * torch.ones_like(joined)).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (column(module), parameter.tolist()) == (pytest.approx([0.8, 2, 3, 4]), [-2] * 4)


@on_torch
@pytest.mark.parametrize("view", [lambda out: out, lambda out: out.view(2, 2)])
def test_a_gradient_of_its_own_is_not_copied(counting, view):
    module, seen = counting(), []
    EmbeddingOptimizer(module)
    out = module(*ROW)
    out.register_hook(lambda grad: seen.append(grad.data_ptr()))
    view(out).sin().sum().backward()
    assert [module._engine.gradient.output_grads[0].grad.data_ptr()] == seen


@on_torch
def test_a_gradient_that_is_put_back_after_zero_grad_is_refused(counting):
    module = counting()
    optimizer = EmbeddingOptimizer(module)
    module(*ROW).sum().backward()
    saved = module.anchor.grad
    optimizer.zero_grad()
    module.anchor.grad = saved
    with pytest.raises(NotImplementedError, match="putting it back"):
        optimizer.step()


@on_torch
def test_fine_tuning_starts_at_the_chosen_rate_and_not_where_the_last_schedule_ended(counting):
    trained, module = counting(), counting(lr=0.5)
    lr_scheduler.LambdaLR(EmbeddingOptimizer(trained), lambda step: torch.tensor(0.0))
    module.load_state_dict(trained.state_dict())
    assert module.lr == 0
    assert EmbeddingOptimizer(module).param_groups[0]["lr"] == module.lr == 0.5


def test_each_module_has_its_group_whose_settings_count(counting):
    one, other = counting(optimizer="sgd"), counting(optimizer="sgd", lr=0.5)
    optimizer = EmbeddingOptimizer([one, other, one])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5]
    optimizer.param_groups[0].update(lr=0.25, weight_decay=1)
    other.lr = 0.75
    (one(*ROW) + other(*ROW)).sum().backward()
    optimizer.step()
    assert [(column(each)[0], each.lr) for each in (one, other)] == [(0.5, 0.25), (0.25, 0.75)]


@on_torch
def test_hooks_and_the_profiler_see_each_step(counting):
    optimizer, seen = EmbeddingOptimizer(counting()), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert seen == [optimizer] * 4
    assert "Optimizer.step#EmbeddingOptimizer.step" in [event.name for event in profile.function_events]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@on_torch
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_training_resumes_exactly(make, device, way):
    def start(seed):
        model = Model(make(optimizer="adam", dtype=torch.float16, seed=seed), device)
        return model, EmbeddingOptimizer(model, AdamW(model.parameters()))

    model, optimizer = start(0)
    train(model, [optimizer], 2, schedule=HALVING)
    if way == "state_dict":  # the optimizer's holds all but the weights
        other, resumed = start(1)
        weights = {key: value for key, value in model.state_dict().items() if ".state." not in key}
        other.load_state_dict(weights, strict=False)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        other, resumed = (copy.deepcopy if way == "deepcopy" else through_a_file)((model, optimizer))
    assert other.bags.lr == 0.025
    for each, its_optimizer in [(model, optimizer), (other, resumed)]:
        train(each, [its_optimizer], 2, schedule=HALVING)
    assert_same(snapshot(other), snapshot(model))


@on_torch
def test_a_state_of_other_tables_or_of_a_plain_optimizer_loads_nothing(make, device):
    model, other = Model(make(), device), Model(make([(9, 4), (6, 4)], lr=3), device)
    optimizer, before = EmbeddingOptimizer(model, SGD(model.parameters(), lr=1)), snapshot(model)
    for wrong in (SGD(other.parameters(), lr=2), EmbeddingOptimizer(other, SGD(other.parameters(), lr=2))):
        with pytest.raises(ValueError, match="state_dict"):
            optimizer.load_state_dict(wrong.state_dict())
    assert_same(snapshot(model), before)
    assert [group["lr"] for group in optimizer.param_groups] == [1, 0.1]


@on_torch
def test_a_gradient_survives_conversion_and_a_half_model_can_be_scaled(counting, device):
    module, scaler = counting(lr=0.5), torch.amp.GradScaler(device.type)
    optimizer = EmbeddingOptimizer(module)
    scaler.scale(module(*ROW).sum()).backward()
    module.half()
    scaler.unscale_(optimizer)
    assert clip_grad_norm_(module.parameters(), 10) == 2
    scaler.step(optimizer)
    assert column(module) == [0.5, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@on_torch
def test_a_compiled_step(make, device):
    model = Model(make(optimizer="sgd"), device)
    optimizer, (twin, optimizers) = ARRANGEMENTS["joined"](model)[0], exact_twin(model.bags.tables(), "sgd")

    def step(bags):
        optimizer.zero_grad()
        model(*bags).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for number in range(2):
        compiled(batch(10 * number, device))
    train(twin, optimizers, 2, clip=0.5)
    assert_alike(model, twin)


@on_torch
def test_the_tables_are_freed_without_the_garbage_collector(make, request):
    module = make()
    optimizer, table = EmbeddingOptimizer(module), weakref.ref(module.weights.tensors()[0])
    module(*batch(0)).sum().backward()
    optimizer.step()
    request.addfinalizer(gc.enable)
    gc.disable()
    del module, optimizer
    assert table() is None


@on_torch
def test_mistakes_in_making_it_are_named(make, device):
    model = Model(make(), device)
    lr_scheduler.StepLR(scheduled := SGD(model.parameters()), 1)
    for arguments, kind, message in [
        ((model.parameters(),), TypeError, "not their parameters"),
        ((model.dense,), ValueError, "no embedding bag"),
        ((make(optimizer=None),), ValueError, "optimizer=None"),
        ((make(step_in_backward=True),), ValueError, "step_in_backward=True"),
        ((model, 0.1), TypeError, "dense must be a torch optimizer"),
        ((model, scheduled), ValueError, "scheduler"),
        ((model, torch.optim.LBFGS(model.parameters())), TypeError, "LBFGS"),
    ]:
        with pytest.raises(kind, match=message):
            EmbeddingOptimizer(*arguments)
    assert model.bags.step_in_backward is None


@on_torch
def test_an_optimizer_that_has_lost_its_hold_says_so(make, device):
    model = Model(make(), device)
    optimizer = EmbeddingOptimizer(model, dense := SGD(model.parameters()))
    with pytest.raises(RuntimeError, match="Step that one"):
        dense.step()
    lr_scheduler.StepLR(dense, 1)
    with pytest.raises(ValueError, match="scheduler"):
        optimizer.step()
    dense.load_state_dict(dense.state_dict())
    with pytest.raises(RuntimeError, match="load it through this one"):
        optimizer.step()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match="make it again"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="only an EmbeddingOptimizer steps"):
        train(model, [SGD(model.parameters())])


def test_dense_gradients_serve_adamw_and_clipping(make, device):
    model = Model(make(optimizer=None, sparse=False), device)
    twin, _ = exact_twin(model.bags.tables(), "sgd")
    for each in (model, twin):
        train(each, [AdamW(each.parameters(), lr=0.1, eps=0.01)], 2, micro_batches=2, clip=0.5)
    assert_alike(model, twin)
