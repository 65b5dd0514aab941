"""What only a GPU can show: full sizes, the tensor cores' arithmetic, and work that overlaps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kmeans_paths import ARCHITECTURES, act_as

pytest.importorskip("triton")

import triton
import triton.language as tl

from kernelproof.gpu.card import free_memory
from kernelproof.gpu.device import resolve_device
from kernelproof.kmeans import KMeans, assign, update
from kernelproof.kmeans.cuda import rank_programs
from kernelproof.studies.flash_kmeans.reference import nearest

pytestmark = pytest.mark.gpu


@pytest.fixture(params=ARCHITECTURES)
def any_architecture(request, monkeypatch):
    act_as(request.param, resolve_device(), monkeypatch)


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator("cuda").manual_seed(seed), device="cuda")


@pytest.mark.usefixtures("any_architecture")
@pytest.mark.parametrize(
    ("n", "k", "d", "dtype"),
    [
        (200_001, 2500, 128, torch.float16),
        (200_001, 2500, 128, torch.float32),
        (300_000, 1000, 3, torch.float32),
        (60_000, 700, 300, torch.bfloat16),
        (40_000, 300, 768, torch.float16),
        (20_000, 300, 1536, torch.float32),
        (5000, 300, 4096, torch.float16),
    ],
)
def test_every_label_of_many_blocks(n, k, d, dtype):
    centroids = gaussian(k, d, seed=1)
    rows = torch.arange(n, device="cuda")
    halfway = (centroids[rows % k] + centroids[rows // 7 % k]) / 2
    noise = torch.logspace(-7, 0, n, device="cuda")[:, None] * gaussian(n, d)
    for scale, offset in [(1, 0), (1, 100), (1e-3, 0)]:
        x, c = ((part * scale + offset).to(dtype) for part in (halfway + noise, centroids))
        least, expected = nearest(x, c)
        labels = assign(x, c)
        differ = labels != expected
        # The oracle adds its squares in another order, so it may break a tie within float64's rounding differently.
        found = (x[differ].double() - c[labels[differ]].double()).square().sum(1)
        assert torch.allclose(found, least[differ], rtol=d * 2.0**-52, atol=0)
        assert (found != least[differ]).all() or dtype == torch.float32  # narrow data ties exactly in any order


@pytest.mark.usefixtures("any_architecture")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [0, 100])
def test_a_half_precision_fit_of_many_blocks_is_float32_s(dtype, offset):
    x = (gaussian(100_001, 128) + offset).to(dtype)
    half, single = (KMeans(700, x[:700], max_iter=6, tol=None).fit(rows) for rows in (x, x.float()))
    assert torch.equal(half.cluster_centers_, single.cluster_centers_)
    assert torch.equal(half.labels_, single.labels_)
    assert torch.equal(half.labels_.long(), nearest(x, half.cluster_centers_)[1])


@pytest.mark.usefixtures("any_architecture")
@pytest.mark.parametrize("d", [129, 450])
@pytest.mark.parametrize("dtype", rank_programs.DTYPES, ids=str)
def test_every_dtype_on_rows_that_are_read_in_parts(dtype, d):
    x = (gaussian(1000, d).abs() * 20).to(dtype)
    assert torch.equal(assign(x, x[:200]).long(), nearest(x, x[:200])[1])


def test_more_than_two_to_the_31_elements():
    if free_memory(resolve_device()) < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    x = torch.zeros(2**24 + 1, 128, dtype=torch.float16, device="cuda")
    x[-1] = 1
    start = x[[0, -1]] * 0.75
    labels = assign(x, start)
    assert labels.nonzero().tolist() == [[2**24]]
    assert torch.equal(update(x, labels, start), x[[0, -1]].float())
    model = KMeans(2, random_state=0).fit(x)
    assert model.inertia_ == 0
    assert torch.equal(model.cluster_centers_[model.labels_[[0, -1]]], x[[0, -1]].float())


@pytest.mark.usefixtures("any_architecture")
@pytest.mark.parametrize("k", [2, 4096, 70_000])
def test_means_of_many_splits_are_right_and_repeat(k):
    x = gaussian(3_000_001, 24) + 100
    labels = (gaussian(len(x), seed=1).erf().abs() ** 3 * k).int().clamp(max=k - 1)
    sums = torch.zeros(k, 24, dtype=torch.float64, device="cuda").index_add_(0, labels, x.double())
    means = update(x, labels, torch.zeros_like(sums))
    torch.testing.assert_close(means, sums / labels.bincount(minlength=k).clamp(min=1)[:, None], rtol=1e-12, atol=0)
    assert all(torch.equal(update(x, labels, torch.zeros_like(sums)), means) for _ in range(20))


def test_two_streams_at_once_give_the_same_bits():
    problems = [(gaussian(n, 128, seed=n).half(), gaussian(k, 128).half()) for n, k in [(9000, 1000), (3000, 3)]]
    expected = [assign(*problem) for problem in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    results = []
    for _ in range(300):
        for stream, problem, labels in zip(streams, problems, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((assign(*problem) == labels).all())
    torch.cuda.synchronize()
    assert torch.stack(results).all()


def test_fits_in_threads_record_only_their_own_work():
    x = gaussian(20_000, 128).half()

    def fit(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return KMeans(50, x[:50], max_iter=5, tol=None).fit(x).cluster_centers_.cpu()

    torch.cuda.synchronize()
    expected = fit(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(fit, range(80)))


@triton.jit
def multiply_add(left, right, sums):
    rows, dims = tl.arange(0, 64), tl.arange(0, 128)
    places = sums + rows[:, None] * 64 + rows[None, :]
    a, b = tl.load(left + rows[:, None] * 128 + dims[None, :]), tl.load(right + rows[None, :] * 128 + dims[:, None])
    tl.store(places, tl.dot(a, b, tl.load(places)))


def test_tensor_cores_lose_no_more_than_the_bound_assumes():
    """Products of one sign, in sizes around the sum's last place, are the worst case for hardware that truncates."""
    sizes = 2 ** torch.linspace(-14, 0, 64, device="cuda")[:, None]
    worst = 0
    for seed, spread in enumerate([0, 1e-3, 0.3, 3]):
        left, right = (
            (sizes * 2 ** (spread * gaussian(64, 128, seed=2 * seed + i)).clamp(max=4)).half() for i in (0, 1)
        )
        sums = torch.ones(64, 64, device="cuda")
        multiply_add[(1,)](left, right, sums)
        exact = 1 + left.double() @ right.double().T
        worst = max(worst, float(((sums - exact).abs() / exact).max()))
    assert 0 < worst <= 128 * 2.0**-23
