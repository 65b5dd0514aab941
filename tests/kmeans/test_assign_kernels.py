"""The three ranking kernels and the refinement, against direct float64 differences."""

from functools import partial

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_paths import ARCHITECTURES, act_as
from marks import thorough

pytest.importorskip("triton")

from kernelproof.gpu import streams
from kernelproof.kmeans.cuda.assignment import Assigner, rechecked_share
from kernelproof.kmeans.inputs.points import Points

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports overflows


@pytest.fixture(params=ARCHITECTURES)
def device(request, kernel_device, monkeypatch):
    act_as(request.param, kernel_device, monkeypatch)
    return kernel_device


gaussian = partial(oracles.gaussian, dtype=torch.float64)


def nearest(x, centroids):
    return oracles.distances(x, centroids).argmin(-1).int()


def labels_of(x, centroids, device, exact=True):
    return Assigner(Points(x.to(device)), centroids.to(device), exact).run().cpu()


def near_ties(n, k, d, gap):
    """Points next to the planes halfway between random pairs of centroids, and nearer to those than to others."""
    centroids = gaussian(1, k, d, seed=1)
    pairs = torch.randint(k, (2, n), generator=torch.Generator().manual_seed(2))
    return (centroids[:, pairs[0]] + centroids[:, pairs[1]]) / 2 + gap * gaussian(1, n, d), centroids


@pytest.mark.parametrize(
    ("batch", "n", "k", "d", "dtype"),
    [
        (1, 1, 1, 40, torch.float32),
        (3, 200, 130, 40, torch.float32),
        (1, 600, 10, 1, torch.float16),
        (1, 70, 300, 128, torch.float16),
        (2, 33, 65, 3, torch.bfloat16),
        (1, 40, 129, 450, torch.float16),
        (2, 20, 300, 200, torch.float16),
        (1, 50, 20, 40, torch.float64),
        thorough(1, 30, 20, 200, torch.float64),
        (1, 50, 20, 24, torch.uint8),
        thorough(1, 9, 5, 1100, torch.float16),
        (1, 9, 5, 1700, torch.int64),
    ],
)
def test_awkward_shapes(device, batch, n, k, d, dtype):
    x = (gaussian(batch, n, d).abs() * 9).to(dtype)
    centroids = (gaussian(batch, k, d, seed=1).abs() * 9).to(Points(x).centre_dtype)
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1000), (1e-30, 1e-29), (1e30, 0), (1e-41, 0)])
def test_near_ties_at_any_scale_and_offset(device, scale, offset):
    x, centroids = ((part * scale + offset).float() for part in near_ties(24, 6 if scale < 1e-38 else 150, 40, 1e-5))
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [0, 100])
def test_half_precision_points_tell_centroids_apart_that_only_float32_does(device, dtype, offset):
    centroids = (gaussian(1, 8, 40).repeat(1, 3, 1) + 1e-4 * gaussian(1, 24, 40, seed=1) + offset).float()
    x = (gaussian(1, 24, 40, seed=2) + offset).to(dtype)
    assert not torch.equal(nearest(x, centroids.half()), nearest(x, centroids))
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_integer_points_tell_centroids_apart_that_only_float64_does(device, dtype):
    offset = 200 if dtype == torch.uint8 else 2**30
    x = (gaussian(1, 24, 40, seed=2) * 5 + offset).to(dtype)
    centroids = gaussian(1, 4, 40).repeat(1, 3, 1) * 5 + offset * (1 + 4e-8 * gaussian(1, 12, 40, seed=1))
    assert not torch.equal(nearest(x.float(), centroids.float()), nearest(x, centroids))
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


def test_ties_nearer_than_float32_can_tell(device):
    x, centroids = (part.float() for part in near_ties(60, 9, 40, 0))
    in_float32 = (x[:, :, None] - centroids[:, None]).square().sum(3).argmin(2).int()
    assert not torch.equal(in_float32, nearest(x, centroids))
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


def test_without_the_bound_near_ties_go_wrong(device):
    x, centroids = (part.float() for part in near_ties(48, 150, 40, 1e-5))
    assert not torch.equal(labels_of(x, centroids, device, exact=False), nearest(x, centroids))
    clear = gaussian(1, 200, 40).float()
    assert (labels_of(clear, centroids, device, exact=False) == nearest(clear, centroids)).float().mean() > 0.98


def test_candidates_whose_groups_share_a_bit(device):
    centroids = gaussian(1, 4000, 40).float()
    twins = [(5, 5 + 1920), (70, 71 + 3840), (1990, 3999), (63, 64)]
    for first, second in twins:
        centroids[0, second] = centroids[0, first] * (1 + 1e-6)
    x = centroids[:, [member for pair in twins for member in pair]]
    assert labels_of(x, centroids, device).tolist() == [[member for pair in twins for member in pair]]


@pytest.mark.parametrize("dtype", [torch.float16, thorough(torch.float32)], ids=str)
def test_wide_near_ties_within_and_across_warps(device, dtype):
    centroids = gaussian(1, 520, 136).float()
    twins = [(3, 40), (5, 69), (70, 70 + 256), (200, 519), (255, 256)]
    for first, second in twins:
        centroids[0, second] = centroids[0, first] + 1e-4 * gaussian(136, seed=first)
    x = (centroids[:, [first for first, _ in twins] * 4] + 0.1 * gaussian(1, 20, 136, seed=1)).to(dtype)
    assert len(nearest(x, centroids).unique()) > len(twins)
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


def test_ties_go_to_the_lowest_index(device):
    distinct = gaussian(1, 70, 40).float()
    assert labels_of(distinct[:, -9:], distinct.repeat(1, 3, 1), device).tolist() == [list(range(61, 70))]


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_beyond_the_range_of_its_squares(device, scale):
    x, centroids = near_ties(12, 9, 40, 1e-9)
    assert torch.equal(labels_of(x * scale, centroids * scale, device), nearest(x, centroids))


def test_outliers_that_overflow_fp16(device):
    x, centroids = gaussian(1, 20, 40).float(), gaussian(1, 30, 40, seed=1).float()
    centroids[0, [4, 17]] *= 1e7
    x[0, :3] = torch.stack([centroids[0, 17] * 0.9, centroids[0, 4] * 0.4, x[0, 2] * 1e5])
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


def test_what_is_not_finite(device):
    x, centroids = gaussian(1, 20, 40).float(), gaussian(1, 6, 40, seed=1).float()
    expected = torch.tensor([1, 2, 4, 5], dtype=torch.int32)[nearest(x, centroids[:, [1, 2, 4, 5]])]
    centroids[0, 0, 3], centroids[0, 3, 39] = torch.nan, -torch.inf
    x[0, 2, 0], x[0, 11, 39], expected[0, [2, 11]] = torch.nan, torch.inf, -1
    assert torch.equal(labels_of(x, centroids, device), expected)
    assert labels_of(x, centroids * torch.nan, device).unique().tolist() == [-1]


def test_strided_and_unaligned_rows_are_read_in_place(device):
    x = gaussian(2, 60, 47).half().to(device)[:, ::2, 3:43]
    centroids = gaussian(2, 9, 40, seed=1).float().to(device)
    assert torch.equal(labels_of(x, centroids, device), nearest(x, centroids))


def test_cosine_ignores_length(device):
    unit, centroids = (torch.nn.functional.normalize(part, dim=2) for part in near_ties(24, 9, 40, 1e-5))
    x = (unit * torch.logspace(-37, 37, 24, dtype=torch.float64)[:, None]).float().to(device)
    inverse_norms = 1 / x.double().norm(dim=2)
    labels = Assigner(Points(x, inverse_norms=inverse_norms), centroids.to(device), True).run()
    assert torch.equal(labels.cpu(), nearest(x * inverse_norms[..., None], centroids.to(device)))


def test_cosine_when_rounding_a_direction_moves_it_onto_other_centroids(device):
    x = gaussian(1, 1, 40).float().to(device)
    inverse_norms = 1 / x.double().norm(dim=2)
    centroids = (x * inverse_norms.float()).double() + 1e-12 * gaussian(1, 20, 40, seed=1).to(device)
    centroids[0, 19] = x.double() * inverse_norms
    assert Assigner(Points(x, inverse_norms=inverse_norms), centroids, True).run().item() == 19


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 100), (1e-20, 0)])
def test_few_rows_need_float64(device, scale, offset):
    x, centroids = ((gaussian(1, n, 40, seed=n) * scale + offset).float().to(device) for n in (256, 100))
    centroids[0, 50] *= 1000  # one far centroid must not loosen the bound for the rest
    assert rechecked_share(Points(x), centroids) < 0.1


def test_a_compiler_without_hopper_falls_back_and_says_so(kernel_device, monkeypatch):
    act_as("sm_90", kernel_device, monkeypatch)
    monkeypatch.setattr(streams.current_stream(kernel_device), "compile_error", lambda program: "no such target")
    x, centroids = gaussian(1, 20, 40).float(), gaussian(1, 6, 40, seed=1).float()
    with pytest.warns(UserWarning, match="portable kernel.*no such target"):
        assert torch.equal(labels_of(x, centroids, kernel_device), nearest(x, centroids))
