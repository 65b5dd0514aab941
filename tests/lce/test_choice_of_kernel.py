"""Which kernels each card and input get, and the warning for inputs that Hopper's own cannot take."""

import warnings

import pytest
import torch
from host_stream import HostStream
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


def test_another_card_gets_another_kernel_without_a_warning(kernel_device, hopper_calls, monkeypatch):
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


@pytest.mark.parametrize(("sizes", "other"), [((5, 7), "Triton"), ((9, 11), "mma.sync")])
def test_an_obstacle_warns_once(kernel_device, hopper_calls, sizes, other):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in sizes:
            problem = random_problem(n=n, dtype=torch.float16, device=kernel_device)
            check_output(linear_compress(*problem), problem)
    assert sum(f"uses its slower {other} kernel" in str(warning.message) for warning in caught) == 1
    assert not hopper_calls


EVERY_CARD = {75, 80, 86, 89, 90, 100, 120}


@pytest.mark.parametrize(
    ("features", "for_products", "for_weights"),
    [
        pytest.param(torch.ones(2, 8, 16).half(), EVERY_CARD - {90, 100}, {75}, id="aligned"),
        pytest.param(torch.ones(2, 8, 12).half(), EVERY_CARD - {90, 100}, {75}, id="even N"),
        pytest.param(torch.ones(2, 8, 17).half(), EVERY_CARD, EVERY_CARD, id="odd N"),
        pytest.param(torch.ones(2, 8, 17).bfloat16(), EVERY_CARD - {75}, EVERY_CARD - {75}, id="bf16"),
        pytest.param(torch.ones(2, 16, 8).half().mT, {75}, {75}, id="transposed"),
        pytest.param(torch.ones(2, 8, 7).half(), set(), set(), id="narrow"),
        pytest.param(torch.ones(2, 8, 17), set(), set(), id="fp32"),
        pytest.param(torch.ones(2, 0, 16).half(), set(), set(), id="empty"),
        pytest.param(torch.ones(1, 8, 16).half().expand(2**30, -1, -1), set(), set(), id="beyond 32 bits"),
    ],
)
def test_the_cards_that_use_mma_sync(features, for_products, for_weights):
    pytest.importorskip("triton")
    from kernelproof.lce.cuda import mma, mma_backward

    assert {card for card in EVERY_CARD if mma.suits(HostStream(card), features)} == for_products
    assert {card for card in EVERY_CARD if mma_backward.suits(HostStream(card), features, features)} == for_weights
