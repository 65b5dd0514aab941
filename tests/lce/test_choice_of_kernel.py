"""Which inputs go to the Hopper kernel, and the warning for those that cannot."""

import warnings

import pytest
import torch
from lce_oracles import check_output, random_problem

from kernelproof import linear_compress
from kernelproof.gpu import streams
from kernelproof.lce import dispatch

pytestmark = pytest.mark.filterwarnings("error:linear_compress")


@pytest.fixture
def hopper_calls(kernel_device, monkeypatch):
    from kernelproof.lce.cuda import forward, hopper

    if streams.current_stream(kernel_device).capability != (9, 0):
        pytest.skip("needs a Hopper card")
    calls, compress = [], hopper.compress
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(forward, "_warned", False)
    monkeypatch.setattr(hopper, "compress", lambda *arguments: calls.append(arguments) or compress(*arguments))
    return calls


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, 1), ({"dtype": torch.float32, "n": 4}, 0), ({"ku": 0}, 0), ({"kc": 0}, 0), ({"b": 0}, 0)],
)
def test_hopper_serves_16_bit_products_that_are_not_empty(kernel_device, hopper_calls, options, calls):
    problem = random_problem(**{"dtype": torch.float16, **options}, device=kernel_device)
    check_output(linear_compress(*problem), problem)
    assert len(hopper_calls) == calls


def test_another_card_gets_triton_without_a_warning(kernel_device, hopper_calls, monkeypatch):
    monkeypatch.setattr(streams.current_stream(kernel_device), "capability", (8, 9))
    problem = random_problem(dtype=torch.float16, device=kernel_device)
    check_output(linear_compress(*problem), problem)
    assert not hopper_calls


def test_a_second_derivative_stays_on_hopper(kernel_device, hopper_calls):
    problem = random_problem(dtype=torch.float16, device=kernel_device).trainable()
    out = linear_compress(*problem)
    grad = torch.ones_like(out, requires_grad=True)
    (of_weights,) = torch.autograd.grad(out, problem.w_cand, grad, create_graph=True)
    of_weights.sum().backward()
    assert len(hopper_calls) == 3


def test_an_obstacle_warns_once(kernel_device, hopper_calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (5, 7):
            problem = random_problem(n=n, dtype=torch.float16, device=kernel_device)
            check_output(linear_compress(*problem), problem)
    assert sum("uses its slower Triton kernel" in str(warning.message) for warning in caught) == 1
    assert not hopper_calls
