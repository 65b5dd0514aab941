"""Outputs and gradients against the oracle, on every path."""

import pytest
import torch
from lce_oracles import Problem, check_both_passes, check_gradients, check_output, gaussian, random_problem

from kernelproof import linear_compress
from kernelproof.lce import dispatch, reference

pytestmark = pytest.mark.filterwarnings("ignore:linear_compress uses its slower")

HALF = torch.float16
SHARED_AND_NOT = pytest.mark.parametrize("u", [3, 12], ids=["shared", "unshared"])  # among 7 candidates


@pytest.mark.parametrize(
    "sizes",
    [
        {"b": 5, "u": 2, "m": 131, "ku": 74, "kc": 98, "n": 40},
        {"b": 3, "u": 5, "m": 131, "ku": 72, "kc": 96, "n": 48},
        {"b": 2, "u": 1, "m": 1, "ku": 1, "kc": 1, "n": 136},
        {"b": 5, "u": 2, "m": 70, "ku": 9, "kc": 17, "n": 96},
        {"b": 30, "u": 2, "m": 67, "ku": 33, "kc": 3, "n": 5},
        {"b": 300, "u": 1, "m": 9, "ku": 2, "kc": 2, "n": 1},
        {"b": 1, "u": 1, "m": 1, "ku": 1, "kc": 1, "n": 1},
    ],
    ids=str,
)
def test_awkward_sizes(device, sizes):
    check_both_passes(linear_compress, random_problem(**sizes, dtype=HALF, device=device))


@SHARED_AND_NOT
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_dtypes(device, dtype, u):
    if dtype == torch.bfloat16 and device.type == "cpu" and dispatch.on_gpu(torch.empty(0)):
        pytest.skip("Triton's interpreter cannot multiply bf16")
    check_both_passes(linear_compress, random_problem(u=u, ku=70, dtype=dtype, device=device))


@pytest.mark.parametrize("empty", ["b", "bu", "m", "n", "ku", "kc", "ku kc"])
def test_a_size_of_zero(device, empty):
    sizes = dict.fromkeys(["b", "u"] if empty == "bu" else empty.split(), 0)
    check_both_passes(linear_compress, random_problem(**sizes, dtype=HALF, device=device))


def among_nans(values):
    """The same values, off their alignment, in memory where any stray read shows."""
    frame = values.new_full([2 * size + 1 for size in values.shape], torch.nan)
    return frame[(slice(1, None, 2),) * values.ndim].copy_(values)


def with_longer_rows(values):
    frame = values.new_full((*(size + 1 for size in values.shape[:-1]), 32), torch.nan)
    return frame[tuple(map(slice, values.shape))].copy_(values)


VIEWS = {
    "scattered": among_nans,
    "sliced": with_longer_rows,
    "transposed": lambda values: values.mT.contiguous().mT,
    "expanded": lambda values: values[:1].expand_as(values),
}


@SHARED_AND_NOT
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_in_place_and_left_alone(device, view, u):
    dense = random_problem(u=u, ku=13, kc=16, dtype=HALF, device=device)
    problem = Problem(*map(VIEWS[view], dense[:4]), dense.cand_to_user.repeat_interleave(2)[::2])
    before = [tensor.clone() for tensor in problem]
    check_both_passes(linear_compress, problem, VIEWS[view](gaussian(7, 10, 8, dtype=HALF, device=device)))
    assert all(map(torch.equal, problem, before))


def test_the_gradient_of_a_plain_sum(device):
    problem = random_problem(dtype=HALF, device=device)
    check_both_passes(linear_compress, problem, problem.cand.new_ones(()).expand(7, 10, 8))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.uint32, torch.uint64], ids=str)
def test_index_types(device, dtype):
    problem = random_problem(dtype=HALF, device=device)
    assert torch.equal(linear_compress(*problem[:4], problem.cand_to_user.to(dtype)), linear_compress(*problem))


@SHARED_AND_NOT
def test_the_sum_is_rounded_once(device, u):
    problem = random_problem(u=u, ku=1, kc=1, dtype=HALF, device=device)
    for tensor, value in zip(problem, (100, -100, 700, 690), strict=False):
        tensor.fill_(value)
    assert linear_compress(*problem).unique().tolist() == [1000]


def test_a_user_s_gradients_are_summed_in_fp32(device):
    """Their sum is beyond fp16, though both of the gradients made from it are within."""
    problem = random_problem(b=4, u=1, m=1, dtype=HALF, device=device).trainable([True, False, True, False])
    with torch.no_grad():
        problem.w_user.fill_(2**-6)
        problem.user.fill_(2**-6)
    out = linear_compress(*problem)
    out.backward(torch.full_like(out, 2**15))
    assert problem.user.grad.unique().tolist() == [2**11]
    assert problem.w_user.grad.unique().tolist() == [8 * 2**11]


@pytest.mark.usefixtures("lowered_precision")
def test_fp32_keeps_its_digits_whatever_torch_is_told(device):
    problem = random_problem(b=4, u=2, m=40, ku=64, kc=64, n=32, device=device)
    leaves, grad = problem.trainable(), gaussian(4, 40, 32, device=device)
    out = linear_compress(*leaves)
    with torch.autocast(device.type, torch.bfloat16):
        found = torch.autograd.grad(out, leaves[:4], grad)
    check_output(out, problem)
    check_gradients(found, problem, grad)
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.filterwarnings("ignore:invalid value")
@SHARED_AND_NOT
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_reaches_only_its_own_candidates(device, poison, u):
    problem = random_problem(u=u, dtype=HALF, device=device)
    problem.cand_to_user.copy_(torch.tensor([0, 2, 0, 0, 2, 0, 0]))
    problem.user[1] = poison  # idle, and next in memory to the end of user 0's K
    check_both_passes(linear_compress, problem)
    problem.cand[3, 0], problem.user[2, -1] = poison, poison
    out = linear_compress(*problem)
    assert out.isfinite().flatten(1).all(1).tolist() == [True, False, True, False, False, True, True]
    check_output(out, problem)


@pytest.mark.parametrize("needed", torch.eye(4, dtype=torch.bool).tolist(), ids=Problem._fields[:4])
def test_one_gradient_alone(device, needed):
    problem = random_problem(dtype=HALF, device=device).trainable(needed)
    grad = gaussian(7, 10, 8, dtype=HALF, device=device)
    linear_compress(*problem).backward(grad)
    found = [tensor.grad for tensor in problem[:4]]
    assert [gradient is not None for gradient in found] == needed
    check_gradients(found, problem, grad)


@pytest.mark.parametrize("dtype", [HALF, torch.float64], ids=str)
def test_work_in_several_turns(device, dtype, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 2 * 13 * 8)
    if dispatch.on_gpu(torch.empty(0, device=device)):
        monkeypatch.setattr("kernelproof.lce.cuda.backward.SUMS_AT_ONCE", 2 * 10 * 8)
    problem = random_problem(b=11, u=7, dtype=dtype, device=device)
    problem.cand_to_user[4] = -1
    check_both_passes(linear_compress, problem, check_indices=False)


def test_weights_padded_to_cache_lines_for_a_large_batch(triton_device, monkeypatch):
    monkeypatch.setattr("kernelproof.lce.cuda.fused.MANY_COLUMNS", 1)
    problem = random_problem(ku=72, kc=11, dtype=HALF, device=triton_device)
    check_output(linear_compress(*problem), problem)


@SHARED_AND_NOT
@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 9), (torch.float32, 64), (torch.float32, 83), (HALF, 83)])
def test_the_tiles_of_a_large_batch(triton_device, monkeypatch, dtype, k, u):
    """In fp32 the end of K has a loop of its own, which may take all of it or none."""
    monkeypatch.setattr("kernelproof.lce.cuda.fused.LEAST_ROUNDS", 0)
    problem = random_problem(u=u, m=70, ku=k + 32, kc=k, n=24, dtype=dtype, device=triton_device)
    problem.cand_to_user[2], problem.cand[4, 0] = -1, torch.nan
    check_output(linear_compress(*problem, check_indices=False), problem)


def test_a_bad_candidate_adds_no_gradient_where_each_step_lies_in_one_candidate(device):
    problem = random_problem(n=64, dtype=HALF, device=device)
    problem.cand_to_user[2], problem.cand[2] = -1, torch.nan
    check_both_passes(linear_compress, problem, check_indices=False)


def test_idle_users_cost_nothing(device):
    problem = random_problem(u=1, dtype=HALF, device=device)
    crowd = problem.user.expand(2**33, -1, -1)
    owners = torch.arange(7, device=device) * 2**30
    check_output(linear_compress(*problem._replace(user=crowd, cand_to_user=owners)), problem)
