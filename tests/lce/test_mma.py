"""The mma.sync kernels in each of their shapes, with and without cp.async: on any card, or built by g++."""

import random

import pytest
import torch
from card_limits import CARDS
from host_stream import HostStream
from hypothesis import given, settings
from hypothesis import strategies as st
from lce_oracles import Problem, check_gradients, check_output, gaussian, random_problem
from marks import thorough

pytest.importorskip("triton")

from kernelproof.gpu import streams
from kernelproof.gpu.device import resolve_device
from kernelproof.lce.cuda import mma, mma_backward, mma_tiles
from kernelproof.lce.cuda.mma_tiles import Limits, Plan, Tile

HALF = torch.float16
SMALL = Tile(2, 2, 64, 2)  # fits every card
SHARED, DIRECT = Plan(SMALL, SMALL), Plan(None, SMALL)
both_plans = pytest.mark.parametrize("plan", [SHARED, DIRECT], ids=["per-user sums", "both products"])
both_widths = pytest.mark.parametrize("n", [24, 21], ids=["aligned", "odd N"])
both_loaders = pytest.mark.parametrize("stream", ["own", thorough("turing")], indirect=True)


@pytest.fixture
def stream(kernel_device, request, monkeypatch):
    """Turing's form of the kernels runs on later cards too."""
    stream = streams.current_stream(kernel_device)
    if getattr(request, "param", "own") == "turing":
        monkeypatch.setattr(stream, "capability", (7, 5))
    monkeypatch.setattr(
        stream, "shared_limit", min(stream.shared_limit, (64 if stream.capability < (8, 0) else 99) << 10)
    )
    monkeypatch.setattr(stream, "multiprocessors", 2)  # so that a block takes several tiles
    with stream.selected():
        yield stream


def problem_of(stream, dtype=HALF, **sizes):
    return random_problem(dtype=dtype, device=stream.device, **sizes)


def check(problem, stream, plan=None):
    check_output(mma.compress(*problem, stream, plan), problem)


@pytest.mark.parametrize(
    ("stream", "at", "n"),
    [
        case if case in [("own", 0, 72), ("turing", 1, 72)] else thorough(*case)
        for case in [
            (form, at, n) for form in ("own", "turing") for at in range(len(mma_tiles.SHAPES)) for n in (72, 69)
        ]
    ],
    indirect=["stream"],
)
def test_every_shape_of_tile(stream, at, n):
    tile = mma_tiles.tiles_for(433, Limits.of(stream))[at]
    check(problem_of(stream, b=4, u=2, m=233, ku=37, kc=70, n=n), stream, Plan(SMALL, tile))


@pytest.mark.thorough
@both_loaders
@pytest.mark.parametrize("m", [1, 96, 256])
def test_tiles_fitted_to_other_weights_in_every_job(stream, m):
    problem, tiles = problem_of(stream, b=4, u=2, m=m, ku=70, kc=150, n=72), mma_tiles.tiles_for(m, Limits.of(stream))
    for plan in Plan(tiles[0], tiles[1]), Plan(tiles[1], tiles[-1]), Plan(None, tiles[0]):
        check(problem, stream, plan)


@both_loaders
@both_plans
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"b": 1, "u": 1, "m": 1, "ku": 1, "kc": 1, "n": 8}, id="one tile for the whole card"),
        pytest.param({"b": 2, "m": 64, "ku": 128, "kc": 64, "n": 64}, id="whole tiles"),
        pytest.param({"b": 2, "m": 65, "ku": 129, "kc": 65, "n": 65}, id="one more of everything"),
        pytest.param({"b": 2, "u": 9, "m": 9, "ku": 300, "kc": 1, "n": 8}, id="idle users with a long K"),
    ],
)
def test_extremes(stream, plan, sizes):
    check(problem_of(stream, **sizes), stream, plan)


@pytest.mark.parametrize("shared", [thorough(True), False])
def test_a_pipeline_that_holds_several_tiles(stream, shared):
    if stream.capability < (8, 0):
        pytest.skip("needs cp.async")
    tile = SMALL._replace(stages=4)
    check(problem_of(stream, b=30, m=9, ku=3, kc=5, n=16), stream, Plan(tile if shared else None, tile))


@pytest.mark.thorough
@both_loaders
@pytest.mark.parametrize("seed", range(8))
def test_random_sizes(stream, seed):
    draw = random.Random(seed).randint
    sizes = {"b": draw(1, 9), "u": draw(1, 6), "m": draw(1, 150), "ku": draw(1, 200), "kc": draw(1, 200)}
    check(problem_of(stream, **sizes, n=draw(8, 20) * (1, 8)[seed // 4], seed=seed), stream, (SHARED, DIRECT)[seed % 2])


def test_bf16_with_32_bit_indices(stream):
    if stream.capability < (8, 0):
        pytest.skip("Turing has no bf16")
    problem = problem_of(stream, torch.bfloat16, m=35, ku=50, kc=70, n=24)
    check(problem._replace(cand_to_user=problem.cand_to_user.int()), stream, DIRECT)


@both_plans
@both_widths
def test_an_index_out_of_range_gives_nan_to_its_candidate_alone(stream, plan, n):
    indices = torch.tensor([0, 3, -1, 2, 2**32 + 1, -(2**63), 1], device=stream.device)
    check(problem_of(stream, n=n)._replace(cand_to_user=indices), stream, plan)


def among_nans(tensor):
    around = tensor.new_full([size + 16 for size in tensor.shape], torch.nan)
    return around[tuple(slice(8, -8) for _ in tensor.shape)].copy_(tensor)


@both_loaders
@both_plans
@both_widths
def test_what_lies_beside_a_view_is_never_read(stream, plan, n):
    """Nor is the next candidate, which the last chunk of an unaligned K would reach."""
    problem = problem_of(stream, b=4, n=n)
    problem.cand[2, 0, 0] = torch.nan
    check(problem, stream, plan)
    check(Problem(among_nans(problem.w_user.T).T, *map(among_nans, problem[1:4]), problem.cand_to_user), stream, plan)


@both_plans
@pytest.mark.parametrize("name", ["user", "cand"])
def test_one_side_transposed(stream, plan, name):
    problem = problem_of(stream, n=16)
    check(problem._replace(**{name: getattr(problem, name).mT.contiguous().mT}), stream, plan)


@both_plans
def test_the_users_part_may_overflow_if_the_total_does_not(stream, plan):
    problem = problem_of(stream, b=2, ku=70, kc=69)
    for tensor, value in zip(problem, (10, -10, 100, 100), strict=False):
        tensor.fill_(value)
    assert mma.compress(*problem, stream, plan).unique().tolist() == [1000]


@both_plans
def test_a_candidates_place_in_the_batch_does_not_change_its_bits(stream, plan):
    problem = problem_of(stream, b=5, kc=150, n=24)
    reversed_batch = problem._replace(cand=problem.cand.flip(0), cand_to_user=problem.cand_to_user.flip(0))
    assert torch.equal(mma.compress(*reversed_batch, stream, plan).flip(0), mma.compress(*problem, stream, plan))


@pytest.mark.parametrize(
    ("stream", "n"), [("turing", 24), ("own", 21), thorough("turing", 21), thorough("own", 24)], indirect=["stream"]
)
def test_the_candidates_gradients_leave_out_one_without_a_user(stream, n):
    problem = problem_of(stream, b=5, m=133, kc=140, n=n)
    grad = among_nans(gaussian(5, 133, n, dtype=HALF, device=stream.device))
    problem.cand_to_user[3], problem.cand[3], grad[3] = 3, torch.nan, torch.inf
    owners = problem.cand_to_user, len(problem.user)
    of_weights = mma_backward.weight_gradient(grad, among_nans(problem.cand), *owners, blocks=8, stream=stream)
    of_features = mma.feature_gradients(grad, problem.w_cand, *owners, stream)
    check_gradients([None, of_weights.half(), None, of_features], problem, grad)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(CARDS)), *[st.integers(1, 5000)] * 6)
def test_every_plan_fits_and_keeps_no_sums_for_a_crowd_of_users(architecture, users, batch, m, n, k_user, k_cand):
    card = Limits.of(HostStream(architecture))._replace(multiprocessors=CARDS[architecture].multiprocessors)
    plan = mma_tiles.plan(users, batch, m, n, k_user, k_cand, card)
    assert plan.users is None or users < batch
    for tile in filter(None, plan):
        assert tile.shared_bytes <= CARDS[architecture].shared_per_block
        assert tile.stages >= (2 if architecture == 75 else 3)


def test_a_large_batch_gets_large_tiles_and_a_small_one_many():
    def plan(users, batch):
        return mma_tiles.plan(users, batch, 433, 256, 1178, 866, Limits(128, 99 << 10, turing=False))

    assert plan(15, 1024).users and plan(15, 1024).candidates == Tile(7, 6, 32, 3)
    assert plan(1, 1) == Plan(None, Tile(2, 2, 64, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(("kc", "n"), [(270, 256), (9, 256), (270, 257)])
def test_a_thousand_launches_give_the_same_bits(kc, n):
    device = resolve_device()
    problem, stream = random_problem(150, 3, 433, 210, kc, n, HALF, device), streams.current_stream(device)
    with stream.selected():
        first, differed = mma.compress(*problem, stream), torch.zeros((), dtype=torch.bool, device=device)
        check_output(first, problem)
        for _ in range(1000):
            out = mma.compress(*problem, stream)
            differed |= (out != first).any()
            out.fill_(torch.nan)  # the next launch is handed this memory
    assert not differed
