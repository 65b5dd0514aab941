"""Saving, copying and converting a module, and what it takes as input."""

import copy
import io
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from tbe_oracles import Oracle, assert_same, bags_of, check_step, gaussian, random_bags, snapshot

from kernelproof import EmbeddingOptimizer, ShardedEmbeddingBag

BAGS = bags_of([1, 8, 1], [3], [], [4, 0])


def train(module, bags=BAGS):
    module(*bags).sin().sum().backward()
    return module


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_tables_start_uniform_and_follow_the_seed(make):
    tables = make([(400, 16), (400, 16), (25, 256)], seed=1).tables()
    for table in tables:
        values = table * len(table) ** 0.5
        assert 0.99 < values.abs().max() <= 1 + 1e-6
        assert (values.mean().item(), values.var().item()) == pytest.approx((0, 1 / 3), abs=0.04)
    assert not torch.equal(tables[0], tables[1])
    assert torch.equal(make([(400, 16)], seed=1).tables()[0], tables[0])
    assert not torch.equal(make([(400, 16)], seed=2).tables()[0], tables[0])


def test_by_default_twins_draw_independent_tables_from_torch_s_generator(make):
    towers = []
    with torch.random.fork_rng():
        for seed in (5, 5, 6):
            torch.manual_seed(seed)
            towers.append([make([(rows, 16)], seed=None).tables()[0][:100].flatten() for rows in (100, 100, 400)])
    assert_same(towers[0], towers[1])
    correlations = torch.stack([*towers[0], *towers[2]]).corrcoef().triu(1)
    assert correlations.abs().max() < 0.15


def test_with_a_seed_random_state_and_inputs_are_left_alone(make, device):
    def states():
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.cat([torch.get_rng_state(), *on_gpu]).tolist(),
        )

    bags = random_bags([9, 5], 3, 2, weighted=True).to(device)
    before, inputs = states(), [part.clone() for part in bags]
    train(make(dtype=torch.float16), bags)
    assert states() == before
    assert_same(list(bags), inputs)


def test_tables_and_state_are_writable_views(counting):
    module = counting()
    table, state = module.tables()[0], module.optimizer_state()[0]["sum"]
    table[0], state[0] = 7, 3
    module(*bags_of([0])).sum().backward()
    assert (table[0].tolist(), state.tolist()) == (pytest.approx([6.95] * 4), [4, 0, 0, 0])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_training_resumes_exactly_from_a_state_dict(make, optimizer, assign):
    """The rounding's seed, the count of steps and the rate are all part of the state."""
    options = {"optimizer": optimizer, "dtype": torch.float16}
    module, other = train(make(**options)), make(seed=9, lr=3, **options)
    module.lr = 0.25
    earlier = other(*BAGS)
    state = torch.load(saved(torch.nn.Sequential(module).state_dict()), weights_only=True)
    torch.nn.Sequential(other).load_state_dict(state, assign=assign)
    assert other.lr == 0.25
    assert not torch.equal(earlier, module(*BAGS))
    assert_same(snapshot(train(other)), snapshot(train(module)))


@pytest.mark.parametrize("stored", ["state_dict.pt", "model.pt", "sharded"])
def test_what_the_first_release_stored_trains_on(make, device, stored):
    """It holds rows of ones, after one Adagrad step on row 0 with a gradient of 3, at a rate of 0.25."""
    file, options = Path(__file__).with_name("released") / stored, {"optimizer": "adagrad", "eps": 0}
    model = torch.nn.Sequential(make([(4, 2)], **options))
    if stored == "sharded":
        (sharded := ShardedEmbeddingBag([(4, 2)], device=device, **options)).load(file)
        model[0].load_state_dict(sharded.full_state_dict())
    elif stored == "model.pt":
        model = torch.load(file, weights_only=False)
    else:
        model.load_state_dict(torch.load(file))
    assert model[0].lr == 0.25
    optimizer = EmbeddingOptimizer(model.to(device))
    model[0].lr = 0.25
    (model[0]([0], [0, 1]) * 4).sum().backward()
    optimizer.step()
    assert model[0].tables()[0][:, 0].tolist() == pytest.approx([1 - 0.25 - 0.25 * 4 / 5, 1, 1, 1])


@pytest.mark.parametrize("assign", [False, True])
def test_tables_with_sparse_gradients_load_as_parameters(make, assign):
    module, other = make(optimizer=None), make(optimizer=None, seed=9)
    other.load_state_dict(copy.deepcopy(module.state_dict()), assign=assign)
    grads = [[table.grad.to_dense() for table in train(each).parameters()] for each in (module, other)]
    assert len(grads[0]) == 2
    assert_same(*grads)


@pytest.mark.parametrize("name", ["weights.1", "state.sum.1", "state.lr"])
def test_a_wrong_shape_loads_nothing(make, name):
    module, state = make(), make(seed=9, lr=3).state_dict()
    before, state[name] = snapshot(module), torch.ones(2, 3)
    with pytest.raises(ValueError, match=rf"state_dict: {name} must have shape"):
        module.load_state_dict(state)
    assert_same(snapshot(module), before)
    assert module.lr == 0.1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("weights.1", torch.Tensor.half),
        ("weights.0", lambda table: table.T.contiguous().T),
        ("state.sum.0", torch.Tensor.half),
        ("state.steps", torch.Tensor.int),
    ],
)
def test_an_assigned_tensor_that_kernels_cannot_use_is_refused(make, name, spoil):
    module = make()
    state = module.state_dict()
    with pytest.raises(ValueError, match=f"{name} must be"):
        module.load_state_dict({**state, name: spoil(state[name])}, assign=True)
        module(*BAGS)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda m: torch.load(saved(m), weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_trains_alike_and_apart(make, duplicate):
    module = train(make(dtype=torch.float16))
    before, other = snapshot(module), train(duplicate(module))
    assert_same(snapshot(module), before)
    assert_same(snapshot(other), snapshot(train(module)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_converting_a_model_converts_the_tables_and_not_their_state(make, dtype):
    module = train(make())
    before = snapshot(module)
    torch.nn.Sequential(module).to(dtype)
    narrowed = {name: tensor.to(dtype) for name, tensor in before.items() if not name.startswith("state.")}
    assert_same(snapshot(module), before | narrowed)
    oracle = Oracle(module.tables(), lr=0.1, eps=0.1)
    oracle.states = [{"sum": state["sum"].double()} for state in module.optimizer_state()]
    check_step(module, oracle, BAGS)
    assert module.float().half().tables()[0].dtype == torch.float16


def test_converting_between_forward_and_backward_trains_the_new_tables(counting):
    module = counting(lr=0.5)
    out = module(*bags_of([0]))
    module.half()
    out.sum().backward()
    assert module.tables()[0][:, 0].tolist() == [0.5, 2, 3, 4]


@pytest.mark.parametrize(("target", "message"), [(torch.float64, "the tables' dtype"), ("meta", "device")], ids=str)
def test_a_conversion_that_is_refused_leaves_a_working_module(counting, target, message):
    module = counting()
    with pytest.raises(ValueError, match=message):
        module.to(target)
    assert module(*bags_of([0, 2])).tolist() == [[4] * 4]


def test_one_module_takes_every_kind_of_input_in_turn(make, device):
    """A launcher that kept the wrong binary would read one kind as another."""
    module, twin = make(), make()
    indices, offsets, weights = bags = BAGS._replace(weights=gaussian(6).half().float()).to(device)
    arrays = [part.cpu().numpy() for part in bags]
    for array in arrays:
        array.flags.writeable = False
    for kind in [
        bags,
        (indices, offsets),
        (indices.int(), offsets, weights.half()),
        (indices, offsets.int(), weights.double()),
        [torch.cat([part[:1], part])[1:] for part in bags],
        [part.repeat_interleave(2)[::2] for part in bags],
        [part.tolist() for part in bags],
        arrays,
        [array[::-1].copy()[::-1] for array in arrays],
    ]:
        train(twin, bags[: len(kind)])
        assert_same(snapshot(train(module, kind)), snapshot(twin))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_weights_gradient_has_their_type_and_device(counting, dtype):
    leaf = torch.ones(4, dtype=dtype, requires_grad=True)
    counting()([0, 2], [0, 2], leaf[::2]).sum().backward()
    torch.testing.assert_close(leaf.grad, torch.tensor([4, 0, 12, 0], dtype=dtype))
