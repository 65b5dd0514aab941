"""The one-launch kernels for few dimensions and few centroids, against direct float64 differences."""

from functools import partial

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

pytest.importorskip("triton")

from kernelproof.kmeans.cuda.assignment import Assigner, make_assigner
from kernelproof.kmeans.cuda.one_launch import FewCentroids, FewDimensions
from kernelproof.kmeans.inputs.points import Points

gaussian = partial(oracles.gaussian, dtype=torch.float64)


def nearest(x, centroids):
    return oracles.distances(x, centroids).argmin(-1).int()


class Kernel:
    def __init__(self, kind, d, device):
        self.kind, self.d, self.device = kind, d, device

    def __call__(self, x, centroids, inverse_norms=None):
        points = Points(
            x.to(self.device), None, inverse_norms if inverse_norms is None else inverse_norms.to(self.device)
        )
        return self.kind(points, centroids.to(self.device)).run().cpu()

    def check(self, x, centroids):
        assert torch.equal(self(x, centroids), nearest(x, centroids))

    def rows(self, n, seed=0):
        return gaussian(1, n, self.d, seed=seed)

    def near_ties(self, n, k, gap):
        """Points next to the planes halfway between centroids and their nearest neighbours."""
        centroids = self.rows(k, seed=1)
        some = centroids[:, torch.arange(n) * 7 % k]
        neighbours = oracles.distances(some, centroids)[0].topk(2, largest=False).indices[:, 1]
        return (some + centroids[:, neighbours]) / 2 + gap * self.rows(n), centroids


@pytest.fixture(
    params=[(FewDimensions, 3), (FewCentroids, 40), *(thorough((FewCentroids, d)) for d in (7, 16, 264))],
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def kernel(request, kernel_device):
    kind, d = request.param
    if kind is FewCentroids and not kind.fits(torch.empty(1, 150, d, device=kernel_device)):
        pytest.skip("this card's shared memory is too small")
    return Kernel(kind, d, kernel_device)


@pytest.mark.parametrize(
    ("kind", "batch", "n", "k", "d", "dtype"),
    [
        (FewDimensions, 1, 1, 1, 3, torch.float32),
        (FewDimensions, 3, 600, 3000, 3, torch.float32),
        thorough(FewDimensions, 1, 600, 10, 1, torch.float16),
        thorough(FewDimensions, 2, 33, 65, 3, torch.bfloat16),
        thorough(FewDimensions, 1, 70, 2100, 2, torch.float64),
        thorough(FewDimensions, 1, 70, 600, 8, torch.uint8),
        thorough(FewDimensions, 1, 70, 17, 6, torch.int64),
        (FewCentroids, 1, 1, 1, 40, torch.float32),
        (FewCentroids, 3, 450, 130, 40, torch.float32),
        (FewCentroids, 1, 1700, 9, 40, torch.float32),
        (FewCentroids, 5, 70, 256, 8, torch.float16),
        (FewCentroids, 1, 40, 33, 200, torch.float16),
        thorough(FewCentroids, 1, 70, 100, 128, torch.float16),
        thorough(FewCentroids, 2, 33, 65, 13, torch.bfloat16),
        thorough(FewCentroids, 1, 40, 20, 450, torch.float16),
        thorough(FewCentroids, 1, 30, 20, 200, torch.float64),
        thorough(FewCentroids, 1, 50, 20, 24, torch.uint8),
        thorough(FewCentroids, 1, 50, 20, 96, torch.int16),
        thorough(FewCentroids, 1, 9, 5, 512, torch.int64),
    ],
)
def test_awkward_shapes(kernel_device, kind, batch, n, k, d, dtype):
    x = (gaussian(batch, n, d).abs() * 9).to(dtype)
    centroids = (gaussian(batch, k, d, seed=1).abs() * 9).to(Points(x).centre_dtype)
    Kernel(kind, d, kernel_device).check(x, centroids)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_centroids_of_another_dtype(kernel, dtype):
    x, centroids = kernel.near_ties(40, 20, 1e-7)
    kernel.check(x.float(), centroids.to(dtype))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1000), (1e-30, 1e-29), (1e30, 0), (1e-41, 0)])
@pytest.mark.parametrize("gap", [1e-5, 0])
def test_near_ties_at_any_scale_and_offset(kernel, scale, offset, gap):
    kernel.check(*((part * scale + offset).float() for part in kernel.near_ties(48, 6 if scale < 1e-38 else 150, gap)))


def test_ties_nearer_than_float32_can_tell(kernel):
    x, centroids = (part.float() for part in kernel.near_ties(150, 150, 1e-8))
    in_float32 = (x[:, :, None] - centroids[:, None]).square().sum(3).argmin(2).int()
    assert not torch.equal(in_float32, nearest(x, centroids))
    kernel.check(x, centroids)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [0, 100])
def test_half_precision_points_tell_centroids_apart_that_only_float32_does(kernel, dtype, offset):
    centroids = (kernel.rows(8).repeat(1, 3, 1) + 1e-4 * kernel.rows(24, seed=1) + offset).float()
    x = (kernel.rows(24, seed=2) + offset).to(dtype)
    assert not torch.equal(nearest(x, centroids.half()), nearest(x, centroids))
    kernel.check(x, centroids)


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "offset"), [(torch.uint8, 200), (torch.int32, 2**30)], ids=str)
def test_integer_points_tell_centroids_apart_that_only_float64_does(kernel, dtype, offset):
    x = (kernel.rows(24, seed=2) * 5 + offset).to(dtype)
    centroids = kernel.rows(4).repeat(1, 3, 1) * 5 + offset * (1 + 4e-8 * kernel.rows(12, seed=1))
    assert not torch.equal(nearest(x.float(), centroids.float()), nearest(x, centroids))
    kernel.check(x, centroids)


@pytest.mark.parametrize("islands", [2, 16])
@pytest.mark.parametrize(
    ("dtype", "apart"), [(torch.float32, 100), (torch.float32, 1e6), (torch.float64, 1e6)], ids=str
)
def test_tight_islands_far_apart(kernel, islands, dtype, apart):
    centres = apart * kernel.rows(islands, seed=3)
    x, centroids = (centres[:, torch.arange(n) % islands] + kernel.rows(n, seed=n) for n in (45, 150))
    kernel.check(x.to(dtype), centroids.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "gap"), [(torch.float32, 1e-4), (torch.float64, 1e-4), (torch.float64, 1e-2)], ids=str
)
@pytest.mark.parametrize("distances", [(300,), (1e5, 100)], ids=["islands", "nested"])
def test_near_ties_within_islands(kernel, dtype, gap, distances):
    x, centroids = kernel.near_ties(30, 37, gap)
    for seed, apart in enumerate(distances):
        shift = apart * kernel.rows(1, seed=seed + 3)
        x, centroids = (torch.stack([part, part + shift], 2).flatten(1, 2) for part in (x, centroids))
    kernel.check(x.to(dtype), centroids.to(dtype))


@pytest.mark.parametrize("n", [1, 2, 5, 13, 40])
def test_copies_of_a_centroid_lose_to_the_first(kernel, n):
    distinct = kernel.rows(50).float()
    assert kernel(distinct[:, -n:], distinct.repeat(1, 3, 1)).tolist() == [list(range(50 - n, 50))]


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.float64)], ids=str)
def test_near_ties_between_tiles_of_centroids_in_only_some_warps(kernel_device, dtype):
    kernel = Kernel(FewDimensions, 3, kernel_device)
    x, centroids = (part.to(dtype) for part in kernel.near_ties(70, 3000, 1e-8))
    kernel.check(torch.cat([kernel.rows(500, seed=5).to(dtype), x], 1), centroids)


def test_different_centroids_that_tie_lose_to_the_first(kernel):
    generator = torch.Generator().manual_seed(0)
    x, centroids = (torch.randint(3, (1, n, kernel.d), generator=generator).float() for n in (70, 150))
    squares = (x[:, :, None] - centroids[:, None]).square().sum(3)
    assert ((squares == squares.amin(2, keepdim=True)).sum(2) > 1).any()
    assert torch.equal(kernel(x, centroids), squares.argmin(2).int())


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_beyond_the_range_of_its_squares(kernel, scale):
    x, centroids = kernel.near_ties(12, 9, 1e-9)
    assert torch.equal(kernel(x * scale, centroids * scale), nearest(x, centroids))


@pytest.mark.parametrize("far", [1e7, 1e25, 1e-25])
def test_outliers_that_leave_the_range_of_fp16_or_of_float32_squares(kernel, far):
    x, centroids = kernel.rows(20).float(), kernel.rows(30, seed=1).float()
    centroids[0, [4, 17]] *= far
    x[0, :4] = torch.stack([centroids[0, 17] * 0.9, centroids[0, 4] * 0.6, x[0, 2] * 1e5, centroids[0, 17]])
    kernel.check(x, centroids)


def test_what_is_not_finite(kernel):
    x, centroids = kernel.rows(20).float(), kernel.rows(6, seed=1).float()
    expected = torch.tensor([1, 2, 4, 5], dtype=torch.int32)[nearest(x, centroids[:, [1, 2, 4, 5]])]
    centroids[0, 0, 1], centroids[0, 3, -1] = torch.nan, -torch.inf
    x[0, 2, 0], x[0, 11, -1], expected[0, [2, 11]] = torch.nan, torch.inf, -1
    assert torch.equal(kernel(x, centroids), expected)
    assert torch.equal(kernel(x, centroids[:, :2].contiguous()), expected.where(expected < 0, 1))
    assert kernel(x, centroids * torch.nan).unique().tolist() == [-1]


def test_strided_and_unaligned_rows_are_read_in_place(kernel):
    x = gaussian(2, 60, kernel.d + 7).half().to(kernel.device)[:, ::2, 3:-4]
    centroids = gaussian(18 * kernel.d + 1, seed=1).float().to(kernel.device)[1:].view(2, 9, -1)
    kernel.check(x, centroids)


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.float64)], ids=str)
def test_cosine_ignores_length(kernel, dtype):
    centroids = oracles.unit(kernel.rows(9, seed=1))
    between = centroids[:, torch.arange(24) % 9] + centroids[:, torch.arange(24) // 3] + 1e-6 * kernel.rows(24)
    x = (oracles.unit(between) * torch.logspace(-37, 37, 24, dtype=torch.float64)[:, None]).to(dtype)
    inverse_norms = 1 / x.double().norm(dim=2)
    assert torch.equal(kernel(x, centroids, inverse_norms), nearest(x * inverse_norms[..., None], centroids))


def test_cosine_when_rounding_a_direction_moves_it_onto_other_centroids(kernel):
    x = kernel.rows(1).float()
    inverse_norms = 1 / x.double().norm(dim=2)
    centroids = (x * inverse_norms.float()).double() + 1e-12 * kernel.rows(20, seed=1)
    centroids[0, 19] = x.double() * inverse_norms
    assert kernel(x, centroids, inverse_norms).item() == 19


def test_each_run_reads_the_centroids_afresh(kernel):
    x, centroids = kernel.rows(40).float().to(kernel.device), kernel.rows(9, seed=1).float().to(kernel.device)
    assigner = kernel.kind(Points(x), centroids)
    before = assigner.run().clone()
    centroids.copy_(centroids.flip(1))
    assert torch.equal(assigner.run(), 8 - before)


@pytest.mark.gpu
def test_the_caller_s_graph_can_run_beside_calls_on_its_own_stream():
    x, centroids = (gaussian(1, n, 40, seed=n).float().cuda() for n in (200_000, 9))
    expected, graph, stream = nearest(x, centroids), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    FewCentroids(Points(x), centroids).run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = FewCentroids(Points(x), centroids).run()
    for _ in range(5):
        replayed.fill_(-7)
        graph.replay()
        with torch.cuda.stream(stream):
            called = FewCentroids(Points(x), centroids).run()
        torch.cuda.synchronize()
        assert torch.equal(replayed.cpu(), expected) and torch.equal(called.cpu(), expected)


@pytest.mark.parametrize(
    ("card", "n", "k", "d", "expected"),
    [
        ("sm_75", 2**20, 5000, 2, FewDimensions),
        ("sm_75", 2**20, 20, 8, FewDimensions),
        ("sm_75", 2**20, 256, 8, FewCentroids),
        ("sm_75", 2**20, 10, 128, FewCentroids),
        ("sm_90", 2**20, 64, 384, FewCentroids),
        ("sm_90", 2**20, 80, 384, Assigner),
        ("sm_90", 1000, 80, 384, FewCentroids),
        ("sm_75", 1000, 80, 384, Assigner),
        ("sm_90", 1000, 257, 40, Assigner),
        ("sm_90", 1000, 10, 513, Assigner),
    ],
)
def test_the_choice_of_kernel(kernel_device, monkeypatch, card, n, k, d, expected):
    act_as(card, kernel_device, monkeypatch)
    centroids = torch.zeros(1, k, d, device=kernel_device)
    assert type(make_assigner(Points(centroids[:, :1].expand(1, n, d)), centroids, exact=True)) is expected
