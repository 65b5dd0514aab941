"""An index out of range raises, or gives NaN and no gradient."""

import pytest
import torch
from lce_oracles import check_both_passes, check_output, gaussian, random_problem

from kernelproof import linear_compress
from kernelproof.lce.arguments import assert_range

HALF = torch.float16


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(3, torch.int64), (-1, torch.int32), (2**32 + 1, torch.int64), (-128, torch.int8), (2**64 - 1, torch.uint64)],
)
def test_the_error_names_the_first_position_and_its_value(device, value, dtype):
    problem = random_problem(dtype=HALF, device=device)
    owners = torch.tensor([0, 1, 2, 2, value, 0, 100], dtype=dtype).to(device)
    with pytest.raises(IndexError, match=rf"cand_to_user\[4\] is {value}, outside 0 to 2"):
        linear_compress(*problem[:4], owners)
    check_output(linear_compress(*problem), problem)


def test_the_last_of_many_is_checked_though_the_output_is_empty(device):
    problem = random_problem(b=2500, m=0, dtype=HALF, device=device)
    problem.cand_to_user[-1] = 3
    with pytest.raises(IndexError, match=r"cand_to_user\[2499\] is 3"):
        linear_compress(*problem)


def test_the_assertion_that_a_cuda_graph_holds():
    for owners in ([], [0, 2]):
        assert_range(torch.tensor(owners, dtype=torch.int32), 3)
    for owners in ([0, 3], [-1]):
        with pytest.raises(RuntimeError, match="cand_to_user is out of range"):
            assert_range(torch.tensor(owners), 3)


def test_candidates_without_any_user(device):
    problem = random_problem(u=0, dtype=HALF, device=device)
    with pytest.raises(IndexError, match=r"cand_to_user\[0\] is 0, but there are no users"):
        linear_compress(*problem)
    check_both_passes(linear_compress, problem, check_indices=False)


@pytest.mark.parametrize(("u", "ku"), [(3, 13), (12, 13), (3, 0)])
@pytest.mark.parametrize("dtype", [HALF, torch.float64], ids=str)
def test_unchecked_it_gives_nan_and_no_gradient(device, dtype, u, ku):
    problem = random_problem(u=u, ku=ku, dtype=dtype, device=device)
    problem.cand_to_user.copy_(torch.tensor([-1, 1, u, 2**32 + 1, 0, -(2**63), 1]))
    grad = gaussian(7, 10, 8, dtype=dtype, device=device)
    grad[0], problem.cand[2], problem.user[-1] = torch.nan, torch.nan, torch.nan
    out, found = check_both_passes(linear_compress, problem, grad, check_indices=False)
    assert out.isnan().flatten(1).all(1).tolist() == [True, False, True, True, False, True, False]
    assert all(gradient.isfinite().all() for gradient in found)


def test_every_index_out_of_range(device):
    problem = random_problem(dtype=HALF, device=device)
    problem.cand_to_user.fill_(-1)
    _, found = check_both_passes(linear_compress, problem, check_indices=False)
    assert not any(gradient.any() for gradient in found)


def test_good_indices_are_not_looked_at_again(triton_device, monkeypatch):
    """The search for the culprit waits for the product, so a stale flag would be slow without being wrong."""
    problem = random_problem(dtype=HALF, device=triton_device)
    with pytest.raises(IndexError):
        linear_compress(*problem[:4], problem.cand_to_user + 3)
    monkeypatch.setattr("kernelproof.lce.cuda.forward.check_range", lambda *arguments: pytest.fail("searched"))
    check_output(linear_compress(*problem), problem)
