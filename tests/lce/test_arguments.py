import doctest
import subprocess
import sys

import numpy as np
import pytest
import torch
from lce_oracles import check_output, random_problem

from kernelproof import linear_compress


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("w_user", lambda x: x[0], ValueError, r"w_user must be 2-dimensional.*\[13\]"),
        ("user", lambda x: x[0], ValueError, "user must be 3-dimensional"),
        ("cand_to_user", lambda x: x[:, None], ValueError, "cand_to_user must be 1-dimensional"),
        ("w_cand", lambda x: x[1:], ValueError, r"w_user and w_cand disagree on M.*\[10, 13\].*\[9, 11\]"),
        ("user", lambda x: x[:, 1:], ValueError, "w_user and user disagree on Ku"),
        ("cand", lambda x: x[:, 1:], ValueError, "w_cand and cand disagree on Kc"),
        ("cand", lambda x: x[..., :1], ValueError, "user and cand disagree on N"),
        ("cand_to_user", lambda x: x[1:], ValueError, "cand and cand_to_user disagree on B"),
        ("w_cand", torch.Tensor.half, TypeError, "w_cand is torch.float16 but cand is torch.float32"),
        ("cand", torch.Tensor.int, TypeError, "cand must be float16.*not torch.int32"),
        ("cand_to_user", torch.Tensor.float, TypeError, "cand_to_user must hold integers, not torch.float32"),
        ("cand_to_user", torch.Tensor.bool, TypeError, "cand_to_user must hold integers, not torch.bool"),
        ("user", lambda x: x.to("meta"), ValueError, "user is on meta but cand is on cpu"),
        ("w_user", torch.Tensor.to_sparse, TypeError, "w_user must be a dense tensor"),
        ("cand", lambda x: torch.nested.as_nested_tensor(x, layout=torch.jagged), TypeError, "cand must be a dense"),
        ("user", lambda x: None, TypeError, "user must be an array of numbers"),
        ("w_cand", lambda x: "weights", TypeError, "w_cand must be an array of numbers"),
    ],
)
def test_an_error_names_the_argument_and_the_cause(name, spoil, error, message):
    arguments = random_problem()._asdict()
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=message):
        linear_compress(**arguments)


@pytest.mark.parametrize("flag", [0, None, "no"])
def test_the_flag_must_be_a_bool(flag):
    with pytest.raises(TypeError, match="check_indices must be True or False"):
        linear_compress(*random_problem(), flag)


def test_numpy_in_numpy_out():
    problem = random_problem()
    arrays = [tensor.numpy()[::-1].copy()[::-1] for tensor in problem]
    for array in arrays:
        array.flags.writeable = False
    out = linear_compress(*arrays, check_indices=np.True_)
    assert isinstance(out, np.ndarray)
    check_output(torch.from_numpy(out), problem)
    assert np.array_equal(linear_compress(*problem.trainable()[:2], *arrays[2:]), out)


@pytest.mark.parametrize("b", [0, 7])
def test_indices_as_a_list_keep_the_gradients(b):
    problem = random_problem(b=b).trainable()
    out = linear_compress(*problem[:4], problem.cand_to_user.tolist())
    assert out.requires_grad
    check_output(out, problem)


@pytest.mark.parametrize("b", [0, 3])
def test_lists_take_the_dtype_of_the_candidates(b):
    problem = random_problem(b=b, u=3, dtype=torch.float16)._replace(cand_to_user=torch.arange(b))
    out = linear_compress(*(tensor.tolist() for tensor in problem[:3]), problem.cand, range(b))
    assert torch.equal(out, linear_compress(*problem))


def test_the_cpu_needs_no_gpu_package_and_no_other_library():
    script = """
import sys, torch
sys.modules["triton"] = sys.modules["cupy"] = None
from kernelproof import linear_compress
weights, features = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1, 1)
linear_compress(weights, weights, features, features, [0]).sum().backward()
assert weights.grad == 2
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    others = {f"kernelproof.{name}" for name in ("lab", "studies", "bpe", "kmeans", "tbe")}
    assert "kernelproof.lce" in modules
    assert not {*others, "pandas", "matplotlib", "IPython"} & set(modules)


def test_the_example_in_the_docstring_prints_what_it_shows():
    example = doctest.DocTestParser().get_doctest(linear_compress.__doc__, {}, "linear_compress", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
