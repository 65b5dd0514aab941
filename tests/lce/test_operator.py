"""The operator with the rest of torch: autograd, the compiler and export."""

import subprocess
import sys

import pytest
import torch
from lce_oracles import check_both_passes, check_output, gaussian, random_problem

from kernelproof import linear_compress
from kernelproof.lce import reference


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def tiny(**options):
    return random_problem(b=4, u=3, m=2, ku=3, kc=2, n=2, dtype=torch.float64, **options)


def test_torch_finds_the_registrations_sound():
    problem, operators = tiny().trainable(), torch.ops.kernelproof
    torch.library.opcheck(operators.linear_compress.default, (*problem, False))
    torch.library.opcheck(operators.linear_compress_unchecked.default, problem)
    grad = gaussian(4, 2, 2, dtype=torch.float64).requires_grad_()
    torch.library.opcheck(operators.linear_compress_backward.default, (grad, *problem, [True, False, False, True]))


@pytest.mark.parametrize("needed", [(True,) * 4, (True, False, False, True), (False, False, True, False)], ids=str)
def test_first_and_second_derivatives_match_finite_differences(needed):
    problem = tiny().trainable(needed)
    problem.cand_to_user.copy_(torch.tensor([2, 0, 3, 2]))

    def without_nan(*arguments):
        return linear_compress(*arguments, check_indices=False)[[0, 1, 3]].square()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(without_nan, tuple(problem))
        assert torch.autograd.gradgradcheck(without_nan, tuple(problem))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_pass_through_vmap():
    problem = tiny()
    stacked, alone = problem.cand[None].clone().requires_grad_(), problem.trainable()
    torch.vmap(lambda cand: linear_compress(*problem._replace(cand=cand)))(stacked).sum().backward()
    linear_compress(*alone).sum().backward()
    assert torch.equal(stacked.grad[0], alone.cand.grad)


def test_an_input_changed_before_backward_is_noticed():
    problem = tiny().trainable()
    out = linear_compress(*problem)
    problem.cand_to_user.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("check", [True, False])
def test_one_compiled_graph_serves_every_size(check):
    compiled = torch.compile(linear_compress, fullgraph=True, dynamic=True, backend="aot_eager")
    check_both_passes(compiled, random_problem(), check_indices=check)
    with torch.compiler.set_stance("fail_on_recompile"):
        problem = random_problem(b=9, u=20, m=5, ku=4, kc=6, n=3)
        check_both_passes(compiled, problem, check_indices=check)
        problem.cand_to_user[5] = 20
        if check:
            with pytest.raises(IndexError, match=r"cand_to_user\[5\] is 20"):
                compiled(*problem.trainable(), check_indices=True)
        else:
            check_both_passes(compiled, problem, check_indices=False)


def test_the_compiler_neither_drops_the_check_nor_repeats_it_in_backward(monkeypatch):
    def ignoring_the_result(*arguments):
        linear_compress(*arguments)
        return -arguments[0]

    problem, calls, compress = random_problem(), [], reference.compress
    with pytest.raises(IndexError):
        torch.compile(ignoring_the_result, fullgraph=True, backend="aot_eager")(*problem[:4], problem.cand_to_user + 3)
    monkeypatch.setattr(reference, "compress", lambda *arguments: calls.append(arguments) or compress(*arguments))
    check_both_passes(torch.compile(linear_compress, fullgraph=True, backend="aot_eager"), problem)
    assert len(calls) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_check(strict):
    class Layer(torch.nn.Module):
        def forward(self, w_user, w_cand, user, cand, cand_to_user):
            return linear_compress(w_user, w_cand, user, cand, cand_to_user)

    batch, users = torch.export.Dim("batch"), torch.export.Dim("users")
    shapes = None, None, {0: users}, {0: batch}, {0: batch}
    program = torch.export.export(Layer(), tuple(random_problem()), dynamic_shapes=shapes, strict=strict)
    exported, problem = program.run_decompositions().module(), random_problem(b=12, u=5)
    check_output(exported(*problem), problem)
    problem.cand_to_user[2] = -1
    with pytest.raises(IndexError, match=r"cand_to_user\[2\] is -1"):
        exported(*problem)


def test_the_first_use_may_be_inside_a_compiled_function():
    script = """
import torch, kernelproof

@torch.compile(fullgraph=True, backend="eager")
def model(weights, features, owners):
    return kernelproof.linear_compress(weights, weights, features, features, owners)

assert model(torch.ones(1, 1), torch.ones(1, 1, 1), torch.tensor([0])).item() == 2
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
