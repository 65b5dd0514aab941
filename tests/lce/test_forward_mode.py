"""Forward mode raises on every road to the operators. torch's own rule for them would give a tangent of zero."""

import pytest
import torch
from lce_oracles import check_output, gaussian, random_problem
from torch.autograd import forward_ad

from kernelproof import linear_compress

OPERATORS = torch.ops.kernelproof
FLOATS = ["w_user", "w_cand", "user", "cand"]


class Layer(torch.nn.Module):
    def forward(self, w_user, w_cand, user, cand, cand_to_user):
        return linear_compress(w_user, w_cand, user, cand, cand_to_user)


@pytest.fixture(scope="module", params=["function", "operator", "unchecked", "exported", "decomposed"])
def call(request):
    if request.param in ("exported", "decomposed"):
        program = torch.export.export(Layer(), tuple(random_problem()))
        return (program if request.param == "exported" else program.run_decompositions()).module()
    calls = {"operator": OPERATORS.linear_compress, "unchecked": OPERATORS.linear_compress_unchecked}
    return calls.get(request.param, linear_compress)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("name", FLOATS)
def test_a_tangent_is_refused(call, name, records):
    problem = random_problem().trainable([records] * 4)
    value, one = getattr(problem, name), torch.ones(())

    def of_one_input(value):
        return call(*problem._replace(**{name: value}))

    def inside_another_jvp(value):
        return torch.func.jvp(lambda scale: scale * of_one_input(value), (one,), (one,))[1]

    refused = f"{name} has a tangent"
    with torch.set_grad_enabled(records):
        for function in (of_one_input, inside_another_jvp):
            with pytest.raises(NotImplementedError, match=refused):
                torch.func.jvp(function, (value,), (value,))
        with pytest.raises(NotImplementedError, match=refused):
            torch.func.jacfwd(of_one_input)(value)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=refused):
            of_one_input(forward_ad.make_dual(value, value))


def test_a_call_without_tangents_runs_beside_forward_mode(call):
    problem, one = random_problem(), torch.ones(())
    check_output(torch.func.jvp(lambda scale: scale * call(*problem), (one,), (one,))[1], problem)


def test_a_tangent_on_the_way_back_is_refused():
    problem, grad = random_problem().trainable(), gaussian(7, 10, 8)
    out = linear_compress(*problem)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="grad has a tangent"):
        torch.autograd.grad(out, problem.cand, forward_ad.make_dual(grad, grad))


def test_a_compiled_call_refuses_too():
    problem = random_problem()

    def product(cand):
        return linear_compress(*problem[:3], cand, problem.cand_to_user)

    def tangent(cand):
        return torch.func.jvp(product, (cand,), (cand,))[1]

    with pytest.raises(RuntimeError, match="cand has a tangent"):
        torch.compile(tangent, backend="aot_eager")(problem.cand)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="cand has a tangent"):
        torch.compile(product, backend="aot_eager")(forward_ad.make_dual(problem.cand, problem.cand))
    torch.compiler.reset()
