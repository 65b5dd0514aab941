"""What only a GPU can show: full sizes, memory, streams, graphs, and that the host never waits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lce_oracles import Problem, check_both_passes, check_gradients, check_output, gaussian, random_problem

from kernelproof import linear_compress
from kernelproof.gpu.card import free_memory

pytestmark = pytest.mark.gpu

HALF = torch.float16
BUSY = 10**9  # cycles: about half a second


def medium(b=96, u=5, dtype=HALF, seed=0):
    """One class of shape for most tests, so that they share their compiled kernels."""
    return random_problem(b, u, 131, 138, 98, 64, dtype, "cuda", seed)


def grad_for(problem, seed=99):
    shape = len(problem.cand), len(problem.w_cand), problem.cand.shape[2]
    return gaussian(*shape, dtype=problem.cand.dtype, device="cuda", seed=seed)


def both_passes(problem, grad, function=linear_compress, check_indices=False):
    leaves = problem.trainable()
    out = function(*leaves, check_indices)
    return out.detach(), *torch.autograd.grad(out, leaves[:4], grad)


def extra_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - sum(result.nbytes for result in results)


@pytest.mark.parametrize(("u", "dtype"), [(3, HALF), (100, HALF), (3, torch.bfloat16), (3, torch.float32)], ids=str)
def test_a_ranking_model_s_sizes(gpu, u, dtype):
    check_both_passes(linear_compress, random_problem(40, u, 433, 1178, 866, 256, dtype, gpu))


@pytest.mark.filterwarnings("ignore:linear_compress uses its slower")
def test_a_ranking_model_s_sizes_with_an_odd_n(gpu):
    check_both_passes(linear_compress, random_problem(40, 3, 433, 1178, 866, 257, HALF, gpu))


def test_both_passes_repeat_bit_for_bit(gpu):
    problem = medium(b=600)
    grad = grad_for(problem)
    first = both_passes(problem, grad)
    check_gradients(first[1:], problem, grad)
    for _ in range(20):
        assert all(map(torch.equal, both_passes(problem, grad), first))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(("u", "dtype"), [(5, HALF), (200, HALF), (5, torch.float64)], ids=str)
def test_unchecked_neither_pass_waits_for_the_gpu(gpu, u, dtype):
    """torch's check sees only its own calls, so the GPU is also kept busy, and must still be so at the end."""
    problem = medium(u=u, dtype=dtype)
    problem.cand_to_user[3] = u
    grad = grad_for(problem)
    both_passes(problem, grad)  # loads the kernels
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY)
    awake = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, *found = both_passes(problem, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()
    check_output(out, problem)
    check_gradients(found, problem, grad)


def test_the_check_does_not_wait_for_the_product(gpu, monkeypatch):
    from kernelproof.lce.cuda import forward

    problem, product = medium(), forward._product
    linear_compress(*problem)

    def slow_product(*arguments):
        torch.cuda._sleep(BUSY)
        return product(*arguments)

    monkeypatch.setattr(forward, "_product", slow_product)
    out = linear_compress(*problem)
    assert not torch.cuda.current_stream().query()
    check_output(out, problem)


@pytest.mark.parametrize("check_indices", [True, False])
def test_work_follows_the_caller_s_stream(gpu, check_indices):
    problem = medium()
    grad = grad_for(problem)
    expected = both_passes(problem, grad, check_indices=check_indices)
    late = Problem(*(torch.full_like(tensor, -1) for tensor in problem))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY // 5)
        for target, source in zip(late, problem, strict=True):
            target.copy_(source)
        assert all(map(torch.equal, both_passes(late, grad, check_indices=check_indices), expected))
        torch.cuda._sleep(BUSY // 5)
        late.cand_to_user[7:8].fill_(5)
        with pytest.raises(IndexError, match=r"cand_to_user\[7\] is 5"):
            linear_compress(*late)


def test_threads_get_their_own_verdicts(gpu):
    problem = medium()
    expected, bad = linear_compress(*problem), problem.cand_to_user - 1
    torch.cuda.synchronize()

    def run(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(50):
                if (thread + turn) % 2:
                    assert torch.equal(linear_compress(*problem), expected)
                else:
                    with pytest.raises(IndexError):
                        linear_compress(*problem[:4], bad)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))


@pytest.mark.parametrize("u", [5, 200])
def test_a_captured_graph_sees_new_values_and_indices(gpu, u):
    held = medium(u=u)
    grad = grad_for(held)
    both_passes(held, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, *found = both_passes(held, grad)
    for seed in (1, 2):
        for target, source in zip(held, medium(u=u, seed=seed), strict=True):
            target.copy_(source)
        held.cand_to_user[seed] = -1
        graph.replay()
        check_output(out, held)
        check_gradients(found, held, grad)


def test_a_captured_check_passes_good_indices(gpu):
    held, graph = medium(), torch.cuda.CUDAGraph()
    linear_compress(*held)
    with torch.cuda.graph(graph):
        out = linear_compress(*held)
    held.cand_to_user.copy_(medium(seed=1).cand_to_user)
    graph.replay()
    check_output(out, held)


def test_a_captured_check_fails_the_replay():
    """In a process of its own, since a device-side assertion ends the CUDA context."""
    script = """
import torch
from kernelproof import linear_compress
weights, features = torch.ones(1, 1, device="cuda"), torch.ones(1, 1, 1, device="cuda")
owners, graph = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
linear_compress(weights, weights, features, features, owners)
with torch.cuda.graph(graph):
    out = linear_compress(weights, weights, features, features, owners)
for owner in (0, 1):
    owners.fill_(owner)
    graph.replay()
    print("replayed", out.item(), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.count("replayed") == 1 and "replayed 2.0" in done.stdout, done.stderr
    assert done.returncode and "cand_to_user is out of range" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "check_indices"),
    [({"dynamic": True}, True), ({"mode": "reduce-overhead"}, True), ({"mode": "reduce-overhead"}, False)],
    ids=str,
)
def test_compiled(options, check_indices):
    def model(*arguments):
        return -linear_compress(*arguments)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    for seed in range(4):  # a warm-up, a recording and replays
        problem = medium(b=96 + seed * options.get("dynamic", 0), seed=seed)
        grad = grad_for(problem, seed)
        torch.compiler.cudagraph_mark_step_begin()
        out, *found = both_passes(problem, -grad, compiled, check_indices)
        check_output(-out, problem)
        check_gradients(found, problem, grad)
        del out, found
    problem.cand_to_user[9] = 5
    torch.compiler.cudagraph_mark_step_begin()
    if check_indices:
        with pytest.raises(IndexError, match=r"cand_to_user\[9\] is 5"):
            both_passes(problem, grad, compiled, True)
    else:
        check_output(-both_passes(problem, grad, compiled)[0], problem)
    torch.compiler.reset()


@pytest.mark.parametrize("u", [5, 10_000])
def test_forward_needs_only_the_users_results_and_the_padded_weights(gpu, u):
    problem = medium(b=512)
    problem = problem._replace(user=problem.user.repeat(u // 5, 1, 1))
    per_user = 4 * u * 131 * 64 if u < 512 else 0
    padding = 2**19  # the weights and the users' results in whole tiles: a twelfth of the candidates
    assert extra_bytes(lambda: [linear_compress(*problem)]) <= per_user + padding


def test_backward_s_memory_hardly_grows_with_the_batch():
    def extra(copies):
        few = medium()
        problem = few._replace(cand=few.cand.repeat(copies, 1, 1), cand_to_user=few.cand_to_user.repeat(copies))
        grad = grad_for(few).repeat(copies, 1, 1)
        return extra_bytes(lambda: both_passes(problem, grad))

    assert extra(200) < min(extra(100) + 2**23, 2**27)


def test_more_than_two_to_the_31_elements(gpu):
    """Only the last candidates are not zero, so the oracle need see no others."""
    if free_memory(gpu) < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    tail, b = random_problem(8, 3, 128, 138, 128, 64, HALF, gpu), 2**18 + 8
    tail.user[0], tail.cand_to_user[-2:] = 0, torch.tensor([1, 2], device=gpu)
    small = tail.cand, tail.cand_to_user, grad_for(tail)
    cand, owners, grad = large = [part.new_zeros((b, *part.shape[1:])) for part in small]
    for whole, part in zip(large, small, strict=True):
        whole[-8:] = part
    out, *found = both_passes(Problem(*tail[:3], cand, owners), grad, check_indices=True)
    check_output(out[-8:], tail)
    check_gradients([*found[:3], found[3][-8:]], tail, small[2])
    for result in (out, found[3]):
        assert result[:-8].amin() == result[:-8].amax() == 0
    del out, found, result

    as_users = Problem(tail.w_cand, tail.w_cand, cand, tail.cand, torch.arange(b - 8, b, device=gpu))
    check_output(
        linear_compress(*as_users), as_users._replace(user=tail.cand, cand_to_user=torch.arange(8, device=gpu))
    )
    del cand, grad, large, whole, as_users
    torch.cuda.empty_cache()


def test_cupy_in_cupy_out(gpu):
    cupy = pytest.importorskip("cupy")
    problem = medium()
    with torch.autocast("cuda", torch.bfloat16):  # has no say over CuPy's arrays
        out = linear_compress(*map(cupy.from_dlpack, problem[:4]), problem.cand_to_user.tolist())
    assert isinstance(out, cupy.ndarray)
    check_output(torch.from_dlpack(out), problem)


def test_a_tensor_on_the_cpu_is_not_copied_silently():
    problem = medium()
    with pytest.raises(ValueError, match="cand_to_user is on cpu but cand is on cuda"):
        linear_compress(*problem[:4], problem.cand_to_user.cpu())
