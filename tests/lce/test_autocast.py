"""Under autocast the function and its operators do what `@` does."""

import numpy as np
import pytest
import torch
from lce_oracles import Problem, check_gradients, check_output, gaussian, random_problem

from kernelproof import linear_compress

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
CALLS = {
    "function": linear_compress,
    "operator": torch.ops.kernelproof.linear_compress,
    "unchecked": torch.ops.kernelproof.linear_compress_unchecked,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    yield request.param
    torch.compiler.reset()


def cast(problem, dtypes):
    return Problem(*(tensor.to(dtype) for tensor, dtype in zip(problem, dtypes, strict=False)), problem.cand_to_user)


def check(call, problem, dtype):
    """The product of the inputs rounded to `dtype`, with gradients that went through it and came back."""
    leaves, rounded = problem.trainable(), cast(problem, [dtype] * 4)
    out = call(*leaves)
    check_output(out, rounded)
    grad = gaussian(*out.shape, dtype=dtype, device=out.device, seed=99)
    found = torch.autograd.grad(out, leaves[:4], grad)
    assert [each.dtype for each in found] == [leaf.dtype for leaf in leaves[:4]]
    assert all(torch.equal(each, each.to(dtype).to(each.dtype)) for each in found if each.dtype == SINGLE)
    check_gradients([each.to(dtype) for each in found], rounded, grad)


class Layer(torch.nn.Module):
    def __init__(self, region):
        super().__init__()
        self.region = region

    def forward(self, w_user, w_cand, user, cand, cand_to_user):
        if self.region is None:
            return linear_compress(w_user, w_cand, user, cand, cand_to_user)
        with torch.autocast(*self.region):
            return linear_compress(w_user, w_cand, user, cand, cand_to_user)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
def test_inputs_are_cast_as_for_matmul(device_type, dtype, call):
    for dtypes in ([SINGLE] * 4, [SINGLE, SINGLE, dtype, dtype], [dtype] * 4, [torch.float64] * 4):
        problem = cast(random_problem(device=device_type), dtypes)
        with torch.autocast(device_type, dtype):
            expected = (problem.w_cand @ problem.cand).dtype
            check(CALLS[call], problem, expected)
    other = cast(random_problem(device=device_type), [HALF, BRAIN, SINGLE, HALF])
    with torch.autocast(device_type, dtype), torch.inference_mode():
        out = CALLS[call](*other)
    check_output(out, cast(other, [dtype] * 4))


def test_the_kernels_get_the_cast_inputs(device):
    with torch.autocast(device.type, HALF):
        check(linear_compress, random_problem(device=device), HALF)


def test_what_autocast_leaves_alone(device_type):
    problem = random_problem(device=device_type)
    with torch.autocast(device_type, BRAIN):
        with torch.autocast(device_type, enabled=False):
            check(linear_compress, problem, SINGLE)
        with pytest.raises(TypeError, match=r"w_user is torch\.float64"):
            linear_compress(problem.w_user.double(), *problem[1:])
        with pytest.raises(TypeError, match=r"cand must be float16.*not torch\.int32"):
            linear_compress(*problem._replace(cand=problem.cand.int()))


def test_the_candidates_kind_of_array_decides():
    problem = random_problem()
    arrays = [tensor.numpy() for tensor in problem]
    expected = linear_compress(*arrays)
    with torch.autocast("cpu", BRAIN):
        assert np.array_equal(linear_compress(*arrays), expected)
        out = linear_compress(*arrays[:3], problem.cand, arrays[4])
    check_output(out, cast(problem, [BRAIN] * 4))


def test_second_derivatives_keep_the_dtype_of_the_forward_pass(device_type):
    def penalty_gradients(enabled):
        leaves = random_problem(device=device_type).trainable()
        (first,) = torch.autograd.grad(linear_compress(*leaves).square().sum(), leaves.cand, create_graph=True)
        penalty = first.square().sum()
        with torch.autocast(device_type, BRAIN, enabled=enabled):
            return torch.autograd.grad(penalty, leaves[:4])

    assert all(map(torch.equal, penalty_gradients(True), penalty_gradients(False)))


@pytest.mark.parametrize("inside", [False, True])
def test_compiled(device_type, inside):
    layer = Layer((device_type, BRAIN) if inside else None)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device_type == "cpu" else "inductor")
    problem = random_problem(device=device_type)
    for dtype in [BRAIN] if inside else [BRAIN, HALF, SINGLE]:
        with torch.autocast(device_type, HALF if dtype == HALF else BRAIN, enabled=not inside and dtype != SINGLE):
            check(compiled, problem, dtype)


@pytest.mark.parametrize("strict", [False, True])
def test_exported(device_type, strict):
    problem = random_problem(device=device_type)
    program = torch.export.export(Layer((device_type, BRAIN)), tuple(problem), strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        check(module, problem, BRAIN)
    plain = torch.export.export(Layer(None), tuple(problem), strict=strict).module()
    with torch.autocast(device_type, BRAIN):
        check(plain, problem, BRAIN)
