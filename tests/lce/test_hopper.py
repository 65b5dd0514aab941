"""The warp-specialized kernel in each of its shapes: built by g++ without a GPU, and itself on Hopper."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lce_oracles import Problem, check_output, random_problem
from marks import thorough

from kernelproof import linear_compress
from kernelproof.gpu import streams as cuda
from kernelproof.gpu.device import resolve_device
from kernelproof.lce.cuda import hopper, hopper_tiles
from kernelproof.lce.cuda.divisor import divisor as as_multiplier
from kernelproof.lce.cuda.hopper_tiles import Plan, Tile

TILES = hopper_tiles.tiles_for(433)
LARGEST, SMALLEST = TILES[0], TILES[-1]
SHARED, DIRECT = Plan(SMALLEST, LARGEST), Plan(None, LARGEST)
both_plans = pytest.mark.parametrize("plan", [SHARED, DIRECT], ids=["per-user sums", "both products"])


@pytest.fixture
def hopper_device(kernel_device):
    if cuda.current_stream(kernel_device).capability != (9, 0):
        pytest.skip("needs Hopper")
    return kernel_device


@pytest.fixture
def card():
    device = resolve_device()
    if cuda.current_stream(device).capability != (9, 0):
        pytest.skip("needs Hopper")
    return device


def problem_of(device, dtype=torch.float16, **sizes):
    return random_problem(dtype=dtype, device=device, **sizes)


def compress(problem, plan=None):
    stream = cuda.current_stream(problem.cand.device)
    with stream.selected():
        assert hopper.obstacle(problem.user, problem.cand, stream) is None
        return hopper.compress(*problem, stream, plan)


def check(problem, plan=None):
    check_output(compress(problem, plan), problem)


@pytest.mark.parametrize("at", [0, *map(thorough, range(1, len(TILES) - 1)), len(TILES) - 1])
def test_every_shape_of_tile_in_every_job(hopper_device, at):
    problem = problem_of(hopper_device, b=4, u=2, m=233, ku=37, kc=270, n=72)
    check(problem, Plan(TILES[at - 1], TILES[at]))
    check(problem, Plan(None, TILES[at]))


@pytest.mark.parametrize(("m", "at"), [(256, 1), thorough(192, 0), thorough(96, 0)])
def test_tiles_fitted_to_other_weights(hopper_device, m, at):
    tile = hopper_tiles.tiles_for(m)[at]
    assert tile.rows == m
    check(problem_of(hopper_device, b=3, u=2, m=m, ku=70, kc=300, n=72), Plan(tile, tile))


@both_plans
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"b": 1, "u": 1, "m": 1, "ku": 1, "kc": 1, "n": 8}, id="one tile for the whole card"),
        pytest.param({"b": 2, "m": 224, "ku": 128, "kc": 160, "n": 192}, id="whole tiles, and K fills the pipeline"),
        pytest.param({"b": 2, "m": 225, "ku": 129, "kc": 161, "n": 200}, id="one more of everything"),
        pytest.param({"b": 40, "m": 40, "ku": 3, "kc": 5, "n": 16}, id="the pipeline holds several tiles"),
        pytest.param({"b": 2, "u": 9, "m": 9, "ku": 700, "kc": 1, "n": 8}, id="idle users with a long K"),
    ],
)
def test_extremes(hopper_device, plan, sizes):
    check(problem_of(hopper_device, **sizes), plan)


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes(hopper_device, seed):
    draw = random.Random(seed).randint
    sizes = {"b": draw(1, 6), "u": draw(1, 6), "m": draw(1, 260), "ku": draw(1, 200), "kc": draw(1, 300)}
    check(problem_of(hopper_device, **sizes, n=8 * draw(1, 17), seed=seed), (SHARED, DIRECT)[seed % 2])


@pytest.mark.parametrize("plan", [Plan(SMALLEST, SMALLEST), DIRECT])
def test_bf16_with_32_bit_indices(hopper_device, plan):
    problem = problem_of(hopper_device, torch.bfloat16, m=35, ku=50, kc=70, n=24)
    check(problem._replace(cand_to_user=problem.cand_to_user.int()), plan)


@both_plans
def test_an_index_out_of_range_gives_nan_to_its_candidate_alone(hopper_device, plan):
    indices = torch.tensor([0, 3, -1, 2, 2**32 + 1, -(2**63), 1], device=hopper_device)
    check(problem_of(hopper_device)._replace(cand_to_user=indices), plan)


@both_plans
def test_what_lies_beside_a_view_is_never_read(hopper_device, plan):
    """Nor is the next candidate, which the last chunk of an unaligned K would reach."""

    def among_nans(tensor):
        around = tensor.new_full([size + 16 for size in tensor.shape], torch.nan)
        return around[tuple(slice(8, -8) for _ in tensor.shape)].copy_(tensor)

    problem = problem_of(hopper_device, b=4)
    problem.cand[2, 0, 0] = torch.nan
    check(problem, plan)
    check(Problem(among_nans(problem.w_user.T).T, *map(among_nans, problem[1:4]), problem.cand_to_user), plan)


@both_plans
def test_a_batch_whose_items_are_interleaved(hopper_device, plan):
    problem = problem_of(hopper_device)
    check(problem._replace(cand=problem.cand.transpose(0, 1).contiguous().transpose(0, 1)), plan)


@both_plans
def test_the_users_part_may_overflow_if_the_total_does_not(hopper_device, plan):
    def full(shape, value):
        return torch.full(shape, value, dtype=torch.float16, device=hopper_device)

    indices = torch.zeros(2, dtype=torch.int64, device=hopper_device)
    problem = Problem(full((3, 70), 10), full((3, 69), -10), full((1, 70, 8), 100), full((2, 69, 8), 100), indices)
    assert compress(problem, plan).unique().tolist() == [1000]


@both_plans
def test_a_candidates_place_in_the_batch_does_not_change_its_bits(hopper_device, plan):
    problem = problem_of(hopper_device, b=5, m=70, kc=250)
    reversed_batch = problem._replace(cand=problem.cand.flip(0), cand_to_user=problem.cand_to_user.flip(0))
    assert torch.equal(compress(reversed_batch, plan).flip(0), compress(problem, plan))


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda features: features[:, :, :12], "N is not a multiple of 8"),
        (lambda features: features.transpose(1, 2), "cand is a transposed or expanded view"),
        (lambda features: features[:1].expand(3, -1, -1), "cand is a transposed or expanded view"),
        (lambda features: features[:, :, 4:12], "the rows of cand do not start at multiples of 16 bytes"),
        (lambda features: features.as_strided((2, 2, 8), (64, 12, 1)), "the rows of cand do not start at multiples"),
    ],
)
def test_obstacles(host_stream, view, reason):
    features = torch.zeros(3, 16, 16, dtype=torch.float16)
    assert reason in hopper.obstacle(features, view(features), host_stream)


def test_the_stride_of_an_axis_of_length_one_is_no_obstacle(hopper_device):
    problem = problem_of(hopper_device, b=1, kc=1)
    check(problem._replace(cand=problem.cand.as_strided((1, 1, 8), (3, 5, 1))), DIRECT)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_division_by_multiplication(divisor, number):
    _, multiplier, shift = as_multiplier(divisor)
    assert multiplier < 2**32
    last_multiple = (2**31 - 1) // divisor * divisor
    assert all(n * multiplier >> shift == n // divisor for n in (number, last_multiple, last_multiple - 1))


@settings(derandomize=True, deadline=None)
@given(*[st.integers(1, 5000)] * 6)
def test_every_plan_fits_and_keeps_no_sums_for_a_crowd_of_users(users, batch, m, strips, k_user, k_cand):
    plan = hopper_tiles.plan(users, batch, m, 8 * strips, k_user, k_cand, 132)
    assert plan.users is None or users < batch
    for tile in filter(None, plan):
        assert tile.shared_bytes <= hopper_tiles.SHARED_LIMIT and tile.stages >= 3
        assert tile.rows % 32 == 0 and tile.padded(m) - m < tile.rows <= 256


def test_a_large_batch_gets_large_tiles_and_a_small_one_many():
    def plan(users, batch):
        return hopper_tiles.plan(users, batch, 433, 256, 1178, 866, 132)

    assert plan(15, 1024).users and plan(15, 1024).candidates == Tile(3, 224, 32, 5)
    assert plan(1, 1) == Plan(None, SMALLEST)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "plan"),
    [
        ({"b": 150, "m": 433, "ku": 210, "kc": 270, "n": 256}, SHARED),
        ({"b": 150, "m": 433, "ku": 5, "kc": 9, "n": 256}, DIRECT),
        ({"b": 3, "m": 433, "ku": 1178, "kc": 866, "n": 256}, None),
    ],
    ids=["several tiles a block", "K shorter than the pipeline", "fewer tiles than multiprocessors"],
)
def test_ten_thousand_launches_give_the_same_bits(card, sizes, plan):
    problem = problem_of(card, **sizes)
    first, differed = compress(problem, plan), torch.zeros((), dtype=torch.bool, device=card)
    check_output(first, problem)
    for _ in range(10_000):
        out = compress(problem, plan)
        differed |= (out != first).any()
        out.fill_(torch.nan)  # the next launch is handed this memory
    assert not differed


@pytest.mark.gpu
@pytest.mark.parametrize("b", [3, 300])
def test_two_streams_at_once(card, b):
    problems = [problem_of(card, b=b, m=433, ku=210, kc=270, n=256, seed=seed) for seed in range(2)]
    alone = [compress(problem, SHARED) for problem in problems]
    streams, outs = [torch.cuda.Stream(card) for _ in problems], []
    torch.cuda.synchronize(card)
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues are full when they start
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            outs.append(compress(problems[turn % 2], SHARED))
    torch.cuda.synchronize(card)
    assert all(torch.equal(out, alone[turn % 2]) for turn, out in enumerate(outs))


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [Plan(SMALLEST, SMALLEST), Plan(None, SMALLEST)])
def test_a_call_that_reads_the_one_before_never_starts_too_soon(card, plan):
    """Launches overlap, and every call reuses the same workspace with other weights."""
    problem = problem_of(card, b=2, u=1, m=64, ku=900, kc=64, n=64)
    weights = [(problem.w_user * scale, problem.w_cand / 8) for scale in (0.01, -0.02, 0.03)]

    def chain(after_each):
        features = problem.cand
        for turn in range(60):
            features = compress(Problem(*weights[turn % 3], problem.user, features, problem.cand_to_user), plan)
            after_each()
        return features

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(50_000_000)
    assert expected.isfinite().all() and torch.equal(chain(lambda: None), expected)


@pytest.mark.gpu
def test_a_thread_whose_first_use_of_the_gpu_this_is(card):
    problem = problem_of(card)
    expected = linear_compress(*problem, check_indices=False).cpu()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(linear_compress, *problem, check_indices=False).result().cpu(), expected)
